"""One caller's audio on its way to text. Runs the policy against the shared engine, for any transport."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from speech_server.audio import SAMPLE_RATE, frames, seconds
from speech_server.audio.pcm import PcmDecoder, PcmFormat
from speech_server.audio.vad import Block, VoiceDetector
from speech_server.engine import Engine
from speech_server.errors import SpeechError, bad_request
from speech_server.options import Options
from speech_server.policy.pacing import Reason
from speech_server.policy.transcriber import Event, Transcriber
from speech_server.scheduler import Priority

log = logging.getLogger(__name__)

MAX_BACKLOG = frames(30)  # past this, pushing waits
MAX_STREAM_SECONDS = 4 * 3600
_FAR_BEHIND = frames(25)
_SLICE_BYTES = 32_000  # long chunks are taken in slices, and other streams run in between
_STALL_SECONDS = 1.0
_PAUSE_WAIT_SECONDS = 3.0


class Stream:
    options: Options
    _pcm: PcmDecoder
    _transcriber: Transcriber

    def __init__(self, engine: Engine, options: Options, *, live: bool = True) -> None:
        self._engine, self._live = engine, live
        self._voice = VoiceDetector()
        self._deltas: list[str] = []
        self._events: list[Event] = []
        self._decoding: asyncio.Task[None] | None = None
        self._watchers: list[tuple[Callable[[], object], asyncio.Future[None]]] = []
        self._error: SpeechError | None = None
        self._samples = self._passes = 0
        self._last_audio = time.monotonic()
        self._begin(options)

    @property
    def text(self) -> str:
        return "".join(self._deltas)

    @property
    def ended(self) -> bool:
        return self._error is not None

    @property
    def checkpoint(self) -> dict[str, Any]:
        return self._transcriber.checkpoint()

    @property
    def audio_seconds(self) -> float:
        return self._samples / SAMPLE_RATE

    @property
    def usage(self) -> dict[str, float]:
        return {"audio_seconds": round(self.audio_seconds, 3), "encoder_passes": self._passes}

    def configure(self, options: Options) -> None:
        if not self._samples:
            self._begin(options)
            return
        if options.resume != self.options.resume:
            raise bad_request("`resume` must come before any audio. Open a new stream for it.")
        if (options.encoding, options.sample_rate) != (self.options.encoding, self.options.sample_rate):
            self._hear(self._voice.push(self._counted(self._pcm.flush())))
            self._pcm = PcmDecoder(PcmFormat(options.encoding, options.sample_rate))
        self.options = options
        self._transcriber.configure(options)

    async def push(self, chunk: bytes) -> None:
        """Returns once the chunk is taken in, which holds back a sender who is far ahead of the engine."""
        for offset in range(0, len(chunk), _SLICE_BYTES):
            if offset:
                await asyncio.sleep(0)
            await self._push(self._pcm.push(chunk[offset : offset + _SLICE_BYTES]))

    async def push_samples(self, samples: np.ndarray) -> None:
        for offset in range(0, len(samples), SAMPLE_RATE):
            await asyncio.sleep(0)
            await self._push(samples[offset : offset + SAMPLE_RATE].copy())  # a view would pin the whole file

    def close_utterance(self, *, final: bool = False) -> None:
        if final:
            self._hear(self._voice.push(self._counted(self._pcm.flush())))
        self._hear(self._voice.flush(pad=final))
        self._transcriber.close_utterance()
        self._advance()

    async def finish(self) -> None:
        self.close_utterance(final=True)
        await self.caught_up()

    async def caught_up(self) -> None:
        await self._until(lambda: not self._decoding)

    async def good_place_to_stop(self) -> None:
        """Waits a little for the speaker to pause, unless a checkpoint makes every place a good one."""
        with suppress(TimeoutError):
            async with asyncio.timeout(0 if self.options.resumable else _PAUSE_WAIT_SECONDS):
                await self._until(lambda: self._transcriber.in_pause or self._is_stalled())

    async def hand_over(self, reason: str, within_seconds: float) -> SpeechError:
        """Commits what it can, and makes the error that tells the caller where to carry on."""
        flushed = False
        with suppress(TimeoutError):
            async with asyncio.timeout(within_seconds):
                # A resumable stream keeps its utterance open, since closing it inside a word would garble that word.
                await (self.caught_up() if self.options.resumable else self.finish())
                flushed = not self.options.resumable
        self._stop_decoding()
        checkpoint = self.checkpoint
        position = self._end_seconds if flushed else checkpoint["seconds"]
        details = {"checkpoint": checkpoint} if self.options.resumable else {}
        message = f"{reason} Open a new stream, and send the audio from {position} s on."
        return SpeechError("going_away", message, committed_seconds=position, **details)

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    async def has_events(self) -> None:
        await self._until(lambda: self._events)

    def tick(self) -> None:
        """Decodes the last words of a sender who stopped without sending silence."""
        if self._is_stalled() and not self._error:
            self._hear(self._voice.flush())
            self._transcriber.stall()
            self._advance()

    def fail(self, error: SpeechError) -> None:
        """Stops the work, and raises `error` in whoever waits on this stream."""
        if not self._error:
            self._error = error
            self._stop_decoding()
            self._wake()

    @property
    def _end_seconds(self) -> float:
        return round(self._origin + self.audio_seconds, 3)

    def _is_stalled(self) -> bool:
        return time.monotonic() - self._last_audio > _STALL_SECONDS

    def _begin(self, options: Options) -> None:
        settings = self._engine.settings
        self.options = options
        self._pcm = PcmDecoder(PcmFormat(options.encoding, options.sample_rate))
        self._transcriber = Transcriber(
            self._engine.vocabulary,
            options,
            passes_per_second=settings.passes_per_second if self._live else None,
            confidence=settings.commit_confidence,
        )
        self._origin = seconds(self._transcriber.position)

    def _counted(self, samples: np.ndarray) -> np.ndarray:
        self._samples += len(samples)
        self._engine.metrics.add("AudioSeconds", len(samples) / SAMPLE_RATE)
        return samples

    async def _push(self, samples: np.ndarray) -> None:
        self._last_audio = time.monotonic()
        self._hear(self._voice.push(self._counted(samples)))
        self._advance()
        await self._until(lambda: self._transcriber.backlog <= MAX_BACKLOG)

    def _hear(self, block: Block | None) -> None:
        if block:
            self._transcriber.hear(block.samples, block.speech)

    def _advance(self) -> None:
        for event in self._transcriber.take_events():
            if "delta" in event:
                self._deltas.append(event["delta"])
            if "end" in event:  # the last frame is padded
                event["end"] = max(event["start"], min(event["end"], self._end_seconds))
            self._events.append(event)
        if not self._decoding and not self._error and self._transcriber.due:
            self._decoding = asyncio.create_task(self._decode())
        self._wake()

    def _priority(self) -> Priority:
        if not self._live or self._transcriber.backlog > _FAR_BEHIND:
            return Priority.BULK
        return Priority.CLOSING if self._transcriber.due in (Reason.CLOSING, Reason.PAUSE) else Priority.LIVE

    async def _decode(self) -> None:
        due_since = time.monotonic()
        try:
            async with self._engine.scheduler.turn(self._priority):
                live = self._priority() is not Priority.BULK
                if job := self._transcriber.next_decode():
                    plan, request = job
                    self._passes += 1
                    self._transcriber.accept(plan, await self._engine.decode(request))
        except Exception as error:
            if not isinstance(error, SpeechError):
                log.exception("A stream failed")
            self._engine.metrics.add("Errors")
            self._decoding = None
            self.fail(error if isinstance(error, SpeechError) else SpeechError("internal_error", "The stream failed."))
            return
        if live and job:
            self._engine.metrics.lag(time.monotonic() - due_since)
        self._decoding = None
        self._advance()

    def _stop_decoding(self) -> None:
        if self._decoding:
            self._decoding.cancel()
            self._decoding = None

    async def _until(self, condition: Callable[[], object]) -> None:
        while not self._error and not condition():
            watcher: tuple[Any, asyncio.Future[None]] = (condition, asyncio.get_running_loop().create_future())
            self._watchers.append(watcher)
            try:
                await watcher[1]
            finally:
                self._watchers.remove(watcher)
        if self._error:
            raise self._error

    def _wake(self) -> None:
        for condition, future in self._watchers:
            if not future.done() and (self._error or condition()):
                future.set_result(None)
