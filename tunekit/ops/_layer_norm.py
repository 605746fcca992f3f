"""Layer normalization: the calls into its kernels, its autograd, and the public function."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function

from tunekit.compat.torch import watched, watchers
from tunekit.ops import _coverage, _rows
from tunekit.ops._coverage import PLAIN_OR_NONE, hand_over, needs_grad, refuse, undisturbed
from tunekit.ops._op import Op
from tunekit.runtime.dispatch import Dispatcher, Request, signature

Maybe = Tensor | None
# The backward kernel's column sums must fit in its scratch memory.
LONGEST_BACKWARD = 2**22


def _describe(
    x: Tensor, weight: Maybe, bias: Maybe, row: Sequence[int], eps: float, widen: bool, save: bool
) -> Request:
    rows, dtype = _rows.matrix("x", x, len(row)), torch.float32 if widen else x.dtype
    inputs = {
        "x": rows,
        "weight": _rows.vector("weight", weight),
        "bias": _rows.vector("bias", bias),
    }
    stats = _rows.output("stats", (2, rows.shape[0]), torch.float32)
    outputs = [(_rows.output("y", rows.shape, dtype), x.shape), (stats, stats.shape)]
    return Request(rows.shape, dtype, inputs, outputs[: 1 + save], extras={"eps": float(eps)})


def _describe_backward(
    dy: Tensor, x: Tensor, weight: Maybe, bias: Maybe, stats: Tensor, row: Sequence[int]
) -> Request:
    rows = _rows.matrix("x", x, len(row))
    inputs = {
        "dy": _rows.matrix("dy", dy, len(row)),
        "x": rows,
        "weight": _rows.vector("weight", weight),
        # Only its dtype matters, as that of its gradient.
        "bias": None,
        "stats": _rows.vector("stats", stats),
    }
    outputs = [(_rows.output("dx", rows.shape, x.dtype), x.shape)]
    for name, tensor in (("dweight", weight), ("dbias", bias)):
        if tensor is not None:
            outputs.append((_rows.output(name, rows.shape[1:], tensor.dtype), tensor.shape))
    return Request(rows.shape, dy.dtype, inputs, outputs)


def _cast(dtype: torch.dtype, *tensors: Maybe) -> list[Any]:
    return [None if tensor is None else tensor.to(dtype) for tensor in tensors]


def _torch_forward(
    x: Tensor, weight: Maybe, bias: Maybe, row: Sequence[int], eps: float, widen: bool, save: bool
) -> list[Tensor]:
    x, weight, bias = _cast(torch.float32 if widen else x.dtype, x, weight, bias)
    y, mean, rstd = torch.native_layer_norm(x, row, weight, bias, eps)
    return [y, torch.stack([mean, rstd]).view(2, -1).float()] if save else [y]


def _torch_backward(
    dy: Tensor, x: Tensor, weight: Maybe, bias: Maybe, stats: Tensor, row: Sequence[int]
) -> list[Tensor]:
    """torch's own, which can be differentiated."""
    given = x, weight, bias
    x, weight, bias = _cast(dy.dtype, *given)
    # On the CPU, torch wants them in the input's dtype.
    stats = stats if x.is_cuda else stats.to(x.dtype)
    mean, rstd = stats.view(2, *x.shape[: x.dim() - len(row)], *[1] * len(row))
    wanted = [tensor is not None for tensor in given]
    grads = torch.ops.aten.native_layer_norm_backward(dy, x, row, mean, rstd, weight, bias, wanted)
    return [grad.to(t.dtype) for grad, t in zip(grads, given, strict=True) if t is not None]


_FORWARD = Dispatcher("layernorm", _describe, _torch_forward)
_BACKWARD = Dispatcher("layernorm_backward", _describe_backward, _torch_backward)


def _run(
    x: Tensor, weight: Maybe, bias: Maybe, row: Sequence[int], eps: float, widen: bool
) -> Tensor:
    y: Tensor = _FORWARD((x, weight, bias), tuple(row), eps, widen, False)[0]
    return y


def _run_saving(
    x: Tensor, weight: Maybe, bias: Maybe, row: Sequence[int], eps: float, widen: bool
) -> tuple[Tensor, Tensor]:
    y, stats = _FORWARD((x, weight, bias), tuple(row), eps, widen, True)
    return y, stats


def _run_backward(
    dy: Tensor, x: Tensor, weight: Maybe, bias: Maybe, stats: Tensor, row: Sequence[int]
) -> list[Tensor]:
    return list(_BACKWARD((dy, x, weight, bias, stats), tuple(row)))


def _fake(
    x: Tensor, weight: Maybe, bias: Maybe, row: Sequence[int], eps: float, widen: bool
) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.float32 if widen else x.dtype)


def _fake_saving(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    rows = math.prod(x.shape[: x.dim() - len(rest[2])])
    return _fake(x, *rest), x.new_empty((2, rows), dtype=torch.float32)


def _fake_backward(dy: Tensor, x: Tensor, weight: Maybe, bias: Maybe, *rest: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (x, weight, bias) if tensor is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.row = inputs[3]
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.mark_non_differentiable(output[1])
    # Or autograd would fill a gradient of zeros for the statistics.
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dy: Maybe, _: object) -> tuple[Maybe, ...]:
    if dy is None:
        return (None,) * 6
    saved = ctx.saved_tensors
    arguments: tuple[Any, ...] = (dy, *saved, ctx.row)
    if reason := _coverage.backward_obstacle(dy):
        grads = hand_over("layernorm_backward", reason, lambda: _torch_backward(*arguments))
    else:
        grads = _layer_norm_backward(*arguments)
    remaining = iter(grads)
    return *(None if tensor is None else next(remaining) for tensor in saved[:3]), None, None, None


_layer_norm = Op("layer_norm", _run, _fake)
_layer_norm_saving = Op("layer_norm_saving", _run_saving, _fake_saving, _save, _backward)
_layer_norm_backward = Op("layer_norm_backward", _run_backward, _fake_backward)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.layer_norm`."""
    if watchers and watched():
        given = input, normalized_shape, weight, bias, eps
        return handle_torch_function(layer_norm, (), *given)
    # A call like an earlier one needs no checks: the route exists only because that one passed.
    plain = type(input) is Tensor and type(weight) in PLAIN_OR_NONE and type(bias) in PLAIN_OR_NONE
    if plain and undisturbed() and not needs_grad(input, weight, bias):
        try:
            settings = tuple(normalized_shape), eps, False, False
            key = settings, signature(input), signature(weight), signature(bias)
            route = _FORWARD.routes.get(key)
        except (RuntimeError, TypeError):
            route = None
        if route:
            y: Tensor = route(input, weight, bias)[0]
            return y
    return _checked(input, normalized_shape, weight, bias, eps)


def _checked(x: Tensor, row: Sequence[int], weight: Maybe, bias: Maybe, eps: float) -> Tensor:
    def in_torch() -> Tensor:
        return functional.layer_norm(x, row, weight, bias, eps)

    if reason := _coverage.obstacle(x, weight, bias):
        return _coverage.decline("layernorm", reason, in_torch, x, weight, bias)
    if not isinstance(row, tuple | list) or not isinstance(eps, int | float):
        return refuse("layernorm", "normalized_shape or eps has an unusual type", in_torch)
    if any(isinstance(size, float) for size in row):
        return refuse("layernorm", "normalized_shape holds a float", in_torch)
    row = tuple(row)
    affine = [tensor for tensor in (weight, bias) if tensor is not None]
    if (
        not row
        or x.shape[-len(row) :] != row
        or any(t.shape != row or t.device != x.device for t in affine)
    ):
        return refuse("layernorm", "the shapes or devices do not match", in_torch)
    # CUDA's autocast runs layernorm in fp32. Otherwise only the CPU mixes dtypes, one way.
    widen = x.is_cuda and _coverage.autocast_dtype(x) is not None
    same = all(tensor.dtype == x.dtype for tensor in affine)
    if not (widen or same or (x.is_cpu and all(t.dtype == torch.float32 for t in affine))):
        return refuse("layernorm", "the dtypes do not match", in_torch)
    if x.numel() == 0:
        return in_torch()
    if needs_grad(x, *affine) and math.prod(row) > LONGEST_BACKWARD:
        return hand_over(
            "layernorm", f"a row of over {LONGEST_BACKWARD} needs a gradient", in_torch
        )
    arguments = x, weight, bias, row, float(eps), widen
    y: Tensor = (
        _layer_norm_saving(*arguments)[0] if needs_grad(x, *affine) else _layer_norm(*arguments)
    )
    return y
