"""The tensors that a program holds in registers when it holds the most."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from tunekit.ir.arithmetic import constant
from tunekit.ir.program import DOTS, REDUCTIONS, VIEWS, Program
from tunekit.ir.syntax import LOOPS, Op, Value, walk

# Their results take no registers beyond their operands'.
ALIASES = (*VIEWS, "tt.broadcast", "tt.expand_dims", "tt.splat")


class Held(NamedTuple):
    # What lasts from one step of a loop to the next, and the rest.
    carried_bytes: int
    working_bytes: int
    # Whether it holds them across a reduction. Loads and scans can go a few values at a time.
    at_once: bool


def peak(program: Program, size: Callable[[Value], int]) -> Held:
    """`size` is 0 for what lives elsewhere.

    Elementwise work is fused, so tensors are counted only where a whole tile must exist: at loads,
    dots and reductions.
    """
    ops = program.function.ops
    position = {op: index for index, op in enumerate(ops)}
    ends = {loop: position[loop] + sum(1 for _ in walk(loop.blocks)) for loop in program.loops}
    born: dict[Value, int] = {}
    dies: dict[Value, float] = {}
    carried: set[Value] = set()
    for index, op in enumerate(ops):
        for slot, operand in enumerate(op.operands):
            while source := _held_as(operand):
                operand = source
            if operand not in born:
                continue
            # A dot adds to its accumulator in place, and holds its other operands meanwhile.
            last = index + 0.5 * (op in program.sites or (op.name in DOTS and slot < 2))
            loop = op.loop
            while loop and born[operand] < position[loop]:
                last, loop = ends[loop] + 0.5, loop.loop
                carried.add(operand)
            dies[operand] = max(dies[operand], last)
        arguments = op.blocks[-1].arguments if op.name in LOOPS else []
        carried.update(arguments, op.operands if op.name == "scf.yield" and op.loop else ())
        for value in *arguments, *op.results:
            if (
                value.type.shape
                and op.name != "arith.constant"
                and size(value)
                and not _held_as(value)
            ):
                born[value] = index if value in arguments else _end(op, position)
                dies[value] = born[value]

    # The totals change at these positions. At a load, a widened value is still as it was loaded.
    full: dict[int, int] = defaultdict(int)
    packed: dict[int, int] = defaultdict(int)

    def packed_size(value: Value) -> int:
        loaded = value.op.operands[0] if value.op and value.op.name == "arith.extf" else value
        return loaded.type.size_bytes if loaded.op in program.sites else size(value)

    for value, start in born.items():
        widened = packed_size(value) if value.op in program.sites else size(value)
        for changes, amount in (full, widened), (packed, packed_size(value)):
            changes[start] += amount
            changes[int(dies[value] + 0.5)] -= amount
    live = live_packed = 0
    most = 0, 0, False
    for index, op in enumerate(ops):
        live, live_packed = live + full[index], live_packed + packed[index]
        if op.name in DOTS + REDUCTIONS:
            most = max(most, (live, index, False))
        elif op in program.sites and op.results:
            most = max(most, (live_packed, index, True))
    total, when, at_load = most
    # What a loop does not use may still have to outlast it.
    entered = position[loop] if (loop := ops[when].loop) else 0
    held = (v for v in born if (v in carried or born[v] < entered) and born[v] <= when < dies[v])
    carried_bytes = sum(map(packed_size if at_load else size, held))
    return Held(carried_bytes, total - carried_bytes, ops[when].name == "tt.reduce")


def pointer_bytes(loop: Op) -> int:
    """Tiles of pointers that a loop hands on to an outer one's next step.

    Triton does not give those the layout of their loads, and so keeps a pointer for each element.
    """
    handed = set(loop.results).intersection(loop.loop.blocks[-1].yielded if loop.loop else ())
    return sum(8 * v.type.elements for v in handed if v.type.shape and v.type.pointer)


def _held_as(value: Value) -> Value | None:
    """The value whose registers it uses, if it is a view or a masked form of one."""
    op = value.op
    if op and op.name == "arith.select" and constant(op.operands[2].op) is not None:
        return op.operands[1] if constant(op.operands[1].op) is None else None
    return op.operands[0] if op and op.name in ALIASES else None


def _end(op: Op, position: dict[Op, int]) -> int:
    """Where its results appear: after its regions, if it has any."""
    inner = [each for each in walk(op.blocks) if each in position]
    return position[inner[-1] if inner else op]
