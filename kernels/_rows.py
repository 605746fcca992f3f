"""What kernels that reduce each row share: their launches, search space and footprint.

A program takes BLOCK_M rows, in one of three ways.
- BLOCK_N + EXTRA_N covers a row: one pass, with the row in registers (PHASE "whole").
- It does not: a loop reads the row twice, the second time backwards so that the end is still in
  L2 (PHASE "loop").
- SPLIT, for few long rows: each chunk has a program. One launch summarizes the chunks, and a
  second merges the summaries and writes the output (PHASEs "summarize" and "finish").
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from tunekit.core.arithmetic import cdiv, next_power_of_2, powers_of_2
from tunekit.core.config import Config
from tunekit.core.device import Device
from tunekit.core.footprint import Footprint
from tunekit.core.kernel import Kernel, access_bytes
from tunekit.core.launch import MAX_SCRATCH_BYTES, Fixed, Launch, Operand, Varying
from tunekit.core.problem import ITEM_BYTES, Problem
from tunekit.core.space import FLAG, Count, Domain, OneOf, Space
from tunekit.kernels._caps import cap_knob, cap_matters, cap_settings, no_cap
from tunekit.kernels._overlap import overlaps
from tunekit.model.resources import can_pipeline

if TYPE_CHECKING:
    from torch import Tensor


def _bucket(problem: Problem) -> Problem:
    rows, cols = problem.shape
    # Past a few waves, the number of rows no longer changes which config wins.
    return replace(
        problem, shape=(min(max(next_power_of_2(rows), 8), 8192 if cols >= 512 else 131072), cols)
    )


_SUITE = [
    (131072, 128),
    (32768, 1024),
    (16384, 4096),
    (8192, 8192),
    (4096, 32768),
    (1024, 131072),
    (8, 131072),
    (32, 4096),
    (65536, 577),
]
SHAPES: dict[str, Any] = {
    "bucket": _bucket,
    "axes": ("ROWS", "COLS"),
    "default_shape": (4096, 4096),
    "suite": (
        *(Problem(shape, "bfloat16") for shape in _SUITE),
        Problem((16384, 4096), "float16"),
    ),
}
TILE_KNOBS: dict[str, Domain] = {
    "BLOCK_M": Count(1, 2**24, power_of_2=True),
    "BLOCK_N": Count(1, 2**24, power_of_2=True),
    "EXTRA_N": OneOf((0, *powers_of_2(1, 2**16))),
}

# 65536 16-bit values take half of an SM's registers, so no wider row is worth holding.
_WIDEST_PASS = 65536
# Every program of a split row reads all of the row's summaries.
MAX_PARTS = 1024


def copy(x: "Tensor", y: "Tensor", **others: "Tensor") -> None:
    """The speed limit: the same reads and writes with no arithmetic."""
    y.copy_(x)


def launches(
    function: Any, config: Config, device: Device, matrices: Mapping[str, Operand], **others: Any
) -> list[Launch]:
    rows, cols = next(iter(matrices.values())).shape
    block_m, block_n = config.count("BLOCK_M"), config.count("BLOCK_N")
    vector = _vector(matrices) if config["REALIGN"] else 1
    width = tile_width(config)
    chunks = cdiv(cols + vector - 1, width)
    programs = cdiv(rows, block_m * vector) * vector
    arguments = {
        **matrices,
        **{f"{name}_stride": matrix.strides[0] for name, matrix in matrices.items()},
        "rows": Varying(rows),
        "cols": Fixed(cols) if cols % width == 0 else cols,
        # The values that a thread gets from one load.
        "RUN": min(max(vector, _run(matrices, cols)), block_n),
        "VECTOR": vector,
        # A loop without a dot is pipelined only if its tl.range asks for it.
        "STAGES": config["num_stages"],
        "OVERLAP": overlaps(device),
        **others,
    }
    if not config["SPLIT"]:
        arguments |= {"partials": None, "PARTS": 1, "PHASE": "loop" if chunks > 1 else "whole"}
        return [Launch.of(function, programs, config, **arguments)]
    arguments |= {"partials": partials(rows, chunks), "PARTS": parts(chunks, config, device)}
    return [
        Launch.of(function, programs * chunks, config, **arguments, PHASE="summarize").minor(),
        Launch.of(function, programs * chunks, config, **arguments, PHASE="finish"),
    ]


def partials(rows: int, chunks: int) -> Operand:
    """Room for two pairs of numbers about each chunk."""
    return Operand.dense("partials", (2, rows, 2, chunks), "float32", "scratch")


def parts(chunks: int, config: Config, device: Device) -> int:
    """The width at which summaries are loaded. Triton has every thread load all of a small tile."""
    threads = config.count("num_warps") * device.arch.lanes
    return max(next_power_of_2(chunks), threads // config.count("BLOCK_M"))


def _run(matrices: Mapping[str, Operand], cols: int) -> int:
    first = next(iter(matrices.values()))
    item = ITEM_BYTES[first.dtype]
    return min(access_bytes(item, cols, first.strides[0]), first.align_bytes) // item


def _vector(matrices: Mapping[str, Operand]) -> int:
    """The values in a realigned load; 1 unless the matrices line up and end on a boundary."""
    first = next(iter(matrices.values()))
    vector = 16 // min(ITEM_BYTES[matrix.dtype] for matrix in matrices.values())
    alike = all(m.strides == first.strides and m.align_bytes == 16 for m in matrices.values())
    return vector if alike and first.span % vector == 0 else 1


def tile_width(config: Config) -> int:
    return config.count("BLOCK_N") + config.count("EXTRA_N")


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
    return Space.product({**knobs, **cap_knob(device)}, allowed)


def default(problem: Problem, device: Device) -> Config:
    """A row to a program, at Triton's default of four warps."""
    block_n = min(next_power_of_2(problem.shape[1]), 8192)
    tile = Config(BLOCK_M=1, BLOCK_N=block_n, EXTRA_N=0, SPLIT=False, REALIGN=False)
    return tile.replace(num_warps=4, num_stages=1, **no_cap(device))


@dataclass(frozen=True)
class RowCost:
    """What a row kernel spends on each element."""

    vector_ops: int
    inputs: int = 1
    reductions: int = 2
    # Vectors as long as a row, such as weights, that every program reads.
    shared_vectors: int = 0

    def footprint(self, problem: Problem, config: Config, device: Device) -> Footprint:
        rows, cols = problem.shape
        item = problem.item_bytes
        block_m, block_n = config.count("BLOCK_M"), tile_width(config)
        elements = block_m * block_n
        chunks = cdiv(cols, block_n)
        passes = 1 if config["SPLIT"] else chunks
        tile_bytes = min(block_m, rows) * cols * item * passes // chunks
        programs = cdiv(rows, block_m) * chunks // passes
        natural = access_bytes(item, cols)
        realigned = config["REALIGN"] and rows * cols * item % 16 == 0
        width = 16 if realigned else natural
        # Realigned weights stay narrow, and so stay out of the pipeline.
        staged_vectors = self.shared_vectors * (natural == width)
        ops = self.vector_ops + 4 * (passes > 1) + 4 * bool(realigned)
        main = Footprint(
            num_warps=config.count("num_warps"),
            programs=programs,
            tiles=programs,
            steps=2 * passes if passes > 1 else 1,
            stages=config.count("num_stages") if passes > 1 else 1,
            tile_elements=elements,
            dram_bytes=((self.inputs + 1) * rows + self.shared_vectors) * cols * item,
            step_load_bytes=self.inputs * tile_bytes // passes,
            tile_store_bytes=tile_bytes,
            load_width_bytes=width,
            store_width_bytes=width,
            tile_reread_bytes=self.inputs * tile_bytes if passes > 1 else 0,
            tile_vector_ops=elements * passes * ops,
            tile_reductions=self.reductions * min(passes, 2),
            step_buffer_bytes=(self.inputs * block_m + staged_vectors) * block_n * item,
            # The compiler may keep 16-bit inputs packed, but tends to widen them once.
            # A split row's chunk streams through, and need not be held at all.
            live_bytes=0 if config["SPLIT"] else elements * item,
            working_bytes=elements * (2 + 2 * self.inputs)
            + self.shared_vectors * block_n * item // 2,
            **cap_settings(config),
        )
        if not config["SPLIT"]:
            return main
        input_bytes = self.inputs * rows * cols * item
        again = input_bytes if 2 * input_bytes > device.l2_bytes else 0
        return replace(main, minor=(replace(main, dram_bytes=again, tile_store_bytes=8),))


def kernel(cost: RowCost, **parts: Any) -> Kernel:
    """A row kernel, from the parts that are its own."""
    return Kernel(
        **SHAPES,
        knobs={**TILE_KNOBS, "SPLIT": FLAG, "REALIGN": FLAG},
        space=space,
        default=default,
        footprint=cost.footprint,
        unsupported=unsupported,
        **parts,
    )
