import sys
from pathlib import Path

import aws_cdk as cdk

from sagestream.config import SettingsError, load_settings
from stacks import TritonInferenceStack, VoiceStreamingStack

app = cdk.App()
try:
    settings = load_settings(app.node.get_all_context(), root=Path(__file__).parent)
except SettingsError as error:
    sys.exit(str(error))

VoiceStreamingStack(app, "VoiceStreamingStack", settings=settings)
TritonInferenceStack(app, "TritonInferenceStack", settings=settings)
app.synth()
