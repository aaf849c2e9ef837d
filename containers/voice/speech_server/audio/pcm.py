"""Raw audio that arrives in chunks of any size, with or without a WAV header."""

import struct
from dataclasses import dataclass

import numpy as np
import soxr

from speech_server.audio import SAMPLE_RATE
from speech_server.errors import bad_request
from speech_server.options import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE

_MAX_HEADER_BYTES = 65_536
_MAX_CHANNELS = 32
_WIDTHS = {"pcm8": 1, "pcm16": 2, "pcm24": 3, "pcm32": 4, "float32": 4, "float64": 8, "mulaw": 1, "alaw": 1}
_WAV_ENCODINGS = {1: "pcm{bits}", 3: "float{bits}", 6: "alaw", 7: "mulaw"}
_WAV_EXTENSIBLE = 0xFFFE
_AFTER_WAV_DATA = (b"", b"LIST", b"id3 ", b"ID3 ")
_COMPRESSED = {b"OggS": "Ogg", b"fLaC": "FLAC", b"\x1aE\xdf\xa3": "WebM", b"ID3\3": "MP3", b"ID3\4": "MP3"}
_NOTHING = np.zeros(0, np.float32)


def _byte_tables() -> dict[str, np.ndarray]:
    """The sample that each byte stands for: unsigned PCM, and ITU-T G.711's two laws."""
    byte = np.arange(256)
    mu, a = ~byte & 0xFF, byte ^ 0x55
    mu_size = ((((mu & 15) << 3) + 0x84) << ((mu >> 4) & 7)) - 0x84
    a_exponent, a_base = (a >> 4) & 7, ((a & 15) << 4) + 8
    a_size = np.where(a_exponent, (a_base + 0x100) << np.maximum(a_exponent - 1, 0), a_base)
    tables = {
        "pcm8": (byte - 128) * 256,
        "mulaw": np.where(mu & 0x80, -mu_size, mu_size),
        "alaw": np.where(a & 0x80, a_size, -a_size),
    }
    return {name: (table / 32768).astype(np.float32) for name, table in tables.items()}


_BYTE_TABLES = _byte_tables()


def finite(samples: np.ndarray) -> np.ndarray:
    """One NaN or huge float would poison the VAD's state for the rest of the stream."""
    return np.nan_to_num(samples, posinf=0, neginf=0).clip(-32768, 32768).astype(np.float32, copy=False)


class Resampler:
    def __init__(self, rate: int) -> None:
        self._stream = None if rate == SAMPLE_RATE else soxr.ResampleStream(rate, SAMPLE_RATE, 1, quality="MQ")

    def push(self, samples: np.ndarray) -> np.ndarray:
        return self._stream.resample_chunk(samples) if self._stream else samples

    def flush(self) -> np.ndarray:
        if not self._stream:
            return _NOTHING
        rest = self._stream.resample_chunk(_NOTHING, last=True)
        self._stream.clear()
        return rest


@dataclass(frozen=True)
class PcmFormat:
    encoding: str
    rate: int
    channels: int = 1

    @property
    def frame_bytes(self) -> int:
        return _WIDTHS[self.encoding] * self.channels

    def to_mono(self, data: bytes) -> np.ndarray:
        width = _WIDTHS[self.encoding]
        if width == 1:
            samples = _BYTE_TABLES[self.encoding][np.frombuffer(data, np.uint8)]
        elif width == 3:
            samples = np.pad(np.frombuffer(data, np.uint8).reshape(-1, 3), ((0, 0), (1, 0))).view("<i4")[:, 0]
            samples = samples.astype(np.float32) / np.float32(2**31)
        elif self.encoding.startswith("float"):
            samples = finite(np.frombuffer(data, f"<f{width}"))
        else:
            samples = np.frombuffer(data, f"<i{width}").astype(np.float32) / np.float32(2 ** (8 * width - 1))
        return samples if self.channels == 1 else samples.reshape(-1, self.channels).mean(axis=1)


class PcmDecoder:
    def __init__(self, pcm_format: PcmFormat) -> None:
        self._format = pcm_format
        self._resampler = Resampler(pcm_format.rate)
        self._pending = b""
        self._expects_header = True
        self._stated_bytes = self._taken_bytes = 0

    def push(self, chunk: bytes) -> np.ndarray:
        if chunk[:4] == b"RIFF" and chunk[8:12] == b"WAVE":  # some senders wrap every chunk as a file
            self._pending, self._expects_header = b"", True
        data, self._pending = self._pending + chunk, b""
        earlier = _NOTHING
        if self._expects_header:
            if (header := _read_header(data, self._format)) is None:
                self._pending = data
                return _NOTHING
            pcm_format, data, self._stated_bytes = header
            self._taken_bytes = 0
            if pcm_format.rate != self._format.rate:
                earlier, self._resampler = self._resampler.flush(), Resampler(pcm_format.rate)
            self._format, self._expects_header = pcm_format, False
        data = self._without_trailer(data)
        whole = len(data) - len(data) % self._format.frame_bytes
        self._taken_bytes += whole
        self._pending = data[whole:]
        samples = self._resampler.push(self._format.to_mono(data[:whole]))
        return np.concatenate((earlier, samples)) if len(earlier) else samples

    def flush(self) -> np.ndarray:
        return self._resampler.flush()

    def _without_trailer(self, data: bytes) -> bytes:
        """A live sender cannot know a WAV's size, so it is believed only where the file visibly ends there."""
        end = self._stated_bytes - self._taken_bytes
        if self._stated_bytes and end >= 0 and data[end + self._stated_bytes % 2 :][:4] in _AFTER_WAV_DATA:
            return data[:end]
        return data


def _read_header(data: bytes, default: PcmFormat) -> tuple[PcmFormat, bytes, int] | None:
    """The format, the audio after any WAV header and its stated size, or None until enough bytes have come to tell."""
    if len(data) < 12:
        return None
    if name := "M4A" if data[4:8] == b"ftyp" else _COMPRESSED.get(data[:4]):
        raise bad_request(
            f"The audio is {name}, but a live stream takes raw PCM16, mu-law, A-law or WAV. "
            "Decode it first, or send the whole file to /invocations."
        )
    if data[:4] not in (b"RIFF", b"RF64") or data[8:12] != b"WAVE":
        return default, data, 0
    offset, pcm_format = 12, None
    while offset + 8 <= len(data):
        kind, size = struct.unpack_from("<4sI", data, offset)
        offset += 8
        if kind == b"data":
            if pcm_format is None:
                raise bad_request("The WAV header has no fmt chunk before its data. Send a standard WAV header.")
            return pcm_format, data[offset:], size
        if offset + size > _MAX_HEADER_BYTES:
            raise bad_request(f"The WAV header is longer than {_MAX_HEADER_BYTES} bytes. Strip its metadata.")
        if kind == b"fmt " and offset + size <= len(data):
            pcm_format = _wav_format(data[offset : offset + size])
        offset += size + size % 2
    return None


def _wav_format(chunk: bytes) -> PcmFormat:
    tag, channels, rate, _, _, bits, subformat = struct.unpack_from("<HHIIHH8xH", chunk.ljust(26, b"\0"))
    encoding = _WAV_ENCODINGS.get(subformat if tag == _WAV_EXTENSIBLE else tag, "").format(bits=bits)
    if encoding not in _WIDTHS or not 1 <= channels <= _MAX_CHANNELS or not MIN_SAMPLE_RATE <= rate <= MAX_SAMPLE_RATE:
        raise bad_request(
            f"A live stream cannot take this WAV (format {tag}, {bits} bits, {channels} channels, {rate} Hz). Use PCM, "
            f"float, mu-law or A-law, up to {_MAX_CHANNELS} channels, at {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} Hz."
        )
    return PcmFormat(encoding, rate, channels)
