from constructs import Construct

from sagestream.config import Settings
from sagestream.constructs import EnvironmentStack, TritonEndpoint


class TritonInferenceStack(EnvironmentStack):
    def __init__(self, scope: Construct, id: str, *, settings: Settings) -> None:
        super().__init__(
            scope, id, settings=settings, description="Similarity and image questions: Triton on SageMaker"
        )
        self.endpoint = TritonEndpoint(self, "Triton", settings=settings)
        self.add_endpoint_outputs(self.endpoint)
