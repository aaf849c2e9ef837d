import json
import subprocess
from pathlib import Path

import pytest

from tests.local.scripted import scripted_container
from tests.support.rehearsal import BIDI_PYTHON


@pytest.fixture
def container():
    with scripted_container() as scripted:
        yield scripted


@pytest.fixture(scope="session")
def aws_sdk():
    """Makes calls with AWS's bidirectional SDK, in one process for all tests, and returns what each received."""
    if not BIDI_PYTHON.exists():
        pytest.skip("needs AWS's bidirectional SDK: make .venvs/bidi/.ready")
    command = [BIDI_PYTHON, Path(__file__).with_name("bidi_driver.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as driver:

        def call(running, *scripts, **request):
            calls = [{"steps": steps, "endpoint_name": running.endpoint_name, **request} for steps in scripts]
            job = {"url": running.bidi_url, "ca_file": str(running.ca_file), "calls": calls}
            print(json.dumps(job), file=driver.stdin, flush=True)
            results = [[_decoded(each) for each in seen] for seen in json.loads(driver.stdout.readline())]
            return results if len(scripts) > 1 else results[0]

        yield call
        driver.kill()


def _decoded(seen):
    return (bytes.fromhex(seen[0]), *seen[1:]) if isinstance(seen, list) else seen
