"""A sweep: the recorded outcome of each config, from a study or a T4 file."""

import os
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tunekit.core.config import Config
from tunekit.core.errors import InputError
from tunekit.core.space import MAX_KNOBS
from tunekit.core.trial import Trial, tally
from tunekit.store import study as studies
from tunekit.store import t4
from tunekit.store.files import read_json

MAX_RECORDS = 100_000


@dataclass(frozen=True)
class Sweep:
    # Each config that was run, once. At least one worked, and all have the same knobs.
    trials: Mapping[Config, Trial]
    # None for a T4 file.
    study: studies.Study | None
    source: Literal["measured", "modeled"]

    @property
    def best_us(self) -> float:
        return min(trial.time_us for trial in self.trials.values() if trial.time_us)

    @classmethod
    def of(
        cls, records: Iterable[Trial], study: studies.Study | None = None, modeled: bool = False
    ) -> "Sweep":
        # A pruned config was never run, so nothing is known of it.
        run = [trial for trial in records if trial.status != "pruned"]
        if not any(trial.time_us for trial in run):
            causes = "".join(f"; {count} {trial.status}" for count, trial in tally(run))
            raise InputError(f"no config in it has a time{causes}")
        names = dict.fromkeys(name for trial in run for name in trial.config)
        if not 1 <= len(names) <= MAX_KNOBS:
            raise InputError(f"its configs have {len(names)} knobs, not 1 to {MAX_KNOBS}")
        groups: dict[Config, list[Trial]] = {}
        for trial in run:
            config = Config({name: trial.config.get(name) for name in names})
            groups.setdefault(config, []).append(trial)
        trials = {config: _merged(config, group) for config, group in groups.items()}
        return cls(trials, study, study.source if study else "modeled" if modeled else "measured")


def read(path: str | os.PathLike[str]) -> Sweep:
    """A file that is no sweep raises InputError, with its name and the cause."""
    path = Path(path)
    document = read_json(path)
    keys = document if isinstance(document, dict) else {}
    key = next((key for key in ("trials", "results") if key in keys), None)
    if key is None:
        raise InputError(
            f"{path}: neither a tunekit study, which has trials, nor a T4 file, which has results"
        )
    if isinstance(document[key], list) and len(document[key]) > MAX_RECORDS:
        raise InputError(f"{path}: more than {MAX_RECORDS} {key}, which is the limit")
    study = None
    if key == "trials":
        study = studies.decode(path, document, studies.Study, studies.SCHEMA_VERSION, "study")
    records, modeled = (study.trials, False) if study else t4.decode(path, document)
    try:
        return Sweep.of(records, study, modeled)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _merged(config: Config, repeats: list[Trial]) -> Trial:
    """The median of the times, unless the config never worked or once gave a wrong result."""
    times = [trial.time_us for trial in repeats if trial.time_us]
    wrong = [trial for trial in repeats if trial.status == "wrong"]
    if times and not wrong:
        return Trial(config, "ok", time_us=statistics.median(times))
    failure = (wrong or repeats)[0]
    return Trial(config, failure.status, failure.reason)
