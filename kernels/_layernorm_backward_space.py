"""The knobs of layernorm's backward pass, and what each config asks of the hardware."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from tunekit.core.arithmetic import cdiv, next_power_of_2, powers_of_2
from tunekit.core.config import Config
from tunekit.core.device import Device
from tunekit.core.footprint import Footprint
from tunekit.core.kernel import access_bytes
from tunekit.core.launch import MAX_SCRATCH_BYTES, Operand
from tunekit.core.problem import Problem
from tunekit.core.space import Count, Space
from tunekit.kernels import _row_launches, _row_space
from tunekit.kernels._caps import cap_knob, cap_matters, cap_settings, no_cap
from tunekit.kernels._row_cost import held_columns, reducing, threads_across
from tunekit.model.resources import can_pipeline

KNOBS = {**_row_space.TILE_KNOBS, "programs_per_sm": Count(1, 32)}
SUMS_WARPS = 8
# Registers for each element of a tile: its two column sums, its weight, x and dy.
_REGISTERS_EACH = 5
# Past this many columns, the sums and the row no longer fit in registers together.
_WIDEST_ROW = 8192


def grid(problem: Problem, config: Config, device: Device) -> tuple[int, int]:
    """The groups of programs that share out the rows, and the chunks of a row."""
    rows, cols = problem.shape
    chunks = cdiv(cols, _row_launches.tile_width(config))
    groups = max(device.sms * config.count("programs_per_sm") // chunks, 1)
    return min(groups, cdiv(rows, config.count("BLOCK_M"))), chunks


def sums(groups: int, cols: int) -> Operand:
    return Operand.dense("sums", (groups, 2, cols), "float32", "scratch")


def sums_tile(cols: int) -> tuple[int, int]:
    """The last launch's tile: narrow enough to give every SM a program, and as tall as fits."""
    width = min(max(next_power_of_2(cols) // 128, 8), 1024)
    return 4096 // width, width


def unsupported(problem: Problem, config: Config, device: Device) -> str | None:
    rows, cols = problem.shape
    groups, chunks = grid(problem, config, device)
    if config["EXTRA_N"] and (chunks > 1 or cols < config.count("BLOCK_N")):
        return "with EXTRA_N, a row must fill BLOCK_N and fit in BLOCK_N + EXTRA_N"
    if chunks > _row_space.MAX_PARTS:
        return f"a row has at most {_row_space.MAX_PARTS} chunks; raise BLOCK_N"
    partials = _row_launches.partials(rows, chunks).size_bytes if chunks > 1 else 0
    if sums(groups, cols).size_bytes + partials > MAX_SCRATCH_BYTES:
        return f"it would take more than {MAX_SCRATCH_BYTES >> 20} MiB of scratch memory"
    return None


def space(problem: Problem, device: Device) -> Space:
    return Space.product(*_rules(problem, device))


def shortlist(problem: Problem, device: Device) -> Iterator[Config]:
    """Tiles of 8 to 32 values a thread, on just enough programs to keep DRAM busy."""
    knobs, allowed = _rules(problem, device)
    rows, cols = problem.shape
    width = access_bytes(problem.item_bytes, cols)
    staged = can_pipeline(device.arch, width)
    # The values that an SM works on at a time. A pipeline has more on their way.
    wanted = (2900, 5800) if staged else (4096, 8192)
    small = rows * cols < wanted[0] * device.sms
    extra = _row_space.second_piece(cols)
    pieces = [(n, extra) for n in knobs["BLOCK_N"] if n < cols <= n + extra]
    if cols > _WIDEST_ROW:
        pieces += [(n, 0) for n in knobs["BLOCK_N"]]
    elif staged or not pieces:
        pieces.append((next_power_of_2(cols), 0))
    plain, tallest = default(problem, device), knobs["BLOCK_M"][-1]
    for (block_n, extra), block_m in itertools.product(pieces, knobs["BLOCK_M"]):
        values = block_m * (block_n + extra)
        counts = [n for n in knobs["programs_per_sm"] if wanted[0] <= n * values <= wanted[1]][:3]
        if values < 768 and block_m == tallest:
            counts = [1, 8]
        elif block_m == 1 and values > wanted[1]:
            counts = [1]
        elif small:
            counts = [1, 2, 4, 8] if block_m == 1 or values <= 1024 else []
        elif values < 768:
            continue
        for warps in knobs["num_warps"]:
            per_thread = block_m * block_n // (warps * device.arch.lanes)
            # A chunk's warps each go through all of the row's summaries, so it takes fewer.
            fewest = 8 if block_n + extra >= cols else 16
            if per_thread > 32 or (per_thread < fewest and warps > 1):
                continue
            tile = plain.replace(BLOCK_M=block_m, BLOCK_N=block_n, EXTRA_N=extra, num_warps=warps)
            stages = 4 if values * problem.item_bytes < 16384 else 3
            if not small and _clashing(tile, width // problem.item_bytes, device):
                continue
            for count in counts:
                ways = (tile.replace(programs_per_sm=count, num_stages=n) for n in (stages, 1))
                yield from itertools.islice(filter(allowed, ways), 1)


def _warps_down(config: Config, run: int, device: Device) -> int:
    """The warps that hold parts of each column's sum; 0 if one warp holds all of it."""
    warps_across = cdiv(threads_across(config, run, device), device.arch.lanes)
    down = min(config.count("num_warps") // warps_across, config.count("BLOCK_M"))
    return down if down > 1 else 0


def _clashing(config: Config, run: int, device: Device) -> int:
    """The columns whose weights get a layout of their own, to which the tile must change.

    They are too few for a wide load by each thread. Those fewer than the threads are loaded again.
    """
    block_m, threads = config.count("BLOCK_M"), config.count("num_warps") * device.arch.lanes
    pieces = (config.count("BLOCK_N"), config.count("EXTRA_N")) if block_m > 1 else ()
    return sum(piece for piece in pieces if threads <= piece < min(threads * run, block_m * piece))


def _rules(problem: Problem, device: Device) -> tuple[dict[str, Any], Callable[[Config], bool]]:
    """Each knob's values, and which of their combinations are worth trying."""
    rows, cols = problem.shape
    whole_row = next_power_of_2(cols)
    lanes = device.arch.lanes
    staged = can_pipeline(device.arch, access_bytes(problem.item_bytes, cols))

    def allowed(config: Config) -> bool:
        block_m, block_n = config.count("BLOCK_M"), _row_launches.tile_width(config)
        threads, resident = config.count("num_warps") * lanes, config.count("programs_per_sm")
        per_thread = block_m * block_n // threads
        # A row that fits is held whole, and every thread has a share of its second piece.
        if block_n < cols <= _WIDEST_ROW or 0 < block_m * config.count("EXTRA_N") < threads:
            return False
        busy = per_thread >= 4 or (threads == lanes and block_m >= min(rows, 64))
        # All programs must be resident at once, and there must be rows for them.
        held = resident * threads * (_REGISTERS_EACH * per_thread // 2 + 16)
        blocks = cdiv(rows, block_m) * cdiv(cols, block_n)
        wanted = resident == 1 or blocks > device.sms * resident // 2
        if not (busy and per_thread <= 32 and held <= device.arch.register_file and wanted):
            return False
        looped = blocks > device.sms * resident
        return (
            (config["num_stages"] == 1 or (staged and looped))
            and cap_matters(config, 3 * per_thread, device)
            and unsupported(problem, config, device) is None
        )

    widths = (whole_row // 2, whole_row) if whole_row <= _WIDEST_ROW else (2048, 4096, 8192)
    knobs = {
        "BLOCK_M": powers_of_2(1, min(next_power_of_2(rows), 64)),
        "BLOCK_N": [width for width in widths if width],
        "EXTRA_N": sorted({0, _row_space.second_piece(cols)}),
        # Without a pipeline only other programs hide a load, so each one that fits counts.
        "programs_per_sm": (1, 2, 4, 8) if staged else (1, 2, 3, 4, 5, 6, 8, 12, 16),
        "num_warps": powers_of_2(1, 1024 // lanes),
        "num_stages": (1, 2, 3, 4),
    }
    return {**knobs, **cap_knob(device)}, allowed


def default(problem: Problem, device: Device) -> Config:
    """A row at a time, and a program for each SM."""
    block_n = min(next_power_of_2(problem.shape[1]), 8192)
    tile = Config(BLOCK_M=1, BLOCK_N=block_n, EXTRA_N=0, programs_per_sm=1)
    return tile.replace(num_warps=8, num_stages=1, **no_cap(device))


def footprint(problem: Problem, config: Config, device: Device) -> Footprint:
    rows, cols = problem.shape
    item = problem.item_bytes
    block_m, block_n = config.count("BLOCK_M"), _row_launches.tile_width(config)
    groups, chunks = grid(problem, config, device)
    elements, steps = block_m * block_n, cdiv(cdiv(rows, block_m), groups)
    step_bytes = min(block_m, rows) * cols * item // chunks
    width = access_bytes(item, cols)
    warps = config.count("num_warps")
    threads = warps * device.arch.lanes
    columns = held_columns(block_m, block_n, threads * width // item)
    shuffles, barriers = reducing(config, width // item, device)
    main = Footprint(
        num_warps=warps,
        programs=groups * chunks,
        tiles=groups * chunks,
        steps=steps,
        stages=config.count("num_stages"),
        tile_elements=2 * elements,
        dram_bytes=3 * (rows + 1) * cols * item + 8 * rows,
        step_load_bytes=2 * step_bytes,
        tile_store_bytes=steps * step_bytes + 8 * cols // chunks,
        load_width_bytes=width,
        store_width_bytes=width,
        tile_accesses=3 * steps * elements * item // width,
        # Its weights.
        tile_lookups=1,
        tile_vector_ops=steps * (13 * elements + 2 * shuffles),
        tile_reductions=steps,
        tile_barriers=steps * barriers,
        tile_shuffled_bytes=item * steps * block_m * _clashing(config, width // item, device),
        tile_column_sums=2 * block_n * _warps_down(config, width // item, device),
        step_buffer_bytes=2 * elements * item,
        live_bytes=8 * elements,
        working_bytes=8 * elements,
        carried_bytes=8 * elements,
        vector_bytes=4 * columns,
        thread_rows=elements // columns,
        step_accesses=3 * elements * item // width,
        **cap_settings(config),
    )
    last = _adding(cols, groups, item)
    if chunks == 1:
        return replace(main, minor=(last,))
    first = replace(main, dram_bytes=2 * rows * cols * item, tile_store_bytes=8 * steps)
    # The means of several rows come in the summaries' layout, and take the tile with them.
    # Triton 3.9 avoids that for a single row, and where a thread has only one load.
    exchanged = block_m > 1 and width == 16 and elements * item > 16 * threads
    return replace(
        main,
        step_buffer_bytes=main.step_buffer_bytes + 8 * threads,
        exchange_bytes=min(4 * elements, 128 // item * threads) * exchanged,
        minor=(first, last),
    )


def _adding(cols: int, groups: int, item: int) -> Footprint:
    height, breadth = sums_tile(cols)
    programs, steps, wide = 2 * cdiv(cols, breadth), cdiv(groups, height), access_bytes(4, cols)
    return Footprint(
        num_warps=SUMS_WARPS,
        programs=programs,
        tiles=programs,
        steps=steps,
        stages=1,
        tile_elements=height * breadth,
        # The sums are mostly still in L2, but are written back in the end.
        dram_bytes=4 * groups * cols,
        step_load_bytes=4 * min(height, groups) * breadth,
        tile_store_bytes=breadth * item,
        tile_accesses=steps * height * breadth * 4 // wide,
        tile_vector_ops=height * breadth * (6 * steps + 10),
        tile_reductions=2,
        tile_barriers=2,
    )
