"""What a stored search is about. Searches that differ in any of it never share trials."""

import contextlib
import dataclasses
import functools
import hashlib
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import msgspec

from tunekit.core.config import Value
from tunekit.core.kernel import Task
from tunekit.core.space import Space
from tunekit.store import naming

# Code that a version number stands for.
_LIBRARIES = {*sys.stdlib_module_names, "msgspec", "numpy", "torch", "triton", "tunekit"}


def describe(task: Task, space: Space, source: str, versions: Mapping[str, str]) -> dict[str, Any]:
    kernel, device = task.kernel, task.device
    return {
        "kernel": kernel.name,
        "code": _digest(list(_words(kernel.definition or kernel, {}))),
        "problem": msgspec.to_builtins(task.problem),
        "device": {"name": device.name, "product": device.product, "sms": device.sms},
        "source": source,
        "space": _digest(space.configs),
        "versions": {name: versions[name] for name in ("tunekit", "triton")},
    }


def study_name(task: Task, description: Mapping[str, Any]) -> str:
    """Such as `h100-sxm-softmax-64x64-bf16-measured-0123456789ab`."""
    words = f"{task.device.name}-{naming.stem(task)}"[:400]
    return f"{words}-{description['source']}-{_digest(description)}"


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:12]


def _words(value: Any, seen: dict[int, object]) -> Iterator[str]:
    """A value spelled out, with all the code and constants that it reaches, but no path."""
    if isinstance(value, Value | Number | bytes | range) or _is_torch_dtype(value):
        yield repr(value)
    elif isinstance(value, set | frozenset):
        yield from sorted(" ".join(_words(item, dict(seen))) for item in value)
    # Which equal tuples are one object depends on whether the code came from a .pyc file.
    elif isinstance(value, tuple | CodeType) or id(value) not in seen:
        # Held, so that its id is not used again.
        seen[id(value)] = value
        yield str(getattr(value, "__name__", type(value).__name__))
        for part in _parts(value):
            yield from _words(part, seen)
    else:
        yield str(getattr(value, "__name__", "again"))


def _parts(value: Any) -> list[Any]:
    match value:
        case ModuleType():
            return []
        case type():
            return [value.__bases__, _members(value)] if _is_own(value) else []
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case tuple() | list():
            return list(value)
        case Mapping():
            return list(value.items())
        case CodeType():
            return [value.co_code.hex(), value.co_consts, value.co_names, value.co_varnames]
        case FunctionType():
            return [] if _from_library(value.__module__) else _reach(value)
        case MethodType():
            return [value.__func__, value.__self__]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case msgspec.Struct():
            return list(msgspec.structs.astuple(value))
    if dataclasses.is_dataclass(value):
        return [type(value), *(getattr(value, field.name) for field in dataclasses.fields(value))]
    if _is_own(type(value)):
        return [type(value), _members(value)]
    # A jit function, a cached one, a constexpr and a dtype.
    inner = (name for name in ("fn", "__wrapped__", "value", "name") if hasattr(value, name))
    return [getattr(value, name)] if (name := next(inner, None)) else []


def _is_own(kind: type) -> bool:
    """An installed package's objects, such as loggers, hold state that differs in each run."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return not _from_library(kind.__module__) and "-packages/" not in file


def _members(value: object) -> dict[str, Any]:
    # Python's own attributes hold the file's name and line numbers.
    members = getattr(value, "__dict__", {}).items()
    return {k: v for k, v in members if not k.endswith("__") or isinstance(v, FunctionType)}


def _is_torch_dtype(value: object) -> bool:
    return (type(value).__module__, type(value).__name__) == ("torch", "dtype")


def _reach(function: FunctionType) -> list[Any]:
    names = list(dict.fromkeys(_names(function.__code__)))
    reached = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Not assigned yet.
            reached.append(cell.cell_contents)
    # The list grows as it is read, which follows `package.module.helper`.
    opened = set()
    for item in reached:
        own = isinstance(item, ModuleType) and not _from_library(item.__name__)
        # Only the names in use, since a script's arguments also hold its number of trials.
        if (own or isinstance(item, Namespace | SimpleNamespace)) and id(item) not in opened:
            reached += [vars(item)[n] for n in names if n in vars(item)]
            opened.add(id(item))
    defaults = function.__defaults__, function.__kwdefaults__
    return [function.__code__, defaults, function.__annotations__, reached]


def _names(code: CodeType) -> Iterator[str]:
    yield from (name for name in code.co_names if not name.startswith("__"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _from_library(module: str | None) -> bool:
    name = module or ""
    return name.partition(".")[0] in _LIBRARIES and not name.startswith("tunekit.kernels")
