"""The guided search: a model's predictions, corrected by the results so far.

The next config is the one with the greatest expected gain on the best so far. A config under way
already lowers the doubt about its neighbours, so a batch spreads out.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tunekit.core.settings import FEWEST_TRIALS
from tunekit.search.belief import belief
from tunekit.search.lattice import Floats, Lattice, Mask
from tunekit.search.process import CAPACITY, Process

# With no model, so many configs are drawn at random first.
_DRAWS = 8
# The scale of a config's possible gain, in standard deviations. More explores more.
_OPTIMISM = 0.65
# The search has settled when no config is expected to gain this share of the best cost.
_WORTHWHILE = 0.001


class Guide:
    """Configs are positions in the lattice, and a lower cost is better."""

    def __init__(
        self, lattice: Lattice, predicted: Floats | None, starts: Sequence[int], seed: int
    ) -> None:
        """`predicted` is infinite where the model has no answer: those are tried last."""
        self._lattice = lattice
        self._process = Process(lattice)
        self._luck = np.random.default_rng(seed).random(len(lattice.configs))
        self._prior = np.zeros(len(lattice.configs))
        self._foreseen = np.ones(len(lattice.configs), dtype=np.bool_)
        self._blind = True
        if predicted is not None and (finite := np.isfinite(predicted)).any():
            logs = np.log(np.where(finite, predicted, predicted[finite].max()))
            self._prior, self._foreseen, self._blind = logs - logs.min(), finite, False
        self._starts = starts
        self.taken: set[int] = set()
        # None for a config that did not work.
        self._costs: dict[int, float | None] = {}
        self._gains: Floats | None = None

    def choose(self, allowed: Mask) -> int:
        """The next config to try, among at least one allowed."""
        if self._blind or self.taken:
            for start in self._starts:
                if allowed[start]:
                    return start
        if (foreseen := allowed & self._foreseen).any():
            allowed = foreseen
        if self._blind and len(self.taken) < _DRAWS:
            scores = self._luck
        elif not self.taken:
            scores = -self._prior
        else:
            scores = self._log_gains() + 1e-6 * self._luck
        return int(np.where(allowed, scores, -np.inf).argmax())

    def take(self, position: int) -> None:
        """Note that a config is under way."""
        if position in self.taken:
            return
        if len(self._process.members) == CAPACITY:
            self._forget()
        self.taken.add(position)
        self._process.add(position)
        self._gains = None

    def tell(self, position: int, cost: float | None) -> None:
        self._costs[position] = cost
        self._gains = None

    def retell(self, costs: Mapping[int, float | None]) -> None:
        """Replace all the results."""
        if costs != self._costs:
            self._costs, self._gains = dict(costs), None

    def settled(self, allowed: Mask) -> bool:
        """Whether more trials are unlikely to pay."""
        if len(self._costs) < FEWEST_TRIALS or all(c is None for c in self._costs.values()):
            return False
        if any(allowed[start] for start in self._starts):
            return False
        return not (self._log_gains()[allowed] > math.log(_WORTHWHILE)).any()

    def _forget(self) -> None:
        """Make room in the process: keep the best results, and a sample of the rest."""
        members = self._process.members
        results = sorted((c, p) for p in members if (c := self._costs.get(p)) is not None)
        best = [position for _, position in results[: CAPACITY // 4]]
        rest = [position for position in members if position not in best]
        self._process = Process(self._lattice)
        for position in best + rest[1::2]:
            self._process.add(position)

    def _log_gains(self) -> Floats:
        if self._gains is None:
            mean, deviation = belief(self._process, self._prior, self._costs)
            # Expected improvement under a logistic distribution, whose long tails suit timings.
            scale = _OPTIMISM * deviation
            lead = (mean[self._process.members].min() - mean) / scale
            bounded = np.maximum(lead, -30)
            self._gains = np.log(scale * np.logaddexp(0, bounded)) + lead - bounded
        return self._gains
