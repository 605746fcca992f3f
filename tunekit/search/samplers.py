"""Optuna samplers that choose whole configs from a list, each at most once."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from optuna import Study
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from tunekit.core.space import Space

Floats = NDArray[np.float64]


class Lattice:
    """A space as Optuna sees it: each knob is an index into its ordered values."""

    def __init__(self, space: Space) -> None:
        self.configs = space.configs
        self.positions = {config: position for position, config in enumerate(space.configs)}
        self.distributions: dict[str, BaseDistribution] = {
            name: IntDistribution(0, len(values) - 1) for name, values in space.knobs.items()
        }
        points = [space.indices(config) for config in space.configs]
        self.points = np.array(points, dtype=np.float64)
        self._by_point = {point: position for position, point in enumerate(points)}

    def params(self, position: int) -> dict[str, int]:
        return dict(zip(self.distributions, map(int, self.points[position]), strict=True))

    def point(self, params: dict[str, Any]) -> tuple[int, ...]:
        return tuple(params[name] for name in self.distributions)

    def position(self, params: dict[str, Any]) -> int | None:
        """Where those indices stand in the list of configs; None for a hole in the lattice."""
        return self._by_point.get(self.point(params))

    def distances(self, point: Sequence[float] | Floats) -> Floats:
        """Steps of one knob at a time, from `point` to every config."""
        steps: Floats = np.abs(self.points - np.asarray(point)).sum(axis=1)
        return steps


class ListSampler(BaseSampler):
    """Proposes the open config with the lowest score."""

    def __init__(self, lattice: Lattice, candidates: NDArray[np.bool_]) -> None:
        self._lattice = lattice
        self._open = candidates.copy()

    @abc.abstractmethod
    def scores(self) -> Floats: ...

    def chosen(self, position: int) -> None:
        """Called for each proposal, before its result is known."""

    def take(self, position: int) -> None:
        self._open[position] = False
        self.chosen(position)

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self._lattice.distributions

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        position = int(np.where(self._open, self.scores(), np.inf).argmin())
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

    def __init__(self, lattice: Lattice, candidates: NDArray[np.bool_], seed: int | None) -> None:
        super().__init__(lattice, candidates)
        self._order = np.arange(len(candidates), dtype=np.float64)
        if seed is not None:
            np.random.default_rng(seed).shuffle(self._order)

    def scores(self) -> Floats:
        return self._order


class GuidedSampler(ListSampler):
    """Starts from the model's best configs, and learns where the model is wrong.

    The model's error in log time is taken for a Gaussian process in which configs a few knob
    steps apart err alike, and so do those that share a knob's value. The next config is the one
    that could most plausibly be the fastest. A config under way already lowers the doubt about
    its neighbours, so a batch spreads out. With no model, every config starts out alike.
    """

    # The model's error: from config to config, for each knob's value, and common to all.
    _ERROR = 0.15
    _EFFECT = 0.06
    _BIAS = 0.3
    _NOISE = 0.015
    _REACH_STEPS = 5.0
    _OPTIMISM = 1.0
    # Past this many trials, the process costs more than it teaches.
    _MEMORY = 128

    def __init__(
        self,
        lattice: Lattice,
        candidates: NDArray[np.bool_],
        predicted_us: Floats | None,
        seed: int,
    ) -> None:
        super().__init__(lattice, candidates)
        self._blind = predicted_us is None
        if predicted_us is None:
            predicted_us = np.ones(len(candidates))
        # The seed only breaks ties.
        jitter = np.random.default_rng(seed).uniform(0, 1e-9, len(predicted_us))
        self._prior = np.log(predicted_us) + jitter
        self._asked: list[int] = []
        self._columns: list[Floats] = []
        self._errors: dict[int, float] = {}
        self._whitened: list[Floats] = []
        self._variance = np.full(len(predicted_us), self._covariance(0)[0])

    def scores(self) -> Floats:
        mean = self._prior
        known = [i for i, position in enumerate(self._asked) if position in self._errors]
        if known:
            columns = np.array([self._columns[i] for i in known])
            positions = [self._asked[i] for i in known]
            gram = columns[:, positions] + self._NOISE**2 * np.eye(len(known))
            errors = np.array([self._errors[position] for position in positions])
            # With no model to set the scale, an untried config is taken for an average one.
            weights = np.linalg.solve(gram, errors - errors.mean() if self._blind else errors)
            mean = mean + np.einsum("i,ij->j", weights, columns)
        scores: Floats = mean - self._OPTIMISM * np.sqrt(self._variance)
        return scores

    def chosen(self, position: int) -> None:
        if len(self._asked) == self._MEMORY:
            return
        column = self._covariance(position)
        # One more step of a Cholesky factorization gives the variance that remains.
        residual = column - sum(row * row[position] for row in self._whitened)
        row = residual / math.sqrt(residual[position] + self._NOISE**2)
        self._variance = np.maximum(self._variance - row**2, 0)
        self._asked.append(position)
        self._columns.append(column)
        self._whitened.append(row)

    def _covariance(self, position: int) -> Floats:
        steps = np.abs(self._lattice.points - self._lattice.points[position])
        nearby = self._ERROR**2 * np.exp(-steps.sum(axis=1) / self._REACH_STEPS)
        column: Floats = nearby + self._EFFECT**2 * (steps == 0).sum(axis=1) + self._BIAS**2
        return column

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        position = self._lattice.position(trial.params)
        if values and position is not None:
            # A cliff, such as a spill, says little about the configs around it.
            error = math.log(values[0]) - self._prior[position]
            typical = float(np.median([*self._errors.values()] or error))
            self._errors[position] = min(error, typical + 3 * self._ERROR)
