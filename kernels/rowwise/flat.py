"""FLAT, for both row schedules: where it applies, its launch, its configs and its footprint.

The run has as many values as the tile of BLOCK_M x BLOCK_N. Matrices that are strided, or do not
end on a 16-byte boundary, get that tile and the kernel's ordinary function.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tunekit.core.arithmetic import cdiv, next_power_of_2, powers_of_2
from tunekit.core.config import Config
from tunekit.core.device import Device
from tunekit.core.footprint import Footprint
from tunekit.core.launch import Launch, Operand
from tunekit.core.problem import ITEM_BYTES, Problem
from tunekit.kernels._register_cap import cap_settings
from tunekit.kernels.rowwise import geometry

# A vector must not span three rows, and a run must hold a few.
_MIN_COLS, _MAX_COLS = 8, 2047
_SIZES = powers_of_2(2048, 8192)
_CAPS = 64, 80, 96, 128, 168, 255
_STAGES = 3


@dataclass(frozen=True)
class Flat:
    """A Triton function that is written with the helpers in `runs`."""

    function: Any
    # Counted in the machine code, for each value of the run.
    instructions: int
    # A thread needs these for each of its values, beside those of any kernel.
    registers: float

    def launch(self, problem: Problem, config: Config, device: Device, **arguments: Any) -> Launch:
        run = _size(config), _block_rows(problem, config), problem.shape[1]
        count = programs(problem, config, device)
        return Launch.of(self.function, count, config, **arguments, RUN=run)

    def configs(self, problem: Problem, device: Device, default: Config) -> Iterator[Config]:
        (rows, cols), arch = problem.shape, device.arch
        offered = problem.item_bytes == 2 and _MIN_COLS < cols <= _MAX_COLS and cols % 8
        if not (offered and arch.async_copy and arch.vendor == "nvidia" and rows * cols % 8 == 0):
            return
        block_n = next_power_of_2(cols)
        for size, per_thread in itertools.product(_SIZES, (16, 32)):
            threads, needed = size // per_thread, 24 + self.registers * per_thread
            tile = default.replace(FLAT=True, BLOCK_M=size // block_n, BLOCK_N=block_n)
            tile = tile.replace(num_warps=threads // arch.lanes, num_stages=_STAGES)
            block_rows = _block_rows(problem, tile)
            if block_rows * cols < 0.7 * size or rows < 2 * device.sms * block_rows:
                continue
            resident = {
                arch.register_file // (threads * cap): cap for cap in _CAPS if cap >= needed
            }
            for count in sorted(resident.keys() - {0})[-2:]:
                for times in (1, 2, 3) if count <= 10 else (1,):
                    yield tile.replace(programs_per_sm=count * times, maxnreg=resident[count])

    def footprint(
        self,
        problem: Problem,
        config: Config,
        device: Device,
        inputs: int,
        outputs: int,
        grads: int,
    ) -> Footprint:
        """`grads` counts its sums down the columns."""
        (rows, cols), size = problem.shape, _size(config)
        block_rows, count = _block_rows(problem, config), programs(problem, config, device)
        steps, block_bytes = cdiv(cdiv(rows, block_rows), count), 2 * block_rows * cols
        return Footprint(
            num_warps=config.count("num_warps"),
            programs=count,
            tiles=count,
            steps=steps,
            stages=config.count("num_stages"),
            tile_elements=size,
            dram_bytes=(inputs + outputs) * rows * cols * 2,
            step_load_bytes=inputs * block_bytes,
            tile_store_bytes=steps * outputs * block_bytes + 4 * grads * cols,
            tile_vector_ops=steps * size * self.instructions,
            tile_reductions=steps,
            tile_barriers=2 * steps,
            step_buffer_bytes=2 * inputs * size,
            exchange_bytes=(4 if grads else 2) * size,
            working_bytes=4 * inputs * size,
            carried_bytes=4 * grads * size,
            step_accesses=(inputs + outputs) * size // 8,
            **cap_settings(config),
        )


def runs_flat(problem: Problem, config: Config, *matrices: Operand) -> bool:
    rows, cols = problem.shape
    dense = all(
        (m.strides[0], m.align_bytes, ITEM_BYTES[m.dtype]) == (cols, 16, 2) for m in matrices
    )
    return bool(config["FLAT"]) and dense and problem.item_bytes == 2 and rows * cols % 8 == 0


def unsupported(problem: Problem, config: Config) -> str | None:
    cols = problem.shape[1]
    if not _MIN_COLS <= cols <= min(_MAX_COLS, config.count("BLOCK_N")) or config["BLOCK_M"] == 1:
        return f"FLAT takes {_MIN_COLS} to {_MAX_COLS} columns, in a tile of several whole rows"
    if config["EXTRA_N"] or config.get("LAG") or config.get("SPLIT") or config.get("REALIGN"):
        return "FLAT goes with none of EXTRA_N, LAG, SPLIT and REALIGN"
    return None


def programs(problem: Problem, config: Config, device: Device) -> int:
    """A multiple of eight, so that each program's blocks are misaligned alike."""
    blocks = cdiv(problem.shape[0], _block_rows(problem, config))
    resident = device.sms * config.count("programs_per_sm") if config["programs_per_sm"] else blocks
    return blocks if resident >= blocks else min(max(resident // 8, 1) * 8, blocks)


def _size(config: Config) -> int:
    return config.count("BLOCK_M") * geometry.tile_width(config)


def _block_rows(problem: Problem, config: Config) -> int:
    """As many as fit. A multiple of eight has no edges to store, which is worth a few rows."""
    size, cols = _size(config), problem.shape[1]
    most, aligned = (size - 7) // cols, size // cols // 8 * 8
    return aligned if 8 * aligned >= 7 * most else most
