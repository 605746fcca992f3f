"""Reading, while torch.compile traces, what the traced code's variables stand for."""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.comptime import comptime
from torch._dynamo.variables.functions import TMADescriptorStableVariable
from torch._dynamo.variables.tensor import SymNodeVariable
from triton.tools.tensor_descriptor import TensorDescriptor

__all__ = ["Frame", "Opaque", "comptime"]


class Opaque(Exception):
    """A value that has no stand-in outside the trace."""


class Frame:
    """The traced frame from which `comptime` called back."""

    def __init__(self, context: Any) -> None:
        self._tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        self._context = context

    @property
    def may_break(self) -> bool:
        """False under `fullgraph=True`."""
        return not self._tracer.output.root_tx.one_graph

    def stand_in(self, name: str, make: Callable[[Tensor], Tensor], pin: bool = False) -> Any:
        """A local's value. `make` turns a meta tensor into the one to use.

        A dynamic size takes its present value. With `pin`, another value compiles another graph.
        """
        tensors: dict[Any, Tensor] = {}

        def size(value: Any) -> Any:
            if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
                return value
            if value.node.hint is None:
                raise Opaque("a size depends on data")
            return value.node.hint

        def real(traced: Any) -> Any:
            traced = traced.realize()
            if isinstance(traced, variables.TensorVariable):
                node = traced.as_proxy().node
                if node not in tensors:
                    fake = node.meta["example_value"]
                    shape, strides = ([*map(size, each)] for each in (fake.shape, fake.stride()))
                    meta = torch.empty_strided(shape, strides, dtype=fake.dtype, device="meta")
                    tensors[node] = make(meta)
                return tensors[node]
            if isinstance(traced, SymNodeVariable):
                hint = size(traced.sym_num)
                return traced.evaluate_expr() if pin else hint
            if isinstance(traced, variables.NamedTupleVariable):
                return traced.tuple_cls(*map(real, traced.items))
            if isinstance(traced, variables.TupleVariable | variables.ListVariable):
                return traced.python_type()([real(item) for item in traced.items])
            if isinstance(traced, variables.ConstDictVariable):
                return {real(key.vt): real(value) for key, value in traced.items.items()}
            if isinstance(traced, TMADescriptorStableVariable):
                return TensorDescriptor.from_tensor(real(traced.tensor), real(traced.block_shape))
            if isinstance(traced, variables.NestedUserFunctionVariable):
                load = self._tracer.output.side_effects.load_cell
                cells = getattr(traced.closure, "items", ())
                closure = tuple(types.CellType(real(load(cell))) for cell in cells)
                defaults = real(traced.defaults) if traced.defaults else None
                code = traced.get_code()
                return types.FunctionType(code, traced.f_globals, None, defaults, closure)
            if traced.is_python_constant():
                return traced.as_python_constant()
            for holder in ("value", "kernel"):
                if holder in vars(traced):
                    return vars(traced)[holder]
            raise Opaque(f"it cannot read a {type(traced).__name__}")

        local = self._context.get_local(name)
        return real(local._i_will_not_complain_if_bc_breaks_VariableTracker())
