"""The recorded sweeps in studies/sweeps/."""

from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

from msgspec.structs import replace

from tunekit import registry
from tunekit.core.config import Config
from tunekit.core.kernel import Task
from tunekit.core.trial import Trial
from tunekit.model import catalog
from tunekit.model.assess import Assessment, assess
from tunekit.store.study import load

FOLDER = Path(__file__).parents[2] / "studies" / "sweeps"


class Sweep:
    def __init__(self, path: Path) -> None:
        self.name = path.name.removesuffix(".json.gz")
        study = load(path)
        self.task = Task(
            registry.find(study.kernel), study.problem, catalog.find(study.device.name)
        )
        trials = tuple(replace(t, config=self.task.complete(t.config)) for t in study.trials)
        self.study = study = replace(study, trials=trials)
        self.times_us = {trial.config: trial.time_us for trial in study.trials if trial.time_us}
        self.best_us = study.best.time_us
        # The whole space, or a uniform draw from it.
        self.sample = study.trials[: study.search.trials]

    def with_trials(self, task: Task, trials: Sequence[Trial]) -> "Sweep":
        """A part of it, under another task's model."""
        part = Sweep.__new__(Sweep)
        part.name, part.task, part.sample = self.name, task, ()
        part.study = replace(self.study, trials=tuple(trials))
        part.times_us = {trial.config: trial.time_us for trial in trials if trial.time_us}
        part.best_us = min(part.times_us.values())
        return part

    @cached_property
    def verdicts(self) -> dict[Config, Assessment]:
        """Today's model on each config, as before anything is compiled."""
        return {trial.config: assess(self.task, trial.config) for trial in self.study.trials}

    def share(self, config: Config) -> float:
        """A config's speed as a share of the best; 0 if it did not run."""
        return self.best_us / self.times_us[config] if config in self.times_us else 0.0


@cache
def read(device: str, part: str) -> list[Sweep]:
    return [Sweep(path) for path in sorted((FOLDER / device / part).glob("*.json.gz"))]


def by_kernel(sweeps: list[Sweep]) -> dict[str, list[Sweep]]:
    kernels = sorted({sweep.study.kernel for sweep in sweeps})
    return {name: [sweep for sweep in sweeps if sweep.study.kernel == name] for name in kernels}
