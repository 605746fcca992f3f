"""The values that a knob or option may take, and the configs that a search may try."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

from tunekit.core.config import Config, Value, spell
from tunekit.core.errors import InputError, choose, quote

# In a space that a user's study or file describes.
MAX_KNOBS = 64


@dataclass(frozen=True)
class OneOf:
    """A value from a fixed list."""

    choices: tuple[Value, ...]

    def parse(self, name: str, value: Value) -> Value:
        spellings = {spell(choice): choice for choice in self.choices}
        if value is None and "none" in spellings:
            return spellings["none"]
        word = spell(value) if isinstance(value, Value) else value
        return spellings[choose(name, word, spellings)]


@dataclass(frozen=True)
class Count:
    """A whole number in a range."""

    low: int
    high: int
    power_of_2: bool = False
    nullable: bool = False

    def parse(self, name: str, value: object) -> Value:
        if value is None and self.nullable:
            return None
        if isinstance(value, Integral) and not isinstance(value, bool):
            number = int(value)
            if self.low <= number <= self.high and (number.bit_count() == 1 or not self.power_of_2):
                return number
        kind = "a power of two" if self.power_of_2 else "a whole number"
        null = ", or null" if self.nullable else ""
        raise InputError(
            f"{name} must be {kind} from {self.low} to {self.high}{null}, not {quote(value)}"
        )


Domain = OneOf | Count
FLAG = OneOf((False, True))


def parse_settings(kind: str, given: Mapping[str, Value], domains: Mapping[str, Domain]) -> Config:
    """`given` with each name and value checked against its domain."""
    if not isinstance(given, Mapping):
        raise InputError(f"{kind}s must be a dict of names and values, not {quote(given)}")
    settings: dict[str, Value] = {}
    for word, value in given.items():
        name = choose(kind, word, domains)
        parsed = domains[name].parse(name, value)
        if settings.setdefault(name, parsed) != parsed:
            raise InputError(f"{name} is given twice, with different values")
    return Config(settings)


@dataclass(frozen=True)
class Space:
    """Configs, and each knob's values in order: neighbours in that order behave alike."""

    knobs: Mapping[str, tuple[Value, ...]]
    configs: tuple[Config, ...]

    @classmethod
    def of(cls, configs: Sequence[Config]) -> "Space":
        knobs = {
            name: tuple(sorted({config[name] for config in configs}, key=_order))
            for name in (configs[0] if configs else ())
        }
        return cls(knobs, tuple(configs))

    @classmethod
    def product(
        cls, knobs: Mapping[str, Sequence[Value]], allowed: Callable[[Config], bool] = bool
    ) -> "Space":
        """Every allowed combination of the knobs' values."""
        rows = itertools.product(*knobs.values())
        return cls.of([c for row in rows if allowed(c := Config(zip(knobs, row, strict=True)))])

    def indices(self, config: Config) -> tuple[int, ...]:
        return tuple(values.index(config[name]) for name, values in self.knobs.items())


def _order(value: Value) -> tuple[int, float, str]:
    # Null means "no limit", so it comes after every number.
    if isinstance(value, int | float):
        return 0, value, ""
    return 1, 0, value or ""
