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


def threads_across(config: Config, run: int, device: Device) -> int:
    """The threads that share a row, if a load takes `run` values."""
    threads, block_n = config.count("num_warps") * device.arch.lanes, config.count("BLOCK_N")
    run = min(run, max(config.count("BLOCK_M") * block_n // threads, 1))
    return min(max(block_n // run, 1), threads)


def reducing(config: Config, run: int, device: Device) -> tuple[int, int]:
    """The instructions and the barriers of one sum over each row."""
    lanes, pieces = device.arch.lanes, 2 if config["EXTRA_N"] else 1
    threads, block_m = config.count("num_warps") * lanes, config.count("BLOCK_M")
    across = threads_across(config, run, device)
    # A shuffle and an add for each halving, and a trip through shared memory between warps.
    each = 2 * (min(across, lanes).bit_length() - 1) + 10 * (across > lanes)
    return pieces * each * max(block_m * across, threads), pieces * (across > lanes)


@dataclass(frozen=True)
class RowCost:
    """What a row kernel spends. The instructions are counted from its machine code."""

    # For each element, apart from loads and stores.
    vector_ops: int
    inputs: int = 1
    # Sums and maxima over a row, and the rounds that they take one after another.
    sums: int = 2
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
        accesses = ((self.inputs + 1) * elements + vector_values) // run
        # A realigned tile has a second store for its edges, which also goes value by value.
        edges = (elements + vector_values) * bool(realigned)
        # A loop keeps a partial result for each load and reduction.
        carried = self.reductions * elements // run
        # A long loop that applies weights also keeps its first chunk.
        carried += elements * (self.shared_vectors > 0 and passes >= 4)
        # A loop widens and masks each value twice, and realigning tests each for the row's edges.
        ops = self.vector_ops * (2 if passes > 1 else 1) + 6 * bool(realigned)
        shuffles, barriers = reducing(config, run, device)
        rounds = 2 if config["SPLIT"] else 1
        reads = self.inputs * elements // run
        stages = config.count("num_stages") if passes > 1 else 1
        main = Footprint(
            num_warps=warps,
            programs=programs,
            tiles=programs,
            steps=2 * passes if passes > 1 else 1,
            stages=stages,
            tile_elements=elements,
            dram_bytes=((self.inputs + 1) * rows + self.shared_vectors) * cols * item,
            step_load_bytes=self.inputs * tile_bytes // passes,
            tile_store_bytes=tile_bytes,
            load_width_bytes=width,
            store_width_bytes=width,
            tile_reread_bytes=self.inputs * tile_bytes if passes > 1 else 0,
            tile_accesses=passes * (accesses + edges + reads * (passes > 1)),
            tile_vector_ops=elements * passes * ops + rounds * self.sums * shuffles,
            tile_reductions=rounds * self.reductions,
            tile_barriers=rounds * self.reductions * barriers,
            step_buffer_bytes=(self.inputs * block_m + staged_vectors) * block_n * item,
            # The compiler may keep 16-bit inputs packed, but tends to widen them once.
            # A split row's chunk streams through, and need not be held at all.
            live_bytes=0 if config["SPLIT"] else elements * item,
            working_bytes=4 * self.inputs * elements,
            carried_bytes=4 * carried if passes > 1 else 0,
            vector_bytes=4 * vector_values,
            thread_rows=elements // columns,
            step_accesses=accesses,
            step_edges=edges,
            **cap_settings(config),
        )
        if not config["SPLIT"]:
            return main
        input_bytes = self.inputs * rows * cols * item
        again = max(input_bytes - device.l2_bytes // 4, 0)
        first = replace(
            main,
            dram_bytes=again,
            tile_store_bytes=8,
            tile_accesses=reads,
            tile_vector_ops=elements * ops + self.sums * shuffles,
            tile_reductions=self.reductions,
            tile_barriers=self.reductions * barriers,
        )
        return replace(main, minor=(first,))
