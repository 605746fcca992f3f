"""What makes one trial better than another."""

import math
from collections.abc import Iterable

from tunekit.core.trial import Trial


def cost(trial: Trial, objective: str) -> float | None:
    """What the winner has the least of; None for a config that did not work."""
    return trial.energy.joules if trial.energy and objective == "energy" else trial.time_us


def aim(trial: Trial, objective: str) -> float | None:
    """What the sampler tries to lower. For a front, time and energy count alike."""
    if objective == "pareto" and trial.energy and trial.time_us:
        return math.sqrt(trial.time_us * trial.energy.joules)
    return cost(trial, objective)


def front(trials: Iterable[Trial]) -> list[Trial]:
    """Those that no other beats in both time and energy, fastest first."""
    points = [(t.time_us, t.energy.joules, t) for t in trials if t.time_us and t.energy]
    found, least = [], math.inf
    for _, joules, trial in sorted(points, key=lambda point: point[:2]):
        if joules < least:
            found.append(trial)
            least = joules
    return found
