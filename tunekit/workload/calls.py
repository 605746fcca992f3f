"""The torch functions that a recording notes, each as the call of the op that would replace it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tunekit import ops
from tunekit.ops import _problems
from tunekit.ops._problems import Lookups


def _softmax(
    input: Tensor, dim: int | None = None, dtype: torch.dtype | None = None, **rest: Any
) -> Lookups | None:
    # torch's deprecated rule for a missing dim. Its functions take numpy's name too.
    implied = rest.get("axis", 0 if input.dim() in (0, 1, 3) else 1)
    return _problems.softmax(input, implied if dim is None else dim, dtype)


def _mm(
    input: Tensor, mat2: Tensor, out_dtype: object = None, *, out: Tensor | None = None
) -> Lookups | None:
    return None if out_dtype else _problems.matmul(input, mat2, out=out)


def _addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1, out: Any = None
) -> Lookups | None:
    if beta == alpha == 1 and input.shape == mat2.shape[1:]:
        return _problems.linear(mat1, mat2.t(), input)
    return _problems.matmul(mat1, mat2, out=out)


def _baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, **rest: Any) -> Lookups | None:
    return _problems.matmul(batch1, batch2, out=rest.get("out"))


_FORMS: dict[Callable[..., Lookups | None], list[Any]] = {
    _softmax: [
        torch.softmax,
        Tensor.softmax,
        functional.softmax,
        torch.special.softmax,
        ops.softmax,
    ],
    _problems.layer_norm: [torch.layer_norm, functional.layer_norm, ops.layer_norm],
    _problems.linear: [functional.linear, ops.linear],
    _problems.matmul: [
        torch.matmul,
        Tensor.matmul,
        Tensor.__matmul__,
        torch.linalg.matmul,
        ops.matmul,
    ],
    _mm: [torch.mm, Tensor.mm, torch.bmm, Tensor.bmm],
    _addmm: [torch.addmm, Tensor.addmm],
    _baddbmm: [torch.baddbmm, Tensor.baddbmm],
}
# Each takes the arguments of its function.
LOOKUPS = {function: form for form, functions in _FORMS.items() for function in functions}
