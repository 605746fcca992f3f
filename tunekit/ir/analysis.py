"""The entry point: the footprint of any launch, or the reason that it has none."""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import triton
from msgspec.structs import replace

from tunekit.compat import ttir
from tunekit.compat.jit import FrontEnd, Specialized, Stack
from tunekit.compat.serialize import serialize
from tunekit.compile.child import Child, ChildDied, ChildError, summarize
from tunekit.core.binary import specialize
from tunekit.core.config import Config
from tunekit.core.device import Architecture, Device
from tunekit.core.footprint import Footprint, Uncompilable, Unmodeled
from tunekit.core.launch import COMPILER_KNOBS, Descriptor, Launch, Operand
from tunekit.core.problem import ITEM_BYTES
from tunekit.ir.footprint import Profile
from tunekit.ir.program import Program
from tunekit.ir.sampling import Sample, Tensor
from tunekit.ir.syntax import Function
from tunekit.ir.trace import ADDRESS_BITS, Window

T = TypeVar("T")
_LOWER_LIMIT_S = 60.0
_OPTIONS = (*COMPILER_KNOBS, "num_ctas", "ir_override")
# A kernel's next key nearly always has the same IR, so the process keeps this many.
_KEPT_LISTINGS = 256
_listings: dict[Any, ttir.Listing] = {}


class Analysis:
    """Reads kernels for one device. Configs that differ only in compiler options share an IR.

    It launches nothing and reads no tensor's values. Its methods do not raise.
    """

    def __init__(self, device: Device, flushed: bool = True) -> None:
        """`flushed` says how a jit function's call is timed. Launches are timed in a graph."""
        self._flushed = flushed
        self._device = device
        self._binders: dict[Any, Any] = {}
        self._programs: dict[Any, Program | Unmodeled] = {}
        self._profiles: dict[Any, Profile | Unmodeled] = {}
        # Those that are known by their id, which must not pass to another.
        self._functions: dict[int, Any] = {}

    def of_call(
        self, function: Any, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Footprint | Unmodeled:
        """That of `function[grid](*args, **kwargs)`. Tensors may be on any device, or meta."""

        def read() -> Footprint:
            stack, given = Stack(function), dict(kwargs)
            stack.derive(args, given)
            jit = stack.bottom
            if id(jit) not in self._binders:
                self._binders[id(jit)] = jit, ttir.binder(jit, self._device.arch)
            bound, signature = self._binders[id(jit)][1](args, given)
            found = self._read(self._code(jit, signature), bound, grid, given)
            return replace(found, flushed=self._flushed)

        return _attempt(read)

    def of_specialized(
        self, seen: Specialized, grid: Any, front_end: FrontEnd
    ) -> Footprint | Unmodeled:
        """That of a call which `front_end` is also asked to compile, or has been."""
        arch, source = self._device.arch, seen.source

        def lower() -> ttir.Listing:
            return ttir.resume(front_end.lower(seen).text, arch)

        def read() -> Footprint:
            key = source.hash(), arch.name
            signature = ttir.Signature(source.signature, source.constants, source.attrs)
            code = _Code(source.fn, signature, key, lambda: _kept(key, lower))
            found = self._read(code, seen.bound, grid, vars(seen.options))
            return replace(found, flushed=self._flushed)

        return _attempt(read)

    def of_launches(self, launches: Sequence[Launch]) -> Footprint | Unmodeled:
        """That of a config's main launch, with the others as its minor ones."""

        def read(launch: Launch) -> Footprint:
            code = self._code(launch.function, ttir.Signature.of(specialize(launch)))
            return self._read(code, launch.arguments, launch.grid, launch.options)

        def read_all() -> Footprint:
            main, *minor = map(read, sorted(launches, key=lambda launch: not launch.main))
            return replace(main, minor=tuple(minor))

        return _attempt(read_all)

    def _code(self, function: Any, signature: ttir.Signature) -> "_Code":
        arch, self._functions[id(function)] = self._device.arch, function

        def lower() -> ttir.Listing:
            if isinstance(function, triton.JITFunction):
                return ttir.lower(function, signature, arch)
            sent = serialize(function), serialize(signature), arch
            return _kept(sent, lambda: _frontend(os.getpid(), *sys.path).lower(*sent))

        return _Code(function, signature, (id(function), repr(signature)), lower)

    def _read(
        self, code: "_Code", bound: Mapping[str, Any], grid: Any, given: Mapping[str, Any]
    ) -> Footprint:
        options = {name: given[name] for name in _OPTIONS if given.get(name) is not None}
        if "ir_override" in options:
            raise Unmodeled("its config overrides the kernel's IR")
        if options.get("num_ctas", 1) > 1:
            raise Unmodeled("clusters of several blocks (num_ctas) are not modeled")
        if getattr(code.function, "is_gluon", bool)():
            raise Unmodeled("it is written in Gluon, which has no TTIR")
        sizes = (*map(int, grid(bound) if callable(grid) else grid), 1, 1)[:3]
        if min(sizes) < 1:
            raise Unmodeled("its grid is empty")
        named: dict[Any, Tensor] = {}
        values = code.signature.runtime_values(bound)
        arguments = tuple(n for name, value in values for n in _numbers(name, value, named))
        tensors = tuple(named.values())

        def profile() -> Profile:
            program = _cached(self._programs, code.key, code.program)
            return Profile(Sample(program, arguments, tensors, sizes), self._device)

        found = _cached(self._profiles, (code.key, arguments, tensors, sizes), profile)
        stages = 3 if self._device.arch.vendor == "nvidia" else 2
        return found.footprint(Config({"num_warps": 4, "num_stages": stages} | options))


class _Code(NamedTuple):
    """A specialized function. Those with equal keys have the same IR, which `lower` gives."""

    function: Any
    signature: ttir.Signature
    key: Any
    lower: Callable[[], ttir.Listing]

    def program(self) -> Program:
        try:
            listing = self.lower()
        except (triton.CompilationError, ChildError) as error:
            raise Uncompilable(f"Triton's front end fails on it: {summarize(error)}") from None
        return Program(Function(*listing))


class _Frontend:
    """Triton's front end in a child process, since it does not work under the interpreter."""

    def __init__(self) -> None:
        self._child = Child("tunekit.compat.ttir:Frontend")
        self._lock = threading.Lock()
        weakref.finalize(self, _close, self._child, os.getpid())

    def lower(self, function: bytes, signature: bytes, arch: Architecture) -> ttir.Listing:
        sent = function, signature, arch
        try:
            with self._lock:
                listing: ttir.Listing = self._child.call("lower", *sent, limit_s=_LOWER_LIMIT_S)
        except (ChildDied, KeyboardInterrupt):
            _frontend.cache_clear()
            raise
        return listing


def _close(child: Child, owner: int) -> None:
    """A forked process must leave its parent's child alone."""
    if os.getpid() == owner:
        child.close()


@functools.lru_cache(1)
def _frontend(*inherited: object) -> _Frontend:
    """One for as long as the process and its import path stay the same."""
    return _Frontend()


def _kept(key: Any, lower: Callable[[], ttir.Listing]) -> ttir.Listing:
    known = _listings.pop(key, None)
    listing = _listings[key] = known or lower()
    for oldest in list(_listings)[:-_KEPT_LISTINGS]:
        _listings.pop(oldest, None)
    return listing


def _attempt(work: Callable[[], T]) -> T | Unmodeled:
    try:
        return work()
    except Unmodeled as error:
        # A new one, so that no traceback keeps the call's tensors alive.
        return type(error)(str(error))
    except Exception as error:
        return Unmodeled(f"reading it failed: {summarize(error)}")


def _cached(cache: dict[Any, T | Unmodeled], key: Any, work: Callable[[], T]) -> T:
    if key not in cache:
        cache[key] = _attempt(work)
    if isinstance(found := cache[key], Unmodeled):
        raise type(found)(str(found))
    return found


def _numbers(name: str, value: Any, tensors: dict[Any, Tensor]) -> Iterator[Any]:
    """An argument as the IR takes it. A tensor is added to `tensors`, and becomes an address."""
    if isinstance(value, Descriptor) or hasattr(value, "block_shape"):
        described = value.operand if isinstance(value, Descriptor) else value
        (base,) = _numbers(name, getattr(value, "base", described), tensors)
        shape, strides = tuple(described.shape), tuple(described.strides)
        yield from (Window(base, shape, strides), *shape, *strides)
    elif isinstance(value, Operand) or hasattr(value, "data_ptr"):
        # An operand may be passed twice, as through descriptors with different blocks.
        key = value if isinstance(value, Operand) else len(tensors)
        tensors.setdefault(key, _tensor(name, value))
        yield list(tensors).index(key) + 1 << ADDRESS_BITS
    else:
        yield int(value) if isinstance(value, int) else value


def _tensor(name: str, given: Any) -> Tensor:
    if isinstance(given, Operand):
        strides, item_bytes = given.strides, ITEM_BYTES[given.dtype]
    else:
        strides, item_bytes = given.stride(), given.element_size()
    pairs = zip(strides, given.shape, strict=True)
    return Tensor(name, item_bytes, tuple((s * item_bytes, n) for s, n in pairs if s and n != 1))
