"""A recognizer with a time limit, a scheduler and an honest health flag."""

import asyncio
import logging

from speech_server.errors import SpeechError
from speech_server.metrics import Metrics
from speech_server.recognizers.base import Decode, Hypothesis, Recognizer
from speech_server.scheduler import Scheduler
from speech_server.settings import Settings

log = logging.getLogger(__name__)

_FAILURES_UNTIL_DEAD = 3
_MODEL_FILES = ("config.json", "generation_config.json", "preprocessor_config.json", "tokenizer.json")


def load_recognizer(settings: Settings) -> Recognizer:
    if missing := [name for name in _MODEL_FILES if not (settings.model_dir / name).is_file()]:
        raise FileNotFoundError(
            f"{settings.model_dir} lacks {', '.join(missing)}. The weights' prefix, or MODEL_DIR, must hold a Whisper "
            "model in Hugging Face's layout at its top level."
        )
    if settings.engine == "vllm":
        from speech_server.recognizers.with_vllm import VllmRecognizer

        return VllmRecognizer(settings)
    from speech_server.recognizers.with_transformers import TransformersRecognizer

    return TransformersRecognizer(settings)


def engine_failed() -> SpeechError:
    return SpeechError("engine_error", "The speech engine failed. Try again: another instance may be healthy.")


class Engine:
    def __init__(self, recognizer: Recognizer, settings: Settings, metrics: Metrics) -> None:
        self.vocabulary = recognizer.vocabulary
        self.scheduler = Scheduler(recognizer.slots)
        self.settings, self.metrics = settings, metrics
        self._recognizer = recognizer
        self._failures_in_a_row = 0

    @property
    def alive(self) -> bool:
        """An engine that hangs, or fails every decode, is as dead as one that exited."""
        return self._recognizer.alive and self._failures_in_a_row < _FAILURES_UNTIL_DEAD

    async def decode(self, request: Decode) -> Hypothesis:
        self.metrics.add("EncoderPasses")
        try:
            async with asyncio.timeout(self.settings.decode_seconds):
                hypothesis = await self._recognizer.decode(request)
        except Exception:
            self._failures_in_a_row += 1
            log.exception("A decode failed")
            raise engine_failed() from None
        self._failures_in_a_row = 0
        return hypothesis
