"""The product of two matrices, or of two batches of equal length: its kernel call and autograd."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tunekit.compat.torch import (
    addmm_activation,
    static_or,
    under_mode,
    watchers,
    without_function_modes,
)
from tunekit.core.launch import Operand
from tunekit.ops import _coverage, _rows
from tunekit.ops._coverage import needs_grad
from tunekit.ops._op import Op
from tunekit.runtime.dispatch import Dispatcher, Request, TorchRoute, Unfit, operand
from tunekit.runtime.plan import Plan
from tunekit.runtime.switches import strict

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


def is_transposed(matrix: Tensor) -> bool:
    return matrix.stride(-2) == 1 and matrix.stride(-1) != 1


def _options(layout: str, batch: int, bias: bool, activation: str, tf32: bool) -> dict[str, Any]:
    options = {"layout": layout, "batch": batch, "bias": bias, "activation": activation}
    return options | ({"precision": "tf32"} if tf32 else {})


def _describe(
    a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, activation: str, tf32: bool
) -> Request:
    (left, a_layout), (right, b_layout) = _matrix("a", a, "nt"), _matrix("b", b, "tn")
    shape = (*a.shape[:-1], b.shape[-1])
    batch, (m, n) = math.prod(shape[:-2]), shape[-2:]
    c = _rows.output("c", (batch, m, n), a.dtype)
    inputs = {"a": left, "b": right, "bias": _rows.vector("bias", bias)}
    return Request(
        (m, n, a.shape[-1]),
        a.dtype,
        inputs | ({"out": None} if out is None else {"c": c}),
        [(c, shape)] if out is None else [],
        _options(a_layout + b_layout, batch, bias is not None, activation, tf32),
    )


def request(a: Tensor, b: Tensor, bias: Tensor | None, activation: str, tf32: bool) -> Request:
    """What a call asks for, once the tensors that do not fit are copied. It launches nothing."""
    try:
        return _describe(a, b, bias, None, activation, tf32)
    except Unfit as unfit:
        dense = unfit.tensor.new_empty(unfit.tensor.shape)
        given: list[Any] = [dense if each is unfit.tensor else each for each in (a, b, bias)]
        return request(given[0], given[1], given[2], activation, tf32)


def _in_torch(
    a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, activation: str, tf32: bool
) -> list[Tensor]:
    if bias is None:
        return [ACTIVATIONS[activation](torch.matmul(a, b, out=out))]
    if activation in ("relu", "gelu_tanh") and a.is_cuda:
        return [addmm_activation(bias, a, b, gelu=activation != "relu")]
    return [ACTIVATIONS[activation](torch.addmm(bias, a, b))]


_GEMM = Dispatcher("gemm", _describe, _in_torch)


def allows_tf32(dtype: torch.dtype) -> bool:
    # `torch.set_float32_matmul_precision` sets this too, and unlike its getter it never raises.
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _run(a: Tensor, b: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    c: Tensor = _GEMM((a, b, bias, None), activation, allows_tf32(a.dtype))[0]
    return c


def plan(a: Tensor, b: Tensor, bias: Tensor | None, activation: str) -> Plan | None:
    """The launches that read these tensors where they lie, if that is how the call is served."""
    route = _GEMM.route((a, b, bias, None), activation, allows_tf32(a.dtype))
    if isinstance(route, TorchRoute) and strict():
        return route.plan()
    return route if isinstance(route, Plan) else None


def all_for_torch(a: Tensor, b: Tensor, bias: Tensor | None, activation: str) -> bool:
    """Whether torch would be handed the product, and both gradients too if any is needed."""
    sizes = [math.prod(a.shape[:-2]), a.shape[-2], b.shape[-1], a.shape[-1]]
    if is_compiling():
        # One graph serves every value of a dynamic size, so a typical one stands for them.
        sizes = [static_or(size, 4096) for size in sizes]
    layout = ("t" if is_transposed(a) else "n") + ("t" if b.stride(-2) == 1 else "n")
    options = layout, bias is not None, activation
    verdict: bool = _all_for_torch(tuple(sizes), options, needs_grad(a, b, bias), a.dtype, a.device)
    return verdict


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _all_for_torch(
    sizes: tuple[int, ...],
    options: tuple[str, bool, str],
    training: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> bool:
    (batch, m, n, k), (layout, bias, activation) = sizes, options
    tf32 = allows_tf32(dtype)
    products = [((m, n, k), _options(layout, batch, bias, activation, tf32))]
    if training:
        # As in `gradients`, where each gradient is stored as its tensor is.
        left, right, flipped = layout[0], layout[1], {"n": "t", "t": "n"}
        for shape, stored in (
            ((m, k, n), "n" + flipped[right]) if left == "n" else ((k, m, n), right + "t"),
            ((k, n, m), flipped[left] + "n") if right == "n" else ((n, k, m), "t" + left),
        ):
            products.append((shape, _options(stored, batch, False, "none", tf32)))
    requests = (Request(shape, dtype, {}, [], options) for shape, options in products)
    return all(_GEMM.leaves_to_torch(request, device) for request in requests)


def gemm_into(a: Tensor, b: Tensor, out: Tensor) -> None:
    """`out` is dense, aligned to 16 bytes, and apart from `a` and `b`."""
    _GEMM((a, b, None, out), "none", allows_tf32(a.dtype))
    torch.autograd.graph.increment_version(out)


def _fake(a: Tensor, b: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, bias, activation = inputs
    if activation != "none":
        raise RuntimeError("a fused activation has no gradient; tunekit.ops.linear unfuses it")
    # Each is needed only for the other's gradient.
    saved = a if b.requires_grad else None, b if a.requires_grad else None
    # In the order of torch's addmm or mm, since either may stand in when a checkpoint recomputes.
    ctx.order = 1 if bias is not None else -1
    ctx.save_for_backward(*saved[:: ctx.order])
    ctx.transposed = is_transposed(a), is_transposed(b)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors[:: ctx.order]
    reason = None if under_mode() else _coverage.obstacle(grad)

    def multiply(left: Tensor, right: Tensor) -> Tensor:
        if reason:
            return _coverage.hand_over("gemm", reason, lambda: left @ right)
        result: Tensor = gemm(left, right, None, "none")
        return result

    wanted = ctx.needs_input_grad
    if watchers:
        # A recording has noted these products, and would again if torch were handed them.
        with without_function_modes():
            grads = gradients(multiply, a, b, grad, wanted, ctx.transposed)
    else:
        grads = gradients(multiply, a, b, grad, wanted, ctx.transposed)
    return *grads, grad.sum(0) if len(wanted) > 2 and wanted[2] else None, None


def gradients(
    multiply: Callable[[Tensor, Tensor], Tensor],
    a: Tensor,
    b: Tensor,
    grad: Tensor,
    wanted: Sequence[bool],
    transposed: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None]:
    """Those of `a` and `b`. A gradient stored as its tensor is spares autograd a copy."""

    def product(left: Tensor, right: Tensor, flip: bool) -> Tensor:
        return multiply(right.mT, left.mT).mT if flip else multiply(left, right)

    return (
        product(grad, b.mT, transposed[0]) if wanted[0] else None,
        product(a.mT, grad, transposed[1]) if wanted[1] else None,
    )


# A bias goes only with single matrices.
gemm = Op("gemm", _run, _fake, _save, _backward)
