"""A study as a T4 results file."""

from typing import Any

import msgspec

from tunekit.core.trial import Status, Trial
from tunekit.store.study import Study
from tunekit.store.t4 import MODELED_TIME

_INVALIDITY: dict[Status, str] = {
    "ok": "correct",
    "pruned": "constraints",
    "compile_error": "compile",
    "launch_error": "runtime",
    "crashed": "runtime",
    "wrong": "correctness",
    "timeout": "timeout",
}
_OBJECTIVES = {"energy": ["energy"], "pareto": ["time", "energy"]}


def render(study: Study) -> str:
    metadata = {
        # The study's own unit, so that no time is rounded on the way.
        "timeunit": "microseconds",
        "source": study.source,
        "kernel": study.kernel,
        "problem": study.problem,
        "device": study.device,
        "versions": study.versions,
        "complete": study.complete,
    }
    results = ",\n".join(f"    {_line(_result(study, trial))}" for trial in _ordered(study))
    return (
        f'{{\n  "schema_version": "1.0.0",\n  "metadata": {_line(metadata)},\n'
        f'  "results": [\n{results}\n  ]\n}}\n'
    )


def _line(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def _ordered(study: Study) -> list[Trial]:
    """T4 names no winner and readers take the first of a tie, so the winner takes that place."""
    trials = list(study.trials)
    if best := study.best:
        tied = [index for index, trial in enumerate(trials) if trial.time_us == best.time_us]
        winner = next((index for index in tied if trials[index].config == best.config), None)
        if winner is not None:
            trials[tied[0]], trials[winner] = trials[winner], trials[tied[0]]
    return trials


def _result(study: Study, trial: Trial) -> dict[str, Any]:
    measured = study.source == "measured"
    objectives = _OBJECTIVES.get(study.search.objective if study.search else "time", ["time"])
    figures = []
    if trial.time_us:
        figures.append(("time" if measured else MODELED_TIME, trial.time_us, "us"))
    if energy := trial.energy:
        mark = "" if measured else "modeled_"
        figures += [(f"{mark}energy", energy.joules, "J"), (f"{mark}power", energy.watts, "W")]
    return {
        "configuration": trial.config,
        "invalidity": _INVALIDITY[trial.status],
        "correctness": int(trial.status == "ok"),
        # A study keeps the median and not the runs.
        "times": {"runtimes": [trial.time_us]} if measured and trial.time_us else {},
        "measurements": [{"name": n, "value": value, "unit": unit} for n, value, unit in figures],
        "objectives": objectives if measured else [MODELED_TIME],
        **({"reason": trial.reason} if trial.reason else {}),
    }
