"""Liger Kernel's row kernels, as rivals for `bench`. Each has a reference's signature."""

import importlib
from typing import Any

from tunekit.core.problem import Problem

_EPS = 1e-5


def _ops(name: str) -> Any:
    return importlib.import_module(f"liger_kernel.ops.{name}")


def softmax(problem: Problem, x: Any) -> dict[str, Any]:
    return {"y": _ops("softmax")._softmax_forward(x)[0]}


def softmax_backward(problem: Problem, dy: Any, y: Any) -> dict[str, Any]:
    ops, cols = _ops("softmax"), problem.shape[1]
    # The settings that its forward pass would have handed on.
    block, warps = ops.calculate_settings(min(cols, ops.MAX_FUSED_SIZE))
    return {"dx": ops._softmax_backward(dy, y, block, warps, cols > block)}


def layernorm(problem: Problem, x: Any, weight: Any, bias: Any) -> dict[str, Any]:
    return {"y": _ops("layer_norm").layer_norm_forward(x, weight, bias, _EPS)[0]}


def layernorm_backward(
    problem: Problem, dy: Any, x: Any, weight: Any, stats: Any
) -> dict[str, Any]:
    grads = _ops("layer_norm").layer_norm_backward(dy, x, weight, weight, stats[0], stats[1])
    return dict(zip(("dx", "dweight", "dbias"), grads, strict=True))
