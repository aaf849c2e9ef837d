"""What comes before and after the cross-encoder: pairs to tokens, and logits to a score and a verdict."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

MAX_TOKENS = 512
"""BERT's position limit, and the width of the graph's inputs."""

_BANDS = ((0.8, "equivalent"), (0.6, "similar"), (0.4, "related"))


def verdict(score: float) -> str:
    return next((name for floor, name in _BANDS if score > floor), "different")


@dataclass(frozen=True)
class Scoring:
    """scoring.json, which the conversion writes beside the graph."""

    labels: int
    similar_index: int
    pad_token_id: int

    @classmethod
    def load(cls, folder: Path) -> "Scoring":
        return cls(**json.loads((folder / "scoring.json").read_text(encoding="utf-8")))

    def probability(self, logits: np.ndarray) -> np.ndarray:
        """Of "similar", for each row. A single logit is the log-odds of it."""
        wide = logits.astype(np.float64)
        if self.labels == 1:
            wide = np.hstack([wide, np.zeros_like(wide)])
        return np.exp(wide[:, self.similar_index] - np.logaddexp.reduce(wide, axis=1)).astype(np.float32)


class PairTokenizer:
    def __init__(self, folder: Path) -> None:
        self._pad_token_id = Scoring.load(folder).pad_token_id
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        # The library's truncation also builds every combination of the overflowing pieces: thousands, for a long pair.
        self._tokenizer.no_truncation()
        # A caller's "[SEP]" is text.
        self._tokenizer.encode_special_tokens = True

    def encode(self, pairs: Sequence[tuple[str, str]]) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The graph's inputs, and for each pair whether it was cut."""
        ids = np.full((len(pairs), MAX_TOKENS), self._pad_token_id, dtype=np.int64)
        types, mask = np.zeros_like(ids), np.zeros_like(ids)
        truncated = np.zeros(len(pairs), dtype=bool)
        for row, pair in enumerate(pairs):
            encoding = self._tokenizer.encode(*pair)
            kept = _positions_that_fit(encoding.sequence_ids)
            ids[row, : len(kept)] = np.take(encoding.ids, kept)
            types[row, : len(kept)] = np.take(encoding.type_ids, kept)
            mask[row, : len(kept)] = 1
            truncated[row] = len(kept) < len(encoding)
        return {"input_ids": ids, "token_type_ids": types, "attention_mask": mask}, truncated


def _positions_that_fit(owners: list[int | None]) -> list[int]:
    """Cuts the end off the longer text first. `owners` says which text each token is from; None is a separator."""
    room = MAX_TOKENS - owners.count(None)
    first = min(owners.count(0), max(room // 2, room - owners.count(1)))
    left = {None: len(owners), 0: first, 1: room - first}
    kept = []
    for position, owner in enumerate(owners):
        if left[owner]:
            left[owner] -= 1
            kept.append(position)
    return kept
