"""A trial: one config and what became of it."""

import re
from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from tunekit.core.config import Config

Status = Literal["ok", "pruned", "compile_error", "launch_error", "wrong", "timeout", "crashed"]
Microseconds = Annotated[float, Meta(gt=0)]


class Resources(Struct, frozen=True, kw_only=True):
    """What a config takes of a multiprocessor. Registers and spills are for one thread."""

    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None
    blocks_per_sm: int | None = None
    limiters: tuple[str, ...] = ()
    matrix_instruction: str | None = None
    # False where these are estimates.
    compiled: bool = False


class Energy(Struct, frozen=True):
    """What the whole card draws while one call is repeated without a pause."""

    joules: Annotated[float, Meta(gt=0)]
    watts: float
    # The time of a call under that load, which the power limit can make longer than `time_us`.
    sustained_us: Microseconds


class Timing(Struct, frozen=True):
    """A median time, and the distance between the quartiles where it was measured."""

    time_us: Microseconds
    spread_us: float | None = None
    energy: Energy | None = None


class Trial(Struct, frozen=True):
    """Any status but `ok` has a reason and no time."""

    config: Config
    status: Status
    reason: str | None = None
    time_us: Microseconds | None = None
    spread_us: float | None = None
    predicted_us: Microseconds | None = None
    resources: Resources = field(default_factory=Resources)
    energy: Energy | None = None

    def __post_init__(self) -> None:
        if (self.status == "ok") != (self.time_us is not None):
            raise ValueError("a trial has a time_us if its status is ok, and only then")


def tally(trials: Iterable[Trial]) -> list[tuple[int, Trial]]:
    """Failed trials counted by status and by reason less its numbers, each with an example."""
    groups: dict[tuple[str, str], list[Trial]] = {}
    for trial in trials:
        if trial.status != "ok":
            kind = re.sub(r"\d[\d.e+-]*", "", trial.reason or "")
            groups.setdefault((trial.status, kind), []).append(trial)
    return sorted(((len(group), group[0]) for group in groups.values()), key=lambda row: -row[0])
