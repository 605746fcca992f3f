"""How a search is to be run."""

import math
from numbers import Real

from msgspec import Struct

from tunekit.core.errors import InputError, choose, quote, whole_number

MODES = ("auto", "measure", "model")
SAMPLERS = ("guided", "tpe", "random", "grid")
OBJECTIVES = ("time", "energy", "pareto")
DEFAULT_TRIALS = 48
# A search that may end early never does so before this many.
FEWEST_TRIALS = 16


class Settings(Struct, frozen=True, kw_only=True):
    sampler: str = "guided"
    trials: int | None = None
    timeout_s: float | None = None
    seed: int = 0
    prune: bool = True
    objective: str = "time"

    @property
    def metered(self) -> bool:
        return self.objective != "time"

    @property
    def trial_budget(self) -> int | None:
        """None for the whole space."""
        return self.trials or (None if self.sampler == "grid" else DEFAULT_TRIALS)

    @classmethod
    def parse(
        cls,
        sampler: str,
        trials: int | None,
        timeout: float | None,
        seed: int,
        prune: bool,
        objective: str = "time",
    ) -> "Settings":
        numeric = isinstance(timeout, Real) and not isinstance(timeout, bool)
        if timeout is not None and not (numeric and 0 < timeout < math.inf):
            raise InputError(f"timeout must be a number of seconds above 0, not {quote(timeout)}")
        return cls(
            sampler=choose("sampler", sampler, SAMPLERS),
            trials=None if trials is None else whole_number("trials", trials, 1, 10**9),
            timeout_s=None if timeout is None else float(timeout),
            seed=whole_number("seed", seed, 0, 2**32 - 1),
            prune=bool(prune),
            objective=choose("objective", objective, OBJECTIVES),
        )
