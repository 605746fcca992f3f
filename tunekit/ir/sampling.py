"""A launch as a whole, from the traces of a few of its programs."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tunekit.core.footprint import Raster, Unmodeled
from tunekit.ir.program import Program, Site
from tunekit.ir.syntax import Op, closure, walk
from tunekit.ir.trace import ADDRESS_BITS, Trace, Tracer

# Where the inner samples lie along each axis of the grid, in eighths. They come in mirrored pairs,
# so work that grows evenly along an axis, as in causal attention, has its exact mean.
_EIGHTHS = ((1, 3, 1), (3, 7, 5))
# A tensor that is read this many times over, and is this small, stays in L1.
_CACHED_READS, _CACHED_BYTES = 8, 2**17
_NEXT_ENTRY_BYTES = 8
_MAX_GROUP = 64


class Tensor(NamedTuple):
    """An argument in memory. The one at index i has the address (i + 1) << ADDRESS_BITS."""

    name: str
    item_bytes: int
    # The stride in bytes and the size of each axis, but for those that repeat the same elements.
    axes: tuple[tuple[int, int], ...]

    @property
    def elements(self) -> int:
        return math.prod(size for _, size in self.axes)

    @property
    def size_bytes(self) -> int:
        return self.elements * self.item_bytes


class Sample:
    """Counts are means for one program, unless they say otherwise."""

    def __init__(
        self,
        program: Program,
        arguments: Sequence[Any],
        tensors: Sequence[Tensor],
        grid: Sequence[int],
    ) -> None:
        self.program, self.programs = program, math.prod(grid)
        self._grid, self._tensors = grid, tensors
        self._tracer = tracer = Tracer(program, arguments, grid)
        self._follow()
        if tracer.guesses:
            tracer.guesses = {loop: self._guess(loop) for loop in tracer.guesses}
            self._follow()
        self.patterns = tracer.patterns
        # What to multiply a mean by. For a persistent loop, the total of the trips is known.
        self.population: float = self.programs
        # Any loop from 0 whose step happens to be the grid's size looks persistent in program 0.
        self.persistent = {
            loop: tiles
            for loop, tiles in self.traces[0].persistent.items()
            if tiles > 0 and self.programs > 1 and all(loop in t.persistent for t in self.traces)
        }
        for loop, tiles in self.persistent.items():
            self.population = tiles / self.steps(loop)
        self.sites = [site for op, site in program.sites.items() if self.moved_bytes[op]]
        self._groups: dict[tuple[Tensor | None, bool], list[Site]] = defaultdict(list)
        for site in self.sites:
            self._groups[self.tensor(site), site.reads].append(site)
        self.cached = {
            site.op
            for (tensor, reads), sites in self._groups.items()
            if reads and tensor and tensor.size_bytes <= _CACHED_BYTES
            for site in sites
            if self.sharers(site) >= _CACHED_READS
        }
        # A loop that walks through a table finds most entries beside the one before.
        self.cached |= {
            op
            for op, stride in self.traces[0].strides.items()
            if program.sites[op].reads and not program.sites[op].tile.shape
            if abs(stride) <= _NEXT_ENTRY_BYTES
        }

    def _follow(self) -> None:
        chosen = _choose(self._grid)
        self.traces = [self._tracer.trace(index) for index in chosen]
        self._weights = list(chosen.values())
        self._runs = self._mean(lambda trace: trace.runs)
        elements = self._mean(lambda trace: trace.elements)
        self.moved_bytes = {
            op: elements[op] * site.tile.item_bytes for op, site in self.program.sites.items()
        }
        self._addresses = {op: at for t in self.traces for op, at in t.addresses.items()}
        self.assumed = set[Op]().union(*(trace.assumed for trace in self.traces))
        self.skimmed = set[Op]().union(*(trace.skimmed for trace in self.traces))
        moved = [sum(trace.elements.values()) for trace in self.traces]
        # Whether some programs move nothing, in a share that the sample cannot tell.
        self.has_idlers = self.programs > len(moved) and min(moved) == 0 < max(moved)

    def _mean(self, counts: Callable[[Trace], dict[Any, float]]) -> dict[Any, float]:
        means: dict[Any, float] = defaultdict(float)
        for trace, weight in zip(self.traces, self._weights, strict=True):
            for key, count in counts(trace).items():
                means[key] += weight * count
        return means

    def _guess(self, loop: Op) -> int:
        """The trips of a loop whose bounds are loaded: those that cover the axis it walks along.

        An outermost axis is taken to be shared evenly among the entries of the table of bounds.
        """
        program, strides = self.program, {k: v for t in self.traces for k, v in t.strides.items()}
        inside = (
            program.sites[op] for op in walk(loop.blocks) if op.loop is loop and strides.get(op)
        )
        site = max(inside, key=lambda site: self.moved_bytes[site.op], default=None)
        if site is None or (tensor := self.tensor(site)) is None:
            tiles = (program.sites[op] for op in walk(loop.blocks) if op in program.sites)
            if any(each.reads and each.tile.shape for each in tiles):
                # With a fixed guess, the smallest tile would always seem to have the least work.
                place = program.function.place(loop)
                raise Unmodeled(f"the loop at {place} depends on data, and no argument sizes it")
            return 1
        stride = abs(strides[site.op])
        pitch, size = max((axis for axis in tensor.axes if axis[0] <= stride), default=(stride, 1))
        deciding = (
            loop.operands[:2] if loop.name == "scf.for" else loop.blocks[0].ops[-1].operands[:1]
        )
        sources = closure(deciding, lambda v: () if program.is_opaque(v) else v.sources)
        tables = [
            t for v in sources if v.op in program.sites and (t := self.tensor(program.sites[v.op]))
        ]
        groups = 1
        if tables and (pitch, size) == max(tensor.axes):
            # A table that gives both ends has one entry more than there are groups.
            groups = max(table.elements for table in tables) - (len(tables) > len(set(tables)))
        return max(math.ceil(size * pitch / stride / max(groups, 1)), 1)

    def count(self, op: Op) -> float:
        """How often it runs."""
        return self._runs[op.block]

    def steps(self, loop: Op) -> float:
        return self._runs[loop.blocks[-1]]

    def trips(self, loop: Op) -> list[float]:
        """In each of the sampled programs that enter it."""
        entering = (trace.runs for trace in self.traces if trace.runs[loop.block])
        return [runs[loop.blocks[-1]] / runs[loop.block] for runs in entering]

    def tensor(self, site: Site) -> Tensor | None:
        """None for memory that is no argument."""
        index = (self._addresses.get(site.op, 0) + (1 << ADDRESS_BITS - 1) >> ADDRESS_BITS) - 1
        return self._tensors[index] if 0 <= index < len(self._tensors) else None

    def sharers(self, site: Site) -> float:
        """How many times over the launch moves the site's tensor through it."""
        tensor = self.tensor(site)
        return (
            self.programs * self.moved_bytes[site.op] / max(tensor.size_bytes, 1) if tensor else 0
        )

    def _most_bytes(self, sites: Iterable[Site]) -> float:
        listed = list(sites)
        return max(sum(t.elements[s.op] * s.tile.item_bytes for s in listed) for t in self.traces)

    def dram_bytes(self) -> int:
        """Each byte that is touched, once. Atomics read it too."""
        total = 0.0
        for (tensor, _), sites in self._groups.items():
            # The busiest program is used, since a sample's mean may miss by a few tiles.
            touched = self.programs * self._most_bytes(sites)
            touched = min(touched, tensor.size_bytes) if tensor else touched
            total += touched * (1 + any(site.atomic for site in sites))
        return round(total)

    def reread_bytes(self) -> float:
        """What a program loads in one loop and again in another."""
        total = 0.0
        for (tensor, reads), sites in self._groups.items():
            loops: dict[Op | None, float] = defaultdict(float)
            for site in sites if reads and tensor else ():
                loops[site.op.loop] += self.moved_bytes[site.op] * (site.op not in self.cached)
            if tensor and len(loops) > 1:
                share = max(*loops.values(), tensor.size_bytes / self.programs)
                total += max(sum(loops.values()) - share, 0)
        return total

    def raster(self, tiles: int) -> Raster | None:
        """The order in which tiles share what they load, found by comparing neighbours."""
        panels: dict[Tensor, float] = {}
        for (tensor, reads), sites in self._groups.items():
            loaded = self.population * sum(self.moved_bytes[site.op] for site in sites)
            if reads and tensor and loaded >= 1.5 * tensor.size_bytes:
                panels[tensor] = loaded / tiles
        if not panels:
            return None
        first = self.traces[0].addresses

        def shared_with(number: int) -> set[Tensor]:
            x, y, _ = self._grid
            trace = self._tracer.trace((number % x, number // x % y, number // (x * y)), True)
            same = (op for op, at in trace.addresses.items() if first.get(op) == at)
            return {t for op in same if (t := self.tensor(self.program.sites[op])) in panels and t}

        def sharers(tensors: Iterable[Tensor]) -> int:
            largest = max(tensors, key=panels.__getitem__)
            return min(max(round(panels[largest] * tiles / largest.size_bytes), 1), tiles)

        down, group_rows = shared_with(1) if self.programs > 1 else set(), 1
        # A small vector that all share, such as a bias, says nothing of the order.
        down = {tensor for tensor in down if panels[tensor] >= max(panels.values()) / 64}
        if down:
            rows, group_rows = sharers(down), 2
            while group_rows < min(rows, self.programs) and shared_with(group_rows) & down:
                group_rows = 2 * group_rows if group_rows < _MAX_GROUP else rows
            cols = min(sharers(panels.keys() - down), tiles // rows) if panels.keys() - down else 1
        else:
            down, rows = set(panels), sharers(panels)
            cols = tiles // rows
        return Raster(
            rows=rows,
            cols=cols,
            group_rows=min(group_rows, rows),
            row_panel_bytes=round(sum(panels[tensor] for tensor in panels.keys() - down)),
            col_panel_bytes=round(sum(panels[tensor] for tensor in down)),
        )


def _choose(grid: Sequence[int]) -> dict[tuple[int, ...], float]:
    """The programs to follow, from the first, and the share of the grid that each stands for."""
    programs = math.prod(grid)
    if programs <= 6:
        x, y, _ = grid
        return {(n % x, n // x % y, n // (x * y)): 1 / programs for n in range(programs)}
    chosen: dict[tuple[int, ...], float] = defaultdict(float)
    inner = [[size * n // 8 for size, n in zip(grid, row, strict=True)] for row in _EIGHTHS]
    for index, weight in ([0, 0, 0], 1), *((index, (programs - 2) / 4) for index in inner):
        chosen[tuple(index)] += weight / programs
        mirrored = tuple(size - 1 - at for size, at in zip(grid, index, strict=True))
        chosen[mirrored] += weight / programs
    return chosen
