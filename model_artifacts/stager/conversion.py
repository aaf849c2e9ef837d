"""Runs a manifest's conversion in a process and an environment of its own."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from stager.files import StagingError, report
from stager.manifest import Conversion


def convert(hook: Conversion, inputs: Mapping[str, Path], scratch: Path, python: str | None) -> dict[str, Path]:
    """Maps the names of the files that the conversion wrote to their paths."""
    source, output = scratch / "source", scratch / "output"
    output.mkdir()
    for name, path in inputs.items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).symlink_to(path.resolve())
    python = python or _environment_for(hook, scratch / "venv")
    report(f"  converting with {hook.script.name}")
    _run([python, hook.script, source, output, *hook.args], f"The conversion {hook.script.name}")
    written = {path.relative_to(output).as_posix(): path for path in sorted(output.rglob("*")) if path.is_file()}
    if not written:
        raise StagingError(f"The conversion {hook.script.name} wrote no files into its second argument.")
    return written


def _environment_for(hook: Conversion, venv: Path) -> str:
    if not hook.requirements:
        return sys.executable
    step = f"Installing {hook.requirements.name}"
    report(f"  installing {hook.requirements.name}")
    python = str(venv / ("Scripts" if os.name == "nt" else "bin") / "python")
    _run([sys.executable, "-m", "venv", venv], step)
    _run([python, "-m", "pip", "install", "-q", "--disable-pip-version-check", "-r", hook.requirements], step)
    return python


def _run(command: Sequence[str | Path], step: str) -> None:
    # Converting needs no credentials, and may unpickle a stranger's checkpoint.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("AWS_") and not k.endswith("_TOKEN")}
    last_line = "it printed nothing"
    with subprocess.Popen(
        command,
        env=environment | {"PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            report(f"    {line.rstrip()}")
            last_line = line.strip() or last_line
    if process.returncode < 0:
        raise StagingError(f"{step} was killed by signal {-process.returncode}. Signal 9 usually means out of memory.")
    if process.returncode:
        raise StagingError(f"{step} failed: {last_line}")
