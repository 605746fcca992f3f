"""Declaring a kernel that works on each row of a matrix.

A kernel brings its Triton function, written with the helpers in `tiles`, and picks a schedule:
`PerRow` or `Persistent`. The schedule gives its knobs, space, shortlist, footprint and launches.
The module lists what `kernel` returns in `KERNELS`. Each `name` must be a literal, since the
registry reads it from the source without importing Triton.

`PerRow` has a program for each block of rows. With `sums=0, reductions=0` it is elementwise.
`Persistent` is for a backward pass that also sums `dweight`, and perhaps `dbias`, down the columns.
With either, a kernel may bring a `Flat` function for short rows of odd width, which is written with
the helpers in `runs`, and a phase for very long rows, which is written with those in `lagged`.

The Triton function takes those of these arguments that it names. For more, pass a `launches` that
calls the schedule's, as `norm.py` does.

    NAME, NAME_stride   An operand's pointer, and a matrix's row stride.
    rows, cols, knobs   The shape and the config.
    PHASE               `single`: the tile covers the row. `loop`: the program loops over chunks.
                        `partial`, then `combine`: two launches, with a program for each chunk.
                        `lagged`: both in one launch, `lag` rows apart.
    partials, SLOTS     Scratch memory for the chunks' results, and the width to load it at.
    sums                `Persistent`: groups x gradients x cols, for each group's column sums.
    ALIGN, VEC          `PerRow`: the values in 16 bytes under REALIGN, else 1; those in one load.
    STAGES, USE_PDL     For `tl.range` and `pdl_wait`.
"""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from tunekit.core.arithmetic import next_power_of_2
from tunekit.core.config import Config, Value
from tunekit.core.kernel import KernelSpec
from tunekit.core.launch import Operand, Role
from tunekit.core.problem import Problem, Work
from tunekit.kernels.rowwise.flat import Flat as Flat
from tunekit.kernels.rowwise.per_row import PerRow as PerRow
from tunekit.kernels.rowwise.persistent import Persistent as Persistent

# None for an operand that this problem does not have.
OperandOf = Callable[[Problem], Operand | None]

# Sequence lengths of CLIP's text encoder and of vision transformers.
ODD_SHAPES = (262144, 77), (131072, 197), (65536, 257), (65536, 577), (32768, 1025)
LONG_SHAPES = (2048, 65536), (1024, 131072), (1024, 151936), (512, 262144)
# The hidden sizes of models, for the norms' backward passes.
HIDDEN_SHAPES = (
    (32768, 768),
    *((16384, cols) for cols in (2560, 4096, 5120)),
    *((8192, cols) for cols in (8192, 12288, 14336, 16384)),
)
_SHAPES = (131072, 128), (32768, 1024), (16384, 4096), (8192, 8192), (4096, 32768)
_FEW_ROWS = (8, 131072), (32, 4096)
SUITE = (
    *(Problem(shape, "bfloat16") for shape in _SHAPES + _FEW_ROWS + ODD_SHAPES + LONG_SHAPES),
    Problem((16384, 4096), "float16"),
)
# About the most values that a decoding step has in a matrix, and enough to fill any GPU.
_DECODE_VALUES = 2**14
_TRAINING_VALUES = 2**23


def kernel(
    *, schedule: PerRow | Persistent, operands: Sequence[OperandOf], flops: int, **fields: Any
) -> KernelSpec:
    """`flops` is for each element. `fields` are those of `KernelSpec`, and override defaults."""

    def present(problem: Problem) -> list[Operand]:
        return [operand for of in operands if (operand := of(problem))]

    def work(problem: Problem) -> Work:
        rows, cols = problem.shape
        return Work(flops * rows * cols, sum(each.size_bytes for each in present(problem)), "fp32")

    defaults: dict[str, Any] = {
        "axes": ("ROWS", "COLS"),
        "default_shape": (4096, 4096),
        "suite": SUITE,
        "bucket": _bucket,
        "operands": present,
        "work": work,
        "launches": schedule.launches,
    }
    return KernelSpec(**defaults | schedule.spec_fields() | fields)


def _bucket(problem: Problem) -> Problem:
    rows, cols = problem.shape
    # Past a few waves, the number of rows no longer changes which config wins.
    max_rows = 8192 if cols >= 512 else 131072
    return replace(problem, shape=(min(max(next_power_of_2(rows), 8), max_rows), cols))


def coarse_rows(rows: int, cols: int) -> int:
    """One count for a decoding step and one for all else, so that a new length needs no compile."""
    few = next_power_of_2(_DECODE_VALUES // cols)
    return few if rows <= few else min(max(next_power_of_2(_TRAINING_VALUES // cols), 8192), 131072)


def coarse_bucket(problem: Problem) -> Problem:
    rows, cols = problem.shape
    return replace(problem, shape=(coarse_rows(rows, cols), cols))


def suite(*shapes: tuple[int, ...], **options: Value) -> tuple[Problem, ...]:
    return tuple(Problem(shape, "bfloat16", Config(options)) for shape in shapes)


def matrix(name: str, role: Role = "input") -> OperandOf:
    """An operand of ROWS x COLS in the problem's dtype."""
    return lambda problem: Operand.dense(name, problem.shape, problem.dtype, role)


def vector(name: str, role: Role = "input") -> OperandOf:
    """An operand of COLS values in the problem's dtype, such as a weight."""
    return lambda problem: Operand.dense(name, problem.shape[1:], problem.dtype, role)


def memory_limit(
    *inputs: str, out: str | tuple[str, ...], name: str | None = None
) -> dict[str, Callable[..., None]]:
    """The speed limit: torch calls that move the same matrices with next to no arithmetic."""
    outputs = (out,) if isinstance(out, str) else out
    name = name or ("copy" if len(inputs) == len(outputs) else "add")
    return {name: partial(_move, inputs, outputs)}


def _move(inputs: tuple[str, ...], outputs: tuple[str, ...], /, **tensors: Any) -> None:
    """Each output but the first is a copy of one input. The first takes the remaining inputs."""
    import torch

    sources = [tensors[name] for name in inputs]
    first, *others = (tensors[name] for name in outputs if name in tensors)
    for target in reversed(others):
        target.copy_(sources.pop())
    if len(sources) == 1:
        first.copy_(sources[0])
    else:
        (torch.add if len(sources) == 2 else torch.addcmul)(*sources, out=first)


def liger(module: str) -> Any:
    """One of Liger Kernel's modules, which `bench` times as a peer where it is installed."""
    return importlib.import_module(f"liger_kernel.ops.{module}")
