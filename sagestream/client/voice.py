"""The clients of the speech endpoint."""

import base64
import itertools
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, Literal

from sagestream.client import audio as sound
from sagestream.client.audio import AudioFile, AudioFormat, Encoding
from sagestream.client.base import Client
from sagestream.client.endpoint import EndpointLike
from sagestream.client.live import LiveStream, make_segment, make_transcript
from sagestream.client.results import Done, SpeechEvent, Transcript
from sagestream.client.retry import RetryPolicy
from sagestream.client.runtime import Json, unexpected_reply
from sagestream.client.threads import as_blocking, in_thread
from sagestream.client.transports import TransportName, Transports

if TYPE_CHECKING:
    import boto3

# Well inside one call's 6 MiB and 60 s. Anything longer is streamed, which has neither limit and can resume.
_ONE_CALL_SECONDS = 60


class _Voice(Client):
    _kind = "voice"

    def __init__(
        self,
        endpoint: EndpointLike = None,
        *,
        transport: TransportName = "auto",
        region: str | None = None,
        profile: str | None = None,
        session: "boto3.Session | None" = None,
        retry: RetryPolicy | None = None,
    ) -> None:
        """`endpoint` is a SageMaker endpoint's name, or the path of `sagestream local`'s ready file."""
        super().__init__(endpoint, region=region, profile=profile, session=session, retry=retry)
        self._transports = Transports(self._runtime, transport)

    @property
    def transport(self) -> Literal["bidirectional", "session"]:
        """The transport that live streams use."""
        return self._transports.current

    async def _stream(
        self, audio: Any, settings: Json, declared: AudioFormat, realtime: bool
    ) -> AsyncGenerator[SpeechEvent, None]:
        if sound.is_file(audio):
            audio, declared = sound.decode(audio), AudioFormat()
        async with aclosing(sound.as_bytes(audio)) as rest:
            audio_format, first = await sound.read_start(rest, declared)

            async def whole() -> AsyncGenerator[bytes, None]:
                yield first
                async for chunk in rest:
                    yield chunk

            stream = LiveStream(self._transports.connect, settings, audio_format, self._runtime.retry)
            async with aclosing(stream.run(sound.paced(whole(), audio_format) if realtime else whole())) as events:
                async for event in events:
                    yield event

    async def _transcribe(self, file: AudioFile, settings: Json) -> AsyncGenerator[Transcript, None]:
        chunks = sound.decode(file)
        start, is_all = await in_thread(lambda: sound.take(chunks, AudioFormat().bytes_in(_ONE_CALL_SECONDS)))
        if is_all:
            yield await in_thread(lambda: self._transcribe_in_one_call(start, settings))
            return
        async with aclosing(self._stream(itertools.chain([start], chunks), settings, AudioFormat(), False)) as events:
            async for event in events:
                if isinstance(event, Done):
                    yield event.transcript

    def _transcribe_in_one_call(self, pcm: bytes, settings: Json) -> Transcript:
        reply = self._runtime.call({"audio": base64.b64encode(sound.as_wav(pcm)).decode(), **settings})
        try:
            segments = map(make_segment, reply["segments"])
            return make_transcript(reply["text"], segments, AudioFormat().seconds_in(len(pcm)))
        except (KeyError, TypeError):
            raise unexpected_reply(self.endpoint.name, reply) from None


class VoiceClient(_Voice):
    def stream(
        self,
        audio: AudioFile | Iterable[bytes],
        *,
        language: str | None = None,
        prompt: str | None = None,
        sample_rate: int = 16_000,
        encoding: Encoding = "pcm16",
        realtime: bool = False,
    ) -> Generator[SpeechEvent, None, None]:
        """Transcribes a file, or chunks of raw mono audio as they come, and yields events until `Done`.

        `sample_rate` and `encoding` describe chunks. `realtime` sends no faster than the audio plays.
        """
        declared = AudioFormat(sample_rate, encoding)
        return as_blocking(self._stream(audio, _settings(language, prompt), declared, realtime))

    def transcribe(self, file: AudioFile, *, language: str | None = None, prompt: str | None = None) -> Transcript:
        """Transcribes a file of any length."""
        [transcript] = as_blocking(self._transcribe(file, _settings(language, prompt)))
        return transcript


class AsyncVoiceClient(_Voice):
    def stream(
        self,
        audio: AudioFile | Iterable[bytes] | AsyncIterable[bytes],
        *,
        language: str | None = None,
        prompt: str | None = None,
        sample_rate: int = 16_000,
        encoding: Encoding = "pcm16",
        realtime: bool = False,
    ) -> AsyncGenerator[SpeechEvent, None]:
        """As `VoiceClient.stream`. To leave early, call `aclose()` or use `contextlib.aclosing`."""
        return self._stream(audio, _settings(language, prompt), AudioFormat(sample_rate, encoding), realtime)

    async def transcribe(
        self, file: AudioFile, *, language: str | None = None, prompt: str | None = None
    ) -> Transcript:
        """Transcribes a file of any length."""
        [transcript] = [transcript async for transcript in self._transcribe(file, _settings(language, prompt))]
        return transcript


def _settings(language: str | None, prompt: str | None) -> Json:
    return {key: value for key, value in (("language", language), ("prompt", prompt)) if value}
