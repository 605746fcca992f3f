"""The recorded sweeps in studies/sweeps/."""

from functools import cache, cached_property
from pathlib import Path

from tunekit import registry
from tunekit.core.config import Config
from tunekit.core.kernel import Task
from tunekit.model import catalog
from tunekit.model.assess import Assessment, assess
from tunekit.store.study import load

FOLDER = Path(__file__).parents[2] / "studies" / "sweeps"


class Sweep:
    def __init__(self, path: Path) -> None:
        self.name = path.name.removesuffix(".json.gz")
        self.study = study = load(path)
        self.task = Task(
            registry.find(study.kernel), study.problem, catalog.find(study.device.name)
        )
        self.times_us = {trial.config: trial.time_us for trial in study.trials if trial.time_us}
        self.best_us = study.best.time_us
        # The whole space, or a uniform draw from it.
        self.sample = study.trials[: study.search.trials]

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
