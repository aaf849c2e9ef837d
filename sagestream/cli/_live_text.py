"""Shows a transcript as it grows."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import click
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from sagestream.cli._options import note, printable, progress_bar, stdout_is_file
from sagestream.client.results import Delta, Partial, Reconnecting, Segment, SpeechEvent


class TerminalView:
    """Closed utterances scroll up. The open one is redrawn below them, with its tentative words dim."""

    def __init__(self, console: Console, total_seconds: float | None, copy: "PipeView | None") -> None:
        self._copy = copy
        self._progress = progress_bar()
        self._task = self._progress.add_task("Transcribing", total=total_seconds, visible=bool(total_seconds))
        self._committed = self._tentative = self._status = ""
        self.live = Live(
            console=console, get_renderable=self._render, transient=True, refresh_per_second=10, redirect_stdout=False
        )

    def show(self, event: SpeechEvent) -> None:
        self._status = ""
        match event:
            case Delta(text):
                self._committed += printable(text)
                self._tentative = self._tentative.removeprefix(text) if self._tentative.startswith(text) else ""
                if self._copy:
                    self._copy.show(event)
            case Partial(text):
                self._tentative = printable(text)
            case Segment(end=end):
                self._progress.update(self._task, completed=end)
                self._end_line()
            case Reconnecting(reason, attempt):
                self._status = f"{printable(reason)} Trying again ({attempt})."

    def finish(self) -> None:
        self._end_line()
        if self._copy:
            self._copy.finish()

    def _end_line(self) -> None:
        line, self._committed, self._tentative = self._committed.strip(), "", ""
        if line:
            self.live.console.print(Text(line), soft_wrap=True)

    def _render(self) -> Group:
        committed = self._committed.lstrip()
        words = Text.assemble(committed, (self._tentative if committed else self._tentative.lstrip(), "dim italic"))
        return Group(words, *([Text(self._status, "yellow")] if self._status else []), self._progress)


class PipeView:
    """Committed words only, so that a file or another program gets exactly the transcript."""

    def __init__(self, words: bool) -> None:
        self._words = words
        self._started = False

    def show(self, event: SpeechEvent) -> None:
        if isinstance(event, Reconnecting):
            note(f"{event.reason} Trying again ({event.attempt}).")
        elif isinstance(event, Delta) and self._words:
            text = printable(event.text if self._started else event.text.lstrip())
            self._started = self._started or bool(text)
            click.echo(text, nl=False)

    def finish(self) -> None:
        if self._started:
            click.echo()


@contextmanager
def live_text(*, words_on_stdout: bool, total_seconds: float | None) -> Iterator[TerminalView | PipeView]:
    """Standard output gets the words unless it is kept for subtitles or JSON."""
    console = Console(stderr=not (words_on_stdout and sys.stdout.isatty()))
    with ExitStack() as stack:
        view: TerminalView | PipeView
        # Words in a pipe may reach this terminal too, as through `tee`, where redrawing would garble them.
        redirected = words_on_stdout and console.stderr
        if console.is_terminal and not console.is_dumb_terminal and (not redirected or stdout_is_file()):
            view = TerminalView(console, total_seconds, PipeView(words=True) if redirected else None)
            stack.enter_context(view.live)
        else:
            view = PipeView(words_on_stdout)
        stack.callback(view.finish)
        yield view
