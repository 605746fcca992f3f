"""A config: a flat, frozen mapping from knob names to values."""

import json
import re
from collections.abc import Iterable
from typing import Any, NoReturn

from tunekit.core.errors import InputError, quote

Value = bool | int | float | str | None


class Config(dict[str, Value]):
    """A hashable dict. `repr` gives Python code and `str` gives what `--config` reads."""

    __slots__ = ()

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in self.items())})"

    def __str__(self) -> str:
        return ",".join(f"{name}={spell(value)}" for name, value in self.items())

    def __reduce__(self) -> tuple[Any, ...]:
        return Config, (dict(self),)

    def _frozen(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a Config cannot change; use config.replace(name=value)")

    __setitem__ = __delitem__ = __ior__ = _frozen
    clear = pop = popitem = setdefault = update = _frozen

    def replace(self, **changes: Value) -> "Config":
        return Config(self, **changes)

    def count(self, name: str) -> int:
        """The value of a knob that is a whole number."""
        value = self[name]
        if not isinstance(value, int):
            raise TypeError(f"{name} is {value!r}, not a whole number")
        return value


def spell(value: Value) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def parse_pairs(texts: Iterable[str]) -> Config:
    """Read `name=value` pairs, separated by commas or spaces."""
    pairs: dict[str, Value] = {}
    for text in texts:
        for pair in "=".join(map(str.strip, text.split("="))).replace(",", " ").split():
            name, _, word = pair.partition("=")
            if not name or not word:
                raise InputError(f"expected name=value, not {quote(pair)}")
            value = _parse_value(word)
            if pairs.setdefault(name, value) != value:
                raise InputError(f"{quote(name)} is given twice, with different values")
    return Config(pairs)


def _parse_value(word: str) -> Value:
    if re.fullmatch(r"[+-]?[0-9]{1,18}", word):
        return int(word)
    return {"true": True, "false": False, "null": None}.get(word.lower(), word)
