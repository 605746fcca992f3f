"""`tunekit report`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tunekit.cli import console
from tunekit.core.errors import InputError


def report(
    studies: Annotated[
        list[str],
        Argument(metavar="STUDY...", help="Study files, or folders of them such as a workload's."),
    ],
    out: Annotated[str, Option(metavar="FILE.html", help="The page to write.")],
) -> None:
    """Show studies as one HTML file that opens offline."""
    from tunekit.report import page

    target = _path("--out", out)
    count = page.write([_path("STUDY", study) for study in studies], target)
    title = "report of 1 study" if count == 1 else f"report of {count} studies"
    console.show_facts(title, [("page", os.fsencode(target).decode(errors="replace"))])


def _path(name: str, text: str) -> Path:
    # An unset shell variable must not stand for the current folder.
    if not text:
        raise InputError(f"{name} is empty: expected a path")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib may raise)
