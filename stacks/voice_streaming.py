from constructs import Construct

from sagestream.config import Settings
from sagestream.constructs import EnvironmentStack, VoiceEndpoint


class VoiceStreamingStack(EnvironmentStack):
    def __init__(self, scope: Construct, id: str, *, settings: Settings) -> None:
        super().__init__(scope, id, settings=settings, description="Live speech to text: Whisper on SageMaker")
        self.endpoint = VoiceEndpoint(self, "Voice", settings=settings)
        self.add_endpoint_outputs(self.endpoint)
