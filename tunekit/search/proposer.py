"""Optuna's ask and tell, made to give each config once and never a pruned one."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.trial import TrialState

from tunekit.core.config import Config
from tunekit.core.settings import Settings
from tunekit.core.space import Space
from tunekit.core.trial import Trial
from tunekit.search.guide import Guide
from tunekit.search.lattice import Lattice
from tunekit.search.objective import aim
from tunekit.search.samplers import GuideSampler, ListSampler, OrderedSampler, distributions


def create_study(**arguments: Any) -> optuna.Study:
    """Without the line that Optuna logs for it."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(direction="minimize", **arguments)
    finally:
        optuna.logging.set_verbosity(verbosity)


class Proposer:
    def __init__(
        self,
        space: Space,
        candidates: Collection[Config],
        predicted_us: Mapping[Config, float],
        settings: Settings,
        starts: Sequence[Config],
    ) -> None:
        sampler, seed = settings.sampler, settings.seed
        self._lattice = lattice = Lattice(space)
        self._distributions = distributions(lattice)
        self._open = np.array([config in candidates for config in space.configs])
        self._running: dict[Config, optuna.Trial] = {}
        self._aims: dict[int, float] = {}
        self._objective = settings.objective

        engine: optuna.samplers.BaseSampler
        if sampler == "tpe":
            engine = optuna.samplers.TPESampler(seed=seed)
        elif sampler == "guided":
            predicted = np.array([predicted_us.get(config, np.inf) for config in space.configs])
            guide = Guide(lattice, predicted, [lattice.positions[c] for c in starts], seed)
            engine = GuideSampler(lattice, self._open, guide)
        else:
            engine = OrderedSampler(lattice, self._open, seed if sampler == "random" else None)

        self._study = create_study(sampler=engine)

    def ask(self) -> Config:
        """A candidate that has not been proposed. There must be one left."""
        lattice = self._lattice
        trial = self._study.ask(self._distributions)
        position = lattice.position(trial.params)
        if position is None or not self._open[position]:
            # TPE repeats itself and falls into holes. Answer it, and try the nearest new config.
            if position in self._aims:
                self._report(trial, self._aims[position])
            else:
                self._report(trial, None)
            steps = lattice.distances(lattice.point(trial.params))
            position = int(np.where(self._open, steps, np.inf).argmin())
            self._study.enqueue_trial(lattice.params(position))
            trial = self._study.ask(self._distributions)
        self._open[position] = False
        self._running[lattice.configs[position]] = trial
        return lattice.configs[position]

    def settled(self) -> bool:
        """Whether the sampler holds that more trials are unlikely to pay."""
        engine = self._study.sampler
        return isinstance(engine, ListSampler) and engine.settled()

    def replay(self, result: Trial) -> None:
        """Learn of a candidate's trial from an earlier run, as if it had been asked for."""
        lattice, engine = self._lattice, self._study.sampler
        position = lattice.positions[result.config]
        self._open[position] = False
        if isinstance(engine, ListSampler):
            engine.take(position)
        self._study.enqueue_trial(lattice.params(position))
        self._running[result.config] = self._study.ask(self._distributions)
        self.tell(result)

    def tell(self, result: Trial) -> None:
        trial = self._running.pop(result.config)
        position = self._lattice.position(trial.params)
        value = aim(result, self._objective)
        if value is not None and position is not None:
            self._aims[position] = value
        self._report(trial, value)

    def _report(self, trial: optuna.Trial, value: float | None) -> None:
        # TPE ignores a FAIL, but learns to avoid a broken constraint.
        trial.set_constraint("runs", float(value is None))
        self._study.tell(trial, value, TrialState.PRUNED if value is None else None)
