"""The search loop's Optuna samplers, which choose whole configs from a list, each at most once."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from tunekit.search.guide import Guide
from tunekit.search.lattice import Lattice, Mask


def distributions(lattice: Lattice) -> dict[str, BaseDistribution]:
    return {name: IntDistribution(0, len(values) - 1) for name, values in lattice.knobs.items()}


class ListSampler(BaseSampler):
    def __init__(self, lattice: Lattice, candidates: Mask) -> None:
        self._lattice = lattice
        self._distributions = distributions(lattice)
        self._open = candidates.copy()

    @abc.abstractmethod
    def choose(self) -> int:
        """The position of an open config."""

    def take(self, position: int) -> None:
        """Called for each proposal, before its result is known."""
        self._open[position] = False

    def settled(self) -> bool:
        """Whether more trials are unlikely to pay."""
        return False

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self._distributions

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        position = self.choose()
        self.take(position)
        return self._lattice.params(position)

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: Any
    ) -> Any:
        raise ValueError(f"{param_name} is not a knob of this sampler's space")


class OrderedSampler(ListSampler):
    """`grid` in the space's own order, or `random` in a shuffled one.

    Optuna's own two draw from the whole product of the knobs, most of which is holes.
    """

    def __init__(self, lattice: Lattice, candidates: Mask, seed: int | None) -> None:
        super().__init__(lattice, candidates)
        self._order = np.arange(len(candidates), dtype=np.float64)
        if seed is not None:
            np.random.default_rng(seed).shuffle(self._order)

    def choose(self) -> int:
        return int(np.where(self._open, self._order, np.inf).argmin())


class GuideSampler(ListSampler):
    """`guided`."""

    def __init__(self, lattice: Lattice, candidates: Mask, guide: Guide) -> None:
        super().__init__(lattice, candidates)
        self._guide = guide

    def choose(self) -> int:
        return self._guide.choose(self._open)

    def take(self, position: int) -> None:
        super().take(position)
        self._guide.take(position)

    def settled(self) -> bool:
        return self._guide.settled(self._open)

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        if (position := self._lattice.position(trial.params)) is not None:
            self._guide.tell(position, values[0] if values else None)
