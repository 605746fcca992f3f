"""How a config divides a GEMM among programs, and what that asks of the hardware."""

import math
from typing import NamedTuple

from tunekit.core.arithmetic import cdiv
from tunekit.core.config import Config
from tunekit.core.device import Architecture, Device
from tunekit.core.footprint import Dot, Footprint, Raster
from tunekit.core.kernel import access_bytes
from tunekit.core.launch import Operand
from tunekit.core.problem import Problem, Unit, Work
from tunekit.kernels._caps import cap_settings

# Outputs for each program of the launch that adds split-K's parts.
PARTS_BLOCK = 1024
_LINE_BYTES = 128
_ACTIVATION_OPS = {"none": 0, "relu": 2, "gelu": 30, "gelu_tanh": 8, "silu": 6}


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


def load_widths(problem: Problem) -> tuple[int, int]:
    """The widest loads of A and B, in bytes, that the lengths of their rows allow."""
    m, n, k = problem.shape
    a_transposed, b_transposed = transposed(problem)
    item = problem.item_bytes
    return access_bytes(item, m if a_transposed else k), access_bytes(
        item, k if b_transposed else n
    )


def count_tiles(problem: Problem, height: int, width: int) -> int:
    m, n, _ = problem.shape
    return problem.options.count("batch") * cdiv(m, height) * cdiv(n, width)


class Tiling(NamedTuple):
    height: int
    width: int
    depth: int
    # The columns in one store.
    store_width: int
    # The parts into which K is split, and the steps in each.
    splits: int
    steps: int
    # Splits times batches.
    layers: int
    tiles: int
    programs: int

    @classmethod
    def of(cls, problem: Problem, config: Config, device: Device) -> "Tiling":
        height, depth = config.count("BLOCK_M"), config.count("BLOCK_K")
        block_n, extra = config.count("BLOCK_N"), config.count("EXTRA_N")
        splits = config.count("SPLIT_K")
        tiles = splits * count_tiles(problem, height, block_n + extra)
        resident = config["programs_per_sm"] and config.count("programs_per_sm")
        # Split-K stores fp32, so half the bytes of a 16-bit tile is a quarter of its columns.
        pieces = (8 // problem.item_bytes if splits > 1 else 2) if config["SPLIT_STORE"] else 1
        return cls(
            height=height,
            width=block_n + extra,
            depth=depth,
            store_width=extra or block_n // pieces,
            splits=splits,
            steps=cdiv(problem.shape[2], depth * splits),
            layers=splits * problem.options.count("batch"),
            tiles=tiles,
            programs=min(tiles, device.sms * int(resident)) if resident else tiles,
        )

    def parts(self, problem: Problem) -> Operand | None:
        """Where split-K leaves its sums."""
        shape = (self.layers, *problem.shape[:2])
        return Operand.dense("parts", shape, "float32", "scratch") if self.splits > 1 else None

    def store_item_bytes(self, problem: Problem) -> int:
        return 4 if self.splits > 1 else problem.item_bytes

    def store_bytes(self, problem: Problem) -> int:
        """The widest store that the length of C's rows allows."""
        return access_bytes(self.store_item_bytes(problem), problem.shape[1])


def footprint(problem: Problem, config: Config, device: Device) -> Footprint:
    m, n, k = problem.shape
    tiling = Tiling.of(problem, config, device)
    height, width, depth = tiling.height, tiling.width, tiling.depth
    item, store_item = problem.item_bytes, tiling.store_item_bytes(problem)
    persistent = config["variant"] == "persistent"
    # Masked rows and columns are never fetched.
    rows, cols = min(height, m), min(width, n)
    epilogue_ops = 2 + _ACTIVATION_OPS[str(problem.options["activation"])]
    store_bytes = tiling.store_bytes(problem)
    staged = persistent and store_bytes == 16
    panel_depth = cdiv(k, tiling.splits)
    warps = config.count("num_warps")
    exchange_bytes = 0
    if persistent and not config["EXTRA_N"]:
        exchange_bytes = _exchange_bytes(problem, tiling, device.arch, warps)
    if persistent and item == 4 and warps in (4, 8):
        exchange_bytes += _transposing_bytes(problem, tiling, device)
    a_width, b_width = load_widths(problem)
    wide_side = 0 if a_width == b_width else height if a_width > b_width else width
    return Footprint(
        num_warps=warps,
        programs=tiling.programs,
        tiles=tiling.tiles,
        steps=tiling.steps,
        stages=config.count("num_stages"),
        tile_elements=max(height * width, height * depth, depth * width),
        dram_bytes=work(problem).dram_bytes,
        step_load_bytes=(rows + cols) * min(depth, k) * item,
        step_wasted_bytes=_wasted_bytes(problem, rows, cols, min(depth, k)),
        tile_store_bytes=rows * cols * store_item,
        load_width_bytes=min(a_width, b_width),
        store_width_bytes=store_bytes,
        raster=Raster(
            rows=cdiv(m, height),
            cols=cdiv(n, width),
            group_rows=config.count("GROUP_M"),
            row_panel_bytes=rows * panel_depth * item,
            col_panel_bytes=cols * panel_depth * item,
        ),
        dot=Dot(
            m=height,
            n=width,
            k=depth,
            unit=unit(problem, device),
            item_bytes=item,
            tma=persistent,
            pieces=2 if config["EXTRA_N"] else 1,
            ragged=k != tiling.splits * tiling.steps * depth,
        ),
        tile_vector_ops=height * width * (2 if tiling.splits > 1 else epilogue_ops),
        step_buffer_bytes=(height + width) * depth * item,
        store_buffer_bytes=height * tiling.store_width * store_item * staged,
        wide_buffer_bytes=wide_side * depth * item,
        wide_load_bytes=max(a_width, b_width),
        exchange_bytes=exchange_bytes,
        minor=(_adding(problem, tiling, epilogue_ops),) if tiling.splits > 1 else (),
        **cap_settings(config),
    )


def _exchange_bytes(problem: Problem, tiling: Tiling, arch: Architecture, warps: int) -> int:
    """A flattened loop stores while its pipeline runs, so a change of layout needs its own room."""
    threads = warps * arch.lanes
    column_bytes = tiling.height * tiling.store_item_bytes(problem)
    halved = tiling.store_width < tiling.width
    if halved and arch.matrix_instruction == "wgmma" and (tiling.height, warps) == (64, 8):
        # Two groups of warps hold a half of the columns each, and must share out both halves.
        return column_bytes * tiling.width
    # Pointer stores are coalesced, and a bias that spans the threads imposes its own layout.
    biased = problem.options["bias"] and tiling.splits == 1 and tiling.store_width >= threads
    changed = biased or tiling.store_bytes(problem) < 16
    # Narrow tiles can change layout within their warps.
    if not changed or min(tiling.height, tiling.store_width) < 64:
        return 0
    # The compiler moves 64 bytes or more of each thread's share at a time.
    return min(column_bytes * tiling.store_width, 64 * threads)


def _transposing_bytes(problem: Problem, tiling: Tiling, device: Device) -> int:
    """tcgen05 reads TF32 only along K. An operand stored otherwise takes two more buffers."""
    tcgen05 = device.arch.matrix_instruction == "tcgen05" and tiling.height >= 64
    if not tcgen05 or unit(problem, device) != "tf32":
        return 0
    a_transposed, b_transposed = transposed(problem)
    side = tiling.height * a_transposed + tiling.width * (not b_transposed)
    return 2 * side * tiling.depth * problem.item_bytes


def _wasted_bytes(problem: Problem, rows: int, cols: int, depth: int) -> int:
    """Loads fetch whole lines, which short runs and rows that start off a line do not fill."""
    m, n, k = problem.shape
    a_transposed, b_transposed = transposed(problem)
    item, wasted = problem.item_bytes, 0
    for runs, length, pitch in (
        (depth, rows, m) if a_transposed else (rows, depth, k),
        (cols, depth, k) if b_transposed else (depth, cols, n),
    ):
        piece = min(length * item, _LINE_BYTES)
        overhang = max(piece - math.gcd(pitch * item, _LINE_BYTES), 0)
        wasted += runs * cdiv(length * item, piece) * (_LINE_BYTES - piece + overhang)
    return wasted


def _adding(problem: Problem, tiling: Tiling, epilogue_ops: int) -> Footprint:
    m, n, _ = problem.shape
    outputs = problem.options.count("batch") * m * n
    programs, steps = cdiv(outputs, PARTS_BLOCK), cdiv(tiling.splits, 4)
    return Footprint(
        num_warps=4,
        programs=programs,
        tiles=programs,
        steps=steps,
        stages=1,
        tile_elements=PARTS_BLOCK,
        # The parts are mostly still in L2, but are written back in the end.
        dram_bytes=4 * tiling.splits * outputs,
        step_load_bytes=4 * PARTS_BLOCK * tiling.splits // steps,
        tile_store_bytes=PARTS_BLOCK * problem.item_bytes,
        tile_vector_ops=PARTS_BLOCK * (tiling.splits + epilogue_ops),
    )
