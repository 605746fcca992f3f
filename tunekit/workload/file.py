"""Reading and writing a workload file, in JSON or CSV."""

import itertools
import json
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from tunekit.core.errors import InputError, quote
from tunekit.store import files
from tunekit.workload import listing, table
from tunekit.workload.entry import MAX_CALLS, Entry, Row, column, columns, is_note, parse

__all__ = ["MAX_BYTES", "MAX_CALLS", "MAX_ROWS", "Entry", "read", "write"]

MAX_BYTES = 4 * 2**20
MAX_ROWS = 10_000

# The signatures of .xlsx and .ods, which are zip archives, and of .xls.
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_TOO_LONG = f"more than {MAX_ROWS} rows, which is the limit"


def read(path: Path) -> list[Entry]:
    """The rows in the file's order, duplicates too, each checked as far as needs no device."""
    content = files.read_bytes(path, MAX_BYTES)
    try:
        text = _text(content)
        found = listing.rows(text) if listing.is_json(text) else table.rows(text)
        rows = list(itertools.islice(found, MAX_ROWS + 1))
        if len(rows) > MAX_ROWS:
            raise InputError(_TOO_LONG)
        if not rows:
            raise InputError("the workload is empty: it lists no problem")
        entries = [_entry(row) for row in rows]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    _warn_of_skipped(path, rows)
    return entries


def write(path: Path, entries: Iterable[Entry]) -> None:
    """As CSV if the name ends in .csv or .csv.gz, and otherwise as JSON."""
    listed = list(entries)
    if len(listed) > MAX_ROWS:
        raise InputError(f"{path}: cannot be written: {_TOO_LONG}")
    form = table if path.name.lower().endswith((".csv", ".csv.gz")) else listing
    files.write_atomically(path, form.encode(listed))


def _text(content: bytes) -> str:
    if content.startswith(_WORKBOOKS):
        raise InputError("this is a workbook, such as .xlsx, or a zip archive; save it as CSV")
    # Only notes need more than ASCII, so a legacy code page does no harm.
    text = content.decode(json.detect_encoding(content), errors="replace")
    # Files that were joined have a byte-order mark each.
    text = text.replace("\ufeff", "")
    if re.search(r"[\x00-\x08]", text):
        raise InputError("this is a binary file, and a workload is JSON or CSV")
    if not text.strip():
        raise InputError("the file is empty")
    return text


def _entry(row: Row) -> Entry:
    try:
        return parse((name, value) for word, value in row.cells if (name := column(word)))
    except InputError as error:
        raise InputError(f"{row.place}: {error}") from None


def _warn_of_skipped(path: Path, rows: Sequence[Row]) -> None:
    words = {word: None for row in rows for word, _ in row.cells}
    if skipped := [quote(word) for word in words if not column(word) and not is_note(word)]:
        warnings.warn(
            f"{path}: tunekit skips {', '.join(skipped[:8])}. It reads {', '.join(columns())}; "
            "start any other name with # to mark it as a note.",
            stacklevel=3,
        )
