"""Constructs for a CDK app. Each endpoint brings its own image, weights, scaling and monitoring."""

from sagestream.constructs.endpoint import ModelEndpoint
from sagestream.constructs.stack import EnvironmentStack
from sagestream.constructs.triton import TritonEndpoint
from sagestream.constructs.voice import VoiceEndpoint

__all__ = ["EnvironmentStack", "ModelEndpoint", "TritonEndpoint", "VoiceEndpoint"]
