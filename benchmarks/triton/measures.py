"""The three measurements. Each prints its table, and returns the figures that have a target."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import click
import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.triton.perf_analyzer import PerfAnalyzer, Request, Run

LEVELS = (1, 2, 4, 8, 16)
SIMILARITY, VLM = "structbert_ensemble", "llama_3_2v_11b_cot_ensemble"
QUESTION = "Describe this photo in great detail."
_PERCENTILES = (50, 90, 99)

Pairs = Sequence[Request]


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    target: str
    met: bool


class Bench:
    def __init__(self, analyzer: PerfAnalyzer, front_url: str, triton_url: str) -> None:
        self._analyzer, self._front, self._triton = analyzer, front_url, triton_url
        self._http = httpx.Client(timeout=600, trust_env=False)

    def similarity(self, pairs: Pairs) -> list[Figure]:
        _header("Concurrency", "Pairs/s", "p50 ms", "p90 ms", "p99 ms", "Mean batch", "Pairs/s direct", "Front/direct")
        self._analyzer.run(self._front, SIMILARITY, pairs[:16], 16)
        first, second = pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]
        ratios = []
        for level in LEVELS:
            # Direct, front, front, direct: a drift in the machine's speed favours neither.
            direct = self._analyzer.run(self._triton, SIMILARITY, first, level)
            batches = self._batches("structbert_onnx")
            front = self._analyzer.run(self._front, SIMILARITY, first, level)
            front += self._analyzer.run(self._front, SIMILARITY, second, level)
            mean_batch = len(front.latencies) / (self._batches("structbert_onnx") - batches)
            direct += self._analyzer.run(self._triton, SIMILARITY, second, level)
            ratios.append(front.throughput / direct.throughput)
            rates = f"{front.throughput:.1f}", f"{direct.throughput:.1f}"
            _row(level, rates[0], *_latencies(front, "ms"), f"{mean_batch:.1f}", rates[1], f"{ratios[-1]:.2f}")
        return [
            Figure("Mean similarity batch at concurrency 16", mean_batch, "6 or more", mean_batch >= 6),
            Figure("Front against direct, at the worst concurrency", min(ratios), "0.9 or more", min(ratios) >= 0.9),
        ]

    def interference(self, pairs: Pairs, photos: Sequence[str]) -> list[Figure]:
        _header("Similarity, one at a time", "p50 ms", "p90 ms", "p99 ms", "VLM tokens meanwhile")
        self._settle(photos[0])
        idle = self._analyzer.run(self._front, SIMILARITY, pairs, 1)
        _row("VLM idle", *_latencies(idle, "ms"), 0)
        with self._generating(photos):
            before = self._tokens()
            busy = self._analyzer.run(self._front, SIMILARITY, pairs, 1)
            tokens = self._tokens() - before
        _row("VLM generating", *_latencies(busy, "ms"), tokens)
        ratio = max(busy.percentile(rank) / idle.percentile(rank) for rank in _PERCENTILES)
        name = "Similarity latency while the VLM generates, at the worst percentile"
        return [Figure(name, ratio, "under 3", ratio < 3 and tokens > 0)]

    def vlm(self, photos: Sequence[str], max_tokens: int, levels: Sequence[int] = LEVELS) -> list[Figure]:
        _header("Concurrency", "Answers", "Tokens/s", "p50 s", "p90 s", "p99 s", "Cut by the deadline")
        rates = {}
        for level in levels:
            chosen = itertools.islice(itertools.cycle(photos), max(level, len(photos)))
            requests: list[Request] = [
                {"IMAGE": photo, "QUESTION": QUESTION, "MAX_TOKENS": max_tokens} for photo in chosen
            ]
            before, stops = self._tokens(), self._counter("deadline_stops")
            run = self._analyzer.run(self._front, VLM, requests, level)
            rates[level] = (self._tokens() - before) / run.seconds
            stops = self._counter("deadline_stops") - stops
            _row(level, len(run.latencies), f"{rates[level]:.1f}", *_latencies(run, "s"), stops)
        ratio = rates[4] / rates[1]
        return [Figure("VLM tokens/s at concurrency 4, against 1", ratio, "1.5 or more", ratio >= 1.5)]

    def _settle(self, photo: str) -> None:
        """Once this is answered, no batch of callers who were cut off is still being read."""
        body = {"image": photo, "question": QUESTION, "max_tokens": 1, "stream": True}
        self._http.post(f"{self._front}/invocations", json=body).raise_for_status()

    @contextmanager
    def _generating(self, photos: Sequence[str]) -> Iterator[None]:
        """From the first token on, keeps one caller asking about each photo."""
        started, done = threading.Event(), threading.Event()

        def keep_asking(photo: str) -> None:
            try:
                while not done.is_set():
                    body = {"image": photo, "question": QUESTION, "stream": True}
                    with self._http.stream("POST", f"{self._front}/invocations", json=body) as reply:
                        for line in reply.raise_for_status().iter_lines():
                            if '"text": ""' not in line:
                                started.set()
                            if done.is_set():
                                return
            finally:
                started.set()

        with ThreadPoolExecutor(len(photos)) as pool:
            callers = pool.map(keep_asking, photos)
            try:
                started.wait()
                yield
            finally:
                done.set()
            list(callers)

    def _batches(self, model: str) -> int:
        return self._http.get(f"{self._triton}/v2/models/{model}/stats").json()["model_stats"][0]["execution_count"]

    def _tokens(self) -> int:
        return self._counter("generated_tokens")

    def _counter(self, name: str) -> int:
        families = text_string_to_metric_families(self._http.get(f"{self._front}/metrics").text)
        return next(round(each.samples[0].value) for each in families if each.name == f"sagestream_{name}")


def summarize(figures: Sequence[Figure]) -> None:
    _header("Measure", "Result", "Target", "Met")
    for figure in figures:
        _row(figure.name, f"{figure.value:.2f}", figure.target, "yes" if figure.met else "NO")


def _latencies(run: Run, unit: str) -> list[str]:
    seconds = [run.percentile(rank) for rank in _PERCENTILES]
    return [f"{each * 1000:.0f}" if unit == "ms" else f"{each:.1f}" for each in seconds]


def _header(*titles: str) -> None:
    click.echo()
    _row(*titles)
    _row(*["---"] * len(titles))


def _row(*cells: object) -> None:
    click.echo(f"| {' | '.join(map(str, cells))} |")
