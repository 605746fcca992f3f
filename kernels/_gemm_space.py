"""GEMM's knobs, and the configs worth searching."""

import itertools
from collections.abc import Iterator

from tunekit.core.arithmetic import cdiv, next_power_of_2, powers_of_2
from tunekit.core.config import Config, Value
from tunekit.core.device import Device
from tunekit.core.launch import MAX_SCRATCH_BYTES
from tunekit.core.problem import Problem
from tunekit.core.space import FLAG, Count, Domain, OneOf, Space
from tunekit.kernels._caps import cap_knob, cap_matters, no_cap
from tunekit.kernels._gemm_tiling import count_tiles, load_widths, unit
from tunekit.model.resources import can_pipeline

KNOBS: dict[str, Domain] = {
    "variant": OneOf(("tiled", "persistent")),
    "BLOCK_M": Count(16, 2**16, power_of_2=True),
    "BLOCK_N": Count(16, 2**16, power_of_2=True),
    "BLOCK_K": Count(16, 2**16, power_of_2=True),
    "GROUP_M": Count(1, 1024),
    "SPLIT_K": Count(1, 1024),
    # The persistent variant's alone.
    "EXTRA_N": OneOf((0, 16, 32, 64, 128)),
    "SPLIT_STORE": FLAG,
    "programs_per_sm": Count(1, 32, nullable=True),
}
NOT_PERSISTENT: dict[str, Value] = {"EXTRA_N": 0, "SPLIT_STORE": False, "programs_per_sm": None}
FEWEST_SPLIT_STEPS = 4


def _no_tma(problem: Problem, device: Device) -> str | None:
    if not device.arch.tma:
        return f"variant=persistent needs a TMA engine, which {device.name} lacks"
    if min(load_widths(problem)) < 16:
        return "variant=persistent needs the rows of A and B to be a multiple of 16 bytes"
    # Where C's rows are not, it is stored with 32-bit offsets from each tile's corner.
    return "variant=persistent takes N up to 2^22" if problem.shape[1] > 2**22 else None


def _parts_bytes(problem: Problem, splits: int) -> int:
    m, n, _ = problem.shape
    return 4 * splits * problem.options.count("batch") * m * n if splits > 1 else 0


def unsupported(problem: Problem, config: Config, device: Device) -> str | None:
    if _parts_bytes(problem, config.count("SPLIT_K")) > MAX_SCRATCH_BYTES:
        return f"SPLIT_K would take more than {MAX_SCRATCH_BYTES >> 20} MiB of scratch memory"
    if config["variant"] == "tiled":
        plain = all(config[name] == value for name, value in NOT_PERSISTENT.items())
        return None if plain else f"{', '.join(NOT_PERSISTENT)} are knobs of variant=persistent"
    extra = config.count("EXTRA_N")
    if extra and (extra >= config.count("BLOCK_N") or config["SPLIT_STORE"]):
        return "EXTRA_N must be less than BLOCK_N, and splits the store by itself"
    missing = None if config["programs_per_sm"] else "variant=persistent needs programs_per_sm"
    return _no_tma(problem, device) or missing


def space(problem: Problem, device: Device) -> Space:
    return Space.of(list(_configs(problem, device)))


def has_matrix_units(problem: Problem, device: Device) -> bool:
    return unit(problem, device) != "fp32" and device.arch.matrix_instruction is not None


def pipelines(problem: Problem, device: Device) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The values of BLOCK_K and of num_stages."""
    # Rows of 64 to 512 bytes suit the matrix units. A dot on the vector units is unrolled
    # along K, so there a deep step only costs registers and compile time.
    depths = powers_of_2(64 // problem.item_bytes, 512 // problem.item_bytes)
    depths = depths if has_matrix_units(problem, device) else (16, 32)
    depths = tuple(depth for depth in depths if depth <= next_power_of_2(problem.shape[2])) or (16,)
    if not can_pipeline(device.arch, max(load_widths(problem))):
        return depths, (1,)
    # AMD's pipeline gains nothing past three stages.
    return depths, (1, 2, 3) if device.arch.vendor == "amd" else (2, 3, 4, 5, 6)


def largest_step_bytes(device: Device) -> int:
    """A larger step leaves no room for a pipeline."""
    return max(device.arch.shared_per_sm_bytes // 3, 65536)


def _configs(problem: Problem, device: Device) -> Iterator[Config]:
    k = problem.shape[2]
    depths, stage_counts = pipelines(problem, device)
    [(cap, cap_values)] = cap_knob(device).items()

    for block_m, block_n, warps in tile_shapes(problem, device):
        accumulators = block_m * block_n // (warps * device.arch.lanes)
        caps = [
            value
            for value in cap_values
            if cap_matters(Config({"num_warps": warps, cap: value}), accumulators, device)
        ]
        schedules = list(_schedules(problem, device, block_m, block_n, warps))
        for block_k, stages, value in itertools.product(depths, stage_counts, caps):
            if (block_m + block_n) * block_k * problem.item_bytes > largest_step_bytes(device):
                continue
            tile = {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k}
            compiler = {"num_warps": warps, "num_stages": stages, cap: value}
            for variant, schedule in schedules:
                steps = cdiv(k, block_k * schedule.count("SPLIT_K"))
                # Stages past the last step stay empty, and a split needs steps to be worth it.
                if stages > max(steps + 1, stage_counts[0]) or (
                    schedule["SPLIT_K"] != 1 and steps < FEWEST_SPLIT_STEPS
                ):
                    continue
                # A cap pays only by making room for another program on the SM.
                if not value or (schedule["programs_per_sm"] != 1 and schedule["SPLIT_K"] == 1):
                    yield Config(variant=variant, **tile, **schedule, **compiler)


def tile_shapes(problem: Problem, device: Device) -> Iterator[tuple[int, int, int]]:
    """BLOCK_M, BLOCK_N and num_warps."""
    m, n, _ = problem.shape
    matrix_units = has_matrix_units(problem, device)
    # Sides under 64 waste bandwidth, and are for outputs too small to fill the chip otherwise.
    smallest = 64 if matrix_units and count_tiles(problem, 64, 64) >= 4 * device.sms else 16
    largest = 256 if matrix_units else 128

    def sides(size: int) -> tuple[int, ...]:
        whole = max(next_power_of_2(size), 16)
        return powers_of_2(min(smallest, whole), min(largest, whole))

    for block_m, block_n, warps in itertools.product(sides(m), sides(n), (2, 4, 8)):
        accumulators = block_m * block_n // (warps * device.arch.lanes)
        # Two warps suit only the smallest tiles, and eight need enough work to share.
        low, high = {2: (0, 16), 4: (4, 256), 8: (16, 256)}[warps]
        if low <= accumulators <= (high if matrix_units else min(high, 64)):
            yield block_m, block_n, warps


def can_persist(problem: Problem, device: Device) -> bool:
    return has_matrix_units(problem, device) and not _no_tma(problem, device)


def extras(problem: Problem, block_m: int, block_n: int, warps: int) -> tuple[int, ...]:
    """A second dot must keep the accumulators in registers, and its tile must be worth the step."""
    fits = block_m >= 64 and 64 <= block_n <= 128 and block_m * block_n <= 128 * 32 * warps
    return (0, block_n // 2) if fits and problem.shape[1] > block_n else (0,)


def can_halve(area: int, extra: int) -> bool:
    """Only a large tile's staging buffer is worth halving."""
    return area >= 128 * 128 and not extra


def residents(device: Device, area: int, tiles: int) -> tuple[int, ...]:
    """Only a small tile fits twice."""
    return (1, 2) if tiles > device.sms and area <= 128 * 128 else (1,)


def groups(
    problem: Problem, device: Device, height: int, width: int, tiles: int
) -> tuple[int, ...]:
    """The values of GROUP_M."""
    m, n, _ = problem.shape
    if m <= height or n <= width:
        return (1,)
    # In a single wave, neighbours should share a panel of the larger operand: it is up to a
    # fifth faster on an H100. With more waves the best order also depends on what stays in L2.
    if tiles <= device.sms:
        return (8,) if n > m else (1,)
    return (1, 8, 16) if m > 8 * height else (1, 8)


def splits(problem: Problem, device: Device, tiles: int) -> list[int]:
    """The values of SPLIT_K: 1, and as many as fill one, two or three waves."""
    if tiles >= 0.85 * device.sms:
        return [1]
    counts = sorted({1, *(min(waves * device.sms // tiles, 64) for waves in (1, 2, 3))})
    return [count for count in counts if _parts_bytes(problem, count) <= MAX_SCRATCH_BYTES]


def _schedules(
    problem: Problem, device: Device, block_m: int, block_n: int, warps: int
) -> Iterator[tuple[str, Config]]:
    """The ways to hand tiles of this shape to programs."""
    for order in _orders(problem, device, block_m, block_n):
        yield "tiled", order.replace(**NOT_PERSISTENT)
    if warps < 4 or not can_persist(problem, device):
        return
    for extra in extras(problem, block_m, block_n, warps):
        width = block_n + extra
        halves = (False, True) if can_halve(block_m * block_n, extra) else (False,)
        for order, half in itertools.product(_orders(problem, device, block_m, width), halves):
            tiles = order.count("SPLIT_K") * count_tiles(problem, block_m, width)
            for resident in residents(device, block_m * width, tiles):
                yield (
                    "persistent",
                    order.replace(EXTRA_N=extra, SPLIT_STORE=half, programs_per_sm=resident),
                )


def _orders(problem: Problem, device: Device, height: int, width: int) -> Iterator[Config]:
    tiles = count_tiles(problem, height, width)
    for count in splits(problem, device, tiles):
        for group in groups(problem, device, height, width, tiles):
            yield Config(GROUP_M=group, SPLIT_K=count)


def default(problem: Problem, device: Device) -> Config:
    """A middling tile at Triton's default warps and stages."""
    side = 128 if problem.item_bytes == 2 and device.arch.matrix_instruction else 64
    return Config(
        variant="tiled",
        BLOCK_M=side,
        BLOCK_N=side,
        BLOCK_K=32,
        GROUP_M=8,
        SPLIT_K=1,
        **NOT_PERSISTENT,
        num_warps=4,
        num_stages=2 if device.arch.vendor == "amd" else 3,
        **no_cap(device),
    )
