"""The schedule for a backward pass that also sums parameter gradients down the columns.

Persistent programs take blocks of rows in turn, and accumulate the column sums in registers. Each
group of programs stores its sums, and a last launch adds them up. There are no atomics, so the
result is deterministic. PHASE is "single" if the tile covers a row. Otherwise a "partial" launch
reduces each chunk of each row, and a "combine" launch reads the inputs again and does the rest.
With LAG, the "lagged" phase does both in one launch, that many steps apart.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import triton
import triton.language as tl
from msgspec.structs import replace

from tunekit.core.arithmetic import cdiv, next_power_of_2, powers_of_2
from tunekit.core.config import Config
from tunekit.core.device import Device
from tunekit.core.footprint import Footprint
from tunekit.core.kernel import access_bytes
from tunekit.core.launch import MAX_SCRATCH_BYTES, Launch, Varying
from tunekit.core.problem import ITEM_BYTES, Problem
from tunekit.core.space import Count, Space
from tunekit.kernels._pdl import supports_pdl
from tunekit.kernels._register_cap import cap_is_useful, cap_knob, cap_settings
from tunekit.kernels.rowwise import column_sums, flat, geometry, lagged, tiles
from tunekit.kernels.rowwise.flat import Flat
from tunekit.kernels.rowwise.geometry import MAX_CHUNKS, tile_width
from tunekit.model.resources import can_pipeline

# Each element of a tile needs registers for two column sums, its weight, x and dy.
_REGISTERS_PER_ELEMENT = 5
# Past this many columns, a row and its column sums no longer fit in registers together.
_MAX_SINGLE_PASS_COLS = 8192


@triton.jit
def steps(rows: tl.tensor, lag: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Those of all the groups together."""
    return tl.cdiv(rows, BLOCK_M) if lag is None else rows + lag


@triton.jit
def row_indices(
    step: tl.tensor, rows: tl.tensor, BLOCK_M: tl.constexpr, PHASE: tl.constexpr
) -> tl.tensor:
    # The first launch runs backwards, so that the second finds its first rows in L2.
    block = tl.cdiv(rows, BLOCK_M) - 1 - step if PHASE == "partial" else step
    return tl.cast(block, tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]


@triton.jit
def load(matrix: tl.tensor, stride: tl.tensor, offs: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Padding is zero, so it adds nothing to any sum."""
    row, _, rows, cols = tile
    return tl.load(matrix + row * stride + offs, (row < rows) & (offs < cols), 0.0)


@triton.jit
def total(pair: tl.tensor) -> tl.tensor:
    """Two sums along each row, reduced as one tensor to share barriers."""
    return tiles.row_sum((tl.join(*pair),)).split()


@dataclass(frozen=True)
class Persistent:
    """A Triton function on this schedule, which writes one matrix."""

    function: Any
    # Instructions for each element other than loads and stores, counted in the machine code.
    vector_ops: int
    # 1 for `dweight`, or 2 for `dweight` and `dbias`.
    num_grads: int
    # The matrices that it reads, and its sums along a row.
    inputs: int = 2
    sums: int = 2
    # Whether it ends with `tiles.column_sum`, and not with `tl.sum`.
    dot_sums: bool = False
    # Whether it has the "lagged" phase.
    lags: bool = False
    flat: Flat | None = None

    def spec_fields(self) -> dict[str, Any]:
        knobs = geometry.KNOBS | (geometry.LAG_KNOBS if self.lags else {})
        knobs |= geometry.FLAT_KNOBS if self.flat else {}
        return {
            "knobs": knobs | {"programs_per_sm": Count(1, 32)},
            "space": partial(_space, self),
            "shortlist": partial(_shortlist, self),
            "default": partial(_default, self),
            "footprint": partial(_footprint, self),
            "unsupported": _unsupported,
        }

    def launches(
        self, problem: Problem, config: Config, device: Device, **given: Any
    ) -> list[Launch]:
        """A gradient that is missing from `given` is not written."""
        rows, cols = problem.shape[0], given.get("cols", problem.shape[1])
        matrices = geometry.matrices(self.function, given)
        if config.get("FLAT") and not flat.runs_flat(problem, config, *matrices, given["dx"]):
            config = flat.replacement(self.spec_fields(), problem, device)
        groups, chunks = _grid(problem, config, device)
        groups = flat.programs(problem, config, device) if config.get("FLAT") else groups
        grads = {name: given.get(name) for name in ("dweight", "dbias")}
        sums = column_sums.scratch(groups, self.num_grads, cols) if any(grads.values()) else None
        arguments = geometry.common_arguments(given, rows, config, device) | {
            "cols": cols,
            "partials": geometry.partials(rows, chunks) if chunks > 1 else None,
            "sums": sums,
            "SLOTS": geometry.partial_slots(chunks, config, device),
            "lag": None,
            "PREFETCH": False,
        }
        launch = partial(Launch.of, self.function, groups * chunks, config, **arguments)
        if self.flat and config["FLAT"]:
            plan = [self.flat.launch(problem, config, device, **arguments)]
        elif config.get("LAG"):
            sizes = cols, tile_width(config)
            widths = (access_bytes(ITEM_BYTES[m.dtype], *sizes, m.strides[0]) for m in matrices)
            wide = min(*widths, *(m.align_bytes for m in matrices)) == 16
            own = {"lag": Varying(config.count("LAG") * groups), "PHASE": "lagged"}
            main = launch(**own, PREFETCH=wide and supports_pdl(device))
            plan = [lagged.clear_launch(geometry.partials(rows, chunks), device), main]
        elif chunks > 1:
            plan = [launch(PHASE="partial", sums=None).minor(), launch(PHASE="combine")]
        else:
            plan = [launch(PHASE="single")]
        return [*plan, column_sums.launch(sums, cols, device, **grads)] if sums else plan


def _grid(problem: Problem, config: Config, device: Device) -> tuple[int, int]:
    """The groups of programs that share out the rows, and the programs (chunks) in each group."""
    rows, cols = problem.shape
    chunks = cdiv(cols, tile_width(config))
    groups = max(device.sms * config.count("programs_per_sm") // chunks, 1)
    return min(groups, cdiv(rows, config.count("BLOCK_M"))), chunks


def _switched_off(cost: Persistent) -> dict[str, Any]:
    return ({"LAG": 0} if cost.lags else {}) | ({"FLAT": False} if cost.flat else {})


def _default(cost: Persistent, problem: Problem, device: Device) -> Config:
    knobs = {**_switched_off(cost), "programs_per_sm": 1, "num_warps": 8}
    return geometry.default_config(problem, device, **knobs)


def _unsupported(problem: Problem, config: Config, device: Device) -> str | None:
    rows, cols = problem.shape
    groups, chunks = _grid(problem, config, device)
    if config["EXTRA_N"] and (chunks > 1 or cols < config.count("BLOCK_N")):
        return "with EXTRA_N, a row must fill BLOCK_N and fit in BLOCK_N + EXTRA_N"
    if config.get("FLAT"):
        return flat.unsupported(problem, config)
    if config.get("LAG") and (chunks == 1 or config["BLOCK_M"] != 1):
        return "LAG needs a row of several chunks, and a BLOCK_M of 1"
    if chunks > MAX_CHUNKS:
        return f"a row has at most {MAX_CHUNKS} chunks; raise BLOCK_N"
    partials_bytes = geometry.partials(rows, chunks).size_bytes if chunks > 1 else 0
    if column_sums.scratch(groups, 2, cols).size_bytes + partials_bytes > MAX_SCRATCH_BYTES:
        return f"it would take more than {MAX_SCRATCH_BYTES >> 20} MiB of scratch memory"
    return None


def _space(cost: Persistent, problem: Problem, device: Device) -> Space:
    ordinary = Space.product(*_rules(cost, problem, device)).configs
    return Space.of([*ordinary, *_lagged(cost, problem, device), *_flat(cost, problem, device)])


def _flat(cost: Persistent, problem: Problem, device: Device) -> Iterator[Config]:
    if cost.flat:
        yield from cost.flat.configs(problem, device, _default(cost, problem, device))


def _lagged(cost: Persistent, problem: Problem, device: Device) -> Iterator[Config]:
    """The likeliest comes first. The cap keeps all programs resident, without which it is slow."""
    (rows, cols), arch = problem.shape, device.arch
    if not (cost.lags and cols > _MAX_SINGLE_PASS_COLS and lagged.is_offered(problem, device)):
        return
    for warps, (values, cap), lag in itertools.product(
        (2, 4, 8), ((32, 255), (16, 128)), (2, 3, 4)
    ):
        threads = warps * arch.lanes
        config = _default(cost, problem, device).replace(
            BLOCK_N=threads * values,
            LAG=lag,
            programs_per_sm=arch.register_file // (threads * cap),
            num_warps=warps,
            maxnreg=cap,
        )
        groups, chunks = _grid(problem, config, device)
        resident = groups * chunks <= device.sms * config.count("programs_per_sm")
        if resident and rows >= 4 * groups and _unsupported(problem, config, device) is None:
            yield config


def _rules(cost: Persistent, problem: Problem, device: Device) -> geometry.Rules:
    rows, cols = problem.shape
    padded, lanes = next_power_of_2(cols), device.arch.lanes
    pipelined = can_pipeline(device.arch, access_bytes(problem.item_bytes, cols))

    def allowed(config: Config) -> bool:
        block_m, block_n = config.count("BLOCK_M"), tile_width(config)
        threads, resident = geometry.num_threads(config, device), config.count("programs_per_sm")
        per_thread = block_m * block_n // threads
        # A row that fits must be held whole, and every thread must share in its second piece.
        if block_n < cols <= _MAX_SINGLE_PASS_COLS:
            return False
        if 0 < block_m * config.count("EXTRA_N") < threads:
            return False
        busy = per_thread >= 4 or (threads == lanes and block_m >= min(rows, 64))
        # All programs must be resident at once, and at least half of them must have rows.
        registers = resident * threads * (_REGISTERS_PER_ELEMENT * per_thread // 2 + 16)
        blocks = cdiv(rows, block_m) * cdiv(cols, block_n)
        filled = resident == 1 or blocks > device.sms * resident // 2
        if not (busy and per_thread <= 32 and registers <= device.arch.register_file and filled):
            return False
        return (
            (config["num_stages"] == 1 or (pipelined and blocks > device.sms * resident))
            and cap_is_useful(config, 3 * per_thread, device)
            and _unsupported(problem, config, device) is None
        )

    widths = (padded // 2, padded) if padded <= _MAX_SINGLE_PASS_COLS else (2048, 4096, 8192)
    knobs = {
        "BLOCK_M": powers_of_2(1, min(next_power_of_2(rows), 64)),
        "BLOCK_N": [width for width in widths if width],
        "EXTRA_N": sorted({0, geometry.extra_width(cols)}),
        **{name: (value,) for name, value in _switched_off(cost).items()},
        # With no pipeline, only occupancy hides load latency, so every program that fits counts.
        "programs_per_sm": (1, 2, 4, 8) if pipelined else (1, 2, 3, 4, 5, 6, 8, 12, 16),
        "num_warps": powers_of_2(1, 1024 // lanes),
        "num_stages": (1, 2, 3, 4),
    }
    return {**knobs, **cap_knob(device)}, allowed


def _shortlist(cost: Persistent, problem: Problem, device: Device) -> Iterator[Config]:
    """Tiles of 8 to 32 values for each thread, on just enough programs to saturate DRAM."""
    knobs, allowed = _rules(cost, problem, device)
    rows, cols = problem.shape
    load_bytes = access_bytes(problem.item_bytes, cols)
    pipelined = can_pipeline(device.arch, load_bytes)
    yield from itertools.islice(_flat(cost, problem, device), 1)
    # The values that an SM should work on at a time. A pipeline has further ones in flight.
    low, high = (2900, 5800) if pipelined else (4096, 8192)
    small = rows * cols < low * device.sms
    extra = geometry.extra_width(cols)
    widths = [(n, extra) for n in knobs["BLOCK_N"] if n < cols <= n + extra]
    if cols > _MAX_SINGLE_PASS_COLS:
        # A row that two pieces hold is faster so, although the model expects it to spill.
        if not widths and lagged.saves_traffic(problem, cost.inputs, device):
            yield from itertools.islice(_lagged(cost, problem, device), 1)
        widths += [(n, 0) for n in knobs["BLOCK_N"]]
    elif pipelined or not widths:
        widths.append((next_power_of_2(cols), 0))
    default, tallest = _default(cost, problem, device), knobs["BLOCK_M"][-1]
    for (block_n, extra), block_m in itertools.product(widths, knobs["BLOCK_M"]):
        values = block_m * (block_n + extra)
        counts = [n for n in knobs["programs_per_sm"] if low <= n * values <= high][:3]
        if values < 768 and block_m == tallest:
            counts = [1, 8]
        elif block_m == 1 and values > high:
            counts = [1]
        elif small:
            counts = [1, 2, 4, 8] if block_m == 1 or values <= 1024 else []
        elif values < 768:
            continue
        for warps in knobs["num_warps"]:
            per_thread = block_m * block_n // (warps * device.arch.lanes)
            # In a split row every warp reduces all the partial results, so fewer warps are better.
            fewest = 8 if block_n + extra >= cols else 16
            if per_thread > 32 or (per_thread < fewest and warps > 1):
                continue
            tile = default.replace(BLOCK_M=block_m, BLOCK_N=block_n, EXTRA_N=extra, num_warps=warps)
            stages = 4 if values * problem.item_bytes < 16384 else 3
            # No SM has the shared memory to load two steps ahead if they are larger than this.
            stages -= cost.inputs * values * problem.item_bytes > 96 * 1024
            if not small and _converted_columns(tile, load_bytes // problem.item_bytes, device):
                continue
            for count in counts:
                variants = (tile.replace(programs_per_sm=count, num_stages=n) for n in (stages, 1))
                yield from itertools.islice(filter(allowed, variants), 1)


def _warps_per_column(config: Config, vec: int, device: Device) -> int:
    """The warps that hold parts of each column's sum, or 0 if one warp holds all of it."""
    warps_per_row = cdiv(geometry.threads_per_row(config, vec, device), device.arch.lanes)
    warps = min(config.count("num_warps") // warps_per_row, config.count("BLOCK_M"))
    return warps if warps > 1 else 0


def _converted_columns(config: Config, vec: int, device: Device) -> int:
    """The columns that need a layout conversion through shared memory, to match their weights.

    Weights too few for a full vector load by each thread get a layout of their own. If they are
    even fewer than the threads, Triton loads them again in the tile's layout instead.
    """
    block_m, threads = config.count("BLOCK_M"), geometry.num_threads(config, device)
    pieces = (config.count("BLOCK_N"), config.count("EXTRA_N")) if block_m > 1 else ()
    return sum(piece for piece in pieces if threads <= piece < min(threads * vec, block_m * piece))


def _footprint(cost: Persistent, problem: Problem, config: Config, device: Device) -> Footprint:
    (rows, cols), item, grads = problem.shape, problem.item_bytes, cost.num_grads
    if cost.flat and flat.runs_flat(problem, config):
        main = cost.flat.footprint(problem, config, device, cost.inputs, 1, grads)
        return replace(main, minor=(column_sums.footprint(cols, main.programs, grads, item),))
    config = flat.replacement(cost.spec_fields(), problem, device) if config.get("FLAT") else config
    block_m, block_n = config.count("BLOCK_M"), tile_width(config)
    groups, chunks = _grid(problem, config, device)
    inputs, matrices = cost.inputs, cost.inputs + 1
    elements, steps = block_m * block_n, cdiv(cdiv(rows, block_m), groups)
    step_bytes = min(block_m, rows) * cols * item // chunks
    load_bytes = access_bytes(item, cols)
    threads, vec = geometry.num_threads(config, device), load_bytes // item
    columns = geometry.held_columns(block_m, block_n, threads * vec)
    shuffles, barriers = geometry.reduction_cost(config, vec, device)
    by_dot = cost.dot_sums and min(block_m, block_n) >= 16
    main = Footprint(
        num_warps=config.count("num_warps"),
        programs=groups * chunks,
        tiles=groups * chunks,
        steps=steps,
        stages=config.count("num_stages"),
        tile_elements=grads * elements,
        dram_bytes=(matrices * rows + 1 + grads) * cols * item + 4 * grads * rows,
        step_load_bytes=inputs * step_bytes,
        tile_store_bytes=steps * step_bytes + 4 * grads * cols // chunks,
        load_width_bytes=load_bytes,
        store_width_bytes=load_bytes,
        tile_accesses=matrices * steps * elements // vec,
        # A program loads its weights before it starts.
        tile_lookups=1,
        tile_vector_ops=steps * (cost.vector_ops * elements + cost.sums * shuffles),
        tile_reductions=steps,
        tile_barriers=steps * barriers,
        tile_shuffled_bytes=item * steps * block_m * _converted_columns(config, vec, device),
        tile_column_sums=grads * block_n * (by_dot or _warps_per_column(config, vec, device)),
        step_buffer_bytes=inputs * elements * item,
        live_bytes=4 * grads * elements,
        working_bytes=4 * inputs * elements,
        carried_bytes=4 * grads * elements,
        vector_bytes=4 * columns,
        thread_rows=elements // columns,
        step_accesses=matrices * elements // vec,
        **cap_settings(config),
    )
    last = column_sums.footprint(cols, groups, grads, item)
    if chunks == 1:
        return replace(main, minor=(last,))
    if config.get("LAG"):
        both = lagged.footprint(main, inputs * elements // vec, geometry.partials(rows, chunks))
        return replace(both, minor=(*both.minor, last))
    first = replace(main, dram_bytes=inputs * rows * cols * item, tile_store_bytes=8 * steps)
    # The row means arrive in the layout of the partial results, and the tile is converted to it.
    # Triton 3.9 avoids that for a single row, and where each thread has only one load.
    converted = block_m > 1 and load_bytes == 16 and elements * item > 16 * threads
    return replace(
        main,
        step_buffer_bytes=main.step_buffer_bytes + 4 * cost.sums * threads,
        exchange_bytes=min(4 * elements, 128 // item * threads) * converted,
        minor=(first, last),
    )
