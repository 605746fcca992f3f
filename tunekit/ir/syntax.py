"""TTIR's text as a graph of operations and values."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple

from tunekit.core.footprint import Unmodeled

MAX_OPERATIONS = 50_000
LOOPS = ("scf.for", "scf.while")
_NAME = r"%[\w$.-]+"
_STATEMENT = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"?(.*)')
_USE = re.compile(rf"({_NAME}(?:#\d+)?)( =)?")
_DECLARATION = re.compile(rf"({_NAME}): ([^%]*)")
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


class Type(NamedTuple):
    shape: tuple[int, ...]
    # Of an element, or of what a pointer points to.
    bits: int
    floating: bool
    pointer: bool
    elements: int

    @property
    def item_bytes(self) -> int:
        return max(self.bits // 8, 1)

    @property
    def size_bytes(self) -> int:
        return self.elements * self.item_bytes


@functools.lru_cache(4096)
def _type(text: str) -> Type:
    found = re.match(r"(?:!tt.tensordesc<)?(?:tensor<)?((?:\d+x)*)(!tt.ptr<)?([a-z]+)(\d+)", text)
    if found is None:
        raise Unmodeled(f"its IR has the unknown type {text[:40]}")
    shape = tuple(map(int, found[1].split("x")[:-1]))
    return Type(shape, int(found[4]), "f" in found[3], bool(found[2]), math.prod(shape))


@dataclass(eq=False, slots=True, repr=False)
class Value:
    type: Type
    # None for an argument of a block.
    op: "Op | None" = None
    # What a loop or a branch passes in, and what decides among those.
    inflow: list["Value"] = field(default_factory=list)
    control: list["Value"] = field(default_factory=list)
    users: list["Op"] = field(default_factory=list)
    # The power of two that a kernel's argument is known to be a multiple of.
    divisor: int = 1

    @property
    def sources(self) -> list["Value"]:
        return self.inflow + self.control if self.inflow or not self.op else self.op.operands


@dataclass(eq=False, slots=True, repr=False)
class Block:
    parent: "Op | None"
    arguments: list[Value] = field(default_factory=list)
    ops: list["Op"] = field(default_factory=list)

    @property
    def yielded(self) -> list[Value]:
        return self.ops[-1].operands if self.ops and self.ops[-1].name == "scf.yield" else []


@dataclass(eq=False, slots=True, repr=False)
class Op:
    name: str
    # All that follows the name, which holds the attributes.
    text: str
    block: Block
    operands: list[Value]
    results: list[Value] = field(default_factory=list)
    # Those of its regions, in order.
    blocks: list[Block] = field(default_factory=list)
    # Where a jump leads, and what it passes.
    targets: list[tuple[Block, list[Value]]] = field(default_factory=list)

    def number(self, attribute: str) -> int | None:
        found = re.search(rf"\b{attribute} = (-?\d+)", self.text)
        return int(found[1]) if found else None

    def numbers(self, attribute: str) -> list[int]:
        """Those of an array or a dense attribute."""
        found = re.search(rf"\b{attribute} = (?:array<i32: |dense<\[?)([\d, ]+)", self.text)
        return [int(word) for word in found[1].split(",")] if found else []

    @property
    def loop(self) -> "Op | None":
        """The nearest one around it."""
        parent = self.block.parent
        return parent if parent is None or parent.name in LOOPS else parent.loop


def walk(blocks: Iterable[Block]) -> Iterator[Op]:
    """In program order, without the combining functions of reductions and scans."""
    for block in blocks:
        for op in block.ops:
            yield op
            if op.name.startswith("scf."):
                yield from walk(op.blocks)


def closure(starts: Iterable[Value], step: Callable[[Value], Iterable[Value]]) -> set[Value]:
    seen = set(starts)
    waiting = list(seen)
    while waiting:
        fresh = set(step(waiting.pop())) - seen
        seen |= fresh
        waiting += fresh
    return seen


class Function:
    """A kernel whose helpers have been inlined."""

    def __init__(self, text: str, types: Iterable[str]) -> None:
        lines = [line.strip() for line in text.splitlines()]
        if len(lines) > 2 * MAX_OPERATIONS:
            raise Unmodeled(f"its IR has over {MAX_OPERATIONS} operations")
        if sum(line.startswith("tt.func") for line in lines) != 1:
            raise Unmodeled("it calls a function that Triton does not inline")
        self._places = dict(re.findall(r"^(#loc\d*) = (.*)", text, re.MULTILINE))
        self._types = iter(types)
        self._names: dict[str, Value] = {}
        self._labels: dict[str, Block] = {}
        self._lines = (line for line in lines if line and not line.startswith(("#", "module")))
        self.blocks = [Block(None, self._declare(next(self._lines)))]
        self._read_region(self.blocks, None)
        if next(self._types, None):
            raise Unmodeled("its IR could not be read")
        self.ops = list(walk(self.blocks))
        for op in self.ops:
            _connect(op)

    def place(self, op: Op) -> str:
        """The innermost line of source outside Triton's library, as FILE:LINE."""
        waiting = re.findall(r"#loc\d*", op.text)[-1:]
        while waiting:
            text = self._places.get(waiting.pop(0), "")
            found = re.search(r'"([^"]*)":(\d+)', text)
            if found and "/triton/language/" not in found[1]:
                return f"{PurePath(found[1]).name}:{found[2]}"
            waiting[:0] = re.findall(r"#loc\d*", text)
        return "an unknown line"

    def _declare(self, line: str) -> list[Value]:
        values = []
        for name, rest in _DECLARATION.findall(_STRING.sub("", line)):
            aligned = re.search(r"tt.divisibility = (\d+)", rest)
            values.append(Value(_type(rest), divisor=int(aligned[1]) if aligned else 1))
            self._names[name] = values[-1]
        return values

    def _read_region(self, blocks: list[Block], parent: Op | None) -> str:
        """Fill the last of `blocks` and any that follow. Returns the closing line."""
        for line in self._lines:
            if line.startswith("}"):
                return line
            if not line.startswith("^"):
                self._read_op(line, blocks[-1])
                continue
            if parent is None:
                blocks.append(self._labels.setdefault(re.split(r"[(:]", line)[0], Block(None)))
            blocks[-1].arguments = self._declare(line)
        raise Unmodeled("its IR could not be read")

    def _read_op(self, line: str, block: Block) -> None:
        statement = _STATEMENT.match(line)
        if statement is None:
            raise Unmodeled(f"its IR could not be read at: {line[:60]}")
        results, name, text = statement.groups()
        code = _STRING.sub("", text) if '"' in text else text
        if name == "tt.dot_scaled":
            # With the scales last, its first operands are those of any dot.
            scale = rf" scale ({_NAME}(?:#\d+)?)"
            code = " ".join([re.sub(scale, "", code), *re.findall(scale, code)])
        uses = _USE.findall(code)
        op = Op(name, text, block, [self._names[use] for use, bound in uses if not bound])
        block.ops.append(op)
        for label, passed in re.findall(r"(\^\w+)(\([^:]*)?", text) if name[:3] == "cf." else ():
            values = [self._names[use] for use, _ in _USE.findall(passed)]
            op.targets.append((self._labels.setdefault(label, Block(None)), values))
        # A loop's header binds its counter and what it carries, each to a first value.
        bound = [use for use, binds in uses if binds]
        firsts = op.operands[:1] + op.operands[3:] if name == "scf.for" else op.operands
        arguments = [Value(first.type) for first in firsts[: len(bound)]]
        self._names.update(zip(bound, arguments, strict=True))
        while line.endswith("{"):
            op.blocks.append(Block(op, [] if op.blocks else arguments))
            line = self._read_region(op.blocks, op)
            op.text += line
        for result, count in re.findall(rf"({_NAME})(?::(\d+))?", results or ""):
            for index in range(int(count or 1)):
                op.results.append(Value(_type(next(self._types)), op))
                self._names[f"{result}#{index}" if count else result] = op.results[-1]


def _connect(op: Op) -> None:
    def flow(into: list[Value], given: list[Value], control: list[Value]) -> None:
        for value, source in zip(into, given, strict=True):
            value.inflow.append(source)
            value.control += control

    for operand in op.operands:
        operand.users.append(op)
    for block, passed in op.targets:
        flow(block.arguments, passed, [])
    if op.name == "scf.for":
        counter, *carried = op.blocks[0].arguments
        counter.inflow += op.operands[0], op.operands[2]
        for given in op.operands[3:], op.blocks[0].yielded:
            flow(carried, given, [])
            flow(op.results, given, op.operands[:3])
    elif op.name == "scf.while":
        before, after = op.blocks
        condition, *passed = before.ops[-1].operands
        flow(before.arguments, op.operands, [])
        flow(before.arguments, after.yielded, [])
        flow(after.arguments, passed, [])
        flow(op.results, passed, [condition])
    elif op.name == "scf.if":
        for block in op.blocks:
            flow(op.results, block.yielded, op.operands)
