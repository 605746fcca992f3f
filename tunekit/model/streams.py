"""The time of a launch that streams data through the vector units."""

from typing import NamedTuple

from tunekit.core.device import Device
from tunekit.core.footprint import Footprint
from tunekit.model.constants import Card, Constants
from tunekit.model.resources import Usage, pipelined
from tunekit.model.schedule import Cycles, Wave, blend, longer


class StreamCounts(NamedTuple):
    """Sizes are those of one tile, unless they say otherwise."""

    steps: int
    warps: int
    pipelined: bool
    dependent: bool
    # Steps that a load has in which to arrive.
    lead: int
    # For each thread.
    instructions: float
    accesses: float
    staged: float
    # What a program waits for besides its first load.
    cold_loads: float
    lookups: int
    reductions: int
    barriers: int
    link_bytes: int
    # What leaves the registers and comes back: to change its layout, or as a spill.
    detour_bytes: int
    column_sums: int
    # What each thread loads in a step.
    thread_bytes: float
    # For the launch.
    dram_bytes: int
    all_spill_bytes: int
    reread_bytes: int
    # What the programs in flight would keep in the caches for a second reading, and L1's room.
    kept_bytes: int
    l1_bytes: int
    # How many independent loads an SM goes through.
    phases: float


def count(footprint: Footprint, usage: Usage, device: Device, wave: Wave) -> StreamCounts:
    arch, steps, load_bytes = device.arch, footprint.steps, footprint.step_load_bytes
    threads = usage.num_warps * arch.lanes
    spill_bytes = steps * usage.spill_bytes * threads
    ahead = pipelined(footprint, arch)
    lead = footprint.stages - 1 if ahead else 1
    accesses = footprint.tile_accesses or (
        steps * load_bytes / footprint.load_width_bytes
        + footprint.tile_store_bytes / footprint.store_width_bytes
    )
    again = min(footprint.tile_reread_bytes / max(load_bytes, 1), steps - 1)
    # Pipelined loads pass L1 by.
    l1_bytes = 0 if ahead else max(arch.shared_per_sm_bytes - wave.resident * usage.shared_bytes, 0)
    return StreamCounts(
        steps=steps,
        warps=usage.num_warps,
        pipelined=ahead,
        dependent=footprint.dependent,
        lead=lead,
        instructions=footprint.tile_vector_ops / threads,
        accesses=accesses / threads,
        staged=ahead * steps * load_bytes / 16 / threads,
        cold_loads=steps - 1 - again,
        # A pipeline starts its second load only once it is set up.
        lookups=footprint.tile_lookups + ahead,
        reductions=footprint.tile_reductions,
        barriers=footprint.tile_barriers,
        link_bytes=steps * (load_bytes + footprint.step_wasted_bytes) + footprint.tile_store_bytes,
        detour_bytes=footprint.tile_shuffled_bytes + spill_bytes,
        column_sums=footprint.tile_column_sums,
        thread_bytes=load_bytes / threads,
        dram_bytes=footprint.dram_bytes,
        all_spill_bytes=footprint.tiles * spill_bytes,
        reread_bytes=footprint.tiles * footprint.tile_reread_bytes,
        kept_bytes=wave.programs * footprint.tile_reread_bytes + 1,
        l1_bytes=l1_bytes * min(wave.programs, device.sms),
        phases=(wave.repeats + 1) * wave.resident * (steps if ahead else 1),
    )


def dram_bytes(n: StreamCounts, card: Card, c: Constants) -> float:
    # The second reading goes backwards, and so finds as much as the caches hold.
    room = c.cache_share * (card.cache_bytes + n.l1_bytes)
    missed = longer(1 - room / n.kept_bytes, 0)
    return n.dram_bytes + n.reread_bytes * missed + n.all_spill_bytes * c.spill_leak


def price(n: StreamCounts, waves: tuple[Wave, Wave], card: Card, c: Constants) -> Cycles:
    instructions = n.instructions + n.accesses * c.access_instructions
    instructions += n.staged * c.staging_instructions
    issue = instructions * n.warps / card.issue_rate + n.detour_bytes / c.load_bytes_per_cycle
    link = n.link_bytes / c.load_bytes_per_cycle

    # One program's own path.
    running = instructions * c.instruction_cycles
    work = running + n.reductions * c.reduction_cycles
    work += n.barriers * (c.reduction_cycles + n.warps * c.warp_sync_cycles)
    # The more that a thread loads, the less of it the compiler has in flight at once.
    cold = card.latency_cycles * (1 + n.thread_bytes / c.batch_bytes)
    # A pipeline has all of it in flight, and takes it through L2 and shared memory.
    round_trip = card.latency_cycles + c.l2_latency_cycles + link / n.steps
    loop = n.pipelined * longer(work, (n.cold_loads * round_trip + work) / n.lead)
    loop += (1 - n.pipelined) * (n.cold_loads * cold + work)
    # What is looked up is mostly a table that other programs have brought into L2.
    path = cold + n.lookups * c.l2_latency_cycles + loop

    # Programs that share an SM hide each other's waits, until one of its units is full.
    each = blend(c.overlap, issue, link, c.dispatch_cycles)
    on_chip = rounds = tiles = 0.0
    for repeats, resident, _ in waves:
        on_chip += repeats * blend(c.issue_overlap, path, resident * each)
        rounds, tiles = rounds + repeats, tiles + repeats * resident

    dram = dram_bytes(n, card, c) / card.dram_bytes
    # With few phases, the SMs load together and then compute together, and DRAM idles.
    sharpness = 1 + (c.overlap - 1) * n.phases / (n.phases + c.mixing_phases)
    # No load is left to hide the last step. Partial sums conflict, and so take a cycle each.
    ramp = c.fill_share * cold + running / n.steps + tiles * n.column_sums
    dispatch = tiles * longer(c.dispatch_cycles, n.dependent * c.dependent_dispatch_cycles)
    # Programs are started during the launch and the ramp too.
    steady = longer(blend(sharpness, on_chip, dram), dispatch - ramp - card.launch_cycles)
    waiting = rounds * (path - running)
    return Cycles(ramp, steady, dram, tiles * link, tiles * issue, waiting, dispatch)
