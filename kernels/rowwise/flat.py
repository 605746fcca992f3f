"""FLAT, for both row schedules: where it applies, its launch, its configs and its footprint.

The run has as many values as the tile of BLOCK_M x BLOCK_N. Matrices that are strided, or do not
end on a 16-byte boundary, get the model's pick among the other configs.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tunekit.core.arithmetic import cdiv, next_power_of_2
from tunekit.core.config import Config
from tunekit.core.device import Device
from tunekit.core.footprint import Footprint
from tunekit.core.launch import Launch, Operand
from tunekit.core.problem import ITEM_BYTES, Problem
from tunekit.kernels._pdl import supports_pdl
from tunekit.kernels._register_cap import cap_settings
from tunekit.kernels.rowwise import geometry
from tunekit.model.assess import fastest_first

# A vector must not span three rows, and a run must hold a few.
_MIN_COLS, _MAX_COLS = 8, 2047
_SIZES = 2048, 4096
# The caps on registers at which occupancy steps up, and what a thread needs beside its values.
_CAPS, _BASE_REGISTERS = (80, 96, 128, 168, 255), 24
_STAGES = 3


@dataclass(frozen=True)
class Flat:
    """A Triton function that is written with the helpers in `runs`."""

    function: Any
    # Counted in the machine code, for each value of the run.
    instructions: int
    # For each of a thread's values.
    registers: float
    # Whether it reads vectors, such as weights.
    vectors: bool = True

    def launch(self, problem: Problem, config: Config, device: Device, **arguments: Any) -> Launch:
        run = _size(config), _block_rows(problem, config), problem.shape[1]
        count = programs(problem, config, device)
        return Launch.of(self.function, count, config, **arguments, RUN=run)

    def configs(self, problem: Problem, device: Device, default: Config) -> Iterator[Config]:
        """The likeliest comes first: barriers cost least in the smallest program."""
        (rows, cols), arch = problem.shape, device.arch
        offered = problem.item_bytes == 2 and _MIN_COLS < cols <= _MAX_COLS and cols % 8
        if not (offered and arch.async_copy and arch.vendor == "nvidia" and rows * cols % 8 == 0):
            return
        for size, per_thread in itertools.product(_SIZES, (32, 16)):
            block_n, threads = next_power_of_2(cols), size // per_thread
            knobs = {"BLOCK_M": size // block_n, "BLOCK_N": block_n, "num_warps": threads // 32}
            tile = default.replace(FLAT=True, **knobs)
            block_rows = _block_rows(problem, tile)
            enough = rows >= 2 * device.sms * block_rows
            if block_n == size or block_rows * cols < 0.7 * size or not enough:
                continue
            if not self.vectors:
                yield tile
                continue
            # The loop spreads the cost of arranging the weights.
            needed = _BASE_REGISTERS + self.registers * per_thread
            for cap in [cap for cap in _CAPS if needed <= cap <= arch.register_file // threads][:2]:
                resident = arch.register_file // (threads * cap)
                for count in resident, 2 * resident:
                    yield tile.replace(programs_per_sm=count, num_stages=_STAGES, maxnreg=cap)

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
            dependent=supports_pdl(device),
            **cap_settings(config),
        )


def runs_flat(problem: Problem, config: Config, *matrices: Operand) -> bool:
    rows, cols = problem.shape
    dense = all(
        (m.strides[0], m.align_bytes, ITEM_BYTES[m.dtype]) == (cols, 16, 2) for m in matrices
    )
    return bool(config["FLAT"]) and dense and problem.item_bytes == 2 and rows * cols % 8 == 0


def replacement(spec_fields: Mapping[str, Any], problem: Problem, device: Device) -> Config:
    """What runs where FLAT cannot, so that a winner with FLAT still serves its whole bucket."""
    others = (config for config in spec_fields["shortlist"](problem, device) if not config["FLAT"])
    footprints = {config: spec_fields["footprint"](problem, config, device) for config in others}
    return next(iter(fastest_first(footprints, device)), spec_fields["default"](problem, device))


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
    """As many as fit. A multiple of eight has no edges to store, which is worth a quarter."""
    size, cols = _size(config), problem.shape[1]
    most, aligned = (size - 7) // cols, size // cols // 8 * 8
    return aligned if 4 * aligned >= 3 * most else most
