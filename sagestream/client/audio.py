"""Turns files and raw chunks into the audio that is sent."""

import asyncio
import contextlib
import io
import os
import struct
import wave
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal, TypeAlias, TypeGuard

from sagestream.client.errors import BadRequest
from sagestream.client.threads import as_async

AudioFile: TypeAlias = str | os.PathLike[str] | bytes | BinaryIO
Encoding: TypeAlias = Literal["pcm16", "mulaw", "alaw"]

_SAMPLE_BYTES = {"pcm16": 2, "mulaw": 1, "alaw": 1}
_WAV_ENCODINGS: dict[tuple[int, int], Encoding] = {(1, 16): "pcm16", (6, 8): "alaw", (7, 8): "mulaw"}
_MAX_WAV_HEADER_BYTES = 65_536
_PACED_CHUNK_SECONDS = 0.1


@dataclass(frozen=True)
class AudioFormat:
    """Mono audio. The default is what Whisper reads, and what files are decoded to."""

    sample_rate: int = 16_000
    encoding: Encoding = "pcm16"

    def __post_init__(self) -> None:
        if self.encoding not in _SAMPLE_BYTES:
            raise BadRequest(f"Unknown encoding {self.encoding!r}. Use pcm16, mulaw or alaw.", "bad_request")
        if not self.sample_rate > 0:
            raise BadRequest(f"The sample rate is {self.sample_rate}. Give it in hertz, as 16000.", "bad_request")

    def bytes_in(self, seconds: float) -> int:
        return round(seconds * self.sample_rate) * _SAMPLE_BYTES[self.encoding]

    def seconds_in(self, size: int) -> float:
        return size / self.bytes_in(1)


def is_file(audio: object) -> TypeGuard[AudioFile]:
    return isinstance(audio, str | os.PathLike | bytes | bytearray) or hasattr(audio, "read")


def decode(file: AudioFile) -> Generator[bytes, None, None]:
    """The file's first sound track in the default format, a piece at a time."""
    import av

    with _opened(file) as container:
        resampler, source_format, decoded_any = None, None, False
        pending = bytearray()
        for frame in _frames(container):
            # Joined recordings can change their rate or channels midway.
            if resampler is None or source_format != (frame.format.name, frame.layout.name, frame.sample_rate):
                pending += _pcm(resampler.resample(None)) if resampler else b""
                source_format = (frame.format.name, frame.layout.name, frame.sample_rate)
                resampler = av.AudioResampler("s16", "mono", AudioFormat().sample_rate)
            frame.pts = None
            pending += _pcm(resampler.resample(frame))
            if len(pending) >= AudioFormat().bytes_in(0.25):
                decoded_any = True
                yield bytes(pending)
                pending.clear()
        pending += _pcm(resampler.resample(None)) if resampler else b""
        if pending:
            yield bytes(pending)
        elif not decoded_any:
            # Its index is usually at the end, and a pipe cannot go back from there.
            is_mp4 = "mp4" in container.format.name
            advice = " An M4A or MP4 cannot come through a pipe: give its path." if is_mp4 else ""
            raise BadRequest(f"{_name(file)} holds no sound that can be decoded.{advice}", "bad_request")


def duration_seconds(path: os.PathLike[str]) -> float | None:
    """None where the file does not say, as in a browser's WebM recording."""
    with _opened(path) as container:
        return container.duration / 1e6 if container.duration else None


def take(chunks: Iterator[bytes], limit: int) -> tuple[bytes, bool]:
    """Reads until `limit` is passed, and says whether that was everything."""
    taken = bytearray()
    for chunk in chunks:
        taken += chunk
        if len(taken) > limit:
            return bytes(taken), False
    return bytes(taken), True


def as_wav(pcm: bytes) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, AudioFormat().sample_rate, 0, "NONE", ""))
        writer.writeframes(pcm)
    return file.getvalue()


async def as_bytes(chunks: Iterable[Any] | AsyncIterable[Any]) -> AsyncGenerator[bytes, None]:
    source = chunks if isinstance(chunks, AsyncIterable) else as_async(chunks)
    async for chunk in source:
        try:
            view = memoryview(chunk)
        except TypeError:
            view = None
        if view is None or view.format.lstrip("<=") not in ("B", "b", "c", "h") or (view.shape or ())[1:] > (1,):
            raise BadRequest(
                f"Audio chunks must be bytes or mono int16 arrays, not {_describe(chunk)}. "
                "Convert floats with (samples * 32767).astype('int16').",
                "bad_request",
            )
        if view.nbytes:
            yield view.tobytes()


async def read_start(chunks: AsyncGenerator[bytes, None], declared: AudioFormat) -> tuple[AudioFormat, bytes]:
    """The real format and the first samples. A WAV header is removed here, since replay counts bytes as samples."""
    start = b""
    async for chunk in chunks:
        start += chunk
        if len(start) < 12:
            continue
        if start[:4] != b"RIFF" or start[8:12] != b"WAVE":
            break
        if parsed := _after_wav_header(start):
            return parsed
    return declared, start


async def paced(chunks: AsyncIterable[bytes], audio_format: AudioFormat) -> AsyncGenerator[bytes, None]:
    """Gives each piece when a microphone would have finished hearing it."""
    loop = asyncio.get_running_loop()
    began, sent, size = loop.time(), 0, audio_format.bytes_in(_PACED_CHUNK_SECONDS)
    async for chunk in chunks:
        for offset in range(0, len(chunk), size):
            piece = chunk[offset : offset + size]
            sent += len(piece)
            await asyncio.sleep(began + audio_format.seconds_in(sent) - loop.time())
            yield piece


def _after_wav_header(data: bytes) -> tuple[AudioFormat, bytes] | None:
    position, found = 12, None
    while position + 8 <= len(data):
        name, size = struct.unpack_from("<4sI", data, position)
        position += 8
        if name == b"data" and found:
            return found, data[position:]
        if name == b"fmt " and position + 16 <= len(data):
            tag, channels, rate, _, _, bits = struct.unpack_from("<HHIIHH", data, position)
            if channels != 1 or (tag, bits) not in _WAV_ENCODINGS:
                raise BadRequest(
                    f"The chunks begin with a WAV header for {channels} channel(s) of {bits} bits. Chunks must be mono "
                    "PCM16, μ-law or A-law; pass the file itself to have it converted.",
                    "bad_request",
                )
            found = AudioFormat(rate, _WAV_ENCODINGS[tag, bits])
        position += size + size % 2
    if position > _MAX_WAV_HEADER_BYTES:
        raise BadRequest("The chunks begin with a WAV header that has no end. Pass the file itself.", "bad_request")
    return None


@contextlib.contextmanager
def _opened(file: AudioFile) -> Iterator[Any]:
    import av

    with contextlib.ExitStack() as stack:
        try:
            if isinstance(file, str | os.PathLike):
                reader: Any = stack.enter_context(open(file, "rb"))
            else:
                reader = io.BytesIO(file) if isinstance(file, bytes | bytearray) else file
            # With no protocol allowed, a playlist cannot make FFmpeg fetch addresses or read other files.
            container = av.open(reader, "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore")
            stack.enter_context(container)
        except (av.FFmpegError, OSError) as error:
            if isinstance(error, OSError) and error.filename and not isinstance(error, av.FFmpegError):
                raise BadRequest(f"Cannot read {_name(file)}: {error.strerror}.", "bad_request") from None
            raise BadRequest(
                f"{_name(file)} is empty or not an audio file. Use WAV, FLAC, MP3, M4A, Ogg, WebM or a video.",
                "bad_request",
            ) from None
        if not container.streams.audio:
            raise BadRequest(f"{_name(file)} has no sound track.", "bad_request")
        yield container


def _frames(container: Any) -> Iterator[Any]:
    """Skips what is damaged, as players do: a recording that was cut off often ends in half a packet."""
    import av

    with contextlib.suppress(av.InvalidDataError, av.EOFError):
        for packet in container.demux(container.streams.audio[0]):
            try:
                yield from packet.decode()
            except av.FFmpegError:
                continue


def _pcm(frames: Iterable[Any]) -> bytes:
    return b"".join(bytes(frame.planes[0])[: frame.samples * 2] for frame in frames)


def _name(file: AudioFile) -> str:
    return os.fspath(file) if isinstance(file, str | os.PathLike) else "The input"


def _describe(chunk: Any) -> str:
    return f"{chunk.dtype} of shape {chunk.shape}" if hasattr(chunk, "dtype") else type(chunk).__name__
