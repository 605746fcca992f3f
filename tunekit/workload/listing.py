"""A workload as a JSON list. The standard library's parser is used since it knows positions."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from tunekit.core.errors import InputError, quote
from tunekit.workload.entry import Entry, Pairs, Row, check_names

_EXAMPLE = '{"kernel": "gemm", "shape": [16, 4096, 4096]}'
_DECODER = json.JSONDecoder(object_pairs_hook=Pairs)
_SPACE = re.compile(r"[ \t\n]*")


def is_json(text: str) -> bool:
    """A table's title may start with a bracket too, as in "[draft] BERT" or "[2] BERT"."""
    if re.match(r'\s*[\[{][^\[\]{}"\n]+[\]}]\s*\S', text):
        return False
    return bool(re.match(r"\s*(\{|\[(?![^\W\d]))", text))


def rows(text: str) -> Iterator[Row]:
    """Each item is parsed when it is asked for, so a list that is too long is refused early."""
    text = re.sub(r"\r\n?", "\n", text)
    try:
        if text.lstrip().startswith("{"):
            raise _not_a_list(dict(_DECODER.raw_decode(text, text.index("{"))[0]))
        line, counted = 1, 0
        for number, (at, item) in enumerate(_items(text), 1):
            line, counted = line + text.count("\n", counted, at), at
            place = f"line {line}, item {number}"
            if not isinstance(item, Pairs):
                raise InputError(f"{place}: expected an object like {_EXAMPLE}, not {quote(item)}")
            try:
                check_names(tuple(key for key, _ in item))
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
            yield Row(place, item)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{where}: not valid JSON: {error.msg.removesuffix(' at')}") from None
    except RecursionError:
        raise InputError("not a workload: it is nested too deeply") from None
    except InputError:
        raise
    except ValueError:
        raise InputError("not a workload: it holds a number with thousands of digits") from None


def _items(text: str) -> Iterator[tuple[int, Any]]:
    """The list's items with their offsets. A comma may follow the last one."""

    def skip(at: int) -> int:
        space = _SPACE.match(text, at)
        return space.end() if space else at

    at = skip(text.index("[") + 1)
    while not text.startswith("]", at):
        item, end = _DECODER.raw_decode(text, at)
        yield at, item
        at = skip(end)
        if text.startswith(",", at):
            at = skip(at + 1)
        elif not text.startswith("]", at):
            raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
    if text[at + 1 :].strip():
        raise json.JSONDecodeError("Extra data", text, skip(at + 1))


def _not_a_list(document: dict[str, Any]) -> InputError:
    kinds = {"trials": "a study", "winners": "an export of winners"}
    kind = next((kind for key, kind in kinds.items() if key in document), "a JSON object")
    return InputError(f"this is {kind}, and a workload is a list such as [{_EXAMPLE}]")


def encode(entries: Sequence[Entry]) -> bytes:
    """A line for each entry, so that the file is easy to edit."""
    items = (
        {name: value for name, value in msgspec.structs.asdict(entry).items() if value}
        for entry in entries
    )
    lines = ",".join(f"\n  {json.dumps(item)}" for item in items)
    return f"[{lines}\n]\n".encode()
