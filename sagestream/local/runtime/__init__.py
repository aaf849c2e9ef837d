"""A stand-in for the SageMaker runtime. It speaks the service's wire formats and is as strict as the service."""

from sagestream.local.runtime.service import Limits
from sagestream.local.runtime.stand_in import StandIn

__all__ = ["Limits", "StandIn"]
