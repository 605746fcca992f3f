"""The registers that a thread takes: a weighted count of what it holds.

The weights are in registers.toml, which scripts/fit_registers.py fits to the compiler.
"""

import math
import tomllib
from functools import cache
from operator import mul
from pathlib import Path
from typing import NamedTuple

from tunekit.core.arithmetic import round_up
from tunekit.core.device import Architecture
from tunekit.core.footprint import Footprint

ROW_KINDS = ("pass", "stream", "staged", "carry")
# What a thread holds, in the order in which `holdings` counts it.
ROW_TERMS = (
    "base",  # indices, bounds and the program's own addresses
    "value",  # of the step's tile
    "carried",  # from step to step
    "vector_value",  # of a vector that all rows share
    "access",  # a load or store, with its address and mask
    "edge",  # a value that is stored by itself, through an address that it shares
    "staged_value",  # of a tile that comes through the pipeline
    "row",  # its address and its statistics
    "vectors",  # having shared vectors at all
)
DOT_TERMS = (
    "base",
    "accumulator",
    "held",  # any other value that is live at the dot
    "fragment",  # a register of a step's operands
    "async_load",  # a pointer that feeds the pipeline
    "direct_load",  # a pointer and the values that it fetches
    "uniform_load",  # the values alone, where all threads share a row and so its pointer
    "masked_load",  # either, masked along k
    "store",  # through a pointer
    "activated",  # an accumulator that goes through an activation
    "descriptors",  # using the TMA engine at all
    "descriptor_stage",  # the coordinates of a block in flight
    "second_dot",
)
WEIGHTS_PATH = Path(__file__).with_name("registers.toml")
# Both vendors give each lane of a quarter SM this many registers, eight at a time.
_LANE_REGISTERS = 512
# The share of its registers that the compiler will go down to for the sake of occupancy.
_THRIFT = 0.94


class Weights(NamedTuple):
    """How the compiler treats one kind of code."""

    # Registers for each one of a term.
    terms: tuple[float, ...]
    # Pressed by a budget, it gets by with this share of the registers that it would like.
    squeeze: float
    # Bytes of stack for each register that is missing even then.
    spill_bytes: float
    # Under a `maxnreg` it stops saving registers, and takes this many times more.
    capped: float


def _read_weights() -> dict[str, dict[str, Weights]]:
    def weights(kind: str, given: dict[str, float]) -> Weights:
        names = ROW_TERMS if kind in ROW_KINDS else DOT_TERMS
        terms = tuple(given.get(name, 0.0) for name in names)
        return Weights(terms, given["squeeze"], given["spill_bytes"], given["capped"])

    return {
        vendor: {kind: weights(kind, given) for kind, given in kinds.items()}
        for vendor, kinds in tomllib.loads(WEIGHTS_PATH.read_text()).items()
    }


WEIGHTS = _read_weights()


def holdings(
    footprint: Footprint, arch: Architecture, instruction: str | None, ahead_bytes: int
) -> tuple[str, tuple[float, ...]]:
    """The kind of code, and a thread's count of each term. `ahead_bytes` a step are pipelined."""
    threads, dot = footprint.num_warps * arch.lanes, footprint.dot
    width = footprint.load_width_bytes
    if dot is None:
        word_bytes = 4 * threads
        values = footprint.working_bytes / word_bytes
        accesses = footprint.step_accesses or 2 * footprint.step_load_bytes / width
        # A loop that says no more is taken to carry its live tile.
        carried_bytes = footprint.carried_bytes or footprint.live_bytes * (footprint.steps > 1)
        return _row_kind(footprint, ahead_bytes), (
            1.0,
            values,
            carried_bytes / word_bytes,
            footprint.vector_bytes / word_bytes,
            accesses / threads,
            footprint.step_edges / threads,
            values if ahead_bytes else 0.0,
            footprint.thread_rows,
            1.0 if footprint.vector_bytes else 0.0,
        )

    outputs = dot.m * dot.n
    # Each warp of a chained wgmma has 16 rows, and those left over repeat the others'.
    copies = (
        max(16 * footprint.num_warps / dot.m, 1) if dot.chained and instruction == "wgmma" else 1
    )
    accumulators = copies * outputs / threads
    loads = async_loads = stores = 0.0
    if not dot.tma:
        wide_bytes = footprint.wide_buffer_bytes
        wide_loads = wide_bytes / footprint.wide_load_bytes / threads
        loads = wide_loads + (footprint.step_buffer_bytes - wide_bytes) / width / threads
        if ahead_bytes:
            async_loads = wide_loads if ahead_bytes == wide_bytes else loads
    if not footprint.store_buffer_bytes:
        stores = accumulators * dot.item_bytes / footprint.store_width_bytes
    uniform = dot.k * dot.item_bytes >= threads * width
    return instruction or "fma", (
        1.0,
        accumulators,
        copies * footprint.carried_bytes / 4 / threads,
        # A warp's share of the output is near square, and it reads a strip along each side.
        math.sqrt(accumulators) * dot.k * dot.item_bytes / 16,
        async_loads,
        (loads - async_loads) * (not uniform),
        (loads - async_loads) * uniform,
        loads if dot.ragged and not uniform else 0.0,
        stores,
        # Two operations are a bias and a cast. More keep intermediate values.
        accumulators if footprint.tile_vector_ops > 4 * outputs else 0.0,
        dot.tma,
        dot.tma * footprint.stages,
        dot.pieces - 1,
    )


def _row_kind(footprint: Footprint, ahead_bytes: int) -> str:
    """One pass, a loop that streams or stages its chunks, or one that carries whole tiles."""
    if footprint.carried_bytes and not footprint.tile_reread_bytes:
        return "carry"
    if footprint.steps == 1:
        return "pass"
    return "staged" if ahead_bytes else "stream"


def allocate(
    weights: Weights, counts: tuple[float, ...], budget: int, capped: bool
) -> tuple[int, int]:
    """A thread's registers and spilled bytes."""
    wanted = sum(map(mul, weights.terms, counts), 0.0)
    missing = weights.squeeze * wanted - budget
    if missing > 0:
        return budget, 4 * math.ceil(weights.spill_bytes * missing / 4)
    taken = int(wanted * weights.capped + 0.5) if capped else _settle(int(wanted + 0.5))
    return taken if taken < budget else budget, 0


@cache
def _settle(wanted: int) -> int:
    """What the compiler takes if left alone: a little less, where that lets another warp in."""
    warps = _LANE_REGISTERS // round_up(math.ceil(_THRIFT * wanted), 8)
    return min(wanted, _LANE_REGISTERS // warps // 8 * 8) if warps else wanted
