import base64
import io
import itertools
import json
import os
import socket
import tempfile
from pathlib import Path

import click
import skimage.data
from PIL import Image

from benchmarks.triton.measures import LEVELS, Bench, summarize
from benchmarks.triton.perf_analyzer import PerfAnalyzer
from sagestream.bench.inputs import load_pairs
from sagestream.client import SagestreamError
from sagestream.local.launch import Options, RehearsalError
from sagestream.local.rehearsal import rehearse
from sagestream.local.stopping import stop_on_signals

_PHOTOS = ("astronaut", "chelsea", "coffee", "rocket")


@click.command()
@click.argument("pairs_file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--pairs", "count", type=click.IntRange(min=32), default=128, show_default=True, help="For each run.")
@click.option("--max-tokens", type=click.IntRange(min=1), default=64, show_default=True, help="For each answer.")
@click.option("--pixels", type=click.Choice([256, 512]), default=256, show_default=True, help="The VLM's input size.")
@click.option("--vlm-only", is_flag=True, help="Measure only the VLM, at concurrency 1 and 4.")
def main(pairs_file: Path, count: int, max_tokens: int, pixels: int, vlm_only: bool) -> None:
    """Start the Triton rehearsal and measure it with NVIDIA's perf_analyzer. Exits with 1 if a target is missed.

    PAIRS_FILE is a CSV or TSV with the columns text_a and text_b. The photos are scikit-image's.
    """
    stop_on_signals()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        os.environ["TRITON_HTTP_PORT"] = triton_port = str(probe.getsockname()[1])  # The container inherits it.
    size = {"longest_edge": pixels}
    # At its usual 512 pixels, a CPU spends longer on SmolVLM's picture than on its answer, and that part gains nothing
    # from a batch. It has one token for each square of 64 pixels.
    processor = {
        "do_image_splitting": False,
        "size": size,
        "max_image_size": size,
        "image_seq_len": (pixels // 64) ** 2,
    }
    os.environ["VLM_PROCESSOR_OPTIONS"] = json.dumps(processor)
    # The default queue would turn the ninth question away.
    context = {"triton.vlm.max_queue": max(LEVELS)}
    try:
        loaded = itertools.cycle(load_pairs(pairs_file, None, None, click.echo))
        pairs = [{"TEXT_A": pair.text_a, "TEXT_B": pair.text_b} for pair in itertools.islice(loaded, count)]
        photos = [_photo(name) for name in _PHOTOS]
        with tempfile.TemporaryDirectory() as folder:
            analyzer = PerfAnalyzer(Path(folder))
            with rehearse("triton", Options(), context, Path(folder, "ready.json")) as rehearsal:
                bench = Bench(analyzer, rehearsal.container.url, f"http://127.0.0.1:{triton_port}")
                if vlm_only:
                    figures = bench.vlm(photos, max_tokens, levels=(1, 4))
                else:
                    figures = bench.similarity(pairs) + bench.vlm(photos, max_tokens)
                    figures += bench.interference(pairs, photos)
    except (RehearsalError, SagestreamError) as error:
        raise click.ClickException(str(error)) from None
    summarize(figures)
    raise SystemExit(not all(figure.met for figure in figures))


def _photo(name: str) -> str:
    file = io.BytesIO()
    Image.fromarray(getattr(skimage.data, name)()).save(file, "JPEG", quality=90)
    return base64.b64encode(file.getvalue()).decode()


if __name__ == "__main__":
    main()
