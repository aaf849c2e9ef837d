"""Typed settings and the checks between them. Nothing here imports the CDK."""

from sagestream.config.checks import check_settings
from sagestream.config.instances import INSTANCE_TYPES, InstanceType
from sagestream.config.loading import load_settings, parse_overrides
from sagestream.config.problems import SettingsError
from sagestream.config.settings import EndpointSettings, Settings, TritonSettings, VoiceSettings

__all__ = [
    "INSTANCE_TYPES",
    "EndpointSettings",
    "InstanceType",
    "Settings",
    "SettingsError",
    "TritonSettings",
    "VoiceSettings",
    "check_settings",
    "load_settings",
    "parse_overrides",
]
