import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from sagestream.client.audio import as_wav, decode
from tests.playground.scripted import scripted_triton
from tests.support.rehearsal import SAMPLE

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--use-fake-device-for-media-stream",
]


@contextmanager
def playground(*arguments):
    command = [sys.executable, "-m", "sagestream", "playground", "--port", "0", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://\S+", server.stdout.readline())[0]
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with scripted_triton(tmp_path_factory.mktemp("triton") / "ready.json") as scripted:
        yield scripted


@pytest.fixture(scope="module")
def url(voice_rehearsal, triton):
    with playground("--voice", voice_rehearsal.ready_file, "--triton", triton.ready_file) as address:
        yield address


# Not for the session: Playwright keeps an event loop running in this thread, which async tests cannot share.
@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs chromium on PATH")
    microphone = tmp_path_factory.mktemp("microphone") / "speech.wav"
    microphone.write_bytes(as_wav(b"".join(decode(SAMPLE)) + bytes(32_000)))
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        flags = [*FLAGS, f"--use-file-for-fake-audio-capture={microphone}"]
        launched = playwright.chromium.launch(executable_path=chromium, args=flags)
        yield launched
        launched.close()


@pytest.fixture
def page(browser):
    """Fails the test if the page throws, breaks its own security policy, or asks anything of another host."""
    faults = []
    with browser.new_context(viewport={"width": 1200, "height": 680}) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: "http://127.0.0.1:" not in sent.url[:22] and faults.append(sent.url))
        yield page
    assert not faults
