"""How many blocks fit on a multiprocessor: NVIDIA's rule and AMD's."""

from msgspec import Struct

from tunekit.core.arithmetic import round_up
from tunekit.core.device import Architecture

MAX_THREADS = 1024
# Both vendors split a multiprocessor in four, and a warp cannot straddle the parts.
_PARTS = 4
_REGISTER_GRANULE = 8


class Occupancy(Struct, frozen=True, kw_only=True):
    """How a block fits on one multiprocessor."""

    # Zero means that it cannot launch.
    blocks_per_sm: int
    # Those of warps, registers, shared and blocks that allow no more.
    limiters: tuple[str, ...]
    warps_per_sm: int
    # Resident warps as a share of the most that the multiprocessor holds.
    occupancy: float
    # The blocks that each resource alone would allow; None for one that is not used.
    bounds: dict[str, int | None]
    next_step: str


def limit(
    arch: Architecture, num_warps: int, registers: int, shared_bytes: int, scalars: int = 0
) -> tuple[int, tuple[str, ...]]:
    """Blocks per SM and what limits them. `scalars` counts AMD's scalar registers."""
    bounds = _bounds(arch, num_warps, registers, shared_bytes, scalars)
    blocks = min(bound for bound in bounds.values() if bound is not None)
    return blocks, tuple(name for name, bound in bounds.items() if bound == blocks)


def fit(arch: Architecture, num_warps: int, registers: int, shared_bytes: int) -> Occupancy:
    blocks, limiters = limit(arch, num_warps, registers, shared_bytes)
    return Occupancy(
        blocks_per_sm=blocks,
        limiters=limiters,
        warps_per_sm=blocks * num_warps,
        occupancy=blocks * num_warps / arch.max_warps,
        bounds=_bounds(arch, num_warps, registers, shared_bytes, 0),
        next_step=_next_step(arch, num_warps, registers, shared_bytes),
    )


def register_budget(
    arch: Architecture, num_warps: int, maxnreg: int | None = None, waves_per_eu: int = 0
) -> int:
    """The most registers that the compiler will give a thread."""
    if maxnreg:
        # This overrides the fit to the block's size, even where the result cannot launch.
        return maxnreg
    return _registers_for(arch, max(num_warps, _PARTS * waves_per_eu))


def _registers_for(arch: Architecture, warps: int) -> int:
    """The most registers a thread may have if `warps` are to be resident."""
    per_thread = arch.register_file // arch.lanes // round_up(warps, _PARTS)
    return min(per_thread // _REGISTER_GRANULE * _REGISTER_GRANULE, arch.max_registers)


def _bounds(
    arch: Architecture, num_warps: int, registers: int, shared_bytes: int, scalars: int
) -> dict[str, int | None]:
    warp_registers = arch.lanes * round_up(max(registers, 1), _REGISTER_GRANULE)
    warps_per_part = arch.register_file // _PARTS // warp_registers
    if scalars > 100:
        warps_per_part = min(warps_per_part, 7)

    block_bytes = round_up(shared_bytes + arch.shared_reserved_bytes, arch.shared_granule_bytes)
    by_shared = arch.shared_per_sm_bytes // block_bytes if block_bytes else None
    # AMD's cap is a count of barriers, and a workgroup of one wave needs none.
    no_barrier = arch.vendor == "amd" and num_warps == 1
    return {
        "warps": arch.max_warps // num_warps if num_warps * arch.lanes <= MAX_THREADS else 0,
        "registers": _PARTS * warps_per_part // num_warps,
        "shared": 0 if shared_bytes > arch.shared_per_block_bytes else by_shared,
        "blocks": arch.max_warps if no_barrier else arch.max_blocks,
    }


def _next_step(arch: Architecture, num_warps: int, registers: int, shared_bytes: int) -> str:
    blocks, limiters = limit(arch, num_warps, registers, shared_bytes)
    if "blocks" in limiters:
        return f"no more fit: {blocks} blocks is the hardware's cap"
    if "warps" in limiters:
        return "no more fit: the warp slots are taken, so only fewer warps give more blocks"

    wanted = blocks + 1
    savings = []
    if "registers" in limiters:
        fewer = registers - _registers_for(arch, wanted * num_warps)
        savings.append(f"{fewer} fewer register{'s' * (fewer != 1)}")
    if "shared" in limiters:
        granule = arch.shared_granule_bytes
        room = arch.shared_per_sm_bytes // wanted // granule * granule - arch.shared_reserved_bytes
        fewer = shared_bytes - min(room, arch.shared_per_block_bytes)
        savings.append(f"{fewer} fewer byte{'s' * (fewer != 1)} of shared memory")
    verb = "gives" if len(savings) == 1 and fewer == 1 else "give"
    return f"{' and '.join(savings)} {verb} a {_ordinal(wanted)} block"


def _ordinal(number: int) -> str:
    teen = 10 <= number % 100 <= 20
    return f"{number}{'th' if teen else {1: 'st', 2: 'nd', 3: 'rd'}.get(number % 10, 'th')}"
