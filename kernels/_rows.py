"""What kernels that reduce each row share: their tiles, search space and footprint.

A program takes BLOCK_M rows. If BLOCK_N covers a row it makes one pass, with the row in
registers. If not, it loops over the row twice: once for the statistics and once, backwards so
that the end is still in L2, for the output.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tunekit.core.arithmetic import cdiv, next_power_of_2, powers_of_2
from tunekit.core.config import Config
from tunekit.core.device import Device
from tunekit.core.footprint import Footprint
from tunekit.core.kernel import access_bytes
from tunekit.core.launch import Launch, Operand, Varying
from tunekit.core.problem import Problem
from tunekit.core.space import Count, Domain, Space
from tunekit.kernels._caps import cap_knob, cap_matters, cap_settings, no_cap
from tunekit.model.resources import can_pipeline

if TYPE_CHECKING:
    from torch import Tensor

AXES = ("ROWS", "COLS")
DEFAULT_SHAPE = (4096, 4096)
SUITE = (
    (131072, 128),
    (32768, 1024),
    (16384, 4096),
    (8192, 8192),
    (4096, 32768),
    (1024, 131072),
    (8, 131072),
    (32, 4096),
)
KNOBS: dict[str, Domain] = {
    "BLOCK_M": Count(1, 2**24, power_of_2=True),
    "BLOCK_N": Count(1, 2**24, power_of_2=True),
}

# 65536 16-bit values take half of an SM's registers, so no wider row is worth holding.
_WIDEST_PASS = 65536


def copy(x: "Tensor", y: "Tensor", **others: "Tensor") -> None:
    """The speed limit: the same reads and writes with no arithmetic."""
    y.copy_(x)


def launch(function: Any, config: Config, x: Operand, y: Operand, **others: Any) -> Launch:
    rows, cols = x.shape
    return Launch.of(
        function,
        cdiv(rows, config.count("BLOCK_M")),
        config,
        x=x,
        y=y,
        rows=Varying(rows),
        cols=cols,
        x_stride=x.strides[0],
        y_stride=y.strides[0],
        ONE_PASS=config.count("BLOCK_N") >= cols,
        # A loop without a dot is pipelined only if its tl.range asks for it.
        STAGES=config["num_stages"],
        **others,
    )


def space(problem: Problem, device: Device) -> Space:
    rows, cols = problem.shape
    whole_row = next_power_of_2(cols)
    lanes = device.arch.lanes

    def allowed(config: Config) -> bool:
        block_m, block_n = config.count("BLOCK_M"), config.count("BLOCK_N")
        threads = config.count("num_warps") * lanes
        per_thread = block_m * block_n // threads
        if block_n >= cols:
            # One pass has no loop to pipeline, and wide rows fill a program one at a time.
            fits = config["num_stages"] == 1 and (block_m == 1 or block_m * block_n <= 16384)
            fits = fits and per_thread <= 512
        else:
            fits = block_m == 1 and 8 <= per_thread <= 64
        # Under four elements a thread, loads get narrow and warps idle.
        busy = per_thread >= 4 or (threads == lanes and block_m >= min(rows, 256))
        return fits and busy and cap_matters(config, per_thread, device)

    # A loop's chunks start at 1024 columns: smaller ones spend their time in reductions.
    chunks = powers_of_2(1024, min(whole_row // 2, 16384))
    staged = can_pipeline(device.arch, access_bytes(problem.item_bytes, cols))
    knobs = {
        "BLOCK_M": powers_of_2(1, min(next_power_of_2(rows), 256)),
        "BLOCK_N": (*chunks, whole_row) if whole_row <= _WIDEST_PASS else chunks,
        "num_warps": powers_of_2(1, 1024 // lanes),
        "num_stages": (1, 2, 3, 4) if staged else (1,),
    }
    return Space.product({**knobs, **cap_knob(device)}, allowed)


def default(problem: Problem, device: Device) -> Config:
    """A row to a program, at Triton's default of four warps."""
    block_n = min(next_power_of_2(problem.shape[1]), 8192)
    return Config(BLOCK_M=1, BLOCK_N=block_n, num_warps=4, num_stages=1, **no_cap(device))


@dataclass(frozen=True)
class RowCost:
    """What a row kernel spends on each element."""

    vector_ops: int
    # Vectors as long as a row, such as weights, that every program reads.
    shared_vectors: int = 0

    def footprint(self, problem: Problem, config: Config, device: Device) -> Footprint:
        rows, cols = problem.shape
        item = problem.item_bytes
        block_m, block_n = config.count("BLOCK_M"), config.count("BLOCK_N")
        elements = block_m * block_n
        chunks = cdiv(cols, block_n)
        looped = chunks > 1
        tile_bytes = min(block_m, rows) * cols * item
        programs = cdiv(rows, block_m)
        width = access_bytes(item, cols)
        return Footprint(
            num_warps=config.count("num_warps"),
            programs=programs,
            tiles=programs,
            steps=2 * chunks if looped else 1,
            stages=config.count("num_stages") if looped else 1,
            tile_elements=elements,
            dram_bytes=(2 * rows + self.shared_vectors) * cols * item,
            step_load_bytes=tile_bytes // chunks,
            tile_store_bytes=tile_bytes,
            load_width_bytes=width,
            store_width_bytes=width,
            tile_reread_bytes=tile_bytes if looped else 0,
            tile_vector_ops=elements * chunks * (self.vector_ops + 4 * looped),
            tile_reductions=2 * chunks,
            step_buffer_bytes=(block_m + self.shared_vectors) * block_n * item,
            # The compiler may keep 16-bit inputs packed, but tends to widen them once.
            live_bytes=elements * item,
            working_bytes=elements * 4 + self.shared_vectors * block_n * item // 2,
            **cap_settings(config),
        )
