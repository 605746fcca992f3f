"""A Gaussian process over a lattice: how far one config's result speaks for the others."""

import math
from collections.abc import Sequence

import numpy as np

from tunekit.search.lattice import Floats, Lattice

# Shares of the variance: common to nearby configs, due to single knobs, and a config's own.
_NEARBY, _KNOBS, _OWN = 0.7, 0.27, 0.03
# The variance of what all configs have in common. It is large because it is unknown.
_LEVEL = 4.0
# Correlation falls by e to this power: for any change of a knob, and across its whole range.
_CHANGE, _RANGE = 0.04, 0.5

CAPACITY = 128


class Process:
    """It has unit variance, and does not depend on the results, so it grows a row at a time.

    Products with the whole space use einsum, since BLAS's threads would fight the compilers.
    """

    def __init__(self, lattice: Lattice) -> None:
        self._knobs = [
            (lattice.points[:, column], len(values), any(isinstance(v, str) for v in values))
            for column, values in enumerate(lattice.knobs.values())
            if len(values) > 1
        ]
        self.members: list[int] = []
        # What is left of each config's variance once the members' results are known.
        self.variance = np.full(len(lattice.configs), 1 + _LEVEL)
        # The Cholesky factor of the members' covariance, and its extension to every config.
        self._factor = np.zeros((CAPACITY, CAPACITY))
        self._rows = np.empty((CAPACITY, len(lattice.configs)))

    def add(self, position: int) -> None:
        count = len(self.members)
        rows = self._rows[:count]
        explained = np.einsum("i,ij->j", rows[:, position], rows)
        residual = self._covariance(position) - explained
        self._rows[count] = residual / math.sqrt(residual[position])
        self._factor[count, : count + 1] = self._rows[: count + 1, position]
        self.variance = np.maximum(self.variance - self._rows[count] ** 2, 1e-12)
        self.members.append(position)

    def gram(self, slots: Sequence[int]) -> Floats:
        """The covariance of some of the members, given by their places among them."""
        factor = self._factor[slots, : len(self.members)]
        gram: Floats = np.einsum("ik,jk->ij", factor, factor)
        return gram

    def spread(self, slots: Sequence[int], weights: Floats) -> Floats:
        """The weighted sum of those members' covariances with every config."""
        count = len(self.members)
        mix = np.einsum("i,ij->j", weights, self._factor[slots, :count])
        total: Floats = np.einsum("i,ij->j", mix, self._rows[:count])
        return total

    def _covariance(self, position: int) -> Floats:
        distance = np.zeros(len(self.variance))
        for indices, size, unordered in self._knobs:
            steps = np.abs(np.arange(size) - indices[position])
            share = np.minimum(steps, 1) if unordered else steps / (size - 1)
            distance += (_CHANGE * (steps > 0) + _RANGE * share)[indices]
        farthest = (_CHANGE + _RANGE) * max(len(self._knobs), 1)
        column: Floats = _NEARBY * np.exp(-distance) + _KNOBS * (1 - distance / farthest)
        column[position] += _OWN
        return column + _LEVEL
