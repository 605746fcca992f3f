"""`matmul` and `linear`: torch's rules for shapes and dtypes, reduced to one GEMM."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional
from torch.overrides import handle_torch_function

from tunekit.compat.torch import reshaped, watched, watchers
from tunekit.core.errors import choose
from tunekit.ops import _coverage, _shortcuts
from tunekit.ops._coverage import needs_grad, refuse
from tunekit.ops._gemm import ACTIVATIONS, all_for_torch, gemm, gemm_into, plan


def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """As `torch.matmul`."""
    if watchers and watched():
        return handle_torch_function(matmul, (), input, other, out=out)
    key = _shortcuts.key("matmul", input, other) if out is None else None
    if shortcut := key and _shortcuts.known.get(key):
        return shortcut(input, other)  # type: ignore[no-any-return]

    def in_torch() -> Tensor:
        return torch.matmul(input, other, out=out)

    if other is None:
        return in_torch()
    if reason := _obstacle(input, other, out):
        return _coverage.decline("gemm", reason, in_torch, input, other, out)
    # Autocast leaves a call with `out` alone.
    a, b = (input, other) if out is not None else _autocast(input, other)
    shape = _product_shape(a, b)
    if shape is None or not _alike(a, b, out) or (out is not None and needs_grad(a, b, out)):
        return refuse("gemm", "the shapes, dtypes or devices do not match", in_torch)
    if a.numel() == 0 or b.numel() == 0:
        return in_torch()

    if better_transposed(a, b, needs_grad(a)):
        return matmul(b.mT, a.t()).mT.contiguous() if a.dim() == 2 else matmul(b.mT, a)

    a, b = as_batches(a, b)
    if out is None:
        if shortcut is not False and all_for_torch(a, b, None, "none"):
            return _shortcuts.to_torch(key, torch.matmul)(input, other)
        if key:
            _shortcuts.known.add(key, False)
        return reshaped(gemm(a, b, None, "none"), shape)
    if out.shape != shape:
        out.resize_(shape)
    if is_compiling():
        return out.copy_(gemm(a, b, None, "none").view(shape))
    target = out if _writable(out, a, b) else a.new_empty(shape)
    gemm_into(a, b, target.view(*a.shape[:-1], b.shape[-1]))
    return out if target is out else out.copy_(target)


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Tensor:
    """As `torch.nn.functional.linear`, then "relu", "gelu", "gelu_tanh" or "silu" if given."""
    if watchers and watched():
        return handle_torch_function(linear, (), input, weight, bias, activation=activation)
    name = activation or "none"
    name = name if name in ACTIVATIONS else choose("activation", name, ACTIVATIONS)
    key = _shortcuts.key(name, input, weight, bias)
    if shortcut := key and _shortcuts.known.get(key):
        return shortcut(input, weight, bias)  # type: ignore[no-any-return]
    return _linear(input, weight, bias, name, key)


def _linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, name: str, key: _shortcuts.Key | None
) -> Tensor:
    activate: Callable[[Tensor], Tensor] = ACTIVATIONS[name]

    def in_torch() -> Tensor:
        return activate(functional.linear(input, weight, bias))

    if weight is None:
        return in_torch()
    if reason := _obstacle(input, weight, bias):
        return _coverage.decline("gemm", reason, in_torch, input, weight, bias)
    x, w, *rest = _autocast(input, weight, *([] if bias is None else [bias]))
    b = rest[0] if rest else None
    if not (x.dim() and w.dim() in (1, 2) and x.shape[-1] == w.shape[-1] and _alike(x, w, b)):
        return refuse("gemm", "the shapes, dtypes or devices do not match", in_torch)
    if x.numel() == 0 or w.numel() == 0:
        return in_torch()
    if b is not None and (w.dim() == 1 or b.shape != w.shape[:1]):
        return refuse("gemm", "the bias is not a vector with a value for each output", in_torch)
    if w.dim() == 1:
        return activate(matmul(x, w))

    training, shape = needs_grad(x, w, b), (*x.shape[:-1], w.shape[0])
    # The backward pass needs what goes into the activation, so training does not fuse it.
    fused = "none" if training else name
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    if not key or key not in _shortcuts.known:
        # In eager inference, the ordinary route to torch is the one that fuses the activation.
        if (fused == "none" or is_compiling()) and all_for_torch(rows, w.t(), b, fused):
            shortcut = _shortcuts.to_torch(key, lambda *given: activate(functional.linear(*given)))
            return shortcut(input, weight, bias)
        if key:
            # A plan takes only addresses from its tensors, so later calls need no views.
            given = x is input and w is weight and b is bias and rows.data_ptr() == x.data_ptr()
            run: Any = given and not training and plan(rows, w.t(), b, fused)
            direct = bool(run) and (lambda *given: reshaped(run(*given, None)[0], shape))
            _shortcuts.known.add(key, direct)
    y = reshaped(gemm(rows, w.t(), b, fused), shape)
    return activate(y) if training else y


def _obstacle(*tensors: Tensor | None) -> str | None:
    reason = _coverage.obstacle(*tensors)
    if reason is None and _coverage.INTERPRETED and tensors[0] is not None:
        dtype = _coverage.autocast_dtype(tensors[0]) or tensors[0].dtype
        return "Triton's interpreter gets a bf16 dot wrong" if dtype == torch.bfloat16 else None
    return reason


def _autocast(*tensors: Tensor) -> list[Tensor]:
    dtype = _coverage.autocast_dtype(tensors[0])
    return [tensor if dtype is None else tensor.to(dtype) for tensor in tensors]


def _alike(first: Tensor, *others: Tensor | None) -> bool:
    return all(t is None or (t.dtype == first.dtype and t.device == first.device) for t in others)


def _product_shape(a: Tensor, b: Tensor) -> tuple[int, ...] | None:
    """None if the two cannot be multiplied."""
    if a.dim() == 0 or b.dim() == 0 or a.shape[-1] != b.shape[-2 if b.dim() > 1 else 0]:
        return None
    batch = _broadcast(a.shape[:-2], b.shape[:-2])
    return (
        None if batch is None else (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ()))
    )


def _broadcast(left: tuple[int, ...], right: tuple[int, ...]) -> list[int] | None:
    """`torch.broadcast_shapes`, which takes tens of microseconds and imports sympy."""
    rank = max(len(left), len(right))
    pairs = list(
        zip(
            (1,) * (rank - len(left)) + tuple(left),
            (1,) * (rank - len(right)) + tuple(right),
            strict=True,
        )
    )
    if any(x != y and x != 1 and y != 1 for x, y in pairs):
        return None
    return [y if x == 1 else x for x, y in pairs]


def better_transposed(a: Tensor, b: Tensor, a_needs_grad: bool) -> bool:
    """Broadcast, `a` would get a gradient for each batch. Transposed, the batches are rows."""
    return a.dim() <= 2 < b.dim() and a_needs_grad


def as_batches(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Two matrices, or two batches of the same length."""
    a, b = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
    if b.dim() == 2:
        return a if a.dim() == 2 else a.reshape(-1, a.shape[-1]), b
    batch = _broadcast(a.shape[:-2], b.shape[:-2]) or []
    a, b = (t.expand(*batch, -1, -1).reshape(math.prod(batch), *t.shape[-2:]) for t in (a, b))
    return a, b


def _writable(out: Tensor, *inputs: Tensor) -> bool:
    memory = out.untyped_storage().data_ptr()
    apart = all(tensor.untyped_storage().data_ptr() != memory for tensor in inputs)
    return apart and out.is_contiguous() and out.data_ptr() % 16 == 0
