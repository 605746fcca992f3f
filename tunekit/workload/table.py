"""A workload as CSV, however a person or a spreadsheet has laid it out."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence

from tunekit.core.config import spell
from tunekit.core.errors import InputError, quote
from tunekit.workload.entry import Entry, Row, check_names, column, columns, kernels

_DELIMITERS = ",;\t|"
# Titles, blank rows and Excel's `sep=;` may come before the header.
_HEADER_WITHIN = 100
_MAX_COLUMNS = 100
# Read after the last line. A quote that is never closed takes it in, as it does all other rows.
_END = "\0"


def rows(text: str) -> Iterator[Row]:
    """The rows under the header. `text` holds no NUL."""
    lines = io.StringIO(text, newline=None)
    top = list(itertools.islice(lines, _HEADER_WITHIN))
    at, delimiter = _find_header(top)
    header = _cells(top[at], delimiter)
    _check_header(header, at + 1)
    for number, line in enumerate(top[:at], 1):
        # Sorting a sheet moves the header down among the rows.
        if _is_problem(_cells(line, delimiter), header):
            raise InputError(f"line {number}: a problem comes before the header on line {at + 1}")

    first = next(index for index, name in enumerate(header) if name)
    named = [(index, name) for index, name in enumerate(header) if name]
    body = itertools.chain(top[at + 1 :], lines, [_END])
    for number, cells in _records(body, delimiter, at + 2):
        # Files that were joined repeat their header.
        if cells == header or _is_comment(cells, header):
            continue
        # Unnamed columns on the left hold row numbers; elsewhere they mean that cells slipped.
        for name, cell in itertools.zip_longest(header[first:], cells[first:]):
            if cell and not name:
                raise InputError(
                    f"line {number}: {quote(cell)} is in a column without a heading. Quote a cell "
                    f"that holds {delimiter!r}, and write a shape as in 16x4096x4096"
                )
        if any(cells[first:]):
            yield Row(f"line {number}", [(name, cells[i]) for i, name in named if i < len(cells)])


def _is_comment(cells: Sequence[str], header: Sequence[str]) -> bool:
    """A row that starts with #, unless that is a spreadsheet's error or a problem's own label."""
    if not cells[0].startswith("#") or re.fullmatch(r"#N/A|#[A-Z/0]+[!?]", cells[0]):
        return False
    return column(header[0]) is not None or not _is_problem(cells, header)


def _is_problem(cells: Sequence[str], header: Sequence[str]) -> bool:
    row = dict(zip(map(column, header), cells, strict=False))
    return row.get("kernel", "").lower() in kernels() and bool(row.get("shape"))


def _records(lines: Iterator[str], delimiter: str, start: int) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with its first line: a quoted cell may span more."""
    # Spaces are skipped so that a quote may follow one.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    number = start
    try:
        for record in reader:
            if any(record) and record != [_END]:
                if record[-1].endswith(_END):
                    raise InputError(f"line {number}: a quote is opened and never closed")
                yield number, _trimmed(record)
            number = start + reader.line_num
    except csv.Error as error:
        raise InputError(f"line {number}: not valid CSV: {error}") from None


def _cells(line: str, delimiter: str) -> list[str]:
    reader = csv.reader(
        [line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True
    )
    return _trimmed(next(reader, []))


def _trimmed(record: Sequence[str]) -> list[str]:
    cells = [cell.strip() for cell in record]
    while len(cells) > 1 and not cells[-1]:
        cells.pop()
    return cells


def _find_header(lines: Sequence[str]) -> tuple[int, str]:
    """The line and delimiter that give the most names of columns."""

    def known(choice: tuple[int, str]) -> int:
        names = {cell.lower() for cell in _cells(lines[choice[0]], choice[1])}
        return len(names.intersection(columns()))

    best = max(itertools.product(range(len(lines)), _DELIMITERS), key=known)
    if not known(best):
        raise InputError(
            "not a workload: expected a JSON list, or CSV with a header such as "
            f"kernel,shape,dtype,calls within its first {_HEADER_WITHIN} lines"
        )
    return best


def _check_header(header: Sequence[str], number: int) -> None:
    if len(header) > _MAX_COLUMNS:
        raise InputError(f"line {number}: more than {_MAX_COLUMNS} columns, which is the limit")
    try:
        check_names(tuple(header))
    except InputError as error:
        raise InputError(f"line {number}: {error}") from None
    for name in ("kernel", "shape"):
        if name not in map(column, header):
            raise InputError(
                f"line {number}: the header has no column {name}; "
                "expected one such as kernel,shape,dtype,calls"
            )


def encode(entries: Sequence[Entry]) -> bytes:
    options = [name for name in columns() if any(name in entry.options for entry in entries)]
    text = io.StringIO()
    writer = csv.DictWriter(text, [*columns()[:4], *options], lineterminator="\n")
    writer.writeheader()
    for entry in entries:
        shape = "x".join(map(str, entry.shape))
        row = {"kernel": entry.kernel, "shape": shape, "dtype": entry.dtype, "calls": entry.calls}
        writer.writerow(row | {name: spell(value) for name, value in entry.options.items()})
    return text.getvalue().encode()
