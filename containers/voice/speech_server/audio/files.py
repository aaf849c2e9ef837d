"""Whole audio files, through FFmpeg's decoders."""

import io
import re
from collections.abc import Iterator

import av
import numpy as np

from speech_server.audio import SAMPLE_RATE
from speech_server.audio.pcm import Resampler, finite
from speech_server.errors import SpeechError, bad_request
from speech_server.options import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE

MAX_FILE_SECONDS = 30 * 60
_MAX_SAMPLES = MAX_FILE_SECONDS * 48_000 * 2  # before mixing and resampling, which is where the time goes
# Playlist formats are left out: they would make FFmpeg open the files and URLs that a caller names.
_DEMUXERS = "wav,w64,flac,mp3,aac,mov,ogg,matroska,aiff,au,caf,amr,asf"
_MAGIC = re.compile(rb"RIFF|RF64|riff|fLaC|OggS|ID3[\2-\4]|\x1aE\xdf\xa3|....ftyp|FORM|\.snd|caff|#!AMR|0&\xb2u", re.S)
_FORMATS = "WAV, FLAC, MP3, M4A, Ogg or WebM"


def is_file(data: bytes) -> bool:
    """Tells a file from raw samples."""
    if _MAGIC.match(data):
        return True
    # MP3 and AAC may start with no more than 11 set bits, as raw samples often do. Real ones decode from there on.
    if len(data) < 2 or data[0] != 0xFF or data[1] < 0xE0:
        return False
    try:
        with av.open(io.BytesIO(data[:16384]), "r", format="aac" if data[1] & 6 == 0 else "mp3") as container:
            packets = [packet for packet, _ in zip(container.demux(audio=0), range(4), strict=False) if packet.size]
            starts = [bytes(packet)[:2] for packet in packets]
            return len(packets) > 2 and set(starts) == {data[:2]} and all(packet.decode() for packet in packets)
    except (av.FFmpegError, IndexError):
        return False


def decode_file(data: bytes) -> np.ndarray:
    try:
        with _open(data) as container:
            _check_length(container)
        with _open(data) as container:
            parts = list(_mono_parts(container))
    except av.FFmpegError as error:
        raise bad_request(f"The audio could not be decoded ({error.strerror}). Send {_FORMATS}.") from None
    if not sum(map(len, parts)):
        raise bad_request(f"The file holds no audio samples. Send {_FORMATS}.")
    return np.concatenate(parts)


def _open(data: bytes) -> av.container.InputContainer:
    return av.open(io.BytesIO(data), "r", container_options={"format_whitelist": _DEMUXERS}, metadata_errors="ignore")


def _check_length(container: av.container.InputContainer) -> None:
    """Adds up the packets, which is far quicker than decoding them. A header's length can be absent or wrong."""
    if not container.streams.audio:
        raise bad_request(f"The file has no audio track. Send {_FORMATS}.")
    stream, ticks = container.streams.audio[0], 0
    limit = (MAX_FILE_SECONDS + 1) / float(stream.time_base or 1)
    for packet in container.demux(stream):
        ticks += packet.duration or 0
        if ticks > limit:
            raise too_long()


def _mono_parts(container: av.container.InputContainer) -> Iterator[np.ndarray]:
    resampler, shape, to_float = Resampler(SAMPLE_RATE), None, av.AudioResampler("flt")
    seconds = samples = 0.0
    for frame in _frames(container):
        rate, channels = frame.sample_rate, frame.layout.nb_channels
        if not MIN_SAMPLE_RATE <= rate <= MAX_SAMPLE_RATE:
            raise bad_request(f"The file's sample rate is {rate} Hz. Use {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} Hz.")
        seconds += frame.samples / rate
        samples += frame.samples * channels
        if seconds > MAX_FILE_SECONDS + 1 or samples > _MAX_SAMPLES * 1.01:
            raise too_long()
        if shape != (shape := (rate, frame.layout.name, frame.format.name)):  # joined MP3s change these midway
            yield resampler.flush()
            resampler, to_float = Resampler(rate), av.AudioResampler("flt")
        for converted in to_float.resample(frame):
            yield resampler.push(finite(converted.to_ndarray().reshape(-1, channels)).mean(axis=1))
    yield resampler.flush()


def _frames(container: av.container.InputContainer) -> Iterator[av.AudioFrame]:
    """Skips damaged packets, as players do: a recording that was cut off still has its words."""
    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            continue


def too_long() -> SpeechError:
    return SpeechError(
        "too_large",
        f"The file holds more than {MAX_FILE_SECONDS // 60} minutes of audio, or more samples than that much 48 kHz "
        "stereo. Split it, or send it as a live stream.",
    )
