"""What a row kernel's config asks of the hardware."""

from dataclasses import dataclass

from msgspec.structs import replace

from tunekit.core.arithmetic import cdiv
from tunekit.core.config import Config
from tunekit.core.device import Device
from tunekit.core.footprint import Footprint
from tunekit.core.kernel import access_bytes
from tunekit.core.problem import Problem
from tunekit.kernels._caps import cap_settings
from tunekit.kernels._row_launches import tile_width


def held_columns(block_m: int, block_n: int, reach: int) -> int:
    """The columns that threads hold between them, if a load by each covers `reach` values."""
    return block_n if reach <= block_n else min(reach, block_m * block_n)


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
        # Realigned weights load value by value, which only fp32 ones can do in the pipeline.
        staged_vectors = self.shared_vectors * (natural == width or item == 4)
        warps, run = config.count("num_warps"), width // item
        columns = held_columns(block_m, block_n, warps * device.arch.lanes * run)
        vector_values = self.shared_vectors * columns
        # A realigned tile has a second store for its edges, which also goes value by value.
        accesses = (self.inputs + 1) * elements // run
        accesses += elements + vector_values if realigned else vector_values // run
        # A loop keeps a partial result for each load and reduction.
        carried = self.reductions * elements // run
        # A long loop that applies weights also keeps its first chunk.
        carried += elements * (self.shared_vectors > 0 and passes >= 4)
        ops = self.vector_ops + 4 * (passes > 1) + 4 * bool(realigned)
        main = Footprint(
            num_warps=warps,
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
            working_bytes=4 * self.inputs * elements,
            carried_bytes=4 * carried if passes > 1 else 0,
            vector_bytes=4 * vector_values,
            thread_rows=elements // columns,
            step_accesses=accesses,
            **cap_settings(config),
        )
        if not config["SPLIT"]:
            return main
        input_bytes = self.inputs * rows * cols * item
        again = input_bytes if 2 * input_bytes > device.l2_bytes else 0
        return replace(main, minor=(replace(main, dram_bytes=again, tile_store_bytes=8),))
