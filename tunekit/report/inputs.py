"""Which files a report reads, and whether it may write where it is told."""

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tunekit.core.errors import InputError
from tunekit.store import files
from tunekit.store.study import SCHEMA_VERSION, Study, decode

MAX_STUDIES = 1000
_ENDINGS = (".json", ".json.gz")


class Input(NamedTuple):
    path: Path
    # What the page calls it: no more of the path than tells the inputs apart.
    name: str
    # False if it was only found in a folder.
    named: bool


def find(paths: Iterable[Path]) -> list[Input]:
    """Each file once, in the order given. Nothing is read yet."""
    found: dict[str, tuple[Path, bool]] = {}
    for path in paths:
        folder = os.path.isdir(path)  # noqa: PTH112 (pathlib may raise)
        for file in _list(path) if folder else [path]:
            found.setdefault(os.path.realpath(file), (file, not folder))
        if len(found) > MAX_STUDIES:
            raise InputError(
                f"more than {MAX_STUDIES} studies, which is the limit for one report; "
                "name fewer files or folders"
            )
    whole = [os.path.abspath(path) for path, _ in found.values()]  # noqa: PTH100 (keeps links)
    root = os.path.commonpath([Path(path).parent for path in whole])
    names = [os.fsencode(os.path.relpath(path, root)).decode(errors="replace") for path in whole]
    rows = zip(found.values(), names, strict=True)
    return [Input(path, name, named) for (path, named), name in rows]


def _list(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            names = (entry.name for entry in entries if _may_be_study(entry))
            listed = sorted(itertools.islice(names, MAX_STUDIES + 1))
    except OSError as error:
        raise InputError(f"{folder}: cannot be read: {error.strerror}") from None
    if not listed:
        raise InputError(
            f"{folder}: holds no *.json or *.json.gz file (folders inside it are not searched)"
        )
    return [folder / name for name in listed]


def _may_be_study(entry: os.DirEntry[str]) -> bool:
    return entry.name.lower().endswith(_ENDINGS) and entry.name[0] != "." and entry.is_file()


def check_output(out: Path, inputs: Sequence[Input]) -> None:
    if os.path.realpath(out) in {os.path.realpath(found.path) for found in inputs}:
        raise InputError(f"{out}: is one of the studies, and a report never overwrites one")
    if out.name.lower().endswith(_ENDINGS):
        raise InputError(f"{out}: a report is HTML; give --out a name such as report.html")
    files.prepare(out)


def read(inputs: Sequence[Input]) -> Iterator[tuple[Input, Study]]:
    """One at a time, so that a workload's trials are never all in memory."""
    skipped = 0
    for found in inputs:
        document = files.read_json(found.path)
        if found.named or (isinstance(document, dict) and "schema_version" in document):
            yield found, decode(found.path, document, Study, SCHEMA_VERSION, "study")
        else:
            # A workload's own file often lies beside its studies.
            warnings.warn(f"{found.path} is not a study, and is left out", stacklevel=2)
            skipped += 1
    if skipped == len(inputs):
        raise InputError(f"{inputs[0].path.parent}: holds no study")
