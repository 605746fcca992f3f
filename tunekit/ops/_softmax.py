"""Softmax: the calls into its kernels, its autograd, and the public function."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from tunekit.compat.torch import softmax_backward as torch_backward
from tunekit.compat.torch import watched, watchers
from tunekit.ops import _coverage, _rows
from tunekit.ops._coverage import DTYPES, hand_over, refuse, undisturbed
from tunekit.ops._op import Op
from tunekit.runtime.dispatch import Dispatcher, Request, signature
from tunekit.runtime.switches import strict


def _describe(x: Tensor, dtype: torch.dtype | None) -> Request:
    rows, dtype = _rows.matrix("x", x), dtype or x.dtype
    return Request(
        rows.shape, dtype, {"x": rows}, [(_rows.output("y", rows.shape, dtype), x.shape)]
    )


def _describe_backward(dy: Tensor, y: Tensor, dtype: torch.dtype) -> Request:
    grads = _rows.matrix("dy", dy)
    inputs = {"dy": grads, "y": _rows.matrix("y", y)}
    return Request(
        grads.shape, y.dtype, inputs, [(_rows.output("dx", grads.shape, dtype), y.shape)]
    )


_FORWARD = Dispatcher("softmax", _describe, lambda x, dtype: [x.softmax(-1, dtype or x.dtype)])
_BACKWARD = Dispatcher("softmax_backward", _describe_backward, lambda *all: [torch_backward(*all)])


def _run(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    y: Tensor = _FORWARD((x,), dtype)[0]
    return y


def _run_backward(dy: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor:
    dx: Tensor = _BACKWARD((dy, y), dtype)[0]
    return dx


def _save(ctx: Any, inputs: tuple[Tensor, Any], output: Tensor) -> None:
    ctx.dtype = inputs[0].dtype
    ctx.save_for_backward(output)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
    arguments = dy, ctx.saved_tensors[0], ctx.dtype
    if reason := _coverage.backward_obstacle(dy):
        return hand_over("softmax_backward", reason, lambda: torch_backward(*arguments)), None
    return _softmax_backward(*arguments), None


_softmax = Op("softmax", _run, lambda x, dtype: x.new_empty(x.shape, dtype=dtype), _save, _backward)
_softmax_backward = Op(
    "softmax_backward", _run_backward, lambda dy, y, dtype: y.new_empty(y.shape, dtype=dtype)
)


def softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.softmax`."""
    if watchers and watched():
        return handle_torch_function(softmax, (), input, dim, dtype)
    # A call like an earlier one needs no checks: the route exists only because that one passed.
    if (
        type(input) is Tensor
        and undisturbed()
        and not (input.requires_grad and torch.is_grad_enabled())
    ):
        try:
            last = type(dim) is int and (dim == -1 or dim == input.dim() - 1)
            route = last and _FORWARD.routes.get(((dtype,), signature(input)))
        except (RuntimeError, TypeError):
            route = None
        if route:
            y: Tensor = route(input)[0]
            return y
    return _checked(input, dim, dtype)


def _checked(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    def in_torch() -> Tensor:
        return torch.softmax(x, dim, dtype=dtype)

    if reason := _coverage.obstacle(x):
        return _coverage.decline("softmax", reason, in_torch, x)
    rank = max(x.dim(), 1)
    if type(dim) is not int or not -rank <= dim < rank:
        return refuse("softmax", "dim is not an axis", in_torch)
    if dtype is not None and dtype not in DTYPES:
        return refuse("softmax", f"the kernel does not write {dtype}", in_torch)
    if x.numel() == 0:
        return in_torch()
    last = dim % rank == rank - 1
    if not last and not strict():
        # The kernel would need two transposing copies, and torch's needs none.
        return hand_over("softmax", "", in_torch)

    wanted = torch.float32 if dtype is None and x.is_cuda and _coverage.autocast_dtype(x) else dtype
    # The kernel widens as it loads. A narrower dtype must round the input first, as in torch.
    rows = x if wanted in (None, torch.float32) else x.to(wanted)
    if x.dim() == 0:
        return _softmax(rows[None], wanted).squeeze(0)  # type: ignore[no-any-return]
    y: Tensor = _softmax(rows if last else rows.movedim(dim, -1), wanted)
    return y if last else y.movedim(-1, dim).contiguous()
