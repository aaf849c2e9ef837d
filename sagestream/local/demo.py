"""`make demo`: rehearses the voice endpoint and streams one recording through it at speaking pace."""

import subprocess
import sys
import tempfile
from pathlib import Path

import av
import click

from sagestream.local.launch import Options, RehearsalError
from sagestream.local.progress import console
from sagestream.local.rehearsal import rehearse
from sagestream.local.stopping import stop_on_signals
from sagestream.resources import SAMPLE


@click.command()
@click.argument("audio", default="")
def main(audio: str) -> None:
    recording = Path(audio).expanduser().absolute() if audio else SAMPLE
    _check_is_audio(recording)
    stop_on_signals()
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            rehearse("voice", Options(), {}, Path(folder, "ready.json")) as up,
        ):
            what = recording.name if audio else "the bundled sample (a synthetic voice)"
            console.print(f"==> Streaming {what} at real-time pace\n", style="bold")
            transcribe = ["transcribe", str(recording), "--endpoint", str(up.ready_file), "--realtime"]
            status = subprocess.run([sys.executable, "-m", "sagestream", *transcribe]).returncode
            up.container.check_alive()
            console.print("\n==> Stopping", style="bold")
    except RehearsalError as error:
        raise click.ClickException(str(error)) from None
    if status == 0:
        console.print("Next: `make demo AUDIO=file` with a recording of yours, or `.venv/bin/sagestream local voice`.")
    sys.exit(status)


def _check_is_audio(recording: Path) -> None:
    """Fails now rather than after the endpoint has started."""
    try:
        with (
            recording.open("rb") as file,
            av.open(file, "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore") as container,
        ):
            if container.streams.audio:
                return
        cause = "it has no sound"
    except (OSError, av.FFmpegError) as error:
        cause = str(error.strerror).lower()
    raise click.ClickException(f"Cannot play {recording}: {cause}. Give AUDIO a WAV, FLAC, MP3, M4A, Ogg or WebM file.")


if __name__ == "__main__":
    main()
