"""The GEMM configs that the model chooses among when a call is waiting.

A rule of thumb keeps the tilings that share the work out best, and each gets the one or two
deepest pipelines that fit.
"""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

from tunekit.core.arithmetic import cdiv
from tunekit.core.config import Config, Value
from tunekit.core.device import Device
from tunekit.core.problem import Problem
from tunekit.kernels import _gemm_space as space
from tunekit.kernels._caps import no_cap
from tunekit.kernels._gemm_tiling import count_tiles, load_widths, unit

_TILINGS = 8
# For the rule of thumb: an SM's loads and stores in a cycle, and the cycles of a second launch.
_LOAD_BYTES, _POINTER_LOADS, _STORE_BYTES, _LAUNCH_CYCLES = 70, 10, 30, 2000


class _Tiling(NamedTuple):
    rough_cycles: float
    block_m: int
    block_n: int
    extra: int
    splits: int
    warps: int
    tiles: int


def shortlist(problem: Problem, device: Device) -> Iterator[Config]:
    persistent, cap = space.can_persist(problem, device), no_cap(device)
    depths, stage_counts = space.pipelines(problem, device)
    for tiling in heapq.nsmallest(_TILINGS, _tilings(problem, device, persistent, depths[0])):
        _, block_m, block_n, extra, splits, warps, tiles = tiling
        groups = space.groups(problem, device, block_m, block_n + extra, tiles)
        group = 8 if 8 in groups else groups[0]
        for variant, own, room_bytes, wanted in _ways(problem, device, tiling, persistent):
            fitting = _pipelines(problem, device, tiling, depths, stage_counts, room_bytes)
            if stage_counts == (1,):
                # The deepest step has the fewest waits, and the shallowest the fewest registers.
                fitting = fitting[:1] + fitting[-1:] if wanted > 1 else []
            for depth, stages in fitting[:wanted]:
                tile = {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": depth}
                order = {"GROUP_M": group, "SPLIT_K": splits}
                compiler = {"num_warps": warps, "num_stages": stages, **cap}
                yield Config(variant=variant, **tile, **order, **own, **compiler)


def _tilings(problem: Problem, device: Device, persistent: bool, depth: int) -> Iterator[_Tiling]:
    m, n, k = problem.shape
    item, sms = problem.item_bytes, device.sms
    flops = device.peak_tflops(unit(problem, device)) * 1e6 / (sms * device.clock_mhz)
    narrowest = min(load_widths(problem))
    load_bytes = min(_LOAD_BYTES, _POINTER_LOADS * narrowest)
    # Four warps, unless they run out of registers, or have to do the loads' work.
    matrix_units = space.has_matrix_units(problem, device)
    enough = 4 if narrowest == 16 else 8
    warps_of: dict[tuple[int, int], int] = {}
    for block_m, block_n, warps in space.tile_shapes(problem, device):
        fits = block_m * block_n <= (128 if matrix_units else 64) * warps * device.arch.lanes
        if fits and warps_of.get((block_m, block_n), 0) < enough:
            warps_of[block_m, block_n] = warps
    for (block_m, block_n), warps in warps_of.items():
        for extra in space.extras(problem, block_m, block_n, warps) if persistent else (0,):
            width = block_n + extra
            tiles = count_tiles(problem, block_m, width)
            # Under 64 rows, the matrix units run at half their rate at best.
            dot = 2 * block_m * width / flops * (1 + (block_m < 64))
            if not matrix_units:
                # Each thread reads its own operands from shared memory: about a cycle's work.
                dot += warps * device.arch.lanes
            step = max(dot, (min(block_m, m) + min(width, n)) * item / load_bytes)
            for splits in space.splits(problem, device, tiles)[: 2 if matrix_units else 4]:
                if splits > 1 and cdiv(k, depth * splits) < space.FEWEST_SPLIT_STEPS:
                    continue
                store = block_m * width * (8 if splits > 1 else item) / _STORE_BYTES
                cycles = cdiv(tiles * splits, sms) * (k / splits * step + store)
                cycles += _LAUNCH_CYCLES * (splits > 1)
                yield _Tiling(cycles, block_m, block_n, extra, splits, warps, tiles)


def _ways(
    problem: Problem, device: Device, tiling: _Tiling, persistent: bool
) -> Iterator[tuple[str, dict[str, Value], int, int]]:
    """A variant, its own knobs, the shared memory left for its pipeline, and how many to try."""
    _, block_m, block_n, extra, splits, warps, tiles = tiling
    # The rest is for barriers, and for what the driver reserves.
    shared_bytes = device.arch.shared_per_block_bytes - 1024
    if not persistent or warps < 4:
        yield "tiled", space.NOT_PERSISTENT, shared_bytes, 2
        yield "tiled", space.NOT_PERSISTENT, shared_bytes // 2, 1
        return
    # Only the TMA engine's stores have a buffer to halve.
    staged = problem.shape[1] * problem.item_bytes % 16 == 0
    half = staged and space.can_halve(block_m * block_n, extra)
    row_bytes = block_n if half else (extra or block_n) * (4 if splits > 1 else problem.item_bytes)
    for count in space.residents(device, block_m * (block_n + extra), tiles * splits):
        own: dict[str, Value] = {"EXTRA_N": extra, "SPLIT_STORE": half, "programs_per_sm": count}
        wanted = 2 if count == 1 and block_m >= 64 else 1
        yield "persistent", own, shared_bytes // count - block_m * row_bytes, wanted
    # Pointers start sooner than the TMA engine, which matters where the dots are small.
    if block_m < 64:
        yield "tiled", space.NOT_PERSISTENT, shared_bytes, 2


def _pipelines(
    problem: Problem,
    device: Device,
    tiling: _Tiling,
    depths: tuple[int, ...],
    stage_counts: tuple[int, ...],
    room_bytes: int,
) -> list[tuple[int, int]]:
    """BLOCK_K and num_stages, with those first that keep the most of K in flight."""
    found, sides = [], tiling.block_m + tiling.block_n
    # On the vector units, four warps with a large tile ran a quarter slower at the deeper step.
    large = tiling.warps <= 4 and tiling.block_m * tiling.block_n >= 128 * 64
    for depth in depths[:1] if large and not space.has_matrix_units(problem, device) else depths:
        row_bytes, steps = depth * problem.item_bytes, cdiv(problem.shape[2], depth * tiling.splits)
        too_few = tiling.splits > 1 and steps < space.FEWEST_SPLIT_STEPS
        if too_few or sides * row_bytes > space.largest_step_bytes(device):
            continue
        # Short tiles wait for DRAM, which having most of K in flight only crowds.
        useful = steps + 1 if tiling.block_m >= 64 else min(steps + 1, max(cdiv(steps, 2), 4))
        stages = min(room_bytes // ((sides + tiling.extra) * row_bytes), useful, stage_counts[-1])
        if stages >= stage_counts[0]:
            # Two stages do not hide a load, and rows under 128 bytes waste half of each line.
            merit = stages != 2 or steps == 1, row_bytes >= 128, depth * max(stages - 1, 1)
            found.append((merit, depth, stages))
    return [(depth, stages) for _, depth, stages in sorted(found, reverse=True)]
