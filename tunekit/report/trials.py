"""The trials: as the columns of a table, and as counts of what was lost."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from tunekit.core.config import Value
from tunekit.core.trial import Trial
from tunekit.report import verdict, words
from tunekit.store.study import Study

MAX_REASON = 500


def columns(study: Study, knobs: Sequence[str]) -> list[dict[str, Any]]:
    """Each has a key, a label, a kind and its values. One without any value is left out."""
    trials, modeled = study.trials, study.source == "modeled"
    used, energies = [trial.resources for trial in trials], [trial.energy for trial in trials]
    time_kind, time_label = ("predicted", "predicted µs") if modeled else ("figure", "measured µs")
    found: list[tuple[str, str, str, Sequence[Value]]] = [
        ("status", "status", "text", [t.status for t in trials]),
        ("time", time_label, time_kind, [t.time_us for t in trials]),
        ("spread", "spread µs", "figure", [t.spread_us for t in trials]),
        ("model", "predicted µs", "predicted", [] if modeled else [t.predicted_us for t in trials]),
        ("energy", "mJ", "figure", [e.joules * 1e3 if e else None for e in energies]),
        ("watts", "watts", "figure", [e.watts if e else None for e in energies]),
        ("perWatt", "TFLOP/s per W", "figure", [verdict.efficiency(study, e) for e in energies]),
        *(
            ("knob", knob, "knob", [_exact(t.config.get(knob, "")) for t in trials])
            for knob in knobs
        ),
        ("registers", "registers", "resource", [r.registers for r in used]),
        ("spills", "spilled B", "resource", [r.spill_bytes for r in used]),
        ("shared", "shared B", "resource", [r.shared_bytes for r in used]),
        ("blocks", "blocks/SM", "resource", [r.blocks_per_sm for r in used]),
        ("limiters", "limited by", "text", [", ".join(r.limiters) or None for r in used]),
        (
            "reason",
            "reason",
            "reason",
            [t.reason and words.clip(t.reason, MAX_REASON) for t in trials],
        ),
    ]
    return [
        {"key": key, "label": label, "kind": kind, "values": values}
        for key, label, kind, values in found
        if kind == "knob" or key == "time" or any(value is not None for value in values)
    ]


def _exact(value: Value) -> Value:
    """JavaScript would round a larger integer."""
    return str(value) if isinstance(value, int) and abs(value) > 2**53 else value


def winner(study: Study) -> int | None:
    """Its place among the trials."""
    best = study.best
    places = (
        i for i, t in enumerate(study.trials) if best and t.time_us and t.config == best.config
    )
    return next(places, None)


def progress(trials: Sequence[Trial]) -> list[tuple[int, float]]:
    """The best time so far at each trial that improved it, and at the last one evaluated."""
    corners: list[tuple[int, float]] = []
    evaluated = [trial for trial in trials if trial.status != "pruned"]
    for number, trial in enumerate(evaluated, 1):
        if trial.time_us and (not corners or trial.time_us < corners[-1][1]):
            corners.append((number, trial.time_us))
    if corners and corners[-1][0] < len(evaluated):
        corners.append((len(evaluated), corners[-1][1]))
    return corners


def model_error(trials: Sequence[Trial]) -> float | None:
    """The median of |predicted - measured| / measured."""
    errors = [abs(t.predicted_us / t.time_us - 1) for t in trials if t.time_us and t.predicted_us]
    median = statistics.median(errors) if errors else math.inf
    return median if math.isfinite(median) else None
