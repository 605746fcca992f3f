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
_NOT_PERSISTENT: dict[str, Value] = {"EXTRA_N": 0, "SPLIT_STORE": False, "programs_per_sm": None}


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
        plain = all(config[name] == value for name, value in _NOT_PERSISTENT.items())
        return None if plain else f"{', '.join(_NOT_PERSISTENT)} are knobs of variant=persistent"
    extra = config.count("EXTRA_N")
    if extra and (extra >= config.count("BLOCK_N") or config["SPLIT_STORE"]):
        return "EXTRA_N must be less than BLOCK_N, and splits the store by itself"
    missing = None if config["programs_per_sm"] else "variant=persistent needs programs_per_sm"
    return _no_tma(problem, device) or missing


def space(problem: Problem, device: Device) -> Space:
    return Space.of(list(_configs(problem, device)))


def _configs(problem: Problem, device: Device) -> Iterator[Config]:
    k = problem.shape[2]
    matrix_units = unit(problem, device) != "fp32" and device.arch.matrix_instruction is not None
    # Rows of 64 to 512 bytes suit the matrix units. A dot on the vector units is unrolled
    # along K, so there a deep step only costs registers and compile time.
    depths = powers_of_2(64 // problem.item_bytes, 512 // problem.item_bytes)
    depths = depths if matrix_units else (16, 32)
    depths = tuple(depth for depth in depths if depth <= next_power_of_2(k)) or (16,)
    # AMD's pipeline gains nothing past three stages.
    stage_counts: tuple[int, ...] = (1, 2, 3) if device.arch.vendor == "amd" else (2, 3, 4, 5, 6)
    if not can_pipeline(device.arch, max(load_widths(problem))):
        stage_counts = (1,)
    [(cap, cap_values)] = cap_knob(device).items()

    for block_m, block_n, warps in _tile_shapes(problem, device, matrix_units):
        accumulators = block_m * block_n // (warps * device.arch.lanes)
        caps = [
            value
            for value in cap_values
            if cap_matters(Config({"num_warps": warps, cap: value}), accumulators, device)
        ]
        schedules = list(_schedules(problem, device, block_m, block_n, warps, matrix_units))
        for block_k, stages, value in itertools.product(depths, stage_counts, caps):
            # A larger step leaves no room for a pipeline.
            step_bytes = (block_m + block_n) * block_k * problem.item_bytes
            if step_bytes > max(device.arch.shared_per_sm_bytes // 3, 65536):
                continue
            tile = {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k}
            compiler = {"num_warps": warps, "num_stages": stages, cap: value}
            for variant, schedule in schedules:
                steps = cdiv(k, block_k * schedule.count("SPLIT_K"))
                # Stages past the last step stay empty, and a split needs steps to be worth it.
                if stages > max(steps + 1, stage_counts[0]) or (
                    schedule["SPLIT_K"] != 1 and steps < 4
                ):
                    continue
                # A cap pays only by making room for another program on the SM.
                if not value or (schedule["programs_per_sm"] != 1 and schedule["SPLIT_K"] == 1):
                    yield Config(variant=variant, **tile, **schedule, **compiler)


def _tile_shapes(
    problem: Problem, device: Device, matrix_units: bool
) -> Iterator[tuple[int, int, int]]:
    m, n, _ = problem.shape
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


def _schedules(
    problem: Problem, device: Device, block_m: int, block_n: int, warps: int, matrix_units: bool
) -> Iterator[tuple[str, Config]]:
    """The ways to hand tiles of this shape to programs."""
    for order in _orders(problem, device, block_m, block_n):
        yield "tiled", order.replace(**_NOT_PERSISTENT)
    if not matrix_units or warps < 4 or _no_tma(problem, device):
        return
    n, area = problem.shape[1], block_m * block_n
    # A second dot must keep the accumulators in registers, and its tile must be worth the step.
    widen = block_m >= 64 and 64 <= block_n <= 128 and area <= 128 * 32 * warps and n > block_n
    for extra in (0, block_n // 2) if widen else (0,):
        # Only a large tile's staging buffer is worth halving, and only a small one fits twice.
        halves = (False, True) if area >= 128 * 128 and not extra else (False,)
        for order, half in itertools.product(
            _orders(problem, device, block_m, block_n + extra), halves
        ):
            tiles = order.count("SPLIT_K") * count_tiles(problem, block_m, block_n + extra)
            twice = tiles > device.sms and block_m * (block_n + extra) <= 128 * 128
            for resident in (1, 2) if twice else (1,):
                yield (
                    "persistent",
                    order.replace(EXTRA_N=extra, SPLIT_STORE=half, programs_per_sm=resident),
                )


def _orders(problem: Problem, device: Device, height: int, width: int) -> Iterator[Config]:
    """The orders of tiles, and the splits of K, for tiles of this size."""
    m, n, _ = problem.shape
    tiles = count_tiles(problem, height, width)
    grid = m > height and n > width
    # In a single wave, neighbours should share a panel of the larger operand: it is up to a
    # fifth faster on an H100. With more waves the best order also depends on what stays in L2.
    neighbourly = 8 if grid and n > m else 1
    groups = (1, 8, 16) if m > 8 * height else (1, 8)
    for group in groups if grid and tiles > device.sms else (neighbourly,):
        yield Config(GROUP_M=group, SPLIT_K=1)
    if tiles < 0.85 * device.sms:
        # As many splits as fill one, two or three waves.
        for splits in sorted({min(waves * device.sms // tiles, 64) for waves in (1, 2, 3)} - {1}):
            if _parts_bytes(problem, splits) <= MAX_SCRATCH_BYTES:
                yield Config(GROUP_M=neighbourly, SPLIT_K=splits)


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
        **_NOT_PERSISTENT,
        num_warps=4,
        num_stages=2 if device.arch.vendor == "amd" else 3,
        **no_cap(device),
    )
