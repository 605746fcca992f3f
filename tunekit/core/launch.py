"""Kernel launches as data, so that they can be compiled with no tensor and no GPU."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from tunekit.core.config import Config
from tunekit.core.problem import ITEM_BYTES

# Knobs that Triton's compiler reads; every other knob belongs to the kernel.
COMPILER_KNOBS = ("num_warps", "num_stages", "maxnreg", "waves_per_eu")

# A kernel reads an input, writes an output, and does both to an inout. Scratch memory carries
# results from one launch to the next, and is supplied by the launcher.
Role = Literal["input", "output", "inout", "scratch"]
MAX_SCRATCH_BYTES = 64 * 2**20


def compiler_options(config: Config) -> Config:
    return Config({k: config[k] for k in COMPILER_KNOBS if config.get(k) is not None})


def is_constexpr(annotation: object) -> bool:
    """As in Triton, by its spelling: an annotation may be a string."""
    return "constexpr" in str(annotation)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Normal(Struct, frozen=True):
    """Sample values from a normal distribution."""

    mean: float = 0.0
    std: float = 1.0


class Uniform(Struct, frozen=True):
    """Sample values from `low` up to, but not including, `high`. Integers get whole numbers."""

    low: float
    high: float


class Operand(Struct, frozen=True):
    """Stands for a tensor, which is supplied under `name` at launch."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    role: Role = "input"
    # The largest power of two, up to 16, that divides its address.
    align_bytes: int = 16
    # The values that a tuner gives it, if it is read. None is standard normal for floats, and 0
    # or 1 for integers, which is in range for most indices.
    init: Normal | Uniform | None = None

    @classmethod
    def dense(
        cls,
        name: str,
        shape: Sequence[int],
        dtype: str,
        role: Role = "input",
        init: Normal | Uniform | None = None,
    ) -> "Operand":
        return cls(name, tuple(shape), dense_strides(shape), dtype, role, init=init)

    @property
    def is_read(self) -> bool:
        return self.role in ("input", "inout")

    @property
    def is_written(self) -> bool:
        return self.role in ("output", "inout")

    @property
    def span(self) -> int:
        """Elements from its first to its last."""
        pairs = zip(self.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in pairs)

    @property
    def size_bytes(self) -> int:
        return self.span * ITEM_BYTES[self.dtype]

    def transposed(self) -> "Operand":
        """The same memory with the last two axes swapped."""
        shape, strides = ((*t[:-2], t[-1], t[-2]) for t in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)


class Descriptor(Struct, frozen=True):
    """Stands for a tensor descriptor that moves `block`s of `operand`."""

    operand: Operand
    block: tuple[int, ...]


class Varying(int):
    """An integer that the binary must not be specialized on, so that one serves all values."""


class Fixed(int):
    """An integer to compile in as a constant, so that the masks that depend on it fold away."""


class Launch(Struct, frozen=True):
    """One call of a `@triton.jit` function, with all of its arguments by name."""

    function: Any
    grid: tuple[int, int, int]
    arguments: Mapping[str, Any]
    options: Config
    # A config's resources are those of its main launch.
    main: bool = True
    # The function by value, where the compilers could not import it by name.
    serialized: bytes | None = None

    @classmethod
    def of(cls, function: Any, programs: int, config: Config, /, **arguments: Any) -> "Launch":
        """Launch `programs` of `function`, which takes the knobs of `config` that it names."""
        given = {**config, **arguments}
        ordered = {name: given[name] for name in function.arg_names}
        options = compiler_options(config)
        if ordered.get("USE_PDL"):
            options = options.replace(launch_pdl=True)
        return cls(function, (programs, 1, 1), ordered, options)

    def minor(self) -> "Launch":
        return replace(self, main=False)


def scratch(arguments: Iterable[Any]) -> list[Operand]:
    """The scratch operands among some launches' arguments, each once."""
    operands = (a.operand if isinstance(a, Descriptor) else a for a in arguments)
    return list(
        {o.name: o for o in operands if isinstance(o, Operand) and o.role == "scratch"}.values()
    )
