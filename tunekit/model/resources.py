"""Registers and shared memory: estimates before compiling, and what is certain not to work."""

from msgspec import Struct

from tunekit.core.arithmetic import cdiv, next_power_of_2
from tunekit.core.device import Architecture
from tunekit.core.footprint import Footprint
from tunekit.model.occupancy import MAX_THREADS, limit, register_budget

# Triton's limit on one tensor, and Blackwell's tensor memory in columns of 128 fp32 values.
_MAX_TILE_ELEMENTS = 2**20
TENSOR_COLUMNS = 512
# Pressed by a cap, the compiler gets by with this share of the registers that it would like.
_SQUEEZE = 0.85

# Registers a thread takes in a loop around a dot: a base, so many for each accumulator, and so
# many for each load instruction of a step (its pointer, its mask and what it stages).
_DOT_REGISTERS: dict[str | None, tuple[int, float, float]] = {
    "wgmma": (20, 1.2, 2.3),
    "tcgen05": (24, 0.9, 2.3),
    "mma": (28, 1.45, 3.0),
    "mfma": (20, 1.05, 9.0),
    None: (44, 2.6, 6.0),
}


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
    wanted = _wanted_registers(footprint, arch)
    budget = _budget(footprint, arch)
    # The estimate is too rough to say that a `maxnreg` will be used up and block the launch.
    registers = min(wanted, budget, register_budget(arch, footprint.num_warps))
    thread_bytes = next_power_of_2(footprint.step_load_bytes // (footprint.num_warps * arch.lanes))
    return Usage(
        num_warps=footprint.num_warps,
        registers=max(registers, 1),
        spill_bytes=4 * max(round(_SQUEEZE * wanted) - budget, 0),
        shared_bytes=_likely_shared_bytes(footprint, arch),
        tensor_columns=_tensor_columns(footprint, arch),
        matrix_instruction=matrix_instruction(footprint, arch),
        load_width_bytes=min(footprint.load_width_bytes, max(thread_bytes, 2)),
        compiled=False,
    )


def certain_obstacle(footprint: Footprint, arch: Architecture) -> str | None:
    """Why a config cannot launch. It rests on lower bounds, so it never rejects one that can."""
    if footprint.tile_elements > _MAX_TILE_ELEMENTS:
        return f"tile: has {footprint.tile_elements} elements, the limit is {_MAX_TILE_ELEMENTS}"
    columns = _tensor_columns(footprint, arch)
    return _exceeded(footprint.num_warps, least_shared_bytes(footprint, arch), columns, arch)


def certain_spill(footprint: Footprint, arch: Architecture) -> str | None:
    """Why a config must spill: its live tile alone is more than a thread's registers."""
    live_bytes = footprint.live_bytes
    if footprint.dot and matrix_instruction(footprint, arch) != "tcgen05":
        live_bytes += 4 * footprint.dot.m * footprint.dot.n
    live = live_bytes // (4 * footprint.num_warps * arch.lanes)
    budget = _budget(footprint, arch)
    if live <= budget:
        return None
    return f"registers: the tile alone takes {live} a thread, the budget is {budget}, so it spills"


def launch_obstacle(usage: Usage, arch: Architecture) -> str | None:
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
    dot = footprint.dot
    if dot is None:
        return None
    if arch.vendor == "amd":
        return "mfma"
    if dot.unit == "fp32":
        return None
    # The asynchronous instructions take 64 rows at a time, from a group of four warps.
    warpgroups = footprint.num_warps in (4, 8) or arch.matrix_instruction == "wgmma"
    if dot.m < 64 or footprint.num_warps < 4 or not warpgroups:
        return arch.matrix_instruction and "mma"
    return arch.matrix_instruction


def can_pipeline(arch: Architecture, load_width_bytes: int) -> bool:
    """Whether loads can run ahead of a loop. NVIDIA's need cp.async: sm_80, and 4 bytes or more."""
    return arch.vendor == "amd" or (arch.async_copy and load_width_bytes >= 4)


def pipelined(footprint: Footprint, arch: Architecture) -> bool:
    return footprint.stages > 1 and can_pipeline(arch, footprint.load_width_bytes)


def least_shared_bytes(footprint: Footprint, arch: Architecture) -> int:
    """A lower bound, which tests hold against the compiler."""
    # A loop of one step may be folded away, and its pipeline with it.
    if pipelined(footprint, arch) and footprint.steps > 1:
        return _pipeline_bytes(footprint, arch) + footprint.store_buffer_bytes
    # Without a pipeline, an operand can go straight to registers, unless it is read in place.
    dot = footprint.dot
    return dot.n * dot.k * dot.item_bytes if dot and _reads_in_place(footprint, arch) else 0


def _reads_in_place(footprint: Footprint, arch: Architecture) -> bool:
    return matrix_instruction(footprint, arch) in ("wgmma", "tcgen05")


def _pipeline_bytes(footprint: Footprint, arch: Architecture) -> int:
    dot = footprint.dot
    if dot is None:
        # AMD's pipeline holds in registers what no dot reads.
        return (footprint.stages - 1) * footprint.step_buffer_bytes * (arch.vendor == "nvidia")
    # The stage being computed is in registers, unless the matrix units read it in place.
    return (footprint.stages - 1 + _reads_in_place(footprint, arch)) * footprint.step_buffer_bytes


def _likely_shared_bytes(footprint: Footprint, arch: Architecture) -> int:
    dot = footprint.dot
    if pipelined(footprint, arch):
        buffers = _pipeline_bytes(footprint, arch) + footprint.store_buffer_bytes
    else:
        buffers = footprint.step_buffer_bytes if dot else 0
    # A barrier for each stage of the TMA engine, or a partial result for each warp.
    barriers = 8 * footprint.stages if dot and dot.tma else 0
    partials = 4 * footprint.num_warps if footprint.tile_reductions else 0
    return buffers + barriers + partials


def _tensor_columns(footprint: Footprint, arch: Architecture) -> int:
    dot = footprint.dot
    if dot is None or matrix_instruction(footprint, arch) != "tcgen05":
        return 0
    return next_power_of_2(cdiv(dot.m, 128) * dot.n)


def _budget(footprint: Footprint, arch: Architecture) -> int:
    return register_budget(arch, footprint.num_warps, footprint.maxnreg, footprint.waves_per_eu)


def _wanted_registers(footprint: Footprint, arch: Architecture) -> int:
    threads = footprint.num_warps * arch.lanes
    dot = footprint.dot
    if dot is None:
        return round(16 + 1.2 * footprint.working_bytes / 4 / threads)
    accumulators = dot.m * dot.n / threads
    if dot.tma:
        # Descriptors need no pointers and no masks.
        return round(30 + accumulators)
    base, per_accumulator, per_load = _DOT_REGISTERS[matrix_instruction(footprint, arch)]
    loads = footprint.step_buffer_bytes / footprint.load_width_bytes / threads
    return round(base + per_accumulator * accumulators + per_load * loads)
