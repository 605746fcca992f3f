"""Registers and shared memory: estimates before compiling, and what is certain not to work."""

from functools import cache

from msgspec import Struct

from tunekit.core.arithmetic import cdiv, next_power_of_2
from tunekit.core.device import Architecture
from tunekit.core.footprint import Dot, Footprint
from tunekit.model.occupancy import MAX_THREADS, limit, register_budget
from tunekit.model.registers import WEIGHTS, allocate, holdings

# Triton's limit on one tensor, and Blackwell's tensor memory in columns of 128 fp32 values.
_MAX_TILE_ELEMENTS = 2**20
TENSOR_COLUMNS = 512
READ_IN_PLACE = ("wgmma", "tcgen05")
_ADDRESS_REGISTERS, _GIVEN_UP_REGISTERS = 16, 32
_budget = cache(register_budget)


class Usage(Struct, frozen=True, kw_only=True):
    """What one program takes, as estimated or as the compiler reports it."""

    num_warps: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    scalar_registers: int = 0
    tensor_columns: int = 0
    matrix_instruction: str | None
    load_width_bytes: int
    compiled: bool

    def fit(self, arch: Architecture) -> tuple[int, tuple[str, ...]]:
        """Blocks per SM and their limiters."""
        return limit(arch, self.num_warps, self.registers, self.shared_bytes, self.scalar_registers)


def estimate(footprint: Footprint, arch: Architecture) -> Usage:
    dot, warps, maxnreg = footprint.dot, footprint.num_warps, footprint.maxnreg
    instruction = matrix_instruction(footprint, arch) if dot else None
    ahead = bytes_ahead(footprint, arch)
    kind, counts = holdings(footprint, arch, instruction, ahead)
    budget = maxnreg or _budget(arch, warps, None, footprint.waves_per_eu)
    registers, spill_bytes = allocate(WEIGHTS[arch.vendor][kind], counts, budget, bool(maxnreg))
    threads = warps * arch.lanes
    if dot and instruction == "wgmma" and dot.m * dot.n > (budget - _ADDRESS_REGISTERS) * threads:
        # An instruction takes its accumulators all at once, so they spill together.
        spill_bytes = max(spill_bytes, 4 * dot.m * dot.n // threads)
    elif footprint.live_bytes > 4 * budget * threads and arch.vendor == "nvidia":
        # ptxas gives up on such a tile, and keeps all of it on the stack.
        registers = min(budget, _GIVEN_UP_REGISTERS)
        spill_bytes = max(spill_bytes, 2 * footprint.working_bytes // threads)
    if maxnreg:
        # The estimate is too rough to say that a `maxnreg` will be used up and block the launch.
        registers = min(registers, _budget(arch, warps))
    width, thread_bytes = footprint.load_width_bytes, footprint.step_load_bytes // threads
    if thread_bytes < width:
        width = min(width, max(next_power_of_2(thread_bytes), 2))
    return Usage(
        num_warps=warps,
        registers=registers,
        spill_bytes=spill_bytes,
        shared_bytes=_likely_shared_bytes(footprint, arch, instruction, ahead),
        tensor_columns=_likely_columns(dot) if dot and instruction == "tcgen05" else 0,
        matrix_instruction=instruction,
        load_width_bytes=width,
        compiled=False,
    )


def certain_launch_failure(footprint: Footprint, arch: Architecture) -> str | None:
    """Why a config cannot launch. It rests on lower bounds, so it never rejects one that can."""
    if footprint.tile_elements > _MAX_TILE_ELEMENTS:
        return f"tile: has {footprint.tile_elements} elements, the limit is {_MAX_TILE_ELEMENTS}"
    dot = footprint.dot
    instruction = matrix_instruction(footprint, arch) if dot else None
    # How Triton lays out a dot that was read from the IR is not certain.
    columns = _tensor_columns(dot) if dot and instruction == "tcgen05" else 0
    columns *= footprint.reading is None
    shared_bytes = least_shared_bytes(footprint, arch)
    return _exceeded(footprint.num_warps, shared_bytes, columns, arch)


def certain_spill(footprint: Footprint, arch: Architecture) -> str | None:
    """Why a config must spill: its live tile alone is more than a thread's registers."""
    if footprint.reading:
        # In a kernel that is not known, the best config may be one that spills.
        return None
    live_bytes = footprint.live_bytes
    if footprint.dot and matrix_instruction(footprint, arch) != "tcgen05":
        live_bytes += 4 * footprint.dot.m * footprint.dot.n
    live = live_bytes // (4 * footprint.num_warps * arch.lanes)
    budget = footprint.maxnreg or _budget(arch, footprint.num_warps, None, footprint.waves_per_eu)
    if live <= budget:
        return None
    return f"registers: the tile alone takes {live} a thread, the budget is {budget}, so it spills"


def cannot_launch_reason(usage: Usage, arch: Architecture) -> str | None:
    """Why a compiled kernel cannot launch."""
    if reason := _exceeded(usage.num_warps, usage.shared_bytes, usage.tensor_columns, arch):
        return reason
    if usage.fit(arch)[0] == 0:
        most = register_budget(arch, usage.num_warps)
        return f"registers: needs {usage.registers}, the limit at {usage.num_warps} warps is {most}"
    return None


def _exceeded(num_warps: int, shared_bytes: int, columns: int, arch: Architecture) -> str | None:
    if num_warps * arch.lanes > MAX_THREADS:
        return f"threads: needs {num_warps * arch.lanes}, the limit is {MAX_THREADS}"
    if shared_bytes > arch.shared_per_block_bytes:
        return f"shared: needs {shared_bytes} B, the limit is {arch.shared_per_block_bytes} B"
    if columns > TENSOR_COLUMNS:
        return f"tile: needs {columns} columns of tensor memory, the limit is {TENSOR_COLUMNS}"
    return None


def matrix_instruction(footprint: Footprint, arch: Architecture) -> str | None:
    return dot_instruction(footprint.dot, footprint.num_warps, arch) if footprint.dot else None


def dot_instruction(dot: Dot, num_warps: int, arch: Architecture) -> str | None:
    if arch.vendor == "amd":
        return "mfma"
    if dot.unit == "fp32":
        return None
    # The asynchronous instructions take 64 rows at a time, from a group of four warps.
    warpgroups = num_warps in (4, 8) or arch.matrix_instruction == "wgmma"
    if dot.m < 64 or num_warps < 4 or not warpgroups:
        return arch.matrix_instruction and "mma"
    return arch.matrix_instruction


def can_pipeline(arch: Architecture, load_width_bytes: int) -> bool:
    """Whether loads can run ahead of a loop. NVIDIA's need cp.async: sm_80, and 4 bytes or more."""
    return arch.vendor == "amd" or (arch.async_copy and load_width_bytes >= 4)


def pipelined(footprint: Footprint, arch: Architecture) -> bool:
    """Whether all of a step's loads run ahead."""
    return footprint.stages > 1 and can_pipeline(arch, footprint.load_width_bytes)


def least_shared_bytes(footprint: Footprint, arch: Architecture) -> int:
    """A lower bound, which tests hold against the compiler."""
    if footprint.reading:
        return footprint.reading.least_shared_bytes
    instruction = matrix_instruction(footprint, arch)
    # A loop of one step may be folded away, and its pipeline with it.
    if footprint.steps > 1 and (ahead := bytes_ahead(footprint, arch)):
        return _pipeline_bytes(footprint, arch, instruction, ahead)
    # Without a pipeline, an operand can go straight to registers, unless it is read in place.
    dot = footprint.dot
    return dot.n * dot.k * dot.item_bytes if dot and instruction in READ_IN_PLACE else 0


def bytes_ahead(footprint: Footprint, arch: Architecture) -> int:
    """The part of a step that is loaded ahead. Each operand is pipelined or not by itself."""
    if footprint.stages == 1 or not (arch.async_copy or arch.vendor == "amd"):
        return 0
    # Both vendors' pipelines leave out an operand whose loads are under 4 bytes.
    if footprint.load_width_bytes >= 4:
        return footprint.step_buffer_bytes
    return footprint.wide_buffer_bytes


def _pipeline_bytes(
    footprint: Footprint, arch: Architecture, instruction: str | None, ahead: int
) -> int:
    if footprint.dot is None and arch.vendor == "amd":
        # AMD's pipeline holds in registers what no dot reads.
        return 0
    # The stage being computed is in registers, unless the matrix units read it in place.
    buffers = footprint.stages - 1 + (instruction in READ_IN_PLACE)
    beside = footprint.store_buffer_bytes + footprint.exchange_bytes
    # An operand outside the pipeline takes one buffer, unless it can go to tensor memory.
    rest = 0 if instruction == "tcgen05" else footprint.step_buffer_bytes - ahead
    return buffers * ahead + rest + beside


def _likely_shared_bytes(
    footprint: Footprint, arch: Architecture, instruction: str | None, ahead: int
) -> int:
    dot = footprint.dot
    buffers = _pipeline_bytes(footprint, arch, instruction, ahead) if ahead else 0
    if dot is None:
        # A partial result for each warp.
        partials = 4 * footprint.num_warps * (footprint.tile_reductions > 0)
        return buffers + max(partials, footprint.other_buffer_bytes)
    if not ahead:
        # AMD's operands take turns in one buffer.
        larger = max(dot.m, dot.n) * dot.k * dot.item_bytes
        buffers = larger if arch.vendor == "amd" else footprint.step_buffer_bytes
    # A barrier for each stage of the TMA engine.
    return buffers + footprint.other_buffer_bytes + 8 * footprint.stages * dot.tma


def _tensor_columns(dot: Dot) -> int:
    return next_power_of_2(cdiv(dot.m, 128) * dot.n)


def _likely_columns(dot: Dot) -> int:
    """A flattened loop has two accumulators, where they fit: one fills while one is stored."""
    columns = _tensor_columns(dot)
    return 2 * columns if dot.tma and dot.pieces == 1 and 2 * columns <= TENSOR_COLUMNS else columns
