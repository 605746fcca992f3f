"""The row kernels' knobs, and the configs worth searching."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from tunekit.core.arithmetic import cdiv, next_power_of_2, powers_of_2
from tunekit.core.config import Config
from tunekit.core.device import Device
from tunekit.core.kernel import access_bytes
from tunekit.core.launch import MAX_SCRATCH_BYTES
from tunekit.core.problem import Problem
from tunekit.core.space import Count, Domain, OneOf, Space
from tunekit.kernels._caps import cap_knob, cap_matters, no_cap
from tunekit.kernels._row_cost import RowCost
from tunekit.kernels._row_launches import partials, tile_width
from tunekit.model.resources import can_pipeline

TILE_KNOBS: dict[str, Domain] = {
    "BLOCK_M": Count(1, 2**24, power_of_2=True),
    "BLOCK_N": Count(1, 2**24, power_of_2=True),
    "EXTRA_N": OneOf((0, *powers_of_2(1, 2**16))),
}

# 65536 16-bit values take half of an SM's registers, so no wider row is worth holding.
_WIDEST_PASS = 65536
# Every program of a split row reads all of the row's summaries.
MAX_PARTS = 1024
# About as many programs of the smallest chunk as an SM holds.
_SPLIT_PROGRAMS = 24


def second_piece(cols: int) -> int:
    """The EXTRA_N that holds a row in two pieces, where one would be over a quarter padding."""
    whole_row = next_power_of_2(cols)
    extra = max(next_power_of_2(cols - whole_row // 2), whole_row // 8)
    return extra if whole_row >= 128 and extra < whole_row // 2 else 0


def unsupported(problem: Problem, config: Config, device: Device) -> str | None:
    rows, cols = problem.shape
    chunks = cdiv(cols, config.count("BLOCK_N"))
    block_n, extra = config.count("BLOCK_N"), config.count("EXTRA_N")
    lead = 7 if config["REALIGN"] else 0
    if extra and (config["SPLIT"] or not block_n <= cols <= block_n + extra - lead):
        return "with EXTRA_N, a row must fill BLOCK_N and fit in BLOCK_N + EXTRA_N, without SPLIT"
    if config["SPLIT"] and config["REALIGN"]:
        return "SPLIT and REALIGN do not go together"
    if config["SPLIT"] and chunks > MAX_PARTS:
        return f"SPLIT takes at most {MAX_PARTS} chunks a row; raise BLOCK_N"
    if config["SPLIT"] and partials(rows, chunks).size_bytes > MAX_SCRATCH_BYTES:
        return f"SPLIT would take more than {MAX_SCRATCH_BYTES >> 20} MiB of scratch memory"
    return None


def space(problem: Problem, device: Device) -> Space:
    return Space.product(*_rules(problem, device))


def shortlist(cost: RowCost, problem: Problem, device: Device) -> Iterator[Config]:
    """Tiles that give a thread about 8 to 32 values."""
    knobs, allowed = _rules(problem, device)
    (rows, cols), plain = problem.shape, default(problem, device)
    width = access_bytes(problem.item_bytes, cols)
    for block_n, extra, block_m, warps in itertools.product(
        *(knobs[name] for name in ("BLOCK_N", "EXTRA_N", "BLOCK_M", "num_warps"))
    ):
        whole, per_thread = (
            block_n + extra >= cols,
            block_m * block_n // (warps * device.arch.lanes),
        )
        if block_m == 1 and whole and block_n >= 8192:
            likely = 8 <= per_thread <= _wide_share(cost, problem, device, block_n, warps)
        elif block_m == 1:
            likely = 8 <= per_thread <= 32
        else:
            # Several rows need no more warps than it takes to fill an SM.
            likely = whole and warps <= 8 and 8 <= per_thread <= (32 if warps <= 2 else 16)
        # A matrix may be too small to give even one warp as much.
        likely = likely or (
            whole and warps == 1 and block_m == knobs["BLOCK_M"][-1] and per_thread < 16
        )
        if not likely or (extra and not block_n < cols <= block_n + extra):
            continue
        tile = plain.replace(BLOCK_M=block_m, BLOCK_N=block_n, EXTRA_N=extra, num_warps=warps)
        aligned = tile.replace(REALIGN=knobs["REALIGN"][-1])
        ways = [aligned] * (whole or warps >= 8)
        # Loads of single values lose to realigned ones, where there is room for those.
        if whole and (width >= 4 or block_n + extra < cols + 7):
            ways.append(tile)
        # A pipeline costs registers, which realigning has already taken.
        if not whole and warps >= 8 and per_thread == 16 and not aligned["REALIGN"]:
            ways.append(tile.replace(num_stages=4))
        # Split rows' times are erratic. Small chunks are the most dependable, so larger ones are
        # only for where those of half the size would be too many for one wave.
        halves = cdiv(2 * cols, block_n)
        crowded = halves > MAX_PARTS or rows * halves > _SPLIT_PROGRAMS * device.sms
        fine = block_n == knobs["BLOCK_N"][0] or crowded
        if not whole and fine and per_thread * cost.inputs == 16 and knobs["SPLIT"][-1]:
            ways.append(tile.replace(SPLIT=True))
        # ptxas may make many loads of single values wait for each other, to save registers.
        if whole and width < 4 and warps < 4 and per_thread > 8:
            ways = [way for way in ways if way["REALIGN"]]
        yield from filter(allowed, dict.fromkeys(ways))


def _wide_share(cost: RowCost, problem: Problem, device: Device, block_n: int, warps: int) -> int:
    """The most values that a thread should hold of a row that fills much of an SM."""
    rows, cols = problem.shape
    if block_n > cols and rows > device.sms and device.arch.vendor == "nvidia":
        # ptxas holds a fourth masked load back, and too few programs fit to hide the wait.
        return 2 * 16 // problem.item_bytes
    # With the most warps, a thread has no registers for weights, so half as many take the row.
    with_weights = {1024: 16, 512: 64} if cost.shared_vectors else {}
    return with_weights.get(warps * device.arch.lanes, 32)


def _rules(problem: Problem, device: Device) -> tuple[dict[str, Any], Callable[[Config], bool]]:
    """Each knob's values, and which of their combinations are worth trying."""
    rows, cols = problem.shape
    whole_row = next_power_of_2(cols)
    lanes = device.arch.lanes
    width = access_bytes(problem.item_bytes, cols)
    vector = 16 // problem.item_bytes

    def allowed(config: Config) -> bool:
        block_m, block_n = config.count("BLOCK_M"), tile_width(config)
        threads = config.count("num_warps") * lanes
        per_thread = block_m * block_n // threads
        one_stage = config["num_stages"] == 1
        if config["SPLIT"]:
            fits = one_stage and block_m == 1 and block_n < cols and 8 <= per_thread <= 32
        elif block_n >= cols:
            # One pass has no loop to pipeline, and wide rows fill a program one at a time.
            fits = one_stage and (block_m == 1 or block_m * block_n <= 16384) and per_thread <= 512
            fits = fits and (block_n >= cols + vector - 1 or not config["REALIGN"])
            # Every thread must have a share of the second piece.
            fits = fits and not 0 < block_m * config.count("EXTRA_N") < threads
        else:
            staged = can_pipeline(device.arch, 16 if config["REALIGN"] else width)
            fits = block_m == 1 and 8 <= per_thread <= 64 and (one_stage or staged)
            fits = fits and block_n in chunks
        fits = fits and unsupported(problem, config, device) is None
        # Under four elements a thread, loads get narrow and warps idle.
        busy = per_thread >= 4 or (threads == lanes and block_m >= min(rows, 256))
        return fits and busy and cap_matters(config, per_thread, device)

    # A loop's chunks start at 1024 columns: smaller ones spend their time in reductions.
    chunks = powers_of_2(1024, min(whole_row // 2, 16384))
    extra = second_piece(cols) * (whole_row <= _WIDEST_PASS)
    widths = {*chunks, *[whole_row] * (whole_row <= _WIDEST_PASS), *[whole_row // 2] * bool(extra)}
    knobs = {
        "BLOCK_M": powers_of_2(1, min(next_power_of_2(rows), 256)),
        "BLOCK_N": sorted(widths),
        "EXTRA_N": sorted({0, extra}),
        # Splitting costs a second launch and a second read, so it is for rows too few for the SMs.
        "SPLIT": (False, True) if rows < 2 * device.sms and cols >= 8192 else (False,),
        "REALIGN": (False, True) if width < 16 and rows % vector == 0 else (False,),
        "num_warps": powers_of_2(1, 1024 // lanes),
        "num_stages": (1, 2, 3, 4),
    }
    return {**knobs, **cap_knob(device)}, allowed


def default(problem: Problem, device: Device) -> Config:
    """A row to a program, at Triton's default of four warps."""
    block_n = min(next_power_of_2(problem.shape[1]), 8192)
    tile = Config(BLOCK_M=1, BLOCK_N=block_n, EXTRA_N=0, SPLIT=False, REALIGN=False)
    return tile.replace(num_warps=4, num_stages=1, **no_cap(device))
