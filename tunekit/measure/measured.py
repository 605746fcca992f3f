"""Measured times: the next configs compile while this one is checked and timed."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Literal, Protocol

from msgspec.structs import replace

from tunekit.compile.pool import Build
from tunekit.core.config import Config
from tunekit.core.trial import Trial
from tunekit.measure import energy
from tunekit.measure.base import Entrant, Final, Outcome
from tunekit.measure.watch import Watch

# A config this many times slower than the best so far is timed only roughly.
_SLOW_FACTOR = 1.5


class Target(Protocol):
    """What a front end gives the evaluator: how to compile a config, and a `TrialRunner`."""

    # How many configs can compile at once, and NVML's name for the GPU.
    width: int
    uuid: str | None

    def compile(self, config: Config) -> Future[Build]: ...

    def evaluate(self, build: Build, slow_us: float) -> Outcome:
        """It is also given the builds that cannot launch."""

    def confirm(self, finalists: Mapping[Entrant, Build]) -> dict[Entrant, Outcome]: ...

    def prepare(self) -> None:
        """Do any set-up that can overlap with compiling."""
        return

    def wait(self, builds: Sequence[Future[Build]], wait_s: float | None) -> set[Future[Build]]:
        """Those that are finished, once one is or the time is up."""
        return wait(builds, wait_s, FIRST_COMPLETED).done

    def predict(self, build: Build) -> float | None:
        """The model's time in microseconds, if there is a model."""
        return None

    def meter(self, build: Build | None, timed: Outcome, window_s: float) -> Outcome:
        """`timed`, with the energy of a config or of torch, if energy is being measured."""
        return timed


class Measured:
    source: Literal["measured", "modeled"] = "measured"

    def __init__(
        self, target: Target, default: Config | None = None, slow_factor: float = _SLOW_FACTOR
    ) -> None:
        """`default` is a config to time beside the finalists."""
        self.width = target.width
        self.watch = Watch(target.uuid)
        self._target, self._slow_factor = target, slow_factor
        self._default = None if default is None else target.compile(default)
        self._compiling: list[Future[Build]] = []
        self._builds: dict[Config, Build] = {}
        self._trials: dict[Config, Trial] = {}
        self._outcomes: dict[object, Outcome] = {}
        self._best_us = math.inf

    def submit(self, config: Config) -> None:
        self._compiling.append(self._target.compile(config))

    def collect(self, wait_s: float | None) -> Trial | None:
        self._target.prepare()
        done = self._target.wait(self._compiling, wait_s)
        future = next((future for future in self._compiling if future in done), None)
        if future is None:
            return None
        self._compiling.remove(future)
        build = future.result()
        self._builds[build.config] = build
        predicted_us = self._target.predict(build)
        trial = Trial(build.config, "pruned", predicted_us=predicted_us, resources=build.resources)
        return self._update(trial, self._evaluate(build))

    def abandon(self) -> None:
        for future in self._compiling:
            future.cancel()
        self._compiling.clear()

    def confirm(self, finalists: Sequence[Trial]) -> Final:
        """Check and time them again, interleaved with each other and with the baselines."""
        self._trials |= {trial.config: trial for trial in finalists}
        # Finalists from an earlier run have not been compiled or checked in this one.
        missing = [
            self._target.compile(t.config) for t in finalists if t.config not in self._builds
        ]
        failures: dict[Entrant, Outcome] = {}
        for build in map(Future.result, missing):
            self._builds[build.config] = build
            if (outcome := self._evaluate(build)).status != "ok":
                failures[build.config] = outcome
        entrants: dict[Entrant, Build] = {
            t.config: self._builds[t.config] for t in finalists if t.config not in failures
        }
        if entrants and self._default and self._evaluate(self._default.result()).status == "ok":
            entrants["default"] = self._default.result()

        outcomes = self._target.confirm(entrants) | failures
        if any(outcome.timing for outcome in outcomes.values()):
            self.watch.interleaved(trial.config for trial in finalists)
        for name, outcome in outcomes.items():
            if isinstance(name, Config) or name == "torch":
                outcomes[name] = self._target.meter(entrants.get(name), outcome, energy.FINAL_S)
        trials = {name: o for name, o in outcomes.items() if isinstance(name, Config)}
        return Final(
            [self._update(self._trials[c], o) for c, o in trials.items() if c in self._trials],
            {name: o.timing for name, o in outcomes.items() if isinstance(name, str) and o.timing},
            {config: outcome.unchecked for config, outcome in trials.items()},
        )

    def _evaluate(self, build: Build) -> Outcome:
        # Knobs that change nothing give the same code, which is timed once.
        key = build.identity or build.config
        if build.status != "ok":
            # It may be compiled again, and then work.
            return self._target.evaluate(build, math.inf)
        if key not in self._outcomes:
            outcome = self._target.evaluate(build, self._slow_factor * self._best_us)
            if outcome.timing:
                self.watch.timed(build.config)
                self._best_us = min(self._best_us, outcome.timing.time_us)
            self._outcomes[key] = self._target.meter(build, outcome, energy.ROUGH_S)
        return self._outcomes[key]

    def _update(self, trial: Trial, outcome: Outcome) -> Trial:
        if outcome.status != "ok":
            untimed = dict.fromkeys(("time_us", "spread_us", "energy"))
            trial = replace(trial, status=outcome.status, reason=outcome.reason, **untimed)
        elif timing := outcome.timing:
            trial = replace(
                trial,
                status="ok",
                time_us=timing.time_us,
                spread_us=timing.spread_us,
                energy=timing.energy,
            )
        self._trials[trial.config] = trial
        return trial
