"""Softmax over each row: y = exp(x - max(x)) / sum(exp(x - max(x))), computed in fp32.

It reads x and writes y once, with about five flops an element, so memory is its limit.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from tunekit.core.config import Config
from tunekit.core.device import Device
from tunekit.core.kernel import Kernel
from tunekit.core.launch import Launch, Operand
from tunekit.core.problem import Problem, Work
from tunekit.kernels import _rows

if TYPE_CHECKING:
    from torch import Tensor


def reference(problem: Problem, x: "Tensor") -> dict[str, "Tensor"]:
    return {"y": x.softmax(-1)}


@triton.jit
def softmax(
    x: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    x_stride: tl.tensor,
    y_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ONE_PASS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    col = tl.arange(0, BLOCK_N)[None, :]
    x += row * x_stride
    y += row * y_stride

    if ONE_PASS:
        inside = (row < rows) & (col < cols)
        values = tl.load(x + col, inside, -float("inf")).to(tl.float32)
        weights = tl.exp(values - tl.max(values, 1, keep_dims=True))
        tl.store(y + col, weights * (1 / tl.sum(weights, 1, keep_dims=True)), inside)
    else:
        chunks = tl.cdiv(cols, BLOCK_N)
        peak = tl.full((BLOCK_M, 1), -float("inf"), tl.float32)
        total = tl.zeros((BLOCK_M, 1), tl.float32)
        for chunk in tl.range(chunks, num_stages=STAGES):
            at = chunk * BLOCK_N + col
            inside = (row < rows) & (at < cols)
            values = tl.load(x + at, inside, eviction_policy="evict_last")
            values = tl.where(inside, values.to(tl.float32), -float("inf"))
            new_peak = tl.maximum(peak, tl.max(values, 1, keep_dims=True))
            # While a row has shown only -inf, subtracting its peak would give NaN.
            shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
            total = total * tl.exp(peak - shift) + tl.sum(tl.exp(values - shift), 1, keep_dims=True)
            peak = new_peak

        scale = 1 / total
        for chunk in tl.range(chunks, num_stages=STAGES):
            at = (chunks - 1 - chunk) * BLOCK_N + col
            inside = (row < rows) & (at < cols)
            values = tl.load(x + at, inside, eviction_policy="evict_first").to(tl.float32)
            tl.store(y + at, tl.exp(values - peak) * scale, inside, eviction_policy="evict_first")


def launches(problem: Problem, config: Config, device: Device, **operands: Operand) -> list[Launch]:
    return [_rows.launch(softmax, config, **operands)]


def operands(problem: Problem) -> list[Operand]:
    return [
        Operand.dense("x", problem.shape, problem.dtype),
        Operand.dense("y", problem.shape, problem.dtype, "output"),
    ]


def work(problem: Problem) -> Work:
    rows, cols = problem.shape
    return Work(5 * rows * cols, 2 * rows * cols * problem.item_bytes, "fp32")


KERNEL = Kernel(
    name="softmax",
    axes=_rows.AXES,
    default_shape=_rows.DEFAULT_SHAPE,
    suite=_rows.SUITE,
    knobs=_rows.KNOBS,
    operands=operands,
    reference=reference,
    limit=_rows.copy,
    work=work,
    launches=launches,
    space=_rows.space,
    default=_rows.default,
    footprint=_rows.RowCost(vector_ops=12).footprint,
)
