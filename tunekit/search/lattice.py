"""A space as the samplers see it: each knob is an index into its ordered values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunekit.core.space import Space

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


class Lattice:
    """A config's position is its place in the space's list, and its point is its indices."""

    def __init__(self, space: Space) -> None:
        self.knobs = space.knobs
        self.configs = space.configs
        self.positions = {config: position for position, config in enumerate(space.configs)}
        indices = [(name, {v: i for i, v in enumerate(vs)}) for name, vs in space.knobs.items()]
        points = [tuple(index[c[name]] for name, index in indices) for c in space.configs]
        # Samplers read it a knob at a time.
        self.points = np.array(points, dtype=np.intp, order="F")
        self._by_point = {point: position for position, point in enumerate(points)}

    def params(self, position: int) -> dict[str, int]:
        return dict(zip(self.knobs, map(int, self.points[position]), strict=True))

    def point(self, params: dict[str, Any]) -> tuple[int, ...]:
        return tuple(params[name] for name in self.knobs)

    def position(self, params: dict[str, Any]) -> int | None:
        """Where those indices stand in the list of configs; None for a hole in the lattice."""
        return self._by_point.get(self.point(params))

    def distances(self, point: Sequence[int]) -> Floats:
        """Steps of one knob at a time, from `point` to every config."""
        steps: Floats = np.abs(self.points - np.asarray(point)).sum(axis=1, dtype=np.float64)
        return steps
