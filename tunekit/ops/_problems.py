"""The problems that the ops would look up for a call, found without running it.

Each function takes a call that torch has accepted, on any device, and gives None if the ops
would run no kernel for it. Products are worked out on meta tensors, by the ops' own steps.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunekit import registry
from tunekit.compat.torch import without_modes
from tunekit.core.errors import choose
from tunekit.core.problem import Problem
from tunekit.ops import _coverage, _gemm
from tunekit.ops._coverage import DTYPES, needs_grad
from tunekit.ops._layer_norm import LONGEST_BACKWARD
from tunekit.ops._matmul import as_batches, better_transposed
from tunekit.runtime.switches import strict

# A kernel's name, and its problem.
Lookup = tuple[str, Problem]


class Lookups(NamedTuple):
    forward: Lookup
    # From the gradient of the call's result, whose strides decide a product's layouts.
    gradients: Callable[[Tensor], Sequence[Lookup]]

    def backward(self, grad: Tensor) -> Sequence[Lookup]:
        # Under a dispatch mode, a backward pass still runs the kernels.
        with without_modes():
            return self.gradients(grad) if _covered(grad) else []


class _Sketch(NamedTuple):
    """All of a tensor that decides a product's problem."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    # In elements, from a 16-byte boundary.
    offset: int
    needs_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "_Sketch":
        offset = tensor.data_ptr() % 16 // tensor.element_size()
        return cls(tensor.shape, tensor.stride(), tensor.dtype, offset, needs_grad(tensor))

    def tensor(self, dtype: torch.dtype) -> Tensor:
        span = 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        memory = torch.empty(self.offset + span, dtype=self.dtype, device="meta")
        return memory.as_strided(self.shape, self.strides, self.offset).to(dtype)


def softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Lookups | None:
    if not _covered(input) or type(dim) is not int or dtype not in (None, *DTYPES):
        return None
    shape = input.shape or (1,)
    if dim % len(shape) != len(shape) - 1 and not strict():
        return None
    return _rows("softmax", input, shape[dim], dtype or _row_dtype(input))


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *rest: Any,
    **keywords: Any,
) -> Lookups | None:
    cols = normalized_shape if isinstance(normalized_shape, int) else math.prod(normalized_shape)
    too_long = cols > LONGEST_BACKWARD and needs_grad(input, weight, bias)
    if too_long or not _covered(input, weight, bias):
        return None
    return _rows("layernorm", input, int(cols), _row_dtype(input))


def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Lookups | None:
    if not _covered(input, other, out):
        return None
    dtype = (out is None and _autocast_dtype(input)) or input.dtype
    sketches = _Sketch.of(input), _Sketch.of(other)
    return _product(*sketches, False, "none", dtype, _gemm.allows_tf32(dtype))


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Lookups | None:
    if not _covered(input, weight, bias):
        return None
    if bias is not None and (weight.dim() == 1 or bias.shape != weight.shape[:1]):
        return None
    if weight.dim() == 1:
        return matmul(input, weight)
    dtype, right = _autocast_dtype(input) or input.dtype, _Sketch.of(weight)
    right = right._replace(shape=right.shape[::-1], strides=right.strides[::-1])
    name = choose("activation", activation or "none", _gemm.ACTIVATIONS)
    fused = "none" if needs_grad(input, weight, bias) else name
    found = _product(
        _Sketch.of(input), right, bias is not None, fused, dtype, _gemm.allows_tf32(dtype)
    )
    if name == fused:
        return found
    return Lookups(found.forward, lambda grad: found.gradients(_through(name, grad)))


def _through(activation: str, grad: Tensor) -> Tensor:
    """A tensor laid out as the gradient of the activation's input."""
    given = _Sketch.of(grad).tensor(grad.dtype)
    dense = given.new_empty(given.shape)
    # An elementwise result follows its first operand, which for relu is the saved output.
    return dense * given if activation == "relu" else given * dense


def _covered(first: Any, *others: Any) -> bool:
    if _coverage.obstacle(first, *others, anywhere=True):
        return False
    return all(tensor is None or tensor.numel() for tensor in (first, *others))


def _autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """Autocast does nothing to meta tensors, so that of another device stands in."""
    kinds = ("cuda", "cpu") if tensor.is_meta else (tensor.device.type,)
    return next(map(torch.get_autocast_dtype, filter(torch.is_autocast_enabled, kinds)), None)


def _row_dtype(x: Tensor) -> torch.dtype:
    """CUDA's autocast widens these. The CPU stands for a GPU, unless the kernels run on it."""
    interpreted = _coverage.INTERPRETED and x.is_cpu
    return torch.float32 if _autocast_dtype(x) and not interpreted else x.dtype


def _rows(kernel: str, x: Tensor, cols: int, dtype: torch.dtype) -> Lookups:
    name, problem = _lookup(kernel, (x.numel() // cols, cols), dtype)

    def backward(grad: Tensor) -> list[Lookup]:
        # A second derivative is left to torch.
        return [] if torch.is_grad_enabled() else [(f"{name}_backward", problem)]

    return Lookups((name, problem), backward)


@functools.lru_cache(maxsize=4096)
def _lookup(kernel: str, shape: tuple[int, ...], dtype: torch.dtype, **options: Any) -> Lookup:
    return kernel, registry.find(kernel).parse(shape, dtype, options)


@functools.lru_cache(maxsize=4096)
def _product(
    left: _Sketch, right: _Sketch, biased: bool, activation: str, dtype: torch.dtype, tf32: bool
) -> Lookups:
    a, b, wanted = left.tensor(dtype), right.tensor(dtype), (left.needs_grad, right.needs_grad)
    # Whether the caller gets the transpose of the product.
    flipped = False
    if better_transposed(a, b, left.needs_grad):
        flipped, a, b, wanted = a.dim() == 2, b.mT, a.t(), wanted[::-1]
    a, b = as_batches(a, b)
    bias = a.new_empty(b.shape[-1]) if biased else None

    @functools.lru_cache(maxsize=16)
    def of_gradients(sketch: _Sketch, tf32: bool) -> list[Lookup]:
        found = []

        def multiply(x: Tensor, y: Tensor) -> Tensor:
            found.append(_gemm_lookup(x, y, None, "none", tf32))
            return x

        grad = sketch.tensor(dtype)
        grad = (grad.mT if flipped else grad).reshape(*a.shape[:-1], b.shape[-1])
        transposed = _gemm.is_transposed(a), _gemm.is_transposed(b)
        _gemm.gradients(multiply, a, b, grad, wanted, transposed)
        return found

    def backward(grad: Tensor) -> list[Lookup]:
        return of_gradients(_Sketch.of(grad), _gemm.allows_tf32(dtype))

    return Lookups(_gemm_lookup(a, b, bias, activation, tf32), backward)


def _gemm_lookup(a: Tensor, b: Tensor, bias: Tensor | None, activation: str, tf32: bool) -> Lookup:
    request = _gemm.request(a, b, bias, activation, tf32)
    return _lookup("gemm", request.shape, request.dtype, **request.options)
