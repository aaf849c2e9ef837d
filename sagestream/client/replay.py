"""Holds the audio that the server has not committed yet, so that a new connection can be given it again."""

import asyncio
from collections.abc import Callable

from sagestream.client.audio import AudioFormat

REPLAY_SECONDS = 120
"""The server commits at least every 30 s of audio. The rest lets a live source run on during an outage."""


class ReplayBuffer:
    """One writer and one reader. Positions are bytes from the start of the stream."""

    def __init__(self, audio_format: AudioFormat, limit_seconds: float = REPLAY_SECONDS) -> None:
        self.format = audio_format
        self.ended = False
        self._limit = audio_format.bytes_in(limit_seconds)
        self._audio = bytearray()
        self._start = 0
        self._cursor = 0
        self._changed = asyncio.Event()

    @property
    def written(self) -> int:
        return self._start + len(self._audio)

    @property
    def sent(self) -> int:
        return self._cursor

    @property
    def drained(self) -> bool:
        return self.ended and self._cursor == self.written

    @property
    def full(self) -> bool:
        return len(self._audio) >= self._limit

    async def write(self, chunk: bytes) -> None:
        """Waits while the buffer is full, which holds the source back."""
        rest = memoryview(chunk)
        while rest:
            await self._until(lambda: not self.full)
            room = self._limit - len(self._audio)
            self._audio += rest[:room]
            rest = rest[room:]
            self._changed.set()

    def end(self) -> None:
        self.ended = True
        self._changed.set()

    async def read(self, at_most_seconds: float) -> bytes:
        """Waits for audio that this connection has not had. Empty at the end of the stream."""
        await self.wait_beyond(self._cursor)
        offset = self._cursor - self._start
        chunk = bytes(self._audio[offset : offset + self.format.bytes_in(at_most_seconds)])
        self._cursor += len(chunk)
        return chunk

    async def wait_beyond(self, position: int) -> None:
        await self._until(lambda: self.ended or self.written > position)

    def release(self, seconds: float) -> None:
        """Forgets the audio before a checkpoint."""
        position = min(self.format.bytes_in(seconds), self._cursor)
        if position > self._start:
            del self._audio[: position - self._start]
            self._start = position
            self._changed.set()

    def rewind(self) -> None:
        self._cursor = self._start

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()
