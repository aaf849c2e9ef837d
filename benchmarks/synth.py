"""How long a warm synth of both stacks takes, against that of an app with one bucket.

    .venv/bin/python benchmarks/synth.py [--runs 5] [--app-only] [-c env=prod]

The two apps take turns, so that other load on the machine weighs on both alike.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TARGET_RATIO = 1.5
ONE_BUCKET = """\
import aws_cdk as cdk
from aws_cdk import aws_s3 as s3

app = cdk.App()
s3.Bucket(cdk.Stack(app, "Stack"), "Bucket")
app.synth()
"""
# The default region and no credentials: the CLI would otherwise go looking for an account.
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "PYTHONDONTWRITEBYTECODE"))
} | {
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "CDK_DISABLE_CLI_TELEMETRY": "true",
}


def synth(app: Path, out: Path, context: list[str], app_only: bool) -> tuple[float, float]:
    """Seconds on the clock, and seconds of CPU in every process."""
    command = [sys.executable, str(app)]
    environment = ENVIRONMENT
    if app_only:
        values = dict(pair.split("=", 1) for pair in context)
        environment = ENVIRONMENT | {"CDK_OUTDIR": str(out), "CDK_CONTEXT_JSON": json.dumps(values)}
    else:
        options = [f"--app={subprocess.list2cmdline(command)}", f"--output={out}", "--quiet", "--no-notices"]
        command = [str(ROOT / "node_modules/.bin/cdk"), "synth", *options, *(f"--context={pair}" for pair in context)]
    started, used = time.perf_counter(), cpu_seconds()
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stderr)
    return time.perf_counter() - started, cpu_seconds() - used


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=5, help="timed runs of each app, after one that warms the caches")
    parser.add_argument("--app-only", action="store_true", help="time `python app.py`, without the CDK CLI around it")
    parser.add_argument("-c", "--context", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        bucket_app = Path(folder, "one_bucket.py")
        bucket_app.write_text(ONE_BUCKET)
        apps = {"One bucket": bucket_app, "Both stacks": ROOT / "app.py"}
        rounds = [
            [synth(app, Path(folder, app.stem), options.context, options.app_only) for app in apps.values()]
            for _ in range(1 + options.runs)
        ][1:]

    medians = [[statistics.median(run[app][kind] for run in rounds) for kind in (0, 1)] for app in (0, 1)]
    print(f"| Median of {options.runs} | Clock | CPU |\n|---|---|---|")
    for name, (clock, cpu) in zip(apps, medians, strict=True):
        print(f"| {name} | {clock:.1f} s | {cpu:.1f} s |")
    clock_ratio, cpu_ratio = (ours / bucket for bucket, ours in zip(*medians, strict=True))
    print(f"| Ratio (target: {TARGET_RATIO} at most) | {clock_ratio:.2f} | {cpu_ratio:.2f} |")


if __name__ == "__main__":
    main()
