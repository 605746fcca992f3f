"""The space of a `GuidedSampler`, from what its user gives."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from tunekit.core.config import Config, Value
from tunekit.core.errors import InputError, quote
from tunekit.core.space import MAX_KNOBS, Space

MAX_CONFIGS = 100_000
MAX_COMBINATIONS = 1_000_000

Params = dict[str, Any]
Choices = Mapping[str, Any] | Iterable[Mapping[str, Any]]


def parse_space(given: Choices, constraint: Callable[[Params], object] | None) -> Space:
    rows = _product(given) if isinstance(given, Mapping) else _listed(given)
    configs: dict[Config, None] = {}
    for row in rows:
        if constraint is None or constraint(dict(row)):
            configs[Config(row)] = None
            if len(configs) > MAX_CONFIGS:
                raise InputError(f"the space has more than {MAX_CONFIGS} configs, the limit")
    if not configs:
        raise InputError(
            "the space has no config" + " that the constraint allows" * bool(constraint)
        )
    return Space.of(list(configs))


def canonical(value: Any) -> Any:
    """One form for a number, though steps of 0.1 reach 0.3 with a rounding error."""
    value = value.item() if isinstance(value, np.generic) else value
    return float(f"{value:.13g}") if isinstance(value, float) and value % 1 else value


def _product(knobs: Mapping[str, Any]) -> Iterable[Params]:
    _check_names(knobs)
    columns, count = [], 1
    for name, given in knobs.items():
        values = list(itertools.islice(_values(name, given), MAX_COMBINATIONS // count + 1))
        if not values:
            raise InputError(f"space[{quote(name)}] has no values")
        if (count := count * len(values)) > MAX_COMBINATIONS:
            raise InputError(
                f"the space has more than {MAX_COMBINATIONS} combinations, the limit. "
                "Give fewer values, or a list of the allowed configs."
            )
        columns.append([_checked(name, value) for value in values])
    return (dict(zip(knobs, row, strict=True)) for row in itertools.product(*columns))


def _values(name: str, given: Any) -> Iterable[Any]:
    if isinstance(given, CategoricalDistribution):
        return given.choices
    if isinstance(given, IntDistribution):
        return range(given.low, given.high + 1, given.step)
    if isinstance(given, FloatDistribution) and (step := given.step):
        steps = range(round((given.high - given.low) / step) + 1)
        # Rounded, so that a range across zero has a zero.
        digits = 12 - math.floor(math.log10(step))
        return (round(given.low + index * step, digits) for index in steps)
    if isinstance(given, Iterable) and not isinstance(given, str | bytes):
        return given
    raise InputError(
        f"space[{quote(name)}] must be a list of values or a distribution with steps, "
        f"not {quote(given)}"
    )


def _listed(configs: Any) -> Iterable[Params]:
    form = "space must be a dict of each parameter's values, or a list of dicts"
    if not isinstance(configs, Iterable):
        raise InputError(f"{form}, not {quote(configs)}")
    names: dict[str, Any] = {}
    for count, config in enumerate(configs):
        if not isinstance(config, Mapping):
            raise InputError(f"{form}, but it holds {quote(config)}")
        if count == MAX_COMBINATIONS:
            raise InputError(f"the space lists more than {MAX_COMBINATIONS} configs, the limit")
        if not names:
            _check_names(names := dict(config))
        if config.keys() != names.keys():
            raise InputError(f"every config must have {quote([*names])}, unlike {quote(config)}")
        yield {name: _checked(name, config[name]) for name in names}


def _check_names(names: Mapping[str, Any]) -> None:
    if not 1 <= len(names) <= MAX_KNOBS or not all(isinstance(name, str) for name in names):
        raise InputError(f"a space has 1 to {MAX_KNOBS} named parameters, not {quote([*names])}")


def _checked(name: str, given: Any) -> Value:
    value = given.item() if isinstance(given, np.generic) else given
    if not isinstance(value, Value) or value != value:
        raise InputError(
            f"a value of {quote(name)} must be a number, boolean, string or None, "
            f"not {quote(given)}"
        )
    return value
