"""A hash of what code computes, which is the same in every process and on every machine.

It follows functions into the helpers, kernels and constants that they name. It leaves out
comments, docstrings, line numbers and paths, the code of libraries, and variables that the code
itself changes, such as a count of calls. It cannot see tensors' contents, or a helper that is
imported inside a function. A global number counts, even one that differs by process, like a rank.
"""

import ast
import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import itertools
import linecache
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import msgspec

from tunekit.core.kernel import KernelSpec

# Code that a version number stands for.
_LIBRARIES = {*sys.stdlib_module_names, "msgspec", "numpy", "torch", "triton", "tunekit"}
_MUTATORS = {"add", "append", "clear", "extend", "insert", "pop", "setdefault", "update"}
# A path or a device differs from rank to rank.
_PLACE = re.compile(r"\S*/\S*|(cuda|hip|xpu):\d+")
# Data that lies deeper, or further on in a container, does not count.
_MAX_DEPTH, _MAX_ITEMS = 100, 4096
_FUNCTION_NODES = (ast.FunctionDef, ast.Lambda)


def code_hash(*parts: Any) -> str:
    text = "\0".join(_Walker().words(parts))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]


def kernel_hash(kernel: KernelSpec) -> str:
    """Of all that a user's `Kernel` says, or of the code that a built-in one launches."""
    return code_hash(kernel.definition) if kernel.definition else _launches_hash(kernel.launches)


@functools.cache
def _launches_hash(launches: object) -> str:
    return code_hash(launches)


def names_used(*parts: Any) -> set[str]:
    """The globals and attributes that the code reads, in its helpers too."""
    walker = _Walker()
    walker.words(parts)
    return walker.names


class _Walker:
    def __init__(self) -> None:
        # An object's attribute counts only if some code names it, and no code assigns to it.
        self.names = {"__call__", "forward"}
        self._mutated: set[str] = set()
        # Installed packages whose code is followed: those that the parts come from.
        self._packages: set[str] = set()
        self._seen: dict[int, object] = {}

    def words(self, parts: Iterable[Any]) -> list[str]:
        """Code that is reached late can name more attributes, so walk until nothing is new."""
        self._packages.update(_package(_unwrap(part)) for part in parts)
        while True:
            known = len(self.names), len(self._mutated)
            self._seen.clear()
            words = [word for part in parts for word in self._spell(part)]
            if known == (len(self.names), len(self._mutated)):
                return words

    def _spell(self, value: Any, depth: int = 0) -> Iterator[str]:
        if isinstance(value, Number | str | bytes | range | enum.Enum | None) or _is_dtype(value):
            yield "a place" if isinstance(value, str) and _PLACE.fullmatch(value) else repr(value)
        elif isinstance(value, set | frozenset):
            yield from sorted(" ".join(self._spell(item, depth + 1)) for item in value)
        else:
            # The interpreter and the compiler wrap one kernel in different classes.
            named = value if isinstance(value, type) or inspect.isroutine(value) else type(value)
            yield "jit" if _is_jit(value) else getattr(named, "__name__", "")
            # Whether equal tuples are one object depends on how the code was loaded.
            if depth < _MAX_DEPTH and (isinstance(value, tuple) or id(value) not in self._seen):
                self._seen[id(value)] = value
                for part in itertools.islice(self._parts(value), _MAX_ITEMS):
                    yield from self._spell(part, depth + 1)

    def _parts(self, value: Any) -> Iterable[Any]:
        match value:
            case tuple() | list():
                return value
            case dict():
                return list(itertools.islice(value.items(), _MAX_ITEMS))
            case FunctionType():
                return self._function(value) if self._follows(value) else []
            case MethodType():
                return value.__func__, value.__self__
            case functools.partial():
                return value.func, value.args, value.keywords
            case staticmethod() | classmethod() | property():
                return [value.fget if isinstance(value, property) else value.__func__]
            case functools.cached_property():
                return [value.func]
            case ModuleType() | type() if not self._follows(value):
                return []
            case type():
                return value.__bases__, vars(value).get("__init__"), self._members(value)
            case msgspec.Struct():
                return msgspec.structs.astuple(value)
        if _is_jit(value):
            function = _unwrap(value)
            # Triton compiles the text that it read when the function was decorated.
            source = getattr(value, "src", None) if value.fn is function else None
            own = _package(function) != "triton"
            return self._function(function, source) if own else [function.__name__]
        package = _package(type(value))
        if package == "triton" or (package == "tunekit" and dataclasses.is_dataclass(value)):
            # A tl.constexpr, a triton.Config or a tunekit.Kernel.
            return [type(value), getattr(value, "__dict__", None)]
        if package == "numpy" and hasattr(value, "flat"):
            return value.flat[:_MAX_ITEMS].tolist()  # type: ignore[no-any-return]
        plain = isinstance(value, ModuleType | SimpleNamespace) or package == "argparse"
        if plain or self._follows(type(value)):
            return type(value), self._members(value)
        return [getattr(value, "__dict__", {}).get("__wrapped__")]

    def _function(self, function: FunctionType, source: str | None = None) -> list[Any]:
        code = function.__code__
        body = _body(code, source or _file_text(function), source is None)
        names, global_names = _names(code)
        self.names.update(names)
        if code.co_name != "__init__":
            self._mutated.update(body.mutated)
        closure = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # Not assigned yet.
                closure[name] = cell.cell_contents
        variables = (
            self._variables(function.__globals__, global_names),
            self._variables(closure, closure),
        )
        return [body.text, function.__defaults__, function.__kwdefaults__, *variables]

    def _members(self, value: object) -> list[Any]:
        slots = {
            name: getattr(value, name, None) for name in vars(type(value)).get("__slots__", ())
        }
        members = self._variables({**slots, **getattr(value, "__dict__", {})}, sorted(self.names))
        if not isinstance(value, ModuleType):
            return members
        # The interpreter adds its own imports, such as `partial`, and sentinels to a module.
        members = [(name, m) for name, m in members if type(m) is not object]
        named = type | ModuleType | FunctionType | TypeVar
        return [(name, m) for name, m in members if not isinstance(m, named) or self._follows(m)]

    def _variables(self, scope: Mapping[str, Any], names: Iterable[str]) -> list[Any]:
        return [
            (name, scope[name])
            for name in names
            if name in scope and (name not in self._mutated or isinstance(scope[name], ModuleType))
        ]

    def _follows(self, value: Any) -> bool:
        name = (value.__name__ if isinstance(value, ModuleType) else value.__module__) or ""
        package = name.partition(".")[0]
        if package in _LIBRARIES:
            return name.startswith("tunekit.kernels")
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        return package in self._packages or "-packages/" not in file


class _Body(NamedTuple):
    text: str
    # The variables and attributes that it assigns to, or changes in place.
    mutated: frozenset[str] = frozenset()


@functools.lru_cache(maxsize=1024)
def _body(code: CodeType, text: str, whole_file: bool) -> _Body:
    found = [
        node
        for line, node in _definitions(text)
        if getattr(node, "name", "<lambda>") == code.co_name
        and (line == code.co_firstlineno or not whole_file)
    ]
    if len(found) > 1:
        # Lambdas can share a line. This one's instructions lie within its own body.
        places = {(line, column) for line, _, column, end in code.co_positions() if end}
        found = [node for node in found if _starts_in(node.body, places)][:1]
    if not found:
        return _Body(repr(list(_bytecode(code))))
    return _Body(
        ast.unparse(found[0]), frozenset(_mutated(found[0], {*code.co_varnames} - {"self"}))
    )


@functools.lru_cache(maxsize=64)
def _definitions(text: str) -> list[tuple[int, Any]]:
    """Each function in a text, with its first line, less its decorators and docstring."""
    try:
        nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, _FUNCTION_NODES)]
    except SyntaxError:
        return []
    lines = [min(part.lineno for part in (n, *getattr(n, "decorator_list", ()))) for n in nodes]
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            node.decorator_list = []
            node.body = node.body[ast.get_docstring(node) is not None :]
    return list(zip(lines, nodes, strict=True))


def _starts_in(body: Any, places: set[tuple[int | None, int | None]]) -> bool:
    return isinstance(body, ast.expr) and (body.lineno, body.col_offset) in places


def _mutated(function: ast.AST, local_names: set[str]) -> Iterator[str]:
    for node in ast.walk(function):
        match node:
            case ast.Global(names=names) | ast.Nonlocal(names=names):
                yield from names
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                yield from _changed_name(node, local_names)
            case ast.Call(func=ast.Attribute(value=target, attr=method)) if method in _MUTATORS:
                yield from _changed_name(target, local_names)


def _changed_name(target: ast.expr, local_names: set[str]) -> list[str]:
    """The last name in a path such as `a.b[i]`, unless the path starts at a local variable."""
    names = []
    while isinstance(target, ast.Attribute | ast.Subscript):
        names += [target.attr] if isinstance(target, ast.Attribute) else []
        target = target.value
    if isinstance(target, ast.Name) and target.id not in local_names:
        return [*names, target.id][:1]
    return []


def _file_text(function: FunctionType) -> str:
    linecache.checkcache(function.__code__.co_filename)
    return "".join(linecache.getlines(function.__code__.co_filename, function.__globals__))


def _bytecode(code: CodeType) -> Iterator[Any]:
    """For a function with no source, such as one given to `python -c`."""
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _bytecode(constant)
        else:
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[set[str], list[str]]:
    """All that the code names, in nested functions too, and those of them that are globals."""
    names = {name for name in code.co_names if not name.startswith("__")}
    loads = (i for i in dis.get_instructions(code) if i.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    global_names = {instruction.argval for instruction in loads}
    for inner, inner_globals in (_names(c) for c in code.co_consts if isinstance(c, CodeType)):
        names, global_names = names | inner, global_names | set(inner_globals)
    return names, sorted(global_names & names)


def _package(value: object) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _is_jit(value: object) -> bool:
    """Whether it is a Triton kernel or helper, under any of Triton's decorators."""
    return any(_package(base) == "triton" for base in type(value).__mro__) and hasattr(value, "fn")


def _unwrap(value: Any) -> Any:
    return _unwrap(value.fn) if _is_jit(value) else value


def _is_dtype(value: object) -> bool:
    return type(value).__name__ == "dtype" and _package(type(value)) in ("torch", "triton")
