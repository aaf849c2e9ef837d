"""Runs the policy on virtual time: on real audio and Whisper, or on a script that is written into the audio."""

import random

import numpy as np

from speech_server.audio import FRAME_SAMPLES, FRAME_SECONDS, frames
from speech_server.audio.vad import Block, VoiceDetector
from speech_server.options import Options
from speech_server.policy.transcriber import Transcriber
from speech_server.recognizers.base import Hypothesis
from speech_server.settings import Settings

DEFAULTS = Settings()


class Playback:
    def __init__(self, vocabulary, decode, *, live=True, latency=0.3, **options):
        self.transcriber = Transcriber(
            vocabulary,
            Options(**options),
            passes_per_second=DEFAULTS.passes_per_second if live else None,
            confidence=DEFAULTS.commit_confidence,
        )
        self._decode, self._latency, self._running = decode, frames(latency), None
        self.events, self.requests = [], []

    @property
    def text(self):
        return "".join(event.get("delta", "") for event in self.events)

    @property
    def segments(self):
        return [event for event in self.events if event["type"] == "transcription.segment"]

    def hear(self, blocks):
        for block in blocks:
            self.transcriber.hear(block.samples, block.speech)
            self._work(wait=False)
        return self

    def finish(self):
        self.transcriber.close_utterance()
        self._work(wait=True)
        return self

    def _work(self, wait):
        transcriber = self.transcriber
        for _ in range(10_000):
            clock = transcriber.position * FRAME_SECONDS
            self.events += [event | {"clock": clock} for event in transcriber.take_events()]
            if not self._running and transcriber.due:
                self._running = (transcriber.position + self._latency, *transcriber.next_decode())
            if not self._running or (not wait and transcriber.position < self._running[0]):
                return
            (_, plan, request), self._running = self._running, None
            self.requests.append(request)
            transcriber.accept(plan, self._decode(request))
        raise AssertionError("the policy decodes without end")


def blocks_of(audio):
    detector = VoiceDetector()
    blocks = [detector.push(audio[offset : offset + 1600]) for offset in range(0, len(audio), 1600)]
    return [block for block in (*blocks, detector.flush(pad=True)) if block]


def english_words(count):
    return [f" {a}{b}{c}" for a in "bdfgklmnprstvz" for b in ("a", "el", "in", "or", "us") for c in _ENDINGS][:count]


def chinese_words(count):
    """Rare signs, which Whisper spells in two or three tokens, and which have one form in both scripts."""
    from speech_server.policy.script import comparable

    signs = map(chr, range(0x5C70, 0x9000))
    return [sign for sign, _ in zip((s for s in signs if comparable(s) == s), range(count), strict=False)]


_ENDINGS = [a + b for a in "bdfgklmnprstvz" for b in ("a", "et", "o", "ing", "y", "um")]


class Script:
    """Distinct words with their times. Each frame says which word it belongs to, so `decode` can hear them."""

    def __init__(self, vocabulary, words, seed, pauses=(0,), word_seconds=(0.2, 0.5)):
        self._vocabulary, self._random = vocabulary, random.Random(seed)
        self.words, self.text, self.ends = words, "".join(words).strip(), []
        self._lengths = [frames(self._random.uniform(*word_seconds)) for _ in words]
        owners = [0] * frames(0.5)
        for number, length in enumerate(self._lengths, 1):
            owners += [number] * length
            self.ends.append(len(owners) * FRAME_SECONDS)
            owners += [0] * frames(self._random.choice(pauses))
        self._owners = np.array(owners)
        self.seconds = len(owners) * FRAME_SECONDS

    def blocks(self, start=0.0, end=None):
        owners = self._owners[frames(start) : None if end is None else frames(end)]
        for offset in range(0, len(owners), 3):
            part = owners[offset : offset + 3]
            samples = np.zeros((len(part), FRAME_SAMPLES), np.float32)
            samples[:, 0], samples[:, 1] = part > 0, part / 10_000
            yield Block(samples, (part > 0).astype(float).tolist())

    def decode(self, request):
        """Like Whisper, it garbles a word that is cut off, and doubts some others."""
        vocabulary, rows = self._vocabulary, request.audio.reshape(-1, FRAME_SAMPLES)
        assert len(request.audio) <= 30 * 16000
        assert len(vocabulary.decoder_input("en", request.prompt, request.prefix)) + request.max_tokens <= 448
        rows = rows[rows[:, 0] > 0]
        indexes, counts = np.unique(np.rint(rows[:, 1] / rows[:, 0] * 10_000).astype(int) - 1, return_counts=True)
        forced = b"".join(map(vocabulary.bytes_of, request.prefix)).decode()
        after = max((i for i in indexes if forced.endswith(self.words[i].strip())), default=-1)
        tokens, logprobs = [], []
        for index, count in zip(indexes, counts, strict=True):
            cut = count < self._lengths[index] / 2
            if index > after and not (cut and index == indexes[0]):
                spelling = vocabulary.encode(f" cut{count}" if cut else self.words[index])
                tokens += spelling
                logprobs += [(-2.0 if cut or self._random.random() < 0.3 else -0.01) / len(spelling)] * len(spelling)
        limit = request.max_tokens
        return Hypothesis(tokens[:limit], logprobs[:limit], len(tokens) < limit)
