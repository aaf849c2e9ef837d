import sys
from pathlib import Path

import aws_cdk as cdk

from sagestream.config import SettingsError, load_settings
from stacks import TritonInferenceStack, VoiceStreamingStack

# From Python, the traces show only jsii's temporary files, which differ in every synth.
app = cdk.App(stack_traces=False, context={"aws:cdk:disable-creation-stack-traces": True})
try:
    settings = load_settings(app.node.get_all_context(), root=Path(__file__).parent)
except SettingsError as error:
    sys.exit(str(error))

VoiceStreamingStack(app, "VoiceStreamingStack", settings=settings)
TritonInferenceStack(app, "TritonInferenceStack", settings=settings)
app.synth()
