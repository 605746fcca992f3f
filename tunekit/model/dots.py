"""The time of a launch whose steps feed one `tl.dot` or several."""

import math
from typing import NamedTuple

from msgspec.structs import replace

from tunekit.core.arithmetic import cdiv
from tunekit.core.device import Architecture, Device
from tunekit.core.footprint import Dot, Footprint
from tunekit.model.constants import Card, Constants
from tunekit.model.resources import READ_IN_PLACE, Usage, dot_instruction, estimate, pipelined
from tunekit.model.schedule import Cycles, Wave, blend, longer


class DotCounts(NamedTuple):
    """Sizes are those of one step of one program, unless they say otherwise."""

    steps: int
    warps: int
    # A program of under four warps leaves schedulers idle, and takes this many times as long.
    narrowness: float
    # Steps that a load has in which to arrive.
    lead: int
    # These five count as 1 or 0.
    pipelined: bool
    tma: bool
    # The dot reads its operands from shared memory while the program goes on.
    in_place: bool
    # The loop turns before it ends.
    runs_on: bool
    # It runs on the vector units.
    scalar: bool
    # The round trips to memory that starting on a tile costs; a flattened loop hides them.
    restarts: int
    lookups: int
    # The dots: their cycles at the datasheet's rate, and their reads of shared memory.
    dot_cycles: float
    operand_bytes: float
    # What comes between the dots: instructions by the warp, and rounds of reducing.
    instructions: float
    reductions: float
    load_bytes: int
    wasted_bytes: int
    copies: float
    spill_bytes: int
    shuffled_bytes: float
    first_steps: int
    # For a tile. Copies, stores and instructions are counted by the warp.
    store_bytes: int
    stores: float
    epilogue_spill_bytes: int
    epilogue_instructions: float
    # For the launch.
    dram_bytes: int
    all_load_bytes: int
    # Panels that are needed again, by the next wave and by the next group, and what lies between.
    row_reread_bytes: float
    row_distance_bytes: float
    col_reread_bytes: float
    col_distance_bytes: float


def count(footprint: Footprint, usage: Usage, device: Device, wave: Wave) -> DotCounts:
    dot, instruction, warps = footprint.dot, usage.matrix_instruction, usage.num_warps
    assert dot is not None
    lanes, load_bytes = device.arch.lanes, footprint.step_load_bytes
    ahead = pipelined(footprint, device.arch)
    lead = footprint.stages - 1 if ahead else 1
    dot_us, operand_bytes = _dot_costs(footprint, instruction, device)
    copied_bytes = 0 if dot.tma else max(footprint.step_buffer_bytes, load_bytes)
    stored_bytes = 0 if footprint.store_buffer_bytes else footprint.tile_store_bytes
    loop_spill_bytes = _loop_spill_bytes(footprint, usage, device.arch)
    row_reread, row_distance, col_reread, col_distance = _reuse(footprint, wave.programs)
    # Only a persistent program can load its next tile ahead. The ramp has the first wave's wait.
    flattened = dot.tma and not footprint.tiles == footprint.programs > wave.programs
    return DotCounts(
        steps=footprint.steps,
        warps=warps,
        narrowness=max(4 / warps, 1),
        lead=lead,
        pipelined=ahead,
        tma=dot.tma,
        in_place=instruction in READ_IN_PLACE,
        runs_on=instruction in READ_IN_PLACE and not dot.awaited,
        scalar=instruction is None,
        restarts=2 if dot.pieces > 1 else int(not flattened) + footprint.tile_lookups,
        lookups=footprint.step_lookups * ahead,
        dot_cycles=dot_us * device.sms * device.clock_mhz,
        operand_bytes=operand_bytes,
        instructions=footprint.step_vector_ops / lanes,
        reductions=(footprint.tile_reductions + footprint.tile_barriers) / footprint.steps,
        load_bytes=load_bytes,
        wasted_bytes=footprint.step_wasted_bytes,
        copies=copied_bytes / footprint.load_width_bytes / lanes,
        spill_bytes=loop_spill_bytes * warps * lanes,
        shuffled_bytes=footprint.tile_shuffled_bytes / footprint.steps,
        first_steps=min(footprint.steps, lead),
        store_bytes=footprint.tile_store_bytes,
        stores=stored_bytes / footprint.store_width_bytes / lanes,
        epilogue_spill_bytes=(usage.spill_bytes - loop_spill_bytes) * warps * lanes,
        epilogue_instructions=footprint.tile_vector_ops / lanes,
        dram_bytes=footprint.dram_bytes,
        all_load_bytes=footprint.tiles * footprint.steps * load_bytes + 1,
        row_reread_bytes=row_reread,
        row_distance_bytes=row_distance,
        col_reread_bytes=col_reread,
        col_distance_bytes=col_distance,
    )


def _dot_costs(footprint: Footprint, main: str | None, device: Device) -> tuple[float, float]:
    """A step's dots: their time at the chip's peak, and their reads."""
    assert footprint.dot is not None
    warps, arch = footprint.num_warps, device.arch
    others = ((dot, dot_instruction(dot, warps, arch)) for dot in footprint.other_dots)
    time_us = read_bytes = 0.0
    for dot, instruction in (footprint.dot, main), *others:
        # Each warp of a wgmma takes 16 rows. In a chain, those left over repeat the others' work.
        rows = max(dot.m, 16 * warps) if dot.chained and instruction == "wgmma" else dot.m
        peak = device.peak_tflops(dot.unit if instruction else "fp32")
        peak *= dot.rate if instruction else 1
        time_us += dot.per_step * 2 * rows * dot.n * dot.k / (peak * 1e6)
        read_bytes += dot.per_step * _operand_bytes(dot, rows, instruction, warps, arch.lanes)
    return time_us, read_bytes


def _loop_spill_bytes(footprint: Footprint, usage: Usage, arch: Architecture) -> int:
    """The part of a thread's spills that every step pays for.

    Misaligned rows are stored a few bytes at a time, each with its own address and mask. Those
    are live only after the loop, so what they displace is spilled once for a tile.
    """
    if not usage.spill_bytes or footprint.store_width_bytes >= 16:
        return usage.spill_bytes
    aligned = estimate(replace(footprint, store_width_bytes=16), arch)
    return min(usage.spill_bytes, aligned.spill_bytes)


def _operand_bytes(dot: Dot, rows: int, instruction: str | None, warps: int, lanes: int) -> int:
    """What a step's dot reads from shared memory."""
    if instruction is None:
        # Each thread reads four columns of B for itself.
        return 4 * warps * lanes * dot.k * dot.item_bytes
    if instruction in READ_IN_PLACE:
        # Each instruction reads 64 (or 128) rows of A and all of its columns of B.
        down = cdiv(rows, 64 if instruction == "wgmma" else 128)
        across = cdiv(warps // 4, down) if instruction == "wgmma" else 1
    else:
        # Warps tile the output as squarely as they can, and each reads its own rows and columns.
        down = min(max(2 ** round(math.log2(warps * dot.m / dot.n) / 2), 1), warps)
        if dot.chained:
            down = warps if dot.m >= dot.n else 1
        across = warps // down
    return (
        (dot.m * across * dot.pieces * (not dot.computed) + dot.n * down) * dot.k * dot.item_bytes
    )


def _reuse(footprint: Footprint, in_flight: int) -> tuple[float, float, float, float]:
    raster = footprint.raster
    if raster is None:
        return 0, 0, 0, 0
    rows, cols = raster.rows, raster.cols
    row_bytes, col_bytes = raster.row_panel_bytes, raster.col_panel_bytes
    grids = footprint.tiles // (rows * cols)
    # The tiles in flight cover `height` x `width` of the grid, and fetch each panel once.
    height = min(max(raster.group_rows, in_flight / cols), rows)
    width = min(max(in_flight / height, 1), cols)
    return (
        grids * (cols / width - 1) * rows * row_bytes,
        height * row_bytes + width * col_bytes,
        grids * (rows / height - 1) * cols * col_bytes,
        height * row_bytes + cols * col_bytes,
    )


def dram_bytes(n: DotCounts, card: Card, c: Constants) -> float:
    def missed(distance_bytes: float) -> float:
        # A hashed cache starts to lose lines before it is full.
        pressure = (distance_bytes / (c.cache_share * card.cache_bytes)) ** 3
        return pressure / (1 + pressure)

    again = n.row_reread_bytes * missed(n.row_distance_bytes)
    return n.dram_bytes + again + n.col_reread_bytes * missed(n.col_distance_bytes)


def price(n: DotCounts, waves: tuple[Wave, Wave], card: Card, c: Constants) -> Cycles:
    pointers, in_registers = 1 - n.tma, 1 - n.in_place
    moved_bytes = dram_bytes(n, card, c)
    cold_share = moved_bytes / n.all_load_bytes

    # One step, as each unit sees it.
    arithmetic = n.dot_cycles / (c.matrix_boost * card.matrix_speed)
    feed = n.operand_bytes * (1 + n.scalar * c.bank_conflicts) / c.shared_bytes_per_cycle
    dot = blend(n.in_place * c.overlap + in_registers * c.issue_overlap, arithmetic, feed)
    access_cycles = c.access_instructions / card.issue_rate
    issue = n.copies * access_cycles + n.warps * c.warp_sync_cycles
    issue += n.spill_bytes / c.dot_spill_bytes_per_cycle
    line_bytes = n.load_bytes + n.wasted_bytes
    link = n.tma * line_bytes / c.shared_bytes_per_cycle
    link += pointers * n.load_bytes / c.load_bytes_per_cycle
    l2 = line_bytes / (c.l2_merging * card.l2_bytes)

    # And as its own program does. An asynchronous dot runs on while the loop turns.
    turn = c.turn_cycles + issue * n.narrowness
    work = n.runs_on * longer(dot, turn + c.dot_exposure * dot)
    work += (1 - n.runs_on) * (dot * n.narrowness + turn)
    # Vector work waits for one dot, and the next dot waits for it.
    vector = n.instructions / card.issue_rate + n.shuffled_bytes / c.shared_bytes_per_cycle
    work += vector * n.narrowness + n.reductions * c.reduction_cycles
    work += n.lookups * c.l2_latency_cycles
    round_trip = c.l2_latency_cycles + card.latency_cycles * cold_share**0.25 + link
    # A buffer is loaded, read and only then loaded again.
    wait = n.pipelined * (round_trip + work) / n.lead
    # Without a pipeline, the threads themselves store the operands to shared memory.
    path = work + (1 - n.pipelined) * (round_trip + n.load_bytes / c.shared_bytes_per_cycle)

    epilogue = n.store_bytes / c.shared_bytes_per_cycle + n.stores * access_cycles
    epilogue += n.epilogue_instructions / card.issue_rate
    # What it spills is stored and then loaded, with no dot to hide either.
    epilogue += 2 * n.epilogue_spill_bytes / c.dot_spill_bytes_per_cycle
    restart = n.restarts * round_trip + c.turn_cycles

    on_chip = cache = compute = waiting = write = 0.0
    for repeats, resident, programs in waves:
        busy = resident * blend(c.issue_overlap, dot, issue + vector)
        fetch = blend(c.overlap, resident * link, programs * l2)
        step = blend(c.overlap, longer(path, busy), fetch, wait)
        write = programs * n.store_bytes / card.l2_bytes
        on_chip += repeats * (n.steps * step + resident * epilogue + write + restart)
        cache += repeats * (n.steps * fetch + write)
        compute += repeats * (n.steps * busy + resident * epilogue)
        waiting += repeats * (n.steps * round_trip / n.lead + restart)

    dram = moved_bytes / card.dram_bytes
    # The TMA engine first fetches its descriptors.
    ramp = card.latency_cycles * (1 + n.tma)
    ramp += c.fill_share * (waves[0].resident * n.first_steps * link + write)
    return Cycles(ramp, blend(c.overlap, on_chip, dram), dram, cache, compute, waiting, 0.0)
