"""The schedule in which each program takes BLOCK_M rows: its launches, space and footprint.

The Triton function gets a PHASE, which says how the program covers its rows.
- "single": BLOCK_N + EXTRA_N covers a row, so the row is read once and held in registers.
- "loop": it does not, so a loop reads the row twice. The second pass runs backwards, because the
  end of the row is the part most likely to be still in L2.
- "partial" and "combine" (SPLIT, for a few long rows): each chunk of a row has its own program.
  One launch reduces the chunks, and a second combines the partial results and writes the output.
- "lagged" (SPLIT with LAG, for many long rows): one launch does both. See `lagged`.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from tunekit.core.arithmetic import cdiv, next_power_of_2, powers_of_2
from tunekit.core.config import Config
from tunekit.core.device import Device
from tunekit.core.footprint import Footprint
from tunekit.core.kernel import access_bytes
from tunekit.core.launch import MAX_SCRATCH_BYTES, Fixed, Launch, Operand, Varying
from tunekit.core.problem import ITEM_BYTES, Problem
from tunekit.core.space import FLAG, Space
from tunekit.kernels._pdl import supports_pdl
from tunekit.kernels._register_cap import cap_is_useful, cap_knob, cap_settings
from tunekit.kernels.rowwise import flat, geometry, lagged
from tunekit.kernels.rowwise.flat import Flat
from tunekit.kernels.rowwise.geometry import MAX_CHUNKS, tile_width
from tunekit.model.resources import can_pipeline

# 65536 16-bit values fill half of an SM's registers, so a wider row is never held whole.
_MAX_SINGLE_PASS_COLS = 65536
# An SM holds about this many programs of the smallest chunk.
_SPLIT_PROGRAMS_PER_SM = 24
# For shorter rows, in all the inputs, L2 holds what the loop reads twice.
_MIN_LAGGED_BYTES = 2**16
# The shares of L2 that the chunks in between may take.
_LAG_SHARES = 0.165, 0.21, 0.125


@dataclass(frozen=True)
class PerRow:
    """A Triton function on this schedule, and what it costs."""

    function: Any
    # Instructions for each element other than loads and stores, counted in the machine code.
    vector_ops: int
    # The matrices that it reads and writes.
    inputs: int = 1
    outputs: int = 1
    # Its sums and maxima along a row, and the dependent rounds that they take: 0 if elementwise.
    sums: int = 2
    reductions: int = 2
    # Vectors as long as a row that every program reads, such as weights.
    shared_vectors: int = 0
    # Whether it has the "lagged" phase.
    lags: bool = False
    flat: Flat | None = None

    def spec_fields(self) -> dict[str, Any]:
        knobs = geometry.KNOBS | {"SPLIT": FLAG, "REALIGN": FLAG}
        knobs |= geometry.LAG_KNOBS if self.lags else {}
        return {
            "knobs": knobs | (geometry.FLAT_KNOBS if self.flat else {}),
            "space": partial(_space, self),
            "shortlist": partial(_shortlist, self),
            "default": partial(_default, self),
            "footprint": self.footprint,
            "unsupported": partial(_unsupported, self),
        }

    def footprint(self, problem: Problem, config: Config, device: Device) -> Footprint:
        if self.flat and flat.runs_flat(problem, config):
            return self.flat.footprint(problem, config, device, self.inputs, self.outputs, 0)
        config = (
            flat.replacement(self.spec_fields(), problem, device) if config.get("FLAT") else config
        )
        return _footprint(self, problem, config, device)

    def launches(
        self, problem: Problem, config: Config, device: Device, **given: Any
    ) -> list[Launch]:
        matrices = geometry.matrices(self.function, given)
        if config.get("FLAT") and not flat.runs_flat(problem, config, *matrices):
            config = flat.replacement(self.spec_fields(), problem, device)
        first = matrices[0]
        (rows, cols), item, width = first.shape, ITEM_BYTES[first.dtype], tile_width(config)
        align = _realigned_values(matrices) if config["REALIGN"] else 1
        vec = min(access_bytes(item, cols, first.strides[0]), first.align_bytes) // item
        chunks = cdiv(cols + align - 1, width)
        programs = cdiv(rows, config.count("BLOCK_M") * align) * align
        arguments = geometry.common_arguments(given, rows, config, device) | {
            "cols": Fixed(cols) if cols % width == 0 else cols,
            # The values that a thread gets from one load.
            "VEC": min(max(align, vec), config.count("BLOCK_N")),
            "ALIGN": align,
            "lag": None,
        }
        if self.flat and config["FLAT"]:
            return [self.flat.launch(problem, config, device, **arguments)]
        if not config["SPLIT"]:
            arguments |= {"partials": None, "SLOTS": 1, "PHASE": "loop" if chunks > 1 else "single"}
            return [Launch.of(self.function, programs, config, **arguments)]
        arguments["partials"] = partials = geometry.partials(rows, chunks)
        arguments["SLOTS"] = geometry.partial_slots(chunks, config, device)
        if lag := _lag_rows(problem, config, device):
            arguments |= {"lag": Varying(lag), "PHASE": "lagged"}
            if self.shared_vectors:
                # Weights fix the width anyway, and knowing it saves a third of the registers.
                arguments["cols"] = Fixed(cols)
            main = Launch.of(self.function, (rows + lag) * chunks, config, **arguments)
            return [lagged.clear_launch(partials, device), main]
        launch = partial(Launch.of, self.function, programs * chunks, config, **arguments)
        reducing = [launch(PHASE="partial").minor()] if self.reductions else []
        return [*reducing, launch(PHASE="combine")]


def _realigned_values(matrices: list[Operand]) -> int:
    """The values in a realigned load: 1 unless the matrices line up and end on a boundary."""
    first = matrices[0]
    values = 16 // min(ITEM_BYTES[matrix.dtype] for matrix in matrices)
    alike = all(m.strides == first.strides and m.align_bytes == 16 for m in matrices)
    return values if alike and first.span % values == 0 else 1


def _lag_rows(problem: Problem, config: Config, device: Device) -> int:
    """LAG counts programs for each SM. Past the last row, there is nothing to stay ahead of."""
    (rows, cols), lag = problem.shape, config.count("LAG") if "LAG" in config else 0
    return min(cdiv(lag * device.sms, cdiv(cols, tile_width(config))), rows)


def _switched_off(cost: PerRow) -> dict[str, Any]:
    off: dict[str, Any] = {"LAG": 0} if cost.lags else {}
    return off | ({"FLAT": False, "programs_per_sm": None} if cost.flat else {})


def _default(cost: PerRow, problem: Problem, device: Device) -> Config:
    knobs = {"SPLIT": False, "REALIGN": False, **_switched_off(cost), "num_warps": 4}
    return geometry.default_config(problem, device, **knobs)


def _unsupported(cost: PerRow, problem: Problem, config: Config, device: Device) -> str | None:
    rows, cols = problem.shape
    block_n, extra = config.count("BLOCK_N"), config.count("EXTRA_N")
    chunks, max_pad = cdiv(cols, block_n), 7 if config["REALIGN"] else 0
    if extra and (config["SPLIT"] or not block_n <= cols <= block_n + extra - max_pad):
        return "with EXTRA_N, a row must fill BLOCK_N and fit in BLOCK_N + EXTRA_N, without SPLIT"
    if config["SPLIT"] and config["REALIGN"]:
        return "SPLIT and REALIGN do not go together"
    if config.get("LAG") and not (config["SPLIT"] and config["BLOCK_M"] == 1):
        return "LAG needs SPLIT, and a BLOCK_M of 1"
    if config.get("FLAT"):
        return flat.unsupported(problem, config)
    if config.get("programs_per_sm"):
        return "programs_per_sm is a knob of FLAT"
    if not cost.reductions:
        return None
    if config["SPLIT"] and chunks > MAX_CHUNKS:
        return f"SPLIT takes at most {MAX_CHUNKS} chunks a row; raise BLOCK_N"
    if config["SPLIT"] and geometry.partials(rows, chunks).size_bytes > MAX_SCRATCH_BYTES:
        return f"SPLIT would take more than {MAX_SCRATCH_BYTES >> 20} MiB of scratch memory"
    return None


def _space(cost: PerRow, problem: Problem, device: Device) -> Space:
    ordinary = Space.product(*_rules(cost, problem, device)).configs
    others = dict.fromkeys([*_lagged(cost, problem, device), *_flat(cost, problem, device)])
    return Space.of([*ordinary, *others])


def _flat(cost: PerRow, problem: Problem, device: Device) -> Iterator[Config]:
    if cost.flat:
        yield from cost.flat.configs(problem, device, _default(cost, problem, device))


def _lagged(cost: PerRow, problem: Problem, device: Device) -> Iterator[Config]:
    """The likeliest comes first. A lag must exceed the resident programs, and fit in L2."""
    (rows, cols), item = problem.shape, problem.item_bytes
    long = cost.inputs * cols * item >= _MIN_LAGGED_BYTES
    if not (cost.lags and long and lagged.is_offered(problem, device)):
        return
    warp_counts = (4, 8) if cost.inputs == 1 else (8, 4)
    for chunk_bytes, warps, share in itertools.product(
        (8192, 4096, 16384), warp_counts, _LAG_SHARES
    ):
        lag = max(round(share * device.l2_bytes / (device.sms * chunk_bytes)), 1)
        tile = {"BLOCK_N": chunk_bytes // (cost.inputs * item), "num_warps": warps}
        config = _default(cost, problem, device).replace(**tile, SPLIT=True, LAG=min(lag, 64))
        busy = 2 <= chunk_bytes // (16 * warps * device.arch.lanes) <= 4
        enough = 2 * _lag_rows(problem, config, device) <= rows
        if busy and enough and _unsupported(cost, problem, config, device) is None:
            yield config


def _rules(cost: PerRow, problem: Problem, device: Device) -> geometry.Rules:
    rows, cols = problem.shape
    padded, lanes = next_power_of_2(cols), device.arch.lanes
    load_bytes, align = access_bytes(problem.item_bytes, cols), 16 // problem.item_bytes

    def allowed(config: Config) -> bool:
        block_m, block_n = config.count("BLOCK_M"), tile_width(config)
        threads = geometry.num_threads(config, device)
        per_thread = block_m * block_n // threads
        one_stage = config["num_stages"] == 1
        if config["SPLIT"]:
            fits = one_stage and block_m == 1 and block_n < cols and 8 <= per_thread <= 32
        elif block_n >= cols:
            # A single pass has no loop to pipeline, and one wide row is enough for a program.
            fits = one_stage and (block_m == 1 or block_m * block_n <= 16384) and per_thread <= 512
            fits = fits and (block_n >= cols + align - 1 or not config["REALIGN"])
            # Every thread must have a share of the second piece.
            fits = fits and not 0 < block_m * config.count("EXTRA_N") < threads
        else:
            pipelined = can_pipeline(device.arch, 16 if config["REALIGN"] else load_bytes)
            fits = block_m == 1 and 8 <= per_thread <= 64 and (one_stage or pipelined)
            fits = fits and block_n in chunk_widths
        fits = fits and _unsupported(cost, problem, config, device) is None
        # With fewer than four elements for each thread, loads are narrow and warps sit idle.
        busy = per_thread >= 4 or (threads == lanes and block_m >= min(rows, 256))
        return fits and busy and cap_is_useful(config, per_thread, device)

    # Chunks under 1024 columns spend most of their time in reductions.
    chunk_widths = powers_of_2(1024, min(padded // 2, 16384))
    extra = geometry.extra_width(cols) * (padded <= _MAX_SINGLE_PASS_COLS)
    single_pass = [padded] * (padded <= _MAX_SINGLE_PASS_COLS) + [padded // 2] * bool(extra)
    # With a reduction, splitting costs a second launch and read, which pays only if the rows
    # cannot fill the SMs.
    split = rows < 2 * device.sms and cols >= 8192 if cost.reductions else cols > 1024
    knobs = {
        "BLOCK_M": powers_of_2(1, min(next_power_of_2(rows), 256)),
        "BLOCK_N": sorted({*chunk_widths, *single_pass}),
        "EXTRA_N": sorted({0, extra}),
        "SPLIT": (False, True) if split else (False,),
        "REALIGN": (False, True) if load_bytes < 16 and rows % align == 0 else (False,),
        **{name: (value,) for name, value in _switched_off(cost).items()},
        "num_warps": powers_of_2(1, 1024 // lanes),
        "num_stages": (1, 2, 3, 4),
    }
    return {**knobs, **cap_knob(device)}, allowed


def _shortlist(cost: PerRow, problem: Problem, device: Device) -> Iterator[Config]:
    """The configs whose tiles give each thread about 8 to 32 values."""
    knobs, allowed = _rules(cost, problem, device)
    (rows, cols), default = problem.shape, _default(cost, problem, device)
    load_bytes = access_bytes(problem.item_bytes, cols)
    if lagged.saves_traffic(problem, cost.inputs, device):
        yield from itertools.islice(_lagged(cost, problem, device), 1)
    # FLAT compiles for each width. Weights fix that, but a softmax may meet a new one at any call.
    if cost.shared_vectors:
        yield from itertools.islice(_flat(cost, problem, device), 1)
    for block_n, extra, block_m, warps in itertools.product(
        *(knobs[name] for name in ("BLOCK_N", "EXTRA_N", "BLOCK_M", "num_warps"))
    ):
        single = block_n + extra >= cols
        per_thread = block_m * block_n // (warps * device.arch.lanes)
        if block_m == 1 and single and block_n >= 8192:
            likely = 8 <= per_thread <= _max_per_thread(cost, problem, device, block_n, warps)
        elif block_m == 1:
            likely = 8 <= per_thread <= 32
        else:
            # A tile of several rows needs only enough warps to fill an SM.
            likely = single and warps <= 8 and 8 <= per_thread <= (32 if warps <= 2 else 16)
        # A tiny matrix may not have that many values even for one warp.
        tiny = single and warps == 1 and block_m == knobs["BLOCK_M"][-1] and per_thread < 16
        if not (likely or tiny) or (extra and not block_n < cols <= block_n + extra):
            continue
        tile = default.replace(BLOCK_M=block_m, BLOCK_N=block_n, EXTRA_N=extra, num_warps=warps)
        aligned = tile.replace(REALIGN=knobs["REALIGN"][-1])
        variants = [aligned] * (single or warps >= 8)
        # Scalar loads lose to realigned ones, unless the tile has no room for the padding.
        if single and (load_bytes >= 4 or block_n + extra < cols + 7):
            variants.append(tile)
        # Pipelining and realigning both cost registers, so they are not combined.
        if not single and warps >= 8 and per_thread == 16 and not aligned["REALIGN"]:
            variants.append(tile.replace(num_stages=4))
        # The times of split rows are erratic, and the smallest chunks are the most dependable.
        # So a larger chunk is listed only if half its size would need more than one wave.
        halves = cdiv(2 * cols, block_n)
        crowded = halves > MAX_CHUNKS or rows * halves > _SPLIT_PROGRAMS_PER_SM * device.sms
        smallest = block_n == knobs["BLOCK_N"][0] or crowded
        if not single and smallest and per_thread * cost.inputs == 16 and knobs["SPLIT"][-1]:
            variants.append(tile.replace(SPLIT=True))
        # With nothing to reduce, a program for each chunk is faster than a loop over aligned ones.
        if not single and not cost.reductions and knobs["SPLIT"][-1]:
            variants = variants * (load_bytes < 16)
            variants += [tile.replace(SPLIT=True)] * (block_n <= 2048 and per_thread <= 16)
        # ptxas may serialize a long run of scalar loads to save registers.
        if single and load_bytes < 4 and warps < 4 and per_thread > 8:
            variants = [variant for variant in variants if variant["REALIGN"]]
        yield from filter(allowed, dict.fromkeys(variants))


def _max_per_thread(cost: PerRow, problem: Problem, device: Device, width: int, warps: int) -> int:
    """The most values that a thread should hold of a row that fills much of an SM's registers."""
    rows, cols = problem.shape
    if width > cols and rows > device.sms and device.arch.vendor == "nvidia":
        # ptxas delays a fourth masked load, and occupancy is too low to hide that latency.
        return 2 * 16 // problem.item_bytes
    # 1024 threads have no registers left for weights, so 512 take twice the usual share instead.
    with_weights = {1024: 16, 512: 64} if cost.shared_vectors else {}
    return with_weights.get(warps * device.arch.lanes, 32)


def _footprint(cost: PerRow, problem: Problem, config: Config, device: Device) -> Footprint:
    (rows, cols), item = problem.shape, problem.item_bytes
    block_m, block_n = config.count("BLOCK_M"), tile_width(config)
    elements, chunks = block_m * block_n, cdiv(cols, block_n)
    # The iterations of one pass over a program's rows.
    iters = 1 if config["SPLIT"] else chunks
    rereads = iters > 1 and cost.reductions > 0
    tile_bytes = min(block_m, rows) * cols * item * iters // chunks
    programs = cdiv(rows, block_m) * chunks // iters
    natural_bytes = access_bytes(item, cols)
    realigned = bool(config["REALIGN"]) and rows * cols * item % 16 == 0
    load_bytes = 16 if realigned else natural_bytes
    # In a realigned tile the weights take scalar loads, which are pipelined only for fp32.
    staged_vectors = cost.shared_vectors * (natural_bytes == load_bytes or item == 4)
    vec = load_bytes // item
    columns = geometry.held_columns(block_m, block_n, geometry.num_threads(config, device) * vec)
    vector_values, matrices = cost.shared_vectors * columns, cost.inputs + cost.outputs
    accesses = (matrices * elements + vector_values) // vec
    # A realigned tile stores its edges with a second, scalar store.
    edges = (cost.outputs * elements + vector_values) * realigned
    # A loop carries one accumulator for each load and reduction.
    carried = cost.reductions * elements // vec
    # A long loop that applies weights also keeps its first chunk in registers.
    carried += elements * (cost.shared_vectors > 0 and iters >= 4)
    # Two passes convert and mask each value twice, and realigning tests it against both edges.
    ops = cost.vector_ops * (2 if rereads else 1) + 6 * realigned
    shuffles, barriers = geometry.reduction_cost(config, vec, device)
    rounds = 2 if config["SPLIT"] else 1
    reads = cost.inputs * elements // vec
    main = Footprint(
        num_warps=config.count("num_warps"),
        programs=programs,
        tiles=programs,
        steps=2 * iters if rereads else iters,
        stages=config.count("num_stages") if iters > 1 else 1,
        tile_elements=elements,
        dram_bytes=(matrices * rows + cost.shared_vectors) * cols * item,
        step_load_bytes=cost.inputs * tile_bytes // iters,
        tile_store_bytes=cost.outputs * tile_bytes,
        load_width_bytes=load_bytes,
        store_width_bytes=load_bytes,
        tile_reread_bytes=cost.inputs * tile_bytes * rereads,
        tile_accesses=iters * (accesses + edges + reads * rereads),
        tile_vector_ops=elements * iters * ops + rounds * cost.sums * shuffles,
        tile_reductions=rounds * cost.reductions,
        tile_barriers=rounds * cost.reductions * barriers,
        step_buffer_bytes=(cost.inputs * block_m + staged_vectors) * block_n * item,
        # This is a lower bound, so it assumes that 16-bit inputs stay packed. With no reduction
        # to wait for, as when a split row is written, values stream through and none is held.
        live_bytes=0 if config["SPLIT"] or not cost.reductions else elements * item,
        working_bytes=4 * cost.inputs * elements,
        carried_bytes=4 * carried if iters > 1 else 0,
        vector_bytes=4 * vector_values,
        thread_rows=elements // columns,
        step_accesses=accesses,
        step_edges=edges,
        dependent=supports_pdl(device),
        **cap_settings(config),
    )
    if not config["SPLIT"] or not cost.reductions:
        return main
    if config.get("LAG"):
        return lagged.footprint(main, reads, geometry.partials(rows, chunks))
    partial_launch = replace(
        main,
        # The input is read twice, except for what stays in L2 between the launches.
        dram_bytes=max(cost.inputs * rows * cols * item - device.l2_bytes // 4, 0),
        tile_store_bytes=8,
        tile_accesses=reads,
        tile_vector_ops=elements * ops + cost.sums * shuffles,
        tile_reductions=cost.reductions,
        tile_barriers=cost.reductions * barriers,
    )
    return replace(main, minor=(partial_launch,))
