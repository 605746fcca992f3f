"""One search's trials, as a study in Optuna's storage.

A trial is written once it is finished, in one transaction, so a kill leaves none RUNNING or
half written. Its parameters are the knobs' own values, where the samplers work on indices.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import TrialState

from tunekit.core.config import Config
from tunekit.core.errors import TunekitError
from tunekit.core.space import Space
from tunekit.core.trial import Trial
from tunekit.search.proposer import create_study
from tunekit.search.storage import Storage
from tunekit.store.study import Best, decode_config

_STATES = {"ok": TrialState.COMPLETE, "pruned": TrialState.PRUNED}
_REJECTED = "rejected: "


class History:
    def __init__(
        self, storage: Storage, name: str, description: Mapping[str, Any], space: Space
    ) -> None:
        self.name = name
        self._storage = storage
        self._space = space
        self._distributions: dict[str, BaseDistribution] = {
            knob: CategoricalDistribution(values) for knob, values in space.knobs.items()
        }
        with storage.guard("read"):
            self._study = create_study(
                storage=storage.backend, study_name=name, load_if_exists=True
            )
            notes = self._study.user_attrs
            # Trials that other tools have added have no status.
            records = [t.user_attrs for t in self._study.trials if "status" in t.user_attrs]
            records += [note for key, note in notes.items() if key.startswith(_REJECTED)]
            found = msgspec.convert(records, list[Trial], dec_hook=decode_config)
        # A database may give the knobs in another order, and 2.0 as 2.
        own = {config: config for config in space.configs}
        self.trials: dict[Config, Trial] = {
            own[trial.config]: msgspec.structs.replace(trial, config=own[trial.config])
            for trial in found
            if trial.config in own
        }
        # Written every time, so that a read-only storage shows before the search starts.
        with storage.guard("written"):
            for key, value in description.items():
                self._study.set_user_attr(key, value)

    def add(self, trial: Trial) -> None:
        record = optuna.trial.create_trial(
            state=_STATES.get(trial.status, TrialState.FAIL),
            value=trial.time_us,
            params=dict(trial.config),
            distributions=self._distributions,
            user_attrs=msgspec.to_builtins(trial),
        )
        with self._storage.guard("written", TunekitError):
            self._study.add_trial(record)

    def reject(self, trial: Trial) -> None:
        """Note a finalist that failed its second look. Optuna cannot change a finished trial."""
        self._note(f"{_REJECTED}{self._space.indices(trial.config)}", trial)

    def conclude(self, best: Best) -> None:
        self._note("winner", best)

    def _note(self, key: str, value: Trial | Best) -> None:
        with self._storage.guard("written", TunekitError):
            self._study.set_user_attr(key, msgspec.to_builtins(value))
