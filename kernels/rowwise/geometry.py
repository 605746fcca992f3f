"""The tile that both row schedules use: its knobs, its partial results and its thread layout."""

from collections.abc import Callable, Mapping
from typing import Any

from tunekit.core.arithmetic import next_power_of_2, powers_of_2
from tunekit.core.config import Config
from tunekit.core.device import Device
from tunekit.core.launch import Operand, Varying
from tunekit.core.problem import Problem
from tunekit.core.space import FLAG, Count, Domain, OneOf
from tunekit.kernels._pdl import supports_pdl
from tunekit.kernels._register_cap import no_cap

KNOBS: dict[str, Domain] = {
    "BLOCK_M": Count(1, 2**24, power_of_2=True),
    "BLOCK_N": Count(1, 2**24, power_of_2=True),
    "EXTRA_N": OneOf((0, *powers_of_2(1, 2**16))),
}
# Only kernels that have a `Flat` function, or a lagged phase, have these.
FLAT_KNOBS: dict[str, Domain] = {"FLAT": FLAG, "programs_per_sm": Count(1, 32, nullable=True)}
LAG_KNOBS: dict[str, Domain] = {"LAG": Count(0, 64)}
# Every program of a split row loads the partial results of all its chunks, so they must be few.
MAX_CHUNKS = 1024
# Each knob's values, and a test for the combinations that are worth trying.
Rules = tuple[dict[str, Any], Callable[[Config], bool]]


def tile_width(config: Config) -> int:
    return config.count("BLOCK_N") + config.count("EXTRA_N")


def num_threads(config: Config, device: Device) -> int:
    return config.count("num_warps") * device.arch.lanes


def extra_width(cols: int) -> int:
    """The EXTRA_N that holds a row in two pieces, or 0 if one is less than a quarter padding."""
    padded = next_power_of_2(cols)
    extra = max(next_power_of_2(cols - padded // 2), padded // 8)
    return extra if padded >= 128 and extra < padded // 2 else 0


def default_config(problem: Problem, device: Device, **knobs: int) -> Config:
    """One row at a time, in a tile of up to 8192 columns, with no pipeline."""
    tile = Config(BLOCK_M=1, BLOCK_N=min(next_power_of_2(problem.shape[1]), 8192), EXTRA_N=0)
    return tile.replace(**knobs, num_stages=1, **no_cap(device))


def common_arguments(
    given: Mapping[str, Any], rows: int, config: Config, device: Device
) -> dict[str, Any]:
    """`given`, plus each operand's row stride and the arguments that every row kernel takes."""
    operands = {name: o for name, o in given.items() if isinstance(o, Operand) and o.shape}
    return {
        **given,
        **{f"{name}_stride": operand.strides[0] for name, operand in operands.items()},
        "rows": Varying(rows),
        # Triton pipelines a loop with no dot only if its tl.range asks for stages.
        "STAGES": config["num_stages"],
        "USE_PDL": supports_pdl(device),
    }


def matrices(function: Any, given: Mapping[str, Any]) -> list[Operand]:
    """Those of `given` for which the function has a NAME_stride."""
    return [each for name, each in given.items() if each and f"{name}_stride" in function.arg_names]


def partials(rows: int, chunks: int) -> Operand:
    """Scratch memory for up to three partial results for each chunk of each row."""
    return Operand.dense("partials", (rows, 3, chunks), "float32", "scratch")


def partial_slots(chunks: int, config: Config, device: Device) -> int:
    """The width at which to load partial results. In a narrower tile, threads repeat the loads.

    LAG must not have that: two warps could poll one slot, disagree, and part at a barrier.
    """
    return max(next_power_of_2(chunks), num_threads(config, device) // config.count("BLOCK_M"))


def held_columns(block_m: int, block_n: int, load_span: int) -> int:
    """The columns that threads hold, counting copies, if one load each spans `load_span` values."""
    return block_n if load_span <= block_n else min(load_span, block_m * block_n)


def threads_per_row(config: Config, vec: int, device: Device) -> int:
    """The threads that share a row, if each load takes `vec` values."""
    threads, block_n = num_threads(config, device), config.count("BLOCK_N")
    vec = min(vec, max(config.count("BLOCK_M") * block_n // threads, 1))
    return min(max(block_n // vec, 1), threads)


def reduction_cost(config: Config, vec: int, device: Device) -> tuple[int, int]:
    """The instructions and the barriers of one reduction along the tile's rows."""
    lanes, pieces = device.arch.lanes, 2 if config["EXTRA_N"] else 1
    across = threads_per_row(config, vec, device)
    # A butterfly takes a shuffle and an add for each halving. Warps combine through shared memory.
    each = 2 * (min(across, lanes).bit_length() - 1) + 10 * (across > lanes)
    active = max(config.count("BLOCK_M") * across, num_threads(config, device))
    return pieces * each * active, pieces * (across > lanes)
