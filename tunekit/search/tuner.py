"""Tuning one task from start to study."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from tunekit.core.kernel import Task
from tunekit.core.settings import Settings
from tunekit.core.trial import Trial
from tunekit.measure.machine import Machine
from tunekit.measure.versions import versions
from tunekit.search import prior
from tunekit.search.loop import Search
from tunekit.search.studies import task_study
from tunekit.store import winners
from tunekit.store.study import Best, Study

if TYPE_CHECKING:
    from tunekit.search.history import History
    from tunekit.search.storage import Storage


class Tuner:
    """`study` gives what is finished at any moment, also after `run` has raised."""

    def __init__(
        self, task: Task, settings: Settings, machine: Machine, storage: "Storage | None" = None
    ) -> None:
        self._task = task
        # First, so that the compilers start while the space is being ranked.
        self._evaluator = machine.evaluator(task, settings.metered)
        space = task.space()
        pruned, predicted_us = prior.forecast(task, space.configs, settings.prune)
        starts = []
        # A modeled study must not depend on what the store holds.
        if settings.sampler == "guided" and self._evaluator.source == "measured":
            candidates = [config for config in space.configs if config not in pruned]
            starts = prior.starts(task, candidates, predicted_us)
        self._search = Search(space, pruned, predicted_us, settings, starts)
        self.history: History | None = None
        if storage:
            # Optuna loads only for those who use a storage.
            from tunekit.search import history

            about = history.describe(task, space, self._evaluator.source, versions())
            # Trials without their energy would be of no use.
            about |= {"metered": True} if settings.metered else {}
            self.history = history.History(storage, task, about, space)
            self._search.resume(self.history.trials.values())

    @property
    def budget(self) -> int:
        return self._search.budget

    @property
    def spent(self) -> int:
        return self._search.spent

    def run(self, on_trial: Callable[[Trial], None] = lambda _: None) -> None:
        history = self.history

        def finished(trial: Trial) -> None:
            if history:
                history.add(trial)
            on_trial(trial)

        def looked_at(trial: Trial) -> None:
            if history and trial.status != "ok":
                history.reject(trial)

        try:
            self._search.run(self._evaluator, finished, looked_at)
        except KeyboardInterrupt:
            # It may have come between a trial's end and its write.
            if history:
                for trial in self._search.evaluated.values():
                    history.add(trial)
            raise
        best = Best.of(self._search.best)
        if history and best:
            history.conclude(best)
        study = self.study()
        if study.conditions and study.conditions.warning:
            warnings.warn(
                f"{study.kernel} {study.problem.shape_text}: {study.conditions.warning}",
                stacklevel=2,
            )
        # The ops have no use for the winner of a user's kernel.
        if not self._task.kernel.definition:
            winners.offer(study, self._task)

    def study(self) -> Study:
        return task_study(self._task, self._evaluator, self._search)
