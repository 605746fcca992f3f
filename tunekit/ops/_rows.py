"""Seeing a tensor of any rank as the rows that a kernel reduces."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tunekit.core.launch import Operand
from tunekit.runtime.dispatch import Unfit, dtype_name, operand


def matrix(name: str, tensor: Tensor, axes: int = 1) -> Operand:
    """Rows made of the last `axes` axes. They may be any distance apart, but not gapped."""
    cols = math.prod(tensor.shape[tensor.dim() - axes :])
    try:
        flat = tensor.detach().view(-1, cols)
    except RuntimeError:
        raise Unfit(tensor) from None
    if cols > 1 and flat.stride(1) != 1:
        raise Unfit(tensor)
    return operand(name, tensor, flat.shape, (flat.stride(0) if len(flat) > 1 else cols, 1))


def vector(name: str, tensor: Tensor | None) -> Operand | None:
    if tensor is not None and not tensor.is_contiguous():
        raise Unfit(tensor)
    return None if tensor is None else operand(name, tensor, (tensor.numel(),), (1,))


def output(name: str, shape: Sequence[int], dtype: torch.dtype) -> Operand:
    return Operand.dense(name, shape, dtype_name(dtype), "output")
