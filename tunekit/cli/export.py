"""`tunekit export`."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tunekit.cli import console
from tunekit.cli.options import user_path
from tunekit.core.errors import InputError, choose
from tunekit.export import configs, results, table
from tunekit.store.files import write_atomically
from tunekit.store.study import load

_FORMATS = {"t4": results.render, "csv": table.render, "triton": configs.render}


def export(
    study: Annotated[str, Argument(metavar="STUDY", help="A study, gzipped or not.")],
    format_: Annotated[
        str | None,
        Option("--format", metavar="NAME", help=f"Required. One of: {', '.join(_FORMATS)}."),
    ] = None,
    out: Annotated[
        str | None,
        Option(metavar="FILE", help="Where to write; a .gz name is gzipped. Default: stdout."),
    ] = None,
) -> None:
    """Write a study as T4 results, as CSV, or as a list of triton.Config."""
    if format_ is None:
        raise InputError(f"--format is missing. Choose from: {', '.join(_FORMATS)}.")
    render = _FORMATS[choose("format", format_, _FORMATS)]
    path = user_path("STUDY", study)
    loaded = load(path)
    try:
        content = render(loaded).encode()
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if out is None:
        _print(content)
        return
    target = user_path("--out", out)
    if _same_file(target, path):
        raise InputError(f"{target}: cannot be written: it is the study that is being exported")
    write_atomically(target, content)
    console.note(f"Wrote {target} from a {loaded.source} study")


def _same_file(target: Path, study: Path) -> bool:
    try:
        # Resolved as the write does it, which also passes through a folder that is not there.
        return study.samefile(os.path.realpath(target))
    except OSError:
        return False


def _print(content: bytes) -> None:
    if sys.stdout is None:
        raise InputError("stdout: cannot be written: it is closed")
    try:
        # A stream of its own leaves Python nothing to fail on again at exit.
        with os.fdopen(sys.stdout.fileno(), "wb", closefd=False) as stream:
            stream.write(content)
    except OSError as error:
        raise InputError(f"stdout: cannot be written: {error.strerror}") from None
