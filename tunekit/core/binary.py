"""What goes into Triton's compiler and what comes out, as plain data that can be sent."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from tunekit.core.config import Config
from tunekit.core.launch import Descriptor, Fixed, Launch, Operand, Varying, is_constexpr
from tunekit.core.problem import TRITON_DTYPES

# Triton's names for the scalar types, by the ways that an annotation spells them.
_SCALARS = {
    **{
        f"{sign}int{bits}": f"{sign or 'i'}{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
    },
    **{f"{word}{bits}": f"fp{bits}" for word in ("fp", "float") for bits in (32, 64)},
}


class Parameter(Struct, frozen=True):
    """What the compiler is told of one argument."""

    name: str
    # Triton's name for its type, such as "*bf16", "i32" or "constexpr".
    type: str
    constant: Any = None
    divisor: int = 1
    # For a pointer: every offset from it fits in 32 bits.
    near: bool = False


class Source(Struct, frozen=True):
    """A specialized function. Launches with equal sources share a binary."""

    module: str
    function: str
    parameters: tuple[Parameter, ...]
    options: Config
    serialized: bytes | None = None


class Binary(Struct, frozen=True):
    """A compiled kernel. Loading it needs neither its source nor its module."""

    name: str
    signature: Mapping[str, str]
    # Triton's JSON metadata and the machine code, by file name.
    files: Mapping[str, bytes]
    # Triton's hash of the source and the options.
    key: str
    # Equal for equal machine code.
    digest: str


class Call(Struct, frozen=True):
    """A binary and its arguments, in which operands stand for tensors."""

    binary: Binary
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]


def specialize(launch: Launch) -> Source:
    """Triton's own rules, made finer: 8 bf16 values are a 16-byte load, so a factor 8 counts."""
    function = launch.function.fn
    kinds = {name: str(kind).rpartition(".")[2] for name, kind in function.__annotations__.items()}
    parameters = tuple(
        Parameter(name, "constexpr", value)
        if is_constexpr(function.__annotations__.get(name))
        else _declared(_parameter(name, value), _SCALARS.get(kinds.get(name, "")))
        for name, value in launch.arguments.items()
    )
    return Source(
        function.__module__, function.__name__, parameters, launch.options, launch.serialized
    )


def _declared(parameter: Parameter, scalar: str | None) -> Parameter:
    """An annotation such as `tl.int64` overrules the type of the value."""
    if scalar is None:
        return parameter
    return Parameter(parameter.name, scalar, None, parameter.divisor if scalar[0] in "iu" else 1)


def _parameter(name: str, value: Any) -> Parameter:
    if isinstance(value, Operand):
        pointer = f"*{TRITON_DTYPES[value.dtype]}"
        return Parameter(name, pointer, None, value.align_bytes, value.size_bytes < 2**31)
    if isinstance(value, Descriptor):
        block = f"{TRITON_DTYPES[value.operand.dtype]}{list(value.block)}"
        return Parameter(name, f"tensordesc<{block}>")
    if isinstance(value, bool):
        return Parameter(name, "u1")
    if isinstance(value, float):
        return Parameter(name, "fp32")
    if isinstance(value, Fixed):
        return Parameter(name, "constexpr", int(value))
    if value is None or (value == 1 and not isinstance(value, Varying)):
        return Parameter(name, "constexpr", value)
    integer = "i32" if -(2**31) <= value < 2**31 else "i64"
    divisor = 1 if isinstance(value, Varying) else min(value & -value or 16, 16)
    return Parameter(name, integer, None, divisor)
