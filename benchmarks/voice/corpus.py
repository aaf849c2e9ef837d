"""Joins a manifest's English clips into one long stream, and scores a transcript of it."""

import csv
import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jiwer
import numpy as np
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from speech_server.audio import SAMPLE_RATE
from speech_server.audio.files import decode_file


@dataclass(frozen=True)
class Score:
    wer: float
    median_lag: float
    p90_lag: float


class Corpus:
    def __init__(self, manifest: Path, model_dir: Path, gap_seconds: float = 1.0) -> None:
        with manifest.open(encoding="utf-8-sig", newline="") as lines:
            rows = [r for r in csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE) if r["language"] == "en"]
        self._normalize = EnglishTextNormalizer(json.loads((model_dir / "normalizer.json").read_text(encoding="utf-8")))
        self.clips = [decode_file((manifest.parent / row["file"]).read_bytes()) for row in rows]
        gap = np.zeros(round(gap_seconds * SAMPLE_RATE), np.float32)
        self.audio = np.concatenate([part for clip in self.clips for part in (clip, gap)])
        self.seconds = len(self.audio) / SAMPLE_RATE
        self._words: list[str] = []
        self._spoken_at: list[float] = []
        start = 0.0
        for row, clip in zip(rows, self.clips, strict=True):
            words, length = self._normalize(row["reference"]).split(), len(clip) / SAMPLE_RATE
            self._words += words
            self._spoken_at += [start + length * (n + 0.5) / len(words) for n in range(len(words))]
            start += length + gap_seconds

    def wer(self, text: str) -> float:
        return jiwer.wer(" ".join(self._words), self._normalize(text))

    def score(self, transcripts: Sequence[tuple[float, str]]) -> Score:
        """`transcripts` holds the whole committed text, each time it grew, and the stream's clock at that time."""
        committed_at: list[float] = []
        for clock, text in transcripts:
            committed_at += [clock] * (len(self._normalize(text).split()) - len(committed_at))
        result = jiwer.process_words(" ".join(self._words), self._normalize(transcripts[-1][1]))
        lags = [
            committed_at[run.hyp_start_idx + n] - self._spoken_at[run.ref_start_idx + n]
            for run in result.alignments[0]
            if run.type == "equal"
            for n in range(run.ref_end_idx - run.ref_start_idx)
        ]
        return Score(result.wer, statistics.median(lags), statistics.quantiles(lags, n=10)[-1])
