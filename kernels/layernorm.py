"""Layer normalization of each row: y = (x - mean) / sqrt(variance + eps) * weight + bias.

It reads x and writes y once, with about eight flops an element, so memory is its limit.
The statistics are in fp32 and are taken around the row's first value: a large common offset
then costs no precision, and a constant row comes out as exactly the bias.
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

EPS = 1e-5


def reference(
    problem: Problem, x: "Tensor", weight: "Tensor", bias: "Tensor"
) -> dict[str, "Tensor"]:
    from torch.nn.functional import layer_norm

    return {"y": layer_norm(x, x.shape[-1:], weight, bias, EPS)}


@triton.jit
def _moments(values: tl.tensor, inside: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Each row's mean, and its sum of squares around that mean. Padding enters neither."""
    mean = tl.sum(tl.where(inside, values, 0.0), 1, keep_dims=True) / count
    centered = tl.where(inside, values - mean, 0.0)
    return mean, tl.sum(centered * centered, 1, keep_dims=True)


@triton.jit
def _affine(
    normal: tl.tensor, weight: tl.tensor, bias: tl.tensor, at: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    normal *= tl.load(weight + at, at < cols).to(tl.float32)
    return normal + tl.load(bias + at, at < cols).to(tl.float32)


@triton.jit
def layernorm(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    x_stride: tl.tensor,
    y_stride: tl.tensor,
    eps: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ONE_PASS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    col = tl.arange(0, BLOCK_N)[None, :]
    x += row * x_stride
    y += row * y_stride
    first = tl.load(x, row < rows).to(tl.float32)

    if ONE_PASS:
        inside = (row < rows) & (col < cols)
        values = tl.load(x + col, inside).to(tl.float32) - first
        mean, squares = _moments(values, inside, cols)
        normal = (values - mean) * tl.rsqrt(squares / cols + eps)
        tl.store(y + col, _affine(normal, weight, bias, col, cols), inside)
    else:
        chunks = tl.cdiv(cols, BLOCK_N)
        mean = tl.zeros((BLOCK_M, 1), tl.float32)
        squares = tl.zeros((BLOCK_M, 1), tl.float32)
        for chunk in tl.range(chunks, num_stages=STAGES):
            seen = chunk * BLOCK_N
            inside = (row < rows) & (seen + col < cols)
            values = tl.load(x + seen + col, inside, eviction_policy="evict_last")
            count = tl.minimum(cols - seen, BLOCK_N)
            chunk_mean, chunk_squares = _moments(values.to(tl.float32) - first, inside, count)
            # Chan's merge of two sets' moments, which subtracts no large numbers.
            gap = chunk_mean - mean
            share = count / (seen + count)
            mean += gap * share
            squares += chunk_squares + gap * gap * (seen * share)

        scale = tl.rsqrt(squares / cols + eps)
        for chunk in tl.range(chunks, num_stages=STAGES):
            at = (chunks - 1 - chunk) * BLOCK_N + col
            inside = (row < rows) & (at < cols)
            values = tl.load(x + at, inside, eviction_policy="evict_first").to(tl.float32)
            result = _affine((values - first - mean) * scale, weight, bias, at, cols)
            tl.store(y + at, result, inside, eviction_policy="evict_first")


def launches(problem: Problem, config: Config, device: Device, **operands: Operand) -> list[Launch]:
    return [_rows.launch(layernorm, config, eps=EPS, **operands)]


def operands(problem: Problem) -> list[Operand]:
    return [
        Operand.dense("x", problem.shape, problem.dtype),
        Operand.dense("weight", problem.shape[1:], problem.dtype),
        Operand.dense("bias", problem.shape[1:], problem.dtype),
        Operand.dense("y", problem.shape, problem.dtype, "output"),
    ]


def work(problem: Problem) -> Work:
    rows, cols = problem.shape
    return Work(8 * rows * cols, 2 * (rows + 1) * cols * problem.item_bytes, "fp32")


KERNEL = Kernel(
    name="layernorm",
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
    footprint=_rows.RowCost(vector_ops=14, shared_vectors=2).footprint,
)
