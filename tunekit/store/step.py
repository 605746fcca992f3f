"""The time that one step of a workload spends in its problems, before and after tuning."""

from collections.abc import Iterable
from typing import NamedTuple

from tunekit.store.study import Study
from tunekit.store.winners import beats_torch


class Step(NamedTuple):
    """Before is torch where times are measured, and the untuned default where they are modeled."""

    before_us: float
    after_us: float


def share(study: Study) -> Step | None:
    """All the calls of one problem; None if it has no winner, or nothing to compare with."""
    default = study.baselines.get("default")
    untuned_us = default.time_us if default else None
    before_us = study.torch_us if study.source == "measured" else untuned_us
    if study.best is None or before_us is None or not study.complete:
        return None
    ours = beats_torch(study.best.time_us, study.torch_us)
    after_us = study.best.time_us if ours else before_us
    calls = study.calls or 1
    return Step(calls * before_us, calls * after_us)


def total(studies: Iterable[Study]) -> Step | None:
    """Of studies that share a device and a source. Those without a share are left out."""
    shares = [found for study in studies if (found := share(study))]
    return Step(*map(sum, zip(*shares, strict=True))) if shares else None
