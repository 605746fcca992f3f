"""A load or store as the hardware sees it: its width, its waste and its waits."""

import math
from typing import NamedTuple

from tunekit.ir.patterns import Pattern
from tunekit.ir.program import DOTS, REDUCTIONS, VIEWS, Program, Site
from tunekit.ir.sampling import Sample
from tunekit.ir.syntax import Block, Op, Value, closure

SECTOR_BYTES, LINE_BYTES = 32, 128
_WIDEST_BYTES = 16


class Access(NamedTuple):
    site: Site
    pattern: Pattern
    # For one program: how often it runs, and the bytes that its masks let through.
    runs: float
    moved_bytes: float
    # The elements that the compiler can prove it may move with one instruction.
    vector: int
    # The neighbours that Triton gives to each thread. It goes by the pointers, and not the mask.
    owned: int
    # Many programs read it, and it stays in L1.
    cached: bool
    # The dots of which it is an operand as it stands, and whether it reaches one in any way.
    operand_of: list[Op]
    feeds_dot: bool

    @classmethod
    def of(cls, site: Site, sample: Sample, feeding: set[Value]) -> "Access":
        op, pattern = site.op, sample.patterns[site.op]
        vector = owned = _owned(site, pattern, sample.program)
        if site.mask:
            vector = min(owned, sample.program.alignment.constancy(site.mask, pattern.axis))
        return cls(
            site,
            pattern,
            sample.count(op),
            sample.moved_bytes[op],
            vector,
            owned,
            op in sample.cached,
            _dots_of(op.results[0]) if site.reads else [],
            site.reads and op.results[0] in feeding,
        )

    def width_bytes(self, threads: int) -> int:
        tile = self.site.tile
        share = self.vector if self.site.descriptor else max(tile.elements // threads, 1)
        return min(self.vector, share) * tile.item_bytes

    def issued(self, threads: int) -> int:
        """The instructions of single threads, each time."""
        if self.site.descriptor:
            return 0
        return max(self.site.tile.size_bytes // self.width_bytes(threads), threads)

    def repeated_bytes(self, threads: int) -> float:
        """What moves again if a thread's neighbours take several instructions.

        Each of those touches all the warp's sectors, and L2 must merge a store into its sector.
        """
        owned = min(self.owned, max(self.site.tile.elements // threads, 1))
        return self.moved_bytes * max(owned // self.vector - 1, 0) * (2 - self.site.reads)

    def wasted_bytes(self, unit_bytes: int) -> float:
        """The unused rest of the sectors or lines that one program's accesses touch."""
        run_bytes, pitch = self.pattern.run * self.site.tile.item_bytes, self.pattern.pitch_bytes
        if pitch <= run_bytes:
            return 0
        piece = min(run_bytes, unit_bytes)
        overhang = max(piece - math.gcd(pitch, unit_bytes), 0)
        return self.moved_bytes / piece * min(unit_bytes - piece + overhang, pitch - run_bytes)


def _owned(site: Site, pattern: Pattern, program: Program) -> int:
    item_bytes, alignment = site.tile.item_bytes, program.alignment
    if site.descriptor:
        return max(_WIDEST_BYTES // item_bytes, 1)
    limits = [
        min(alignment.divisor(site.address[0], pattern.axis), _WIDEST_BYTES) // item_bytes,
        alignment.contiguity(site.address[0], pattern.axis),
        pattern.run & -pattern.run,
    ]
    return max(min(limits), 1)


def _dots_of(value: Value) -> list[Op]:
    views = closure([value], lambda v: (u.results[0] for u in v.users if u.name in VIEWS))
    return [u for v in views for u in v.users if u.name in DOTS and v in u.operands[:2]]


def waits(block: Block, sample: Sample) -> int:
    """Its round trips to memory, one after another.

    Loads are in flight together, unless one needs another's value or comes after a store or a
    reduction, past which the compiler does not move it.
    """
    rounds, arriving, fenced = 0, set[Value](), True
    for op in block.ops:
        site = sample.program.sites.get(op)
        waiting = not arriving.isdisjoint(op.operands)
        returns = site and op.results and op.results[0].users and sample.moved_bytes[op]
        if returns and op not in sample.cached:
            if fenced or waiting:
                rounds, arriving, fenced = rounds + 1, set(), False
            arriving.update(op.results)
        elif waiting:
            arriving.update(op.results)
        if (
            (site and not site.reads)
            or op.name in (*REDUCTIONS, *DOTS)
            or op.name.startswith("scf.")
        ):
            fenced = True
    return rounds
