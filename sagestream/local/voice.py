"""Fits the voice endpoint onto this machine: a small Whisper, one replica, and the engine that was asked for."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from sagestream import resources
from sagestream.local import weights
from sagestream.local.launch import (
    Deployment,
    Launch,
    Options,
    RehearsalError,
    Replacement,
    launch_container,
    require_modules,
)

DEFAULT_MODEL = "openai/whisper-tiny"
_SERVER_MODULES = ("onnxruntime", "opencc", "prometheus_client", "pydantic_settings", "silero_vad", "soxr", "torch")


def check(options: Options) -> None:
    """Fails before the slow steps if the engine is not installed."""
    _engine_python(options)


def stage_whisper(model: str) -> Path:
    """The files that the deployed manifest lists, taken from `model`."""
    return weights.stage({"": weights.MANIFESTS / "whisper-large-v3.toml"}, use={"": model})


def prepare(deployment: Deployment, options: Options, work_dir: Path) -> Launch:
    model, engine = options.model or DEFAULT_MODEL, options.engine or "transformers"
    deployed = deployment.environment
    model_dir = stage_whisper(model)
    environment = {
        **deployed,
        "MODEL_NAME": model,
        "MODEL_DIR": str(model_dir),
        "ENGINE": engine,
        "DATA_PARALLEL_SIZE": "1",
        "TENSOR_PARALLEL_SIZE": "1",
    }
    gpus = int(deployed["DATA_PARALLEL_SIZE"]) * int(deployed["TENSOR_PARALLEL_SIZE"])
    replacements = [
        Replacement("model", deployed["MODEL_NAME"], model),
        Replacement("GPUs", f"{gpus} on {deployment.instance_type}", "one replica on this machine"),
        Replacement("engine", "vllm", engine),
    ]
    changed = [each for each in replacements if each.deployed != each.here]
    return launch_container("voice", _engine_python(options), environment, changed)


def _engine_python(options: Options) -> str:
    if options.engine != "vllm":
        require_modules([*_SERVER_MODULES, "transformers"], extra="voice")
        return sys.executable
    if chosen := os.environ.get("SAGESTREAM_VLLM_PYTHON"):
        if not (found := shutil.which(chosen)):
            raise RehearsalError(
                f"SAGESTREAM_VLLM_PYTHON is {chosen}, which is not a program. Name a Python with vLLM."
            )
        return os.path.abspath(found)
    if (resources.ROOT / ".venvs/vllm/.ready").exists():
        return str(resources.ROOT / ".venvs/vllm/bin/python")
    if find_spec("vllm"):
        require_modules(_SERVER_MODULES, extra="voice")
        return sys.executable
    raise RehearsalError(
        "--engine vllm needs vLLM. In a checkout, `make setup-engines` installs a CPU build. Elsewhere, set "
        "SAGESTREAM_VLLM_PYTHON to a Python that has vLLM and the packages in "
        f"{resources.ROOT / 'containers/voice/requirements.txt'}, or leave --engine out."
    )
