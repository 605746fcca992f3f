"""Checking and timing compiled configs. Subclasses say how one is launched, and on what."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from msgspec.structs import replace

from tunekit.compile.pool import Build
from tunekit.core.config import Config
from tunekit.measure.base import Entrant, Outcome, TrialFailed
from tunekit.measure.timers import Timer, summarize
from tunekit.measure.validate import Validator

# A race may show only now and then, so a finalist is checked this many more times.
_FINAL_CHECKS = 3


class TrialRunner(ABC):
    validator: Validator
    # Whether each round of interleaved timing starts with another entrant.
    rotates = True

    def __init__(self) -> None:
        self._wrong: dict[Config, str] = {}

    @abstractmethod
    def validate(self, build: Build) -> str | None:
        """Launch a config once on fresh buffers, and return what the validator says."""

    @abstractmethod
    def timer(self, build: Build, likely_us: float = float("inf")) -> Timer: ...

    @abstractmethod
    def rounds(self, finalists: Mapping[Entrant, Build]) -> int:
        """How often each finalist is timed. With 0, their first checks and times stand."""

    def baselines(self) -> Mapping[str, Timer]:
        """What to time beside the finalists."""
        return {}

    def evaluate(self, build: Build, slow_us: float) -> Outcome:
        """Check a config, and time it roughly if it is right."""
        try:
            self._check(build)
            return Outcome("ok", timing=self.timer(build, slow_us).rough(slow_us))
        except TrialFailed as failure:
            return failure.outcome

    def confirm(self, finalists: Mapping[Entrant, Build]) -> dict[Entrant, Outcome]:
        """Check the finalists again, and time them interleaved with the baselines.

        The result also holds every other config that has turned out wrong since its trial.
        """
        rejected = self.validator.rejections()
        running = {name: build for name, build in finalists.items() if build.config not in rejected}
        rounds = self.rounds(running)
        outcomes: dict[Entrant, Outcome] = dict.fromkeys(running, Outcome("ok"))
        timers: dict[Entrant, Timer] = dict(self.baselines().items() if finalists else ())
        for name, build in running.items() if rounds else ():
            try:
                for _ in range(_FINAL_CHECKS):
                    self._check(build)
                timers[name] = self.timer(build)
            except TrialFailed as failure:
                outcomes[name] = failure.outcome
        outcomes |= interleave(timers, rounds, self.rotates)

        for name, build in running.items():
            if outcomes[name].status == "ok":
                notes = self.validator.unchecked(build.config).items()
                outcomes[name] = replace(outcomes[name], unchecked=tuple(map(": ".join, notes)))
        doubted, rejected = self.validator.rejections(), self.validator.rejections(doubts=False)
        outcomes |= {config: Outcome("pruned", reason) for config, reason in doubted.items()}
        if remark := self.validator.consensus():
            rejected |= {config: f"{reason}. {remark}" for config, reason in self._wrong.items()}
        return outcomes | {config: Outcome("wrong", reason) for config, reason in rejected.items()}

    def _check(self, build: Build) -> None:
        self.validator.matrix_units |= bool(build.resources.matrix_instruction)
        if mismatch := self.validate(build):
            self._wrong[build.config] = mismatch
            raise TrialFailed("wrong", mismatch)


def interleave(
    timers: Mapping[Entrant, Timer], rounds: int, rotate: bool = True
) -> dict[Entrant, Outcome]:
    """Time them in turns, so that a drift of the clock meets all alike."""
    names = list(timers)
    samples: dict[Entrant, list[float]] = {name: [] for name in names}
    failures: dict[Entrant, Outcome] = {}
    for turn in range(rounds if names else 0):
        first = turn % len(names) * rotate
        for name in (name for name in names[first:] + names[:first] if name not in failures):
            try:
                samples[name].append(timers[name].sample_us())
            except TrialFailed as failure:
                failures[name] = failure.outcome
    return {n: Outcome("ok", timing=summarize(us)) for n, us in samples.items() if us} | failures
