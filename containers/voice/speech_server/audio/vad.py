"""Voice activity: how likely each 32 ms frame is to be speech."""

import functools
from dataclasses import dataclass
from importlib import metadata

import numpy as np
import onnxruntime

from speech_server.audio import FRAME_SAMPLES, frames

_CONTEXT_SAMPLES = 64  # Silero sees the end of the previous frame too
_MIN_BLOCK_FRAMES = 3  # a call's overhead is worth several frames, so tiny chunks are gathered first

# Silero misses quiet speech, so it hears the audio raised towards this peak. The gain falls at once and rises slowly.
_TARGET_PEAK = 0.3
_MAX_GAIN = 300.0
_PEAK_DECAY = 0.5 ** (1 / frames(4))


@dataclass(frozen=True)
class Block:
    samples: np.ndarray
    """One row a frame."""
    speech: list[float]


@functools.cache
def silero() -> onnxruntime.InferenceSession:
    # Importing the package would load torch; only its model file is needed.
    path = metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


class VoiceDetector:
    def __init__(self) -> None:
        self._pending = np.zeros(0, np.float32)
        self._context = np.zeros(_CONTEXT_SAMPLES, np.float32)
        self._hidden = self._cell = np.zeros((1, 1, 128), np.float32)
        self._peak = 0.0

    def push(self, samples: np.ndarray) -> Block | None:
        self._pending = np.concatenate((self._pending, samples))
        return self.flush() if len(self._pending) >= _MIN_BLOCK_FRAMES * FRAME_SAMPLES else None

    def flush(self, *, pad: bool = False) -> Block | None:
        """Scores every whole frame that waits, and with `pad` the last part of one as well."""
        if pad:
            self._pending = np.pad(self._pending, (0, -len(self._pending) % FRAME_SAMPLES))
        whole = len(self._pending) - len(self._pending) % FRAME_SAMPLES
        if not whole:
            return None
        rows, self._pending = self._pending[:whole].reshape(-1, FRAME_SAMPLES), self._pending[whole:]
        heard = np.empty((len(rows), _CONTEXT_SAMPLES + FRAME_SAMPLES), np.float32)
        heard[:, _CONTEXT_SAMPLES:] = rows
        heard[0, :_CONTEXT_SAMPLES] = self._context
        heard[1:, :_CONTEXT_SAMPLES] = rows[:-1, -_CONTEXT_SAMPLES:]
        self._context = rows[-1, -_CONTEXT_SAMPLES:]
        heard *= self._gains(rows)
        speech, self._hidden, self._cell = silero().run(None, {"input": heard, "h": self._hidden, "c": self._cell})
        return Block(rows, speech.tolist())

    def _gains(self, rows: np.ndarray) -> np.ndarray:
        gains = []
        for peak in np.abs(rows).max(axis=1).tolist():
            self._peak = max(peak, self._peak * _PEAK_DECAY, _TARGET_PEAK / _MAX_GAIN)
            gains.append(max(1.0, _TARGET_PEAK / self._peak))
        return np.array(gains, np.float32)[:, None]
