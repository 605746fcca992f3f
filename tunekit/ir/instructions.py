"""The work of operations: flops, vector instructions, and how a reduction crosses threads."""

import math
from typing import NamedTuple

from tunekit.ir.liveness import ALIASES
from tunekit.ir.program import DOTS, REDUCTIONS, Program, depth
from tunekit.ir.sampling import Sample
from tunekit.ir.syntax import Op, Value, closure, walk

# Only 64 of an SM's 128 lanes do integer work, comparisons and conversions.
_HALF_RATE = (
    *("andi", "ori", "xori", "shli", "shrsi", "shrui", "addi", "subi", "muli", "cmpi", "cmpf"),
    *("select", "maxnumf", "minnumf", "maximumf", "minimumf", "sitofp", "uitofp", "fptosi"),
)
# For each element. Any other operation takes one.
_COSTS = {
    **dict.fromkeys((*ALIASES, *DOTS, "arith.constant", "tt.make_range", "tt.bitcast"), 0.0),
    **dict.fromkeys(("tt.split", "tt.join", "tt.cat", "arith.negf", "math.absf"), 0.0),
    "arith.truncf": 0.5,
    **{f"arith.{name}": 2.0 for name in _HALF_RATE},
    # The special function unit is slower than the others, and works beside them.
    **dict.fromkeys(("math.exp2", "math.sqrt", "math.rsqrt"), 2.0),
    **dict.fromkeys(("math.exp", "arith.divf", "tt.gather"), 5.0),
    **dict.fromkeys(("tt.precise_divf", "tt.precise_sqrt"), 10.0),
    **dict.fromkeys(("math.log", "math.log2", "tt.extern_elementwise"), 20.0),
    **dict.fromkeys(("arith.divsi", "arith.remsi", "arith.divui", "arith.remui"), 20.0),
    **dict.fromkeys(("math.sin", "math.cos", "math.erf"), 30.0),
}
# Handing a partial result to another warp through shared memory.
_EXCHANGE = 10
_ARITHMETIC = ("arith.addf", "arith.subf", "arith.mulf", "arith.divf", "math.", *REDUCTIONS)


def cost(op: Op, program: Program) -> tuple[int, float]:
    """The elements that it works on, and the instructions for each. Indexing is not counted."""
    if op.name in REDUCTIONS:
        # A scan goes over its elements twice.
        passes = 2 if op.name == "tt.scan" else 1
        return op.operands[0].type.elements, passes * (len(op.blocks[0].ops) - 1)
    result = op.results[0] if op.results else None
    if not result or not result.type.shape or result in program.indices:
        return 0, 0
    if op in program.sites or op.blocks:
        return 0, 0
    if op.name == "arith.mulf" and [u.name for u in result.users] in (
        ["arith.addf"],
        ["arith.subf"],
    ):
        return 0, 0
    if op.name == "arith.divf" and (by := op.operands[1].op) and by.name in ALIASES:
        # The reciprocal is taken once.
        return result.type.elements, 2
    return result.type.elements, _COSTS.get(op.name, 1)


def flops(sample: Sample) -> int:
    """Of the whole launch, or 0 if the sample cannot tell."""
    if sample.has_idlers or sample.assumed - sample.program.sites.keys():
        return 0
    ops = [op for op in sample.program.function.ops if sample.count(op)]
    each = {op: 2 * op.results[0].type.elements * depth(op) for op in ops if op.name in DOTS}
    each = each or {
        op: op.operands[0].type.elements
        for op in ops
        if op.name.startswith(_ARITHMETIC) and op.operands[0].type.floating
    }
    # In a skimmed loop, only what runs at every step has an exact count.
    for loop in sample.skimmed:
        if any(op in each and op.block.parent is not loop for op in walk(loop.blocks)):
            return 0
    return round(sample.population * sum(sample.count(op) * n for op, n in each.items()))


class Layout(NamedTuple):
    """How threads share a tile: each takes `vector` neighbours along `axis`, and then the next."""

    threads: int
    lanes: int
    # From the last axis, which is -1.
    axis: int
    vector: int

    def spread(self, shape: tuple[int, ...], axis: int) -> tuple[int, int]:
        """The threads along `axis`, and those along the axes that vary faster."""
        first = self.axis % len(shape)
        vector = min(self.vector, max(math.prod(shape) // self.threads, 1))
        faster = 1
        for each in first, *(other for other in reversed(range(len(shape))) if other != first):
            along = max(
                min(shape[each] // (vector if each == first else 1), self.threads // faster), 1
            )
            if each == axis:
                break
            faster *= along
        return along, faster


def broadcasts(ops: list[Op], program: Program) -> dict[Op, tuple[tuple[int, ...], int]]:
    """The operations on a vector that is then spread over a tile: that tile, and the new axis.

    They run in the tile's layout, so that all threads along the axis repeat them.
    """

    def sources(value: Value) -> list[Value]:
        op = value.op
        if op is None or op.blocks or op in program.sites:
            return []
        return [each for each in op.operands if each.type.elements == value.type.elements]

    found: dict[Op, tuple[tuple[int, ...], int]] = {}
    for op in ops:
        if op.name == "tt.broadcast" and op.results[0] not in program.indices:
            shape, narrow = op.results[0].type.shape, op.operands[0].type.shape
            axis = max(range(len(shape)), key=lambda axis: shape[axis] // narrow[axis])
            spread = closure(op.operands, sources)
            found |= {v.op: (shape, axis) for v in spread if v.op and not v.op.blocks}
    return found


class Crossing(NamedTuple):
    """What a reduction or scan takes beyond each thread's own elements."""

    # Of single threads.
    instructions: float
    rounds: int
    barriers: int
    column_sums: int


def crossing(op: Op, layout: Layout, in_matrix: bool) -> Crossing:
    """`in_matrix` is for a dot's result, of which four lanes share a row and a warp has 16 rows."""
    tile, axis = op.operands[0].type, op.number("axis") or 0
    if in_matrix and len(tile.shape) == 2:
        along, faster = (4, 1) if axis else (layout.threads // 4, 4)
    else:
        along, faster = layout.spread(tile.shape, axis)
    in_warp = min(along, max(layout.lanes // faster, 1))
    warps, results = along // in_warp, tile.elements // tile.shape[axis]
    # A butterfly takes a shuffle and an add for each halving.
    shares, halvings = results * along, in_warp.bit_length() - 1
    each = 2 * halvings + _EXCHANGE * (warps > 1)
    if op.name == "tt.scan":
        # Each run of a thread's neighbours along the axis is scanned across the threads, with a
        # select for each halving.
        shares = tile.elements // (layout.vector if axis == layout.axis % len(tile.shape) else 1)
        each += halvings
    return Crossing(
        instructions=len(op.operands) * each * max(shares, layout.threads),
        rounds=along > 1,
        barriers=warps > 1,
        column_sums=results * warps * (warps > 1 and faster > 1),
    )
