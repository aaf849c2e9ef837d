"""sagestream on vLLM against WhisperLiveKit: one long stream, one model, one after the other."""

import pickle
import subprocess
from pathlib import Path

import click
from matplotlib.figure import Figure

from benchmarks.voice import peer
from benchmarks.voice.corpus import Corpus, Score
from benchmarks.voice.on_vllm import Job, Outcome
from sagestream.local.voice import stage_whisper
from speech_server.settings import Settings

_ROOT = Path(__file__).parents[2]
_DEFAULT = Settings()


def run_on_vllm(job: Job, out: Path) -> Outcome:
    exchange = out.resolve() / "exchange.pickle"
    exchange.write_bytes(pickle.dumps(job))
    command = [str(_ROOT / ".venvs/vllm/bin/python"), "-m", "benchmarks.voice.on_vllm", str(exchange)]
    with (out / "vllm.log").open("w") as log:
        if subprocess.run(command, cwd=_ROOT, stdout=log, stderr=log).returncode:
            raise click.ClickException(f"The run on vLLM failed. See {log.name}.")
    return Outcome(**pickle.loads(exchange.read_bytes()))


def draw(scores: dict[str, Score], clip_by_clip: float, path: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for (name, score), marker in zip(scores.items(), "osD^v<>P*" * len(scores), strict=False):
        axes.scatter(score.median_lag, 100 * score.wer, s=60, marker=marker, label=name)
    axes.axhline(100 * clip_by_clip, color="grey", linestyle="--", label="clip by clip, not streamed")
    axes.set(xlabel="Median word lag (s)", ylabel="Word error rate (%)", xlim=(0, None))
    axes.set_ylim(0, 130 * max(clip_by_clip, *(score.wer for score in scores.values())))
    axes.legend(loc="lower right", fontsize=8)
    figure.savefig(path, dpi=110)


@click.command(help=__doc__)
@click.argument("manifest", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--model", default="openai/whisper-tiny", show_default=True)
@click.option(
    "--setting",
    "chosen",
    type=(float, float),
    multiple=True,
    default=[(_DEFAULT.passes_per_second, _DEFAULT.commit_confidence), (_DEFAULT.passes_per_second, 0.3), (0.7, 0.75)],
    metavar="PASSES CONFIDENCE",
    help="PASSES_PER_SECOND and COMMIT_CONFIDENCE. Repeat it for more runs.",
)
@click.option("--gap", default=1.0, show_default=True, help="Seconds of silence between clips.")
@click.option("--speed", default=1.0, help="Below 1, all contenders hear the audio slower. Lags stay in audio seconds.")
@click.option(
    "--virtual-latency",
    type=float,
    help="For a model too slow for this machine: the audio waits, and each decode counts as this many seconds. "
    "WhisperLiveKit is left out.",
)
@click.option("--out", type=click.Path(path_type=Path), default="build/voice-benchmark", show_default=True)
def main(
    manifest: Path,
    model: str,
    chosen: list[tuple[float, float]],
    gap: float,
    speed: float,
    virtual_latency: float | None,
    out: Path,
) -> None:
    out.mkdir(parents=True, exist_ok=True)
    model_dir = stage_whisper(model)
    corpus = Corpus(manifest, model_dir, gap)
    settings = [Settings(model_dir=model_dir, passes_per_second=p, commit_confidence=c) for p, c in chosen]
    click.echo(f"{len(corpus.clips)} clips, {corpus.seconds:.0f} s a run, {model}", err=True)
    outcome = run_on_vllm(Job(corpus.clips, corpus.audio, settings, speed, virtual_latency), out)
    scores, passes = {}, {}
    for (rate, confidence), (timeline, count) in zip(chosen, outcome.streams, strict=True):
        name = f"sagestream, {rate:g} passes/s, confidence {confidence:g}"
        scores[name], passes[name] = corpus.score(timeline), f"{count / corpus.seconds:.2f}"
    if virtual_latency is None:
        scores[peer.NAME] = corpus.score(peer.measure(peer.install(model_dir), corpus.audio, speed, out))

    clip_by_clip = corpus.wer(outcome.clip_by_clip)
    click.echo("| | WER | Median lag | 90th percentile | Passes per audio second |\n|---|---|---|---|---|")
    click.echo(f"| Clip by clip, not streamed | {clip_by_clip:.1%} | | | |")
    for name, score in scores.items():
        lags = f"{score.median_lag:.2f} s | {score.p90_lag:.2f} s"
        click.echo(f"| {name} | {score.wer:.1%} | {lags} | {passes.get(name, '')} |")
    for name, figures in outcome.features.items():
        click.echo(f"{name}: " + "; ".join(f"{value:.1f} {unit}" for unit, value in figures.items()))
    draw(scores, clip_by_clip, out / "lag-against-wer.png")


if __name__ == "__main__":
    main()
