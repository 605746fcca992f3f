"""The product of two matrices, or of two batches of equal length: its kernel call and autograd."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from tunekit.compat.torch import addmm_activation, under_mode
from tunekit.core.launch import Operand
from tunekit.ops import _coverage, _rows
from tunekit.ops._op import Op
from tunekit.runtime.dispatch import Dispatcher, Request, Unfit, operand
from tunekit.runtime.plan import Plan

ACTIVATIONS: dict[str, Any] = {
    "none": lambda x: x,
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    "silu": torch.nn.functional.silu,
}


def _matrix(name: str, tensor: Tensor, layouts: str) -> tuple[Operand, str]:
    """The tensor in the first of `layouts` that it is stored in, as aligned as a dense one."""
    for layout in layouts:
        stored = tensor if layout == "n" else tensor.mT
        rows, cols = stored.shape[-2:]
        pitch = stored.stride(-2) if rows > 1 else cols
        # An expanded batch is one matrix.
        batches = len(stored) if stored.dim() == 3 and stored.stride(0) else 1
        stride = stored.stride(0) if batches > 1 else rows * pitch
        item = tensor.element_size()
        alignment = math.gcd(16, tensor.data_ptr(), pitch * item, stride * item)
        gapless = cols == 1 or stored.stride(-1) == 1
        if gapless and pitch >= cols and alignment >= math.gcd(16, cols * item):
            found = operand(name, tensor, (batches, rows, cols), (stride, pitch, 1))
            return found if layout == "n" else found.transposed(), layout
    raise Unfit(tensor)


def _describe(
    a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, activation: str, tf32: bool
) -> Request:
    (left, a_layout), (right, b_layout) = _matrix("a", a, "nt"), _matrix("b", b, "tn")
    shape = (*a.shape[:-1], b.shape[-1])
    batch, (m, n) = math.prod(shape[:-2]), shape[-2:]
    options = {
        "layout": a_layout + b_layout,
        "batch": batch,
        "bias": bias is not None,
        "activation": activation,
    }
    c = _rows.output("c", (batch, m, n), a.dtype)
    inputs = {"a": left, "b": right, "bias": _rows.vector("bias", bias)}
    return Request(
        (m, n, a.shape[-1]),
        a.dtype,
        inputs | ({"out": None} if out is None else {"c": c}),
        [(c, shape)] if out is None else [],
        options | ({"precision": "tf32"} if tf32 else {}),
    )


def _in_torch(
    a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, activation: str, tf32: bool
) -> list[Tensor]:
    if bias is None:
        return [ACTIVATIONS[activation](torch.matmul(a, b, out=out))]
    if activation in ("relu", "gelu_tanh") and a.is_cuda:
        return [addmm_activation(bias, a, b, gelu=activation != "relu")]
    return [ACTIVATIONS[activation](torch.addmm(bias, a, b))]


_GEMM = Dispatcher("gemm", _describe, _in_torch)


def allows_tf32(a: Tensor) -> bool:
    # `torch.set_float32_matmul_precision` sets this too, and unlike its getter it never raises.
    return a.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _run(a: Tensor, b: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    c: Tensor = _GEMM((a, b, bias, None), activation, allows_tf32(a))[0]
    return c


def plan(a: Tensor, b: Tensor, bias: Tensor | None, activation: str) -> Plan | None:
    """The launches that read these tensors where they lie, if that is how the call is served."""
    route = _GEMM.route((a, b, bias, None), activation, allows_tf32(a))
    return route if isinstance(route, Plan) else None


def all_for_torch(a: Tensor, b: Tensor, bias: Tensor | None, training: bool) -> bool:
    """Whether torch would be handed the product, and in training both gradients too."""
    try:
        forward = _describe(a, b, bias, None, "none", allows_tf32(a))
    except Unfit:
        return False
    (m, n, k), (left, right) = forward.shape, list(str(forward.options["layout"]))
    flipped = {"n": "t", "t": "n"}
    # As in `_backward`, where each gradient is stored as its tensor is.
    gradients = [
        ((m, k, n), "n" + flipped[right]) if left == "n" else ((k, m, n), right + "t"),
        ((k, n, m), flipped[left] + "n") if right == "n" else ((n, k, m), "t" + left),
    ]
    requests = [forward] + [
        dataclasses.replace(
            forward, shape=shape, options={**forward.options, "layout": layout, "bias": False}
        )
        for shape, layout in gradients * training
    ]
    return all(_GEMM.leaves_to_torch(request, a.device) for request in requests)


def gemm_into(a: Tensor, b: Tensor, out: Tensor) -> None:
    """`out` is dense, aligned to 16 bytes, and apart from `a` and `b`."""
    _GEMM((a, b, None, out), "none", allows_tf32(a))
    torch.autograd.graph.increment_version(out)


def _fake(a: Tensor, b: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, _, activation = inputs
    if activation != "none":
        raise RuntimeError("a fused activation has no gradient; tunekit.ops.linear unfuses it")
    # Each is needed only for the other's gradient.
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)
    ctx.transposed = [t.stride(-2) == 1 and t.stride(-1) != 1 for t in (a, b)]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors
    reason = None if under_mode() else _coverage.obstacle(grad)

    def product(left: Tensor, right: Tensor, transposed: bool) -> Tensor:
        # A gradient stored as its tensor is spares autograd a copy.
        if transposed:
            return product(right.mT, left.mT, False).mT
        if reason:
            return _coverage.hand_over("gemm", reason, lambda: left @ right)
        result: Tensor = gemm(left, right, None, "none")
        return result

    wanted = ctx.needs_input_grad
    return (
        product(grad, b.mT, ctx.transposed[0]) if wanted[0] else None,
        product(a.mT, grad, ctx.transposed[1]) if wanted[1] else None,
        grad.sum(0) if len(wanted) > 2 and wanted[2] else None,
        None,
    )


# A bias goes only with single matrices.
gemm = Op("gemm", _run, _fake, _save, _backward)
