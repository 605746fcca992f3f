"""GEMM's knobs, the configs worth searching, and what each asks of the hardware."""

import itertools
from collections.abc import Iterator

from tunekit.core.arithmetic import cdiv, next_power_of_2, powers_of_2
from tunekit.core.config import Config, Value
from tunekit.core.device import Device
from tunekit.core.footprint import Dot, Footprint, Raster
from tunekit.core.kernel import access_bytes
from tunekit.core.problem import Problem, Unit, Work
from tunekit.core.space import FLAG, Count, Domain, OneOf, Space
from tunekit.kernels._caps import cap_knob, cap_matters, cap_settings, no_cap
from tunekit.model.resources import can_pipeline

KNOBS: dict[str, Domain] = {
    "variant": OneOf(("tiled", "persistent")),
    "BLOCK_M": Count(16, 2**16, power_of_2=True),
    "BLOCK_N": Count(16, 2**16, power_of_2=True),
    "BLOCK_K": Count(16, 2**16, power_of_2=True),
    "GROUP_M": Count(1, 1024),
    # The persistent variant's alone.
    "SPLIT_STORE": FLAG,
    "programs_per_sm": Count(1, 32, nullable=True),
}
_ACTIVATION_OPS = {"none": 0, "relu": 2, "gelu": 30, "gelu_tanh": 16, "silu": 12}


def blocks(config: Config) -> tuple[int, int, int]:
    return config.count("BLOCK_M"), config.count("BLOCK_N"), config.count("BLOCK_K")


def transposed(problem: Problem) -> tuple[bool, bool]:
    layout = str(problem.options["layout"])
    return layout[0] == "t", layout[1] == "t"


def unit(problem: Problem, device: Device) -> Unit:
    """`precision=tf32` allows TF32, as in torch: a card without it computes in fp32."""
    wanted = work(problem).unit
    return wanted if wanted in device.tflops else "fp32"


def work(problem: Problem) -> Work:
    m, n, k = problem.shape
    batch = problem.options.count("batch")
    elements = batch * (m * k + k * n + m * n) + (n if problem.options["bias"] else 0)
    wide: Unit = "tf32" if problem.options.get("precision") == "tf32" else "fp32"
    rate = "fp16" if problem.item_bytes == 2 else wide
    return Work(2 * batch * m * n * k, elements * problem.item_bytes, rate)


def grid(problem: Problem, config: Config, device: Device) -> tuple[int, int]:
    """The number of output tiles, and of programs that share them."""
    tiles = _tiles(problem, config.count("BLOCK_M"), config.count("BLOCK_N"))
    if config["variant"] == "tiled":
        return tiles, tiles
    return tiles, min(tiles, device.sms * config.count("programs_per_sm"))


def _tiles(problem: Problem, block_m: int, block_n: int) -> int:
    m, n, _ = problem.shape
    return problem.options.count("batch") * cdiv(m, block_m) * cdiv(n, block_n)


def _widths(problem: Problem) -> tuple[int, int, int]:
    """The widest accesses to A, B and C, in bytes, that the lengths of their rows allow."""
    m, n, k = problem.shape
    a_transposed, b_transposed = transposed(problem)
    a, b, c = (
        access_bytes(problem.item_bytes, length)
        for length in (m if a_transposed else k, k if b_transposed else n, n)
    )
    return a, b, c


def _no_tma(problem: Problem, device: Device) -> str | None:
    if not device.arch.tma:
        return f"variant=persistent needs a TMA engine, which {device.name} lacks"
    if min(_widths(problem)) < 16:
        return "variant=persistent needs every operand's rows to be a multiple of 16 bytes"
    return None


def unsupported(problem: Problem, config: Config, device: Device) -> str | None:
    if config["variant"] == "tiled":
        if config["SPLIT_STORE"] or config["programs_per_sm"]:
            return "SPLIT_STORE and programs_per_sm are knobs of variant=persistent"
        return None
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
    if not can_pipeline(device.arch, max(_widths(problem)[:2])):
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
            # A larger step leaves no room for a pipeline, and stages past the last step stay empty.
            step_bytes = (block_m + block_n) * block_k * problem.item_bytes
            if step_bytes > max(device.arch.shared_per_sm_bytes // 3, 65536):
                continue
            if stages > max(cdiv(k, block_k) + 1, stage_counts[0]):
                continue
            tile = {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k}
            compiler = {"num_warps": warps, "num_stages": stages, cap: value}
            for variant, schedule in schedules:
                # A cap pays only by making room for another program on the SM.
                if not value or schedule["programs_per_sm"] != 1:
                    yield Config(variant=variant, **tile, **schedule, **compiler)


def _tile_shapes(
    problem: Problem, device: Device, matrix_units: bool
) -> Iterator[tuple[int, int, int]]:
    m, n, _ = problem.shape
    # Sides under 64 waste bandwidth, and are for outputs too small to fill the chip otherwise.
    smallest = 64 if matrix_units and _tiles(problem, 64, 64) >= 4 * device.sms else 16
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
) -> Iterator[tuple[str, dict[str, Value]]]:
    """The ways to hand tiles of this shape to programs."""
    m, n, _ = problem.shape
    tiles = _tiles(problem, block_m, block_n)
    # The order of tiles matters only if they form a grid and do not all run at once.
    ordered = tiles > device.sms and m > block_m and n > block_n
    groups = ((1, 8, 16) if m > 8 * block_m else (1, 8)) if ordered else (1,)
    for group in groups:
        yield "tiled", {"GROUP_M": group, "SPLIT_STORE": False, "programs_per_sm": None}
    if not matrix_units or warps < 4 or _no_tma(problem, device):
        return
    # Only a large tile's staging buffer is worth halving, and only a small one fits twice.
    splits = (False, True) if block_m * block_n >= 128 * 128 else (False,)
    residents = (1, 2) if tiles > device.sms and block_m * block_n <= 128 * 128 else (1,)
    for group, split, resident in itertools.product(groups, splits, residents):
        yield "persistent", {"GROUP_M": group, "SPLIT_STORE": split, "programs_per_sm": resident}


def default(problem: Problem, device: Device) -> Config:
    """A middling tile at Triton's default warps and stages."""
    side = 128 if problem.item_bytes == 2 and device.arch.matrix_instruction else 64
    return Config(
        variant="tiled",
        BLOCK_M=side,
        BLOCK_N=side,
        BLOCK_K=32,
        GROUP_M=8,
        SPLIT_STORE=False,
        programs_per_sm=None,
        num_warps=4,
        num_stages=2 if device.arch.vendor == "amd" else 3,
        **no_cap(device),
    )


def footprint(problem: Problem, config: Config, device: Device) -> Footprint:
    m, n, k = problem.shape
    block_m, block_n, block_k = blocks(config)
    item = problem.item_bytes
    tiles, programs = grid(problem, config, device)
    persistent = config["variant"] == "persistent"
    # Masked rows and columns are never fetched.
    rows, cols = min(block_m, m), min(block_n, n)
    outputs = block_m * block_n
    *loads, stores = _widths(problem)
    epilogue_ops = 2 + _ACTIVATION_OPS[str(problem.options["activation"])]
    return Footprint(
        num_warps=config.count("num_warps"),
        programs=programs,
        tiles=tiles,
        steps=cdiv(k, block_k),
        stages=config.count("num_stages"),
        tile_elements=max(outputs, block_m * block_k, block_k * block_n),
        dram_bytes=work(problem).dram_bytes,
        step_load_bytes=(rows + cols) * min(block_k, k) * item,
        tile_store_bytes=rows * cols * item,
        load_width_bytes=min(loads),
        store_width_bytes=stores,
        raster=Raster(
            rows=cdiv(m, block_m),
            cols=cdiv(n, block_n),
            group_rows=config.count("GROUP_M"),
            row_panel_bytes=rows * k * item,
            col_panel_bytes=cols * k * item,
        ),
        dot=Dot(
            m=block_m,
            n=block_n,
            k=block_k,
            unit=unit(problem, device),
            item_bytes=item,
            tma=persistent,
        ),
        tile_vector_ops=outputs * epilogue_ops,
        step_buffer_bytes=(block_m + block_n) * block_k * item,
        store_buffer_bytes=outputs * item // (2 if config["SPLIT_STORE"] else 1) * persistent,
        **cap_settings(config),
    )
