"""Layer normalization of each row: y = (x - mean) / sqrt(variance + eps) * weight + bias.

It reads x and writes y once, with about eight flops an element, so memory is its limit.
The statistics are in fp32 and are taken around the row's first value: a large common offset
then costs no precision, and a constant row comes out as exactly the bias.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl
from msgspec.structs import replace

from tunekit.core.config import Config
from tunekit.core.device import Device
from tunekit.core.kernel import access_bytes
from tunekit.core.launch import Launch, Operand, Varying
from tunekit.core.problem import ITEM_BYTES, Problem, Work
from tunekit.kernels import _liger, _rows
from tunekit.kernels._overlap import await_inputs
from tunekit.kernels._row_tiles import (
    load,
    load_pairs,
    locate,
    pieces,
    row_sum,
    runs,
    save_pair,
    store,
    within,
)

if TYPE_CHECKING:
    from torch import Tensor

EPS = 1e-5


def reference(
    problem: Problem, x: "Tensor", weight: "Tensor", bias: "Tensor"
) -> dict[str, "Tensor"]:
    from torch.nn.functional import layer_norm

    return {"y": layer_norm(x, x.shape[-1:], weight, bias, EPS)}


@triton.jit
def _moments(held: tl.tensor, count: tl.tensor, tile: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """The mean of each row of some (columns, values), and its sum of squares around that mean."""
    # Padding must enter neither.
    mean = row_sum([tl.where(within(h[0], tile, VECTOR), h[1], 0.0) for h in held]) / count
    centered = [tl.where(within(h[0], tile, VECTOR), h[1] - mean, 0.0) for h in held]
    return mean, row_sum([gap * gap for gap in centered])


@triton.jit
def _affine(
    normal: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    at: tl.tensor,
    tile: tl.tensor,
    VECTOR: tl.constexpr,
    SPREAD: tl.constexpr,
) -> tl.tensor:
    col, inside = at - tile[1], within(at, tile, VECTOR)
    if SPREAD:
        # At the tile's full shape they get its layout, and ptxas drops the repeated loads.
        col = col.broadcast_to(normal.shape)
    if weight is not None:
        normal *= tl.load(weight + col, inside, eviction_policy="evict_last").to(tl.float32)
    if bias is not None:
        normal += tl.load(bias + col, inside, eviction_policy="evict_last").to(tl.float32)
    return normal


@triton.jit
def layernorm(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    stats: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    x_stride: tl.tensor,
    y_stride: tl.tensor,
    eps: tl.tensor,
    stats_rows: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EXTRA_N: tl.constexpr,
    PHASE: tl.constexpr,
    PARTS: tl.constexpr,
    VECTOR: tl.constexpr,
    RUN: tl.constexpr,
    SPREAD: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, lead, chunk, chunks = locate(cols, x_stride, BLOCK_M, BLOCK_N, VECTOR, PHASE)
    tile, col = (row, lead, rows, cols), tl.arange(0, BLOCK_N)[None, :]
    await_inputs(OVERLAP)
    first = tl.load(x + row * x_stride, row < rows).to(tl.float32)

    if PHASE == "loop":
        # Around the first chunk's mean, sums of gaps and of squares cancel little, and each
        # thread can keep its own until the loop ends.
        values = load(x, x_stride, col, tile, VECTOR, "evict_last")
        first += row_sum((tl.where(within(col, tile, VECTOR), values - first, 0.0),)) / BLOCK_N
        gaps = runs(tl.where(within(col, tile, VECTOR), values - first, 0.0), RUN)
        sums, powers = tl.sum(gaps, 2), tl.sum(gaps * gaps, 2)
        for step in tl.range(1, chunks, num_stages=STAGES):
            at = step * BLOCK_N + col
            values = load(x, x_stride, at, tile, VECTOR, "evict_last")
            gaps = runs(tl.where(within(at, tile, VECTOR), values - first, 0.0), RUN)
            sums += tl.sum(gaps, 2)
            powers += tl.sum(gaps * gaps, 2)
        mean = row_sum((sums,)) / cols
        squares = tl.maximum(row_sum((powers,)) - mean * mean * cols, 0.0, tl.PropagateNan.ALL)
        rstd = tl.rsqrt(squares / cols + eps)
        for step in tl.range(chunks, num_stages=STAGES):
            at = (chunks - 1 - step) * BLOCK_N + col
            values = load(x, x_stride, at, tile, VECTOR, "evict_first") - first
            result = _affine((values - mean) * rstd, weight, bias, at, tile, VECTOR, SPREAD)
            store(y, y_stride, at, result, tile, VECTOR, "evict_first")
    else:
        ats = pieces(chunk, cols, BLOCK_N, EXTRA_N)
        held = [(at, load(x, x_stride, at, tile, VECTOR, "") - first) for at in ats]
        if PHASE == "finish":
            means, parts = load_pairs(partials, row, rows, chunks, PARTS, 0.0)
            starts = tl.minimum(tl.arange(0, PARTS)[None, :], chunks) * BLOCK_N
            counts = tl.minimum(tl.maximum(cols - starts, 0), BLOCK_N)
            mean = tl.sum(means * counts, 1, keep_dims=True) / cols
            squares = tl.sum(parts + (means - mean) * (means - mean) * counts, 1, keep_dims=True)
        elif PHASE == "summarize":
            count = tl.minimum(cols - chunk * BLOCK_N, BLOCK_N)
            mean, squares = _moments(held, count, tile, VECTOR)
            save_pair(partials, mean, squares, row, chunk, rows, chunks)
        else:
            mean, squares = _moments(held, cols, tile, VECTOR)
        rstd = tl.rsqrt(squares / cols + eps)
        for i in tl.static_range(0 if PHASE == "summarize" else len(held)):
            at, values = held[i]
            result = _affine((values - mean) * rstd, weight, bias, at, tile, VECTOR, SPREAD)
            store(y, y_stride, at, result, tile, VECTOR, "")

    # Inference asks for no rows of these, and so shares its binary with training.
    if PHASE != "summarize":  # noqa: SIM102 (the first is decided when compiling)
        if (stats_rows > 0) & (chunk == 0):
            tl.store(stats + row, first + mean, row < rows)
            tl.store(stats + rows + row, rstd, row < rows)


def launches(
    problem: Problem,
    config: Config,
    device: Device,
    x: Operand,
    y: Operand,
    weight: Operand | None = None,
    bias: Operand | None = None,
    stats: Operand | None = None,
    eps: float = EPS,
) -> list[Launch]:
    """`stats`, if given, receives every row's mean and then every row's 1 / deviation."""
    # Weights laid out among the threads otherwise than x would send the tile through shared
    # memory. So they claim no more alignment than x has, and are spread if they are too few.
    width = access_bytes(ITEM_BYTES[x.dtype], x.shape[1], x.strides[0])
    weight, bias = (
        replace(v, align_bytes=min(v.align_bytes, width)) if v else None for v in (weight, bias)
    )
    narrowest = config.count("EXTRA_N") or config.count("BLOCK_N")
    threads = config.count("num_warps") * device.arch.lanes
    return _rows.launches(
        layernorm,
        config,
        device,
        {"x": x, "y": y},
        weight=weight,
        bias=bias,
        # Never written, so any pointer will do.
        stats=stats or Operand.dense(y.name, (1,), "float32", "output"),
        stats_rows=Varying(x.shape[0] if stats else 0),
        eps=eps,
        SPREAD=narrowest * ITEM_BYTES[x.dtype] < threads * width,
    )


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


KERNEL = _rows.kernel(
    _rows.RowCost(vector_ops=14, shared_vectors=2),
    name="layernorm",
    operands=operands,
    reference=reference,
    limits={"copy": _rows.copy},
    peers={"liger": _liger.layernorm},
    work=work,
    launches=launches,
)
