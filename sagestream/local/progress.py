"""Tells the user what the rehearsal is doing, on stderr."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def step(text: str) -> Iterator[None]:
    """Announces a long step. On a terminal a clock runs until it ends."""
    console.print(f"==> {text}", style="bold")
    began = time.monotonic()
    columns = TextColumn("   "), SpinnerColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        progress.add_task(text, total=None)
        yield
    console.print(f"    done in {time.monotonic() - began:.0f} s", style="dim")
