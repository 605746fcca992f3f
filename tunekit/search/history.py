"""One search's trials, as a study in Optuna's storage.

A trial is written once it is finished, in one transaction, so a kill leaves none RUNNING or
half written. Its parameters are the knobs' own values, where the samplers work on indices.
Its value is its first time, so Optuna's best trial may not be the `winner` of the second look. A
config that failed is FAIL, with `status` and `reason`. Those that the model prunes are left out.
"""

import hashlib
import signal
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import msgspec
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import TrialState

from tunekit.core.config import Config
from tunekit.core.errors import TunekitError, blames_machine
from tunekit.core.kernel import Task
from tunekit.core.space import Space
from tunekit.core.trial import Trial
from tunekit.search.proposer import create_study
from tunekit.search.storage import Storage
from tunekit.store import naming
from tunekit.store.codehash import kernel_hash
from tunekit.store.study import Best, decode_config

_STATES = {"ok": TrialState.COMPLETE, "pruned": TrialState.PRUNED}
_REJECTED = "rejected: "
_HEIR = "continued_as"


def describe(task: Task, space: Space, source: str, versions: Mapping[str, str]) -> dict[str, Any]:
    """What a stored search is about. Searches that differ in any of it never share trials."""
    device = task.device
    return {
        "kernel": task.kernel.name,
        "code": kernel_hash(task.kernel),
        "problem": msgspec.to_builtins(task.problem),
        "device": {"name": device.name, "product": device.product, "sms": device.sms},
        "source": source,
        "space": _digest(space.configs),
        "versions": {name: versions[name] for name in ("tunekit", "triton")},
    }


def study_name(task: Task, description: Mapping[str, Any]) -> str:
    """Such as `h100-sxm-softmax-64x64-bf16-measured-0123456789ab`."""
    words = f"{task.device.name}-{naming.stem(task)}"[:400]
    return f"{words}-{description['source']}-{_digest(description)}"


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:12]


def _earlier_study(
    storage: Storage, task: Task, description: Mapping[str, Any]
) -> optuna.Study | None:
    """What version 0.1.0 began for this search, under a shorter hash of the code."""
    name = study_name(task, description)
    then = {**description, "versions": {**description["versions"], "tunekit": "0.1.0"}}
    # The built-in kernels have gained knobs since.
    may_differ = ("code",) if task.kernel.definition else ("code", "space")
    for study in reversed(storage.backend.get_all_studies()):
        other, attrs = study.study_name, study.user_attrs
        if _HEIR in attrs or len(str(attrs.get("code"))) >= len(description["code"]):
            continue
        if other == study_name(task, then | {key: attrs.get(key) for key in may_differ}):
            warnings.warn(
                f"the study {other} is from an earlier version, whose hash of the code cannot "
                f"be compared. It goes on as {name}, and its best configs are checked and timed "
                "again.",
                stacklevel=2,
            )
            return create_study(storage=storage.backend, study_name=other, load_if_exists=True)
    return None


def _trials(study: optuna.Study) -> list[Trial]:
    # Trials that other tools have added have no status.
    records = [t.user_attrs for t in study.trials if "status" in t.user_attrs]
    records += [note for key, note in study.user_attrs.items() if key.startswith(_REJECTED)]
    return msgspec.convert(records, list[Trial], dec_hook=decode_config)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C and SIGTERM until a write is done. A second signal gets through."""
    held: list[int] = []

    def hold(number: int, frame: object) -> None:
        held.append(number)
        handlers.close()

    try:
        with ExitStack() as handlers:
            # Only the main thread runs handlers, or may set them.
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    if callable(signal.getsignal(number)):
                        handlers.callback(signal.signal, number, signal.signal(number, hold))
            yield
    finally:
        if held:
            signal.raise_signal(held[0])


class History:
    def __init__(
        self, storage: Storage, task: Task, description: Mapping[str, Any], space: Space
    ) -> None:
        self.name = study_name(task, description)
        self._storage = storage
        self._space = space
        self._distributions: dict[str, BaseDistribution] = {
            knob: CategoricalDistribution(values) for knob, values in space.knobs.items()
        }
        with storage.guard("read"):
            earlier = _earlier_study(storage, task, description)
            inherited = _trials(earlier) if earlier else []
            self._study = create_study(
                storage=storage.backend, study_name=self.name, load_if_exists=True
            )
            self.trials = self._in_space(_trials(self._study), Config())
        # Written every time, so that a read-only storage shows before the search starts.
        with storage.guard("written"):
            for key, value in description.items():
                self._study.set_user_attr(key, value)
        if earlier:
            # Optuna cannot widen a study's knobs, so the trials are copied.
            for trial in self._in_space(inherited, task.default()).values():
                self.add(trial)
            with storage.guard("written"):
                earlier.set_user_attr(_HEIR, self.name)

    def _in_space(self, trials: Iterable[Trial], defaults: Config) -> dict[Config, Trial]:
        # A database may give the knobs in another order, and 2.0 as 2.
        own = {config: config for config in self._space.configs}
        return {
            config: msgspec.structs.replace(trial, config=config)
            for trial in trials
            if (config := own.get(defaults.replace(**trial.config))) is not None
            and not blames_machine(trial.reason)
        }

    def add(self, trial: Trial) -> None:
        """Write a trial, unless its config has one."""
        if trial.config in self.trials:
            return
        record = optuna.trial.create_trial(
            state=_STATES.get(trial.status, TrialState.FAIL),
            value=trial.time_us,
            params=dict(trial.config),
            distributions=self._distributions,
            user_attrs=msgspec.to_builtins(trial),
        )
        with _uninterrupted(), self._storage.guard("written", TunekitError):
            self._study.add_trial(record)
            self.trials[trial.config] = trial

    def reject(self, trial: Trial) -> None:
        """Note a finalist that failed its second look. Optuna cannot change a finished trial."""
        self._note(f"{_REJECTED}{self._space.indices(trial.config)}", trial)

    def conclude(self, best: Best) -> None:
        self._note("winner", best)

    def _note(self, key: str, value: Trial | Best) -> None:
        with _uninterrupted(), self._storage.guard("written", TunekitError):
            self._study.set_user_attr(key, msgspec.to_builtins(value))
