"""Results go to stdout; progress, notes and errors to stderr. No text is read as markup."""

import sys
from collections.abc import Iterable, Sequence

import msgspec
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        # A pipe has no width, and wrapping would cut configs and paths in two.
        console.width = 1000
    return console


def note(text: str) -> None:
    _console(stderr=True).print(text, soft_wrap=True)


def show_json(document: object) -> None:
    sys.stdout.write(msgspec.json.format(msgspec.json.encode(document)).decode() + "\n")


def show_facts(title: str, facts: Iterable[tuple[str, str]]) -> None:
    """A title and labelled lines. Long ones are left to the terminal, so they copy whole."""
    console = _console()
    console.print(title, style="bold", soft_wrap=True)
    for label, text in facts:
        console.print(f"  {label:<11}", style="cyan", end="")
        console.print(text, soft_wrap=True)


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = _console()
    console.print(title, style="bold")
    console.print(table)


def progress() -> Progress:
    console = _console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=False,
    )
