"""Installs and runs NVIDIA's perf_analyzer."""

import json
import platform
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import click
import numpy as np

from sagestream.local.paths import cache_dir

VERSION = "2.60.0"
_GLIBC = (2, 38)
_RUN_SECONDS = 900

Request = Mapping[str, str | int]


@dataclass(frozen=True)
class Run:
    latencies: list[float]
    seconds: float
    """From the first request to the last reply."""

    def __add__(self, other: "Run") -> "Run":
        return Run(self.latencies + other.latencies, self.seconds + other.seconds)

    @property
    def throughput(self) -> float:
        return len(self.latencies) / self.seconds

    def percentile(self, rank: int) -> float:
        return float(np.percentile(self.latencies, rank))


class PerfAnalyzer:
    def __init__(self, work_dir: Path) -> None:
        self._command = _install(cache_dir() / f"perf-analyzer-{VERSION}")
        self._inputs, self._export = work_dir / "inputs.json", work_dir / "export.json"

    def run(self, url: str, model: str, requests: Sequence[Request], concurrency: int) -> Run:
        """Sends as many requests as it is given, `concurrency` at a time."""
        data = [{name: [value] for name, value in request.items()} for request in requests]
        self._inputs.write_text(json.dumps({"data": data}), encoding="utf-8")
        self._export.unlink(missing_ok=True)
        arguments = ["-m", model, "-u", urlsplit(url).netloc, "--concurrency-range", str(concurrency)]
        arguments += ["--request-count", str(len(requests)), "--input-data", str(self._inputs)]
        _check([*self._command, *arguments, "--profile-export-file", str(self._export)], env={"no_proxy": "*"})
        # Its own throughput divides by whole seconds, which is too coarse for short runs.
        (experiment,) = json.loads(self._export.read_bytes())["experiments"]
        spans = np.array([(each["timestamp"], each["response_timestamps"][-1]) for each in experiment["requests"]])
        return Run(((spans[:, 1] - spans[:, 0]) / 1e9).tolist(), float(np.ptp(spans)) / 1e9)


def _install(folder: Path) -> list[str]:
    """The command that starts it."""
    binary, machine = folder / "perf_analyzer/bin/perf_analyzer", platform.machine()
    if not binary.exists():
        # Without the platform, pip on an older Linux would find only an empty placeholder.
        options = ["--no-deps", "--only-binary=:all:", f"--platform=manylinux_2_38_{machine}", f"--dest={folder}"]
        _check([sys.executable, "-m", "pip", "download", *options, f"perf-analyzer=={VERSION}"])
        with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
            wheel.extractall(folder)
    binary.chmod(0o755)
    if tuple(map(int, platform.libc_ver()[1].split(".")[:2])) >= _GLIBC:
        return [str(binary)]
    runtime = folder / "runtime"
    libraries = runtime / f"{machine}-conda-linux-gnu/sysroot/lib64"
    if not libraries.exists():
        if not shutil.which("micromamba"):
            raise click.ClickException("perf_analyzer needs glibc 2.38. Install micromamba, which can supply it.")
        sysroot = f"sysroot_linux-{machine.removeprefix('x86_')}>=2.39"
        _check(["micromamba", "create", "-y", "-p", str(runtime), "-c", "conda-forge", sysroot, "libstdcxx"])
    path = f"{libraries}:{runtime}/lib:/usr/lib/{machine}-linux-gnu:/usr/lib64"
    return [str(next(libraries.glob("ld-linux*"))), "--library-path", path, str(binary)]


def _check(command: list[str], env: dict[str, str] | None = None) -> None:
    run = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace", timeout=_RUN_SECONDS)
    if run.returncode:
        raise click.ClickException(f"{' '.join(command)} failed:\n{(run.stdout + run.stderr)[-2000:]}")
