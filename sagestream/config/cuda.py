"""Which host image (AMI) runs which container. A mismatch never starts and leaves no log."""

import re

Version = tuple[int, int]

DEFAULT_CUDA: Version = (13, 0)
"""The CUDA of both Dockerfiles' default base images."""

# Oldest and newest CUDA that each AMI runs: its own major version, up to where images begin to need a newer driver.
AMI_CUDA: dict[str, tuple[Version, Version]] = {
    "al2023-ami-sagemaker-inference-gpu-4-1": ((13, 0), (13, 1)),
    "al2-ami-sagemaker-inference-gpu-3-1": ((12, 0), (12, 9)),
    "al2-ami-sagemaker-inference-gpu-2-1": ((12, 0), (12, 2)),
    "al2-ami-sagemaker-inference-gpu-2": ((12, 0), (12, 2)),
}

# Each release that moved to another CUDA, newest first.
_RELEASES: dict[str, list[tuple[Version, Version]]] = {
    "vllm-openai": [((0, 35), (13, 2)), ((0, 20), (13, 0)), ((0, 0), (12, 9))],
    "tritonserver": [((26, 3), (13, 2)), ((25, 8), (13, 0)), ((0, 0), (12, 9))],
}


def parse_version(text: str) -> Version:
    major, minor, *_ = [*text.split("."), "0"]
    return int(major), int(minor)


def format_version(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def cuda_of_image(reference: str) -> Version | None:
    """The CUDA version that an image's name gives away, if it does."""
    name = reference.partition("@")[0].rpartition("/")[2]
    if match := re.search(r"(?:\bcu|\bcuda[:-]?)(1\d)\.?(\d)", name):
        return int(match[1]), int(match[2])
    if match := re.match(r"(vllm-openai|tritonserver):v?(\d+\.\d+)", name):
        return next(cuda for since, cuda in _RELEASES[match[1]] if parse_version(match[2]) >= since)
    return None


def ami_runs(ami: str, cuda: Version) -> bool:
    """An AMI newer than the table is trusted."""
    return ami not in AMI_CUDA or AMI_CUDA[ami][0] <= cuda <= AMI_CUDA[ami][1]


def ami_for(cuda: Version) -> str | None:
    return next((ami for ami in AMI_CUDA if ami_runs(ami, cuda)), None)
