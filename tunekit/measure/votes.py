"""Checking an output with no reference: configs vote with their results."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from tunekit.core.config import Config
from tunekit.core.launch import COMPILER_KNOBS
from tunekit.measure import compare
from tunekit.measure.buffers import Slot
from tunekit.measure.compare import Limit, Written, agree_where_both_wrote, describe_mismatch, error

# The distinct results of one output that are kept to compare with.
_KEPT = 4


class Vote(NamedTuple):
    # Equal for results that agree.
    label: int
    written: Written
    grid: Sequence[int]


class Votes:
    """`limit` takes the size of a typical value. `keep` copies a tensor."""

    def __init__(
        self, slot: Slot, limit: Callable[[float], Limit], keep: Callable[[Tensor], Tensor]
    ) -> None:
        self.cast: dict[Config, Vote] = {}
        self._slot, self._limit, self._keep = slot, limit, keep
        # A result for each label, and its typical value.
        self._examples: dict[int, tuple[Tensor, float]] = {}
        self._labels = 0

    def add(self, config: Config, result: Tensor, written: Written, grid: Sequence[int]) -> None:
        typical = written.typical if written.elements else _typical_of_untouched(result)
        vote, counts = Vote(self._label(result, typical), written, grid), self._counts()
        # A config that races may be right now and then, so its odd result is the one that counts.
        if config not in self.cast or counts[vote.label] < counts[self.cast[config].label]:
            self.cast[config] = vote

    def majority(self) -> int | None:
        (label, most), (_, second) = [*self._counts().most_common(2), (0, 0), (0, 0)][:2]
        # Configs with the same blocks agree even on per-block sums, so half is not enough for them.
        blocks = {
            tuple(v for name, v in config.items() if name not in (*COMPILER_KNOBS, "num_ctas"))
            for config, vote in self.cast.items()
            if vote.label == label
        }
        half = 2 * most == len(self.cast) and most >= 2 * second and len(blocks) > 1
        return label if 2 * most > len(self.cast) or half else None

    def only_one_side_wrote(self, config: Config) -> bool:
        """Whether it writes where the majority writes nothing at all, or the reverse."""
        majority = self.majority()
        agreeing = [vote for vote in self.cast.values() if vote.label == majority]
        theirs = any(vote.written.elements for vote in agreeing)
        return bool(agreeing) and theirs != bool(self.cast[config].written.elements)

    def outvoted(self) -> Iterator[tuple[Config, str | None]]:
        """The configs that lose, each with its mismatch, or None if only its layout differs."""
        majority = self.majority()
        # With no majority, a config loses only if it skips a part of the fullest result.
        fullest = max(self.cast.values(), key=lambda vote: vote.written.elements).label
        right = fullest if majority is None else majority
        if right not in self._examples:
            return
        expected, typical = self._examples[right]
        agreeing = [vote for vote in self.cast.values() if vote.label == right]
        limit, before = self._limit(typical), self._slot.initial()
        for config, vote in self.cast.items():
            if vote.label == right:
                continue
            got, _ = self._examples.get(vote.label, (None, 0))
            skips = got is not None and agree_where_both_wrote(got, expected, before, limit)
            per_program, same_grid = (
                _follows_the_grid(vote, agreeing),
                vote.grid == agreeing[0].grid,
            )
            if (per_program and not skips) or _sums_alike(vote.written, agreeing[0].written, limit):
                yield config, None
            elif majority is not None or (skips and vote.written.elements and same_grid):
                size = "other values" if got is None else describe_mismatch(got, expected, limit)
                yield (
                    config,
                    f"{self._slot.name}: {size}, by {len(agreeing)} of {len(self.cast)} configs",
                )

    def _counts(self) -> Counter[int]:
        return Counter(vote.label for vote in self.cast.values())

    def _label(self, result: Tensor, typical: float) -> int:
        counts = self._counts()
        ranked = sorted(self._examples, key=lambda label: (counts[label], label), reverse=True)
        for label in ranked:
            example, size = self._examples[label]
            limit = self._limit(size)
            if error(result, example, limit).within(limit):
                return label
        if len(ranked) == _KEPT:
            del self._examples[ranked[-1]]
        self._labels += 1
        self._examples[self._labels] = self._keep(result), typical
        return self._labels


def _typical_of_untouched(result: Tensor) -> float:
    """At most 1, since uninitialized memory can hold values that would excuse any difference."""
    return min(compare.written(result, result.new_zeros(()).expand_as(result)).typical, 1.0)


def _follows_the_grid(vote: Vote, others: Sequence[Vote]) -> bool:
    """Whether all wrote as many values for each program, as with partial sums, on other grids."""

    def shares(each: Vote) -> list[float]:
        return [each.written.elements / (n or 1) for n in (*each.grid, math.prod(each.grid))]

    if not vote.written.elements or any(
        o.written.elements == vote.written.elements for o in others
    ):
        return False
    return any(len(set(axis)) == 1 for axis in zip(*map(shares, [vote, *others]), strict=False))


def _sums_alike(first: Written, second: Written, limit: Limit) -> bool:
    """Whether they could be the same sum, split into clearly different numbers of parts."""
    few, many = sorted((first, second))
    if not few.elements or many.elements < 1.25 * few.elements:
        return False
    # The size that a sum of that many values has by chance.
    scale = many.typical * math.sqrt(many.elements) + abs(many.total)
    return abs(few.total - many.total) <= min(limit.worst, 1 / 64) * limit.slope * scale
