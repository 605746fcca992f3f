"""GEMM's knobs, the configs worth searching, and the shortlist for an untuned call."""

import heapq
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tunekit.core.arithmetic import cdiv, next_power_of_2, powers_of_2
from tunekit.core.config import Config, Value
from tunekit.core.device import Device
from tunekit.core.launch import MAX_SCRATCH_BYTES
from tunekit.core.problem import Problem
from tunekit.core.space import FLAG, Count, Domain, OneOf, Space
from tunekit.kernels._register_cap import cap_is_useful, cap_knob, no_cap
from tunekit.kernels.gemm.tiling import count_tiles, load_widths, unit
from tunekit.model.resources import can_pipeline

KNOBS: dict[str, Domain] = {
    "variant": OneOf(("tiled", "persistent")),
    "BLOCK_M": Count(16, 2**16, power_of_2=True),
    "BLOCK_N": Count(16, 2**16, power_of_2=True),
    "BLOCK_K": Count(16, 2**16, power_of_2=True),
    "GROUP_M": Count(1, 1024),
    "SPLIT_K": Count(1, 1024),
    # Only the persistent variant has these.
    "EXTRA_N": OneOf((0, 16, 32, 64, 128)),
    "SPLIT_STORE": FLAG,
    "programs_per_sm": Count(1, 32, nullable=True),
}
_TILED_KNOBS: dict[str, Value] = {"EXTRA_N": 0, "SPLIT_STORE": False, "programs_per_sm": None}
# A K split with fewer steps than this does not pay for its reduction.
_MIN_SPLIT_STEPS = 4
_SHORTLIST_TILINGS = 8
# The shortlist's rough cost: the bytes that an SM loads in a cycle, the loads through pointers
# that it issues, the bytes that it stores, and the cycles of a second launch.
_LOAD_BYTES, _POINTER_LOADS, _STORE_BYTES, _LAUNCH_CYCLES = 70, 10, 30, 2000


def _tma_unsupported(problem: Problem, device: Device) -> str | None:
    if not device.arch.tma:
        return f"variant=persistent needs a TMA engine, which {device.name} lacks"
    if min(load_widths(problem)) < 16:
        return "variant=persistent needs the rows of A and B to be a multiple of 16 bytes"
    # If C's rows are not, C is stored through pointers, with 32-bit offsets within each tile.
    return "variant=persistent takes N up to 2^22" if problem.shape[1] > 2**22 else None


def _workspace_bytes(problem: Problem, splits: int) -> int:
    m, n, _ = problem.shape
    return 4 * splits * problem.options.count("batch") * m * n if splits > 1 else 0


def unsupported(problem: Problem, config: Config, device: Device) -> str | None:
    if _workspace_bytes(problem, config.count("SPLIT_K")) > MAX_SCRATCH_BYTES:
        return f"SPLIT_K would take more than {MAX_SCRATCH_BYTES >> 20} MiB of scratch memory"
    if config["variant"] == "tiled":
        defaults = all(config[name] == value for name, value in _TILED_KNOBS.items())
        return None if defaults else f"{', '.join(_TILED_KNOBS)} are knobs of variant=persistent"
    extra = config.count("EXTRA_N")
    if extra and (extra >= config.count("BLOCK_N") or config["SPLIT_STORE"]):
        return "EXTRA_N must be less than BLOCK_N, and splits the store by itself"
    missing = None if config["programs_per_sm"] else "variant=persistent needs programs_per_sm"
    return _tma_unsupported(problem, device) or missing


def space(problem: Problem, device: Device) -> Space:
    return Space.of(list(_configs(problem, device)))


def _has_tensor_cores(problem: Problem, device: Device) -> bool:
    return unit(problem, device) != "fp32" and device.arch.matrix_instruction is not None


def _pipeline_values(problem: Problem, device: Device) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The values of BLOCK_K and of num_stages."""
    # Rows of 64 to 512 bytes suit tensor cores. Without them a dot is unrolled along K, so a
    # large BLOCK_K only costs registers and compile time.
    block_ks = powers_of_2(64 // problem.item_bytes, 512 // problem.item_bytes)
    block_ks = block_ks if _has_tensor_cores(problem, device) else (16, 32)
    block_ks = tuple(k for k in block_ks if k <= next_power_of_2(problem.shape[2])) or (16,)
    if not can_pipeline(device.arch, max(load_widths(problem))):
        return block_ks, (1,)
    # AMD's pipeline gains nothing past three stages.
    return block_ks, (1, 2, 3) if device.arch.vendor == "amd" else (2, 3, 4, 5, 6)


def _max_stage_bytes(device: Device) -> int:
    """The most shared memory for one stage. A larger one leaves no room for a pipeline."""
    return max(device.arch.shared_per_sm_bytes // 3, 65536)


def _configs(problem: Problem, device: Device) -> Iterator[Config]:
    k = problem.shape[2]
    block_ks, stage_counts = _pipeline_values(problem, device)
    [(cap, cap_values)] = cap_knob(device).items()

    for block_m, block_n, warps in _tile_shapes(problem, device):
        accumulators = block_m * block_n // (warps * device.arch.lanes)
        caps = [
            value
            for value in cap_values
            if cap_is_useful(Config({"num_warps": warps, cap: value}), accumulators, device)
        ]
        schedules = list(_schedules(problem, device, block_m, block_n, warps))
        for block_k, stages, value in itertools.product(block_ks, stage_counts, caps):
            if (block_m + block_n) * block_k * problem.item_bytes > _max_stage_bytes(device):
                continue
            tile = {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k}
            compiler = {"num_warps": warps, "num_stages": stages, cap: value}
            for variant, schedule in schedules:
                steps = cdiv(k, block_k * schedule.count("SPLIT_K"))
                # Stages beyond the main loop's steps would never be filled.
                if stages > max(steps + 1, stage_counts[0]) or (
                    schedule["SPLIT_K"] != 1 and steps < _MIN_SPLIT_STEPS
                ):
                    continue
                # A register cap pays only if it makes room for another program on the SM.
                if not value or (schedule["programs_per_sm"] != 1 and schedule["SPLIT_K"] == 1):
                    yield Config(variant=variant, **tile, **schedule, **compiler)


def _tile_shapes(problem: Problem, device: Device) -> Iterator[tuple[int, int, int]]:
    """BLOCK_M, BLOCK_N and num_warps."""
    m, n, _ = problem.shape
    tensor_cores = _has_tensor_cores(problem, device)
    # Tiles under 64 a side waste bandwidth, so they are only for outputs that cannot fill the SMs.
    smallest = 64 if tensor_cores and count_tiles(problem, 64, 64) >= 4 * device.sms else 16
    largest = 256 if tensor_cores else 128

    def sides(size: int) -> tuple[int, ...]:
        padded = max(next_power_of_2(size), 16)
        return powers_of_2(min(smallest, padded), min(largest, padded))

    for block_m, block_n, warps in itertools.product(sides(m), sides(n), (2, 4, 8)):
        accumulators = block_m * block_n // (warps * device.arch.lanes)
        # Two warps suit only the smallest tiles, and eight need enough work to share.
        low, high = {2: (0, 16), 4: (4, 256), 8: (16, 256)}[warps]
        if low <= accumulators <= (high if tensor_cores else min(high, 64)):
            yield block_m, block_n, warps


def _can_persist(problem: Problem, device: Device) -> bool:
    return _has_tensor_cores(problem, device) and not _tma_unsupported(problem, device)


def _extra_n_values(
    problem: Problem, device: Device, block_m: int, block_n: int, warps: int
) -> list[int]:
    """The values of EXTRA_N. The accumulators must still fit."""
    if block_n > 128 or block_m * block_n > 128 * 32 * warps or problem.shape[1] <= block_n:
        return [0]
    if block_m >= 64:
        return [0, block_n // 2] if block_n >= 64 else [0]
    # With few rows it pays only if it saves a second wave, and so a split of K.
    wider, plain = (count_tiles(problem, block_m, n) for n in (3 * block_n // 2, block_n))
    return [0, block_n // 2] if block_n >= 32 and wider <= device.sms < plain else [0]


def _can_split_store(area: int, extra: int) -> bool:
    """Only a large tile's staging buffer is worth splitting."""
    return area >= 128 * 128 and not extra


def _programs_per_sm(device: Device, area: int, tiles: int) -> tuple[int, ...]:
    """The values of programs_per_sm. Only a small tile fits on an SM twice."""
    return (1, 2) if tiles > device.sms and area <= 128 * 128 else (1,)


def _group_m_values(
    problem: Problem, device: Device, tile_m: int, tile_n: int, tiles: int
) -> tuple[int, ...]:
    """The values of GROUP_M."""
    m, n, _ = problem.shape
    if m <= tile_m or n <= tile_n:
        return (1,)
    # In a single wave, adjacent programs should share a panel of the larger operand, which is up
    # to 20% faster on an H100. With more waves the best order also depends on what stays in L2.
    if tiles <= device.sms:
        return (8,) if n > m else (1,)
    return (1, 8, 16) if m > 8 * tile_m else (1, 8)


def _split_k_values(problem: Problem, device: Device, tiles: int) -> list[int]:
    """The values of SPLIT_K: 1, and as many as fill one, two or three waves."""
    if tiles >= 0.85 * device.sms:
        return [1]
    counts = sorted({1, *(min(waves * device.sms // tiles, 64) for waves in (1, 2, 3))})
    return [count for count in counts if _workspace_bytes(problem, count) <= MAX_SCRATCH_BYTES]


def _schedules(
    problem: Problem, device: Device, block_m: int, block_n: int, warps: int
) -> Iterator[tuple[str, Config]]:
    """Each variant and its scheduling knobs, for tiles of this shape."""
    for order, _ in _orders(problem, device, block_m, block_n):
        yield "tiled", order.replace(**_TILED_KNOBS)
    if warps < 4 or not _can_persist(problem, device):
        return
    for extra in _extra_n_values(problem, device, block_m, block_n, warps):
        halves = (False, True) if _can_split_store(block_m * block_n, extra) else (False,)
        orders = _orders(problem, device, block_m, block_n + extra)
        for (order, tiles), half in itertools.product(orders, halves):
            for resident in _programs_per_sm(device, block_m * (block_n + extra), tiles):
                knobs = order.replace(EXTRA_N=extra, SPLIT_STORE=half, programs_per_sm=resident)
                yield "persistent", knobs


def _orders(problem: Problem, device: Device, m: int, n: int) -> Iterator[tuple[Config, int]]:
    """Each GROUP_M and SPLIT_K for tiles of m x n, and the number of tiles that results."""
    tiles = count_tiles(problem, m, n)
    for count in _split_k_values(problem, device, tiles):
        for group in _group_m_values(problem, device, m, n, tiles):
            yield Config(GROUP_M=group, SPLIT_K=count), count * tiles


def default(problem: Problem, device: Device) -> Config:
    """A medium tile at Triton's default warps and stages."""
    side = 128 if problem.item_bytes == 2 and device.arch.matrix_instruction else 64
    return Config(
        variant="tiled",
        BLOCK_M=side,
        BLOCK_N=side,
        BLOCK_K=32,
        GROUP_M=8,
        SPLIT_K=1,
        **_TILED_KNOBS,
        num_warps=4,
        num_stages=2 if device.arch.vendor == "amd" else 3,
        **no_cap(device),
    )


class _Candidate(NamedTuple):
    rough_cycles: float
    block_m: int
    block_n: int
    extra: int
    splits: int
    warps: int
    tiles: int


def shortlist(problem: Problem, device: Device) -> Iterator[Config]:
    """The tilings with the lowest rough cost, each with its one or two deepest pipelines."""
    persistent, cap = _can_persist(problem, device), no_cap(device)
    block_ks, stage_counts = _pipeline_values(problem, device)
    candidates = _candidates(problem, device, persistent, block_ks[0])
    for tiling in heapq.nsmallest(_SHORTLIST_TILINGS, candidates):
        _, block_m, block_n, extra, splits, warps, tiles = tiling
        group_sizes = _group_m_values(problem, device, block_m, block_n + extra, tiles)
        group = 8 if 8 in group_sizes else group_sizes[0]
        for variant, own, room_bytes, wanted in _variants(problem, device, tiling, persistent):
            fitting = _ranked_pipelines(problem, device, tiling, block_ks, stage_counts, room_bytes)
            if stage_counts == (1,):
                # The largest BLOCK_K stalls least often, and the smallest needs fewest registers.
                fitting = fitting[:1] + fitting[-1:] if wanted > 1 else []
            for block_k, stages in fitting[:wanted]:
                tile = {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k}
                order = {"GROUP_M": group, "SPLIT_K": splits}
                compiler = {"num_warps": warps, "num_stages": stages, **cap}
                yield Config(variant=variant, **tile, **order, **own, **compiler)


def _candidates(
    problem: Problem, device: Device, persistent: bool, block_k: int
) -> Iterator[_Candidate]:
    m, n, k = problem.shape
    item, sms = problem.item_bytes, device.sms
    flops = device.peak_tflops(unit(problem, device)) * 1e6 / (sms * device.clock_mhz)
    narrowest = min(load_widths(problem))
    load_bytes = min(_LOAD_BYTES, _POINTER_LOADS * narrowest)
    tensor_cores = _has_tensor_cores(problem, device)
    # Use four warps, unless they would run out of registers or must issue many narrow loads.
    enough = 4 if narrowest == 16 else 8
    warps_of: dict[tuple[int, int], int] = {}
    for block_m, block_n, warps in _tile_shapes(problem, device):
        fits = block_m * block_n <= (128 if tensor_cores else 64) * warps * device.arch.lanes
        if fits and warps_of.get((block_m, block_n), 0) < enough:
            warps_of[block_m, block_n] = warps
    for (block_m, block_n), warps in warps_of.items():
        for extra in (
            _extra_n_values(problem, device, block_m, block_n, warps) if persistent else (0,)
        ):
            tile_n = block_n + extra
            tiles = count_tiles(problem, block_m, tile_n)
            # With fewer than 64 rows, tensor cores reach at most half of their peak.
            dot = 2 * block_m * tile_n / flops * (1 + (block_m < 64))
            if not tensor_cores:
                # Each thread reads its own operands from shared memory, in about a cycle.
                dot += warps * device.arch.lanes
            step = max(dot, (min(block_m, m) + min(tile_n, n)) * item / load_bytes)
            for splits in _split_k_values(problem, device, tiles)[: 2 if tensor_cores else 4]:
                if splits > 1 and cdiv(k, block_k * splits) < _MIN_SPLIT_STEPS:
                    continue
                store = block_m * tile_n * (8 if splits > 1 else item) / _STORE_BYTES
                # Wave quantization: a partial last wave takes as long as a full one.
                num_waves = cdiv(tiles * splits, sms)
                cycles = num_waves * (k / splits * step + store)
                cycles += _LAUNCH_CYCLES * (splits > 1)
                yield _Candidate(cycles, block_m, block_n, extra, splits, warps, tiles)


def _variants(
    problem: Problem, device: Device, tiling: _Candidate, persistent: bool
) -> Iterator[tuple[str, dict[str, Value], int, int]]:
    """Each variant, its own knobs, the shared memory for its pipeline, and how many to list."""
    _, block_m, block_n, extra, splits, warps, tiles = tiling
    # Leave 1 KiB for barriers and the driver's reserve.
    shared_bytes = device.arch.shared_per_block_bytes - 1024
    if not persistent or warps < 4:
        yield "tiled", _TILED_KNOBS, shared_bytes, 2
        yield "tiled", _TILED_KNOBS, shared_bytes // 2, 1
        return
    # Only TMA stores have a staging buffer to split.
    staged = problem.shape[1] * problem.item_bytes % 16 == 0
    half = staged and _can_split_store(block_m * block_n, extra)
    row_bytes = block_n if half else (extra or block_n) * (4 if splits > 1 else problem.item_bytes)
    for count in _programs_per_sm(device, block_m * (block_n + extra), tiles * splits):
        own: dict[str, Value] = {"EXTRA_N": extra, "SPLIT_STORE": half, "programs_per_sm": count}
        wanted = 2 if count == 1 and block_m >= 64 else 1
        yield "persistent", own, shared_bytes // count - block_m * row_bytes, wanted
    # Pointer loads have a lower start-up latency than TMA, which matters for small tiles.
    if block_m < 64:
        yield "tiled", _TILED_KNOBS, shared_bytes, 2


def _ranked_pipelines(
    problem: Problem,
    device: Device,
    tiling: _Candidate,
    block_ks: tuple[int, ...],
    stage_counts: tuple[int, ...],
    room_bytes: int,
) -> list[tuple[int, int]]:
    """Pairs of BLOCK_K and num_stages, starting with those that keep most of K in flight."""
    found, sides = [], tiling.block_m + tiling.block_n
    # Without tensor cores, a large tile on four warps is a quarter slower at the larger BLOCK_K.
    large = tiling.warps <= 4 and tiling.block_m * tiling.block_n >= 128 * 64
    for block_k in block_ks[:1] if large and not _has_tensor_cores(problem, device) else block_ks:
        row_bytes = block_k * problem.item_bytes
        steps = cdiv(problem.shape[2], block_k * tiling.splits)
        too_few = tiling.splits > 1 and steps < _MIN_SPLIT_STEPS
        if too_few or sides * row_bytes > _max_stage_bytes(device):
            continue
        # Tiles with few rows are DRAM-bound, so having most of K in flight only adds contention.
        useful = steps + 1 if tiling.block_m >= 64 else min(steps + 1, max(cdiv(steps, 2), 4))
        stages = min(room_bytes // ((sides + tiling.extra) * row_bytes), useful, stage_counts[-1])
        if stages >= stage_counts[0]:
            # Two stages do not hide load latency, and rows under 128 bytes waste half a cache line.
            score = stages != 2 or steps == 1, row_bytes >= 128, block_k * max(stages - 1, 1)
            found.append((score, block_k, stages))
    return [(block_k, stages) for _, block_k, stages in sorted(found, reverse=True)]
