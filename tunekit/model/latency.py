"""The analytic latency model. docs/model.md walks through it."""

import math
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tunekit.core.arithmetic import cdiv
from tunekit.core.device import Device
from tunekit.core.footprint import Footprint
from tunekit.model import traffic
from tunekit.model.resources import TENSOR_COLUMNS, Usage, estimate, pipelined

Bound = Literal["memory", "compute", "latency", "launch"]


class Constants(Struct, frozen=True, kw_only=True):
    """What no datasheet gives. Set from timings on an H200, and used for every device."""

    launch_us: float = 1.3
    # Shares of the datasheet's figures that real code sustains.
    dram_share: float = 0.92
    cache_share: float = 0.7
    matrix_share: float = 0.95
    vector_share: float = 0.7
    # mma.sync on a chip that was built for a newer instruction.
    legacy_mma_share: float = 0.6
    # For one SM.
    l2_bytes_per_cycle: float = 85.0
    shared_bytes_per_cycle: float = 105.0
    # Latencies.
    memory_cycles: float = 1150.0
    step_cycles: float = 120.0
    turn_cycles: float = 450.0
    reduction_cycles: float = 500.0
    dispatch_cycles: float = 170.0
    # Cycles between two dependent instructions of one warp.
    issue_cycles: float = 2.0
    # Instructions that go with each load or store through a pointer: address, mask, copy.
    access_instructions: float = 6.0
    # Limits that overlap combine as a p-norm: the nearer they are, the more they interfere.
    overlap: float = 3.5


CONSTANTS = Constants()


class Prediction(Struct, frozen=True, kw_only=True):
    time_us: float
    # The time that each limit alone would take, by the same names as `bound`.
    limits_us: dict[Bound, float]
    dram_bytes: float
    # Rounds of resident blocks that the tiles take; a fraction is a partly filled last wave.
    waves: float
    # Programs that share an SM at a time.
    resident: int

    @property
    def bound(self) -> Bound:
        return max(self.limits_us, key=self.limits_us.__getitem__)


def predict(
    footprint: Footprint, usage: Usage, device: Device, constants: Constants = CONSTANTS
) -> Prediction:
    """The time of a config that can launch. `usage` is that of its main launch."""
    total = _predict_launch(footprint, usage, device, constants)
    for minor in footprint.minor:
        extra = _predict_launch(minor, estimate(minor, device.arch), device, constants)
        limits = {name: us + extra.limits_us[name] for name, us in total.limits_us.items()}
        total = replace(
            total,
            time_us=total.time_us + extra.time_us,
            limits_us=limits,
            dram_bytes=total.dram_bytes + extra.dram_bytes,
        )
    return total


def _predict_launch(
    footprint: Footprint, usage: Usage, device: Device, constants: Constants
) -> Prediction:
    sm_programs = cdiv(footprint.programs, device.sms)
    # An estimate may be over the limit where the lower bound is not.
    resident = min(max(usage.fit(device.arch)[0], 1), sm_programs)
    if usage.tensor_columns:
        resident = min(resident, TENSOR_COLUMNS // usage.tensor_columns)
    # The busiest SM sets the time.
    program_tiles = cdiv(footprint.tiles, footprint.programs)
    sm_tiles = cdiv(footprint.tiles, device.sms)
    rounds = cdiv(sm_programs, resident)

    tile = _Tile(footprint, usage, device, constants)
    in_flight = min(resident * device.sms, footprint.programs)
    cache_bytes = constants.cache_share * device.l2_bytes
    dram_bytes = traffic.dram_bytes(footprint, in_flight, tile.spill_bytes, cache_bytes)
    dram_us = dram_bytes / (constants.dram_share * device.dram_gbps * 1000)
    l2_us = sm_tiles * tile.transfer_cycles / device.clock_mhz
    compute_us = sm_tiles * tile.compute_cycles / device.clock_mhz
    # A program's own critical path. Programs that share an SM hide each other's stalls.
    path_cycles = constants.memory_cycles + program_tiles * tile.path_cycles
    path_us = rounds * path_cycles / device.clock_mhz
    launch_us = constants.launch_us
    dispatch_us = sm_programs * constants.dispatch_cycles / device.clock_mhz

    limits: dict[Bound, float] = {
        "memory": max(dram_us, l2_us),
        "compute": compute_us,
        # The path includes the program's own work; what remains is waiting.
        "latency": max(path_us - rounds * program_tiles * tile.work_cycles / device.clock_mhz, 0),
        "launch": launch_us + dispatch_us,
    }
    on_chip_us = _blend(constants, compute_us, l2_us, dispatch_us)
    # The path and the throughput count the same work, so only the path's excess interferes.
    time_us = launch_us + _blend(
        constants, dram_us, _join(constants, on_chip_us, path_us, resident)
    )
    return Prediction(
        time_us=time_us,
        limits_us=limits,
        dram_bytes=dram_bytes,
        waves=footprint.tiles / (resident * device.sms),
        resident=resident,
    )


def _blend(constants: Constants, *times: float) -> float:
    return math.pow(sum(time**constants.overlap for time in times), 1 / constants.overlap)


def _join(constants: Constants, busy_us: float, path_us: float, resident: int) -> float:
    return max(busy_us, path_us) if resident == 1 else _blend(constants, busy_us, path_us)


class _Tile:
    """One tile's cost in cycles: to the SM's units, to its link to L2, and to its own program."""

    def __init__(
        self, footprint: Footprint, usage: Usage, device: Device, constants: Constants
    ) -> None:
        arch, dot, steps = device.arch, footprint.dot, footprint.steps
        # Spilled words are stored and reloaded in every step.
        self.spill_bytes = usage.spill_bytes * usage.num_warps * arch.lanes
        step_bytes = footprint.step_load_bytes + 2 * self.spill_bytes
        step_transfer = step_bytes / constants.l2_bytes_per_cycle
        store_transfer = footprint.tile_store_bytes / constants.l2_bytes_per_cycle
        self.transfer_cycles = steps * step_transfer + store_transfer

        pointers = constants.access_instructions * (not (dot and dot.tma))
        step_ops = pointers * footprint.step_load_bytes / footprint.load_width_bytes
        other_ops = footprint.tile_vector_ops
        other_ops += int(pointers * footprint.tile_store_bytes / footprint.store_width_bytes)
        # A reduction costs each warp five shuffles and adds, and as much again between warps.
        other_ops += footprint.tile_reductions * usage.num_warps * arch.lanes * 12
        vector_rate = (
            constants.vector_share * device.tflops["fp32"] * 5e5 / device.sms / device.clock_mhz
        )
        # A few warps cannot issue on every cycle of all four schedulers.
        own_rate = min(vector_rate, usage.num_warps * arch.lanes / constants.issue_cycles)

        step_dot = _dot_cycles(footprint, usage, device, constants)
        self.compute_cycles = (
            steps * max(step_dot, step_ops / vector_rate) + other_ops / vector_rate
        )

        own_dot = step_dot * max(4 / usage.num_warps, 1)
        step_work = max(own_dot + step_ops / own_rate, step_transfer)
        self.work_cycles = steps * step_work + other_ops / own_rate + store_transfer
        step_path = step_work + constants.step_cycles * (steps > 1)
        if usage.matrix_instruction in ("wgmma", "tcgen05"):
            # The last dot is still running while the loop turns, unless it is a short one.
            step_path = _blend(constants, step_work, constants.turn_cycles + step_ops / own_rate)
        if pipelined(footprint, arch):
            # With s stages, a load has s - 1 steps in which to arrive.
            wait = (constants.memory_cycles + step_transfer) / (footprint.stages - 1)
            loop = steps * _blend(constants, step_path, wait)
        else:
            loop = steps * step_path + (steps - 1) * constants.memory_cycles
        reductions = footprint.tile_reductions * constants.reduction_cycles
        # Only a single dot's pipeline runs on from one tile into the next.
        loop += constants.memory_cycles * bool(
            dot and dot.pieces > 1 and footprint.tiles > footprint.programs
        )
        self.path_cycles = loop + reductions + other_ops / own_rate + store_transfer


def _dot_cycles(footprint: Footprint, usage: Usage, device: Device, constants: Constants) -> float:
    """One step's dot: the slower of the arithmetic and the reads of its operands."""
    dot, instruction = footprint.dot, usage.matrix_instruction
    if dot is None:
        return 0.0
    tflops = device.peak_tflops(dot.unit if instruction else "fp32") * constants.matrix_share
    if instruction == "mma" and device.arch.matrix_instruction != "mma":
        tflops *= constants.legacy_mma_share
    arithmetic = 2 * dot.m * dot.n * dot.k / (tflops * 1e6 / device.sms / device.clock_mhz)

    if instruction in ("wgmma", "tcgen05"):
        # Each instruction reads 64 (or 128) rows of A and all of its columns of B.
        down = cdiv(dot.m, 64 if instruction == "wgmma" else 128)
        across = cdiv(usage.num_warps // 4, down) if instruction == "wgmma" else 1
    else:
        # Warps tile the output as squarely as they can, and each reads its own rows and columns.
        down = 2 ** round(math.log2(usage.num_warps * dot.m / dot.n) / 2)
        down = min(max(down, 1), usage.num_warps)
        across = usage.num_warps // down
    read_bytes = (dot.m * across * dot.pieces + dot.n * down) * dot.k * dot.item_bytes
    return _blend(constants, arithmetic, read_bytes / constants.shared_bytes_per_cycle)
