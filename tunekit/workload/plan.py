"""From a workload's entries to its jobs, with the budget spent where the time is."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from tunekit import registry
from tunekit.core.device import Device
from tunekit.core.errors import InputError
from tunekit.core.problem import Problem
from tunekit.core.settings import DEFAULT_TRIALS, Settings
from tunekit.model.assess import assess, picks
from tunekit.workload.crew import Crew
from tunekit.workload.file import Entry
from tunekit.workload.job import Job

# What even the lightest problem gets, with no budget given and with one that allows it.
_FEWEST, _FEWEST_OF_BUDGET = 8, 4


def jobs(entries: Iterable[Entry], dtype: str | None, settings: Settings, crew: Crew) -> list[Job]:
    """One for each distinct problem, the heaviest first. `settings` holds the whole budget."""
    default = dtype or ("bfloat16" if crew.device.arch.bf16 else "float16")
    calls: Counter[tuple[str, Problem]] = Counter()
    for entry in entries:
        problem = registry.find(entry.kernel).parse(
            entry.shape, entry.dtype or default, entry.options
        )
        calls[entry.kernel, problem] += entry.calls
    listed = [Job(kernel, problem, settings, count) for (kernel, problem), count in calls.items()]
    weights = {job: _weight(job, crew.device) for job in listed}
    listed.sort(key=weights.__getitem__, reverse=True)
    trials = allot([weights[job] for job in listed], settings.trials)
    whole_space = settings.trial_budget is None
    # The stations work side by side, so each has all of the time.
    trial_s = (settings.timeout_s or 0) * min(crew.size, len(listed)) / sum(trials)
    return [
        replace(
            job,
            settings=replace(
                settings,
                trials=None if whole_space else count,
                timeout_s=settings.timeout_s and min(trial_s * count, settings.timeout_s),
            ),
        )
        for job, count in zip(listed, trials, strict=True)
    ]


def _weight(job: Job, device: Device) -> float:
    """What a search leaves behind falls as 1 / trials, so trials go by the root of the time."""
    try:
        task = job.task(device, measured=False)
    except InputError:
        # It will fail, and say why, when its turn comes.
        return 0.0
    predicted_us = assess(task, next(iter(picks(task)), task.default())).predicted_us
    return math.sqrt((job.calls or 1) * (predicted_us or 0))


def allot(weights: Sequence[float], total: int | None) -> list[int]:
    """Trials in proportion to the weights. They add up to `total`, if that gives each one."""
    weights = weights if any(weights) else [1.0] * len(weights)
    if total is None:
        heaviest = max(weights)
        return [max(round(DEFAULT_TRIALS * weight / heaviest), _FEWEST) for weight in weights]
    fewest = max(min(total // len(weights) // 2, _FEWEST_OF_BUDGET), 1)
    spare, whole = max(total - fewest * len(weights), 0), sum(weights)
    shares = [spare * weight / whole for weight in weights]
    trials = [math.floor(share) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda at: trials[at] - shares[at])
    for at in by_remainder[: spare - sum(trials)]:
        trials[at] += 1
    return [fewest + count for count in trials]
