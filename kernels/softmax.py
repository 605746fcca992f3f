"""Softmax over each row, and its gradient, computed in fp32.

    y = exp(x - max(x)) / sum(exp(x - max(x)))
    dx = y * (dy - sum(y * dy))

Both do a few flops for each element, so they are memory-bound. A row that is too long to hold uses
online softmax (Milakov and Gimelshein, 2018): a running sum is rescaled when the maximum grows.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from tunekit.core.problem import Problem
from tunekit.kernels import rowwise
from tunekit.kernels._pdl import pdl_wait
from tunekit.kernels.rowwise import lagged, matrix, runs, tiles

if TYPE_CHECKING:
    from torch import Tensor

_LOG2_E = tl.constexpr(1.4426950408889634)


def reference(problem: Problem, x: "Tensor") -> dict[str, "Tensor"]:
    return {"y": x.softmax(-1)}


def liger(problem: Problem, x: "Tensor") -> dict[str, "Tensor"]:
    return {"y": rowwise.liger("softmax")._softmax_forward(x)[0]}


@triton.jit
def _exp(logits: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """exp(logits - row_max). exp2 is one instruction, while exp adds three to keep subnormals."""
    # If a row has held only -inf so far, subtracting its maximum would give NaN.
    return tl.exp2((logits - tl.where(row_max == -float("inf"), 0.0, row_max)) * _LOG2_E)


@triton.jit
def _combine(maxes: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """A row's maximum and sum of exponentials, from those of its parts."""
    row_max = tiles.row_max((maxes,))
    return row_max, tiles.row_sum((sums * _exp(maxes, row_max),))


@triton.jit
def _reciprocal(row_sum: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Triton's default division may be two ulps off, which shows only in an fp32 result."""
    return tl.div_rn(1.0, row_sum) if y.dtype.element_ty == tl.float32 else 1 / row_sum


@triton.jit
def _mask(logits: tl.tensor, offs: tl.tensor, tile: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    return tl.where(tiles.col_mask(offs, tile, ALIGN), logits, -float("inf"))


@triton.jit
def _reduce(pieces: tl.tensor) -> tl.tensor:
    row_max = tiles.row_max(pieces)
    return row_max, tiles.row_sum([_exp(logits, row_max) for logits in pieces])


@triton.jit
def _reduce_chunk(
    x: tl.tensor, tile: tl.tensor, chunk: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """`x` is a matrix and its stride."""
    offs = tiles.chunk_offsets(chunk, BLOCK_N)
    return _reduce((_mask(tiles.load(x[0], x[1], offs, tile, 1, ""), offs, tile, 1),))


@triton.jit
def softmax(
    x: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    lag: tl.tensor,
    x_stride: tl.tensor,
    y_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EXTRA_N: tl.constexpr,
    PHASE: tl.constexpr,
    SLOTS: tl.constexpr,
    ALIGN: tl.constexpr,
    VEC: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    row, pad, chunk, chunks = tiles.locate(cols, x_stride, BLOCK_M, BLOCK_N, ALIGN, PHASE)
    tile, col = (lagged.behind(row, lag, rows), pad, rows, cols), tl.arange(0, BLOCK_N)[None, :]
    pdl_wait(USE_PDL)

    if PHASE == "loop":
        # Each thread keeps its own maxima and sums, so the loop needs no barrier.
        maxes = tl.full((BLOCK_M, BLOCK_N // VEC), -float("inf"), tl.float32)
        sums = tl.zeros((BLOCK_M, BLOCK_N // VEC), tl.float32)
        for step in tl.range(chunks, num_stages=STAGES):
            offs = step * BLOCK_N + col
            logits = tiles.load(x, x_stride, offs, tile, ALIGN, "evict_last")
            logits = tiles.by_vector(_mask(logits, offs, tile, ALIGN), VEC)
            new_maxes = tl.maximum(maxes, tl.max(logits, 2))
            sums = sums * _exp(maxes, new_maxes) + tl.sum(_exp(logits, new_maxes[:, :, None]), 2)
            maxes = new_maxes
        row_max, row_sum = _combine(maxes, sums)
        for step in tl.range(chunks, num_stages=STAGES):
            offs = (chunks - 1 - step) * BLOCK_N + col
            exps = _exp(tiles.load(x, x_stride, offs, tile, ALIGN, "evict_first"), row_max)
            probs = exps * _reciprocal(row_sum, y)
            tiles.store(y, y_stride, offs, probs, tile, ALIGN, "evict_first")
    else:
        EVICT: tl.constexpr = "evict_first" if PHASE == "lagged" else ""
        # The maximum and the sum of a chunk with no values.
        EMPTY: tl.constexpr = (-float("inf"), 0.0)
        pieces = tiles.col_offsets(chunk, cols, BLOCK_N, EXTRA_N)
        xs = [_mask(tiles.load(x, x_stride, p, tile, ALIGN, EVICT), p, tile, ALIGN) for p in pieces]
        if PHASE == "combine":
            row_max, row_sum = _combine(*tiles.load_partials(partials, tile, chunks, SLOTS, EMPTY))
        elif PHASE == "lagged":
            found = lagged.exchange(
                _reduce_chunk, (x, x_stride), partials, row, tile, chunk, BLOCK_N, SLOTS, EMPTY
            )
            row_max, row_sum = lagged.scalars(_combine(*found))
        else:
            row_max, row_sum = _reduce(xs)
        if PHASE == "partial":
            tiles.store_partials(partials, (row_max, row_sum), tile, chunk, chunks)
        else:
            for i in tl.static_range(len(pieces)):
                probs = _exp(xs[i], row_max) * _reciprocal(row_sum, y)
                tiles.store(y, y_stride, pieces[i], probs, tile, ALIGN, EVICT)


@triton.jit
def softmax_flat(
    x: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    RUN: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    blocks = tl.cdiv(rows, RUN[1])
    pdl_wait(USE_PDL)
    for block in tl.range(tl.program_id(0), blocks, tl.num_programs(0), num_stages=STAGES):
        values = runs.load(x, block, rows, RUN)
        logits = runs.by_row(values, -float("inf"), RUN)
        row_max = tl.max(logits, 0)
        row_sum = tl.sum(tl.exp2((logits - row_max[None, :]) * _LOG2_E), 0)
        shift, log_sum = runs.spread_pair(row_max, tl.log2(row_sum), RUN)
        runs.store(y, tl.exp2((values - shift) * _LOG2_E - log_sum), block, rows, RUN)


def reference_backward(problem: Problem, dy: "Tensor", y: "Tensor") -> dict[str, "Tensor"]:
    import torch

    return {"dx": torch.ops.aten._softmax_backward_data(dy, y, -1, y.dtype)}


def liger_backward(problem: Problem, dy: "Tensor", y: "Tensor") -> dict[str, "Tensor"]:
    ops, cols = rowwise.liger("softmax"), problem.shape[1]
    # These are the settings that Liger's forward pass would have saved.
    block, warps = ops.calculate_settings(min(cols, ops.MAX_FUSED_SIZE))
    return {"dx": ops._softmax_backward(dy, y, block, warps, cols > block)}


def prepare_backward(dy: "Tensor", y: "Tensor") -> None:
    y.copy_(y.softmax(-1))


@triton.jit
def _load_piece(
    inputs: tl.tensor, offs: tl.tensor, tile: tl.tensor, ALIGN: tl.constexpr, EVICT: tl.constexpr
) -> tl.tensor:
    """(offs, dy, y). `inputs` are the two matrices, each followed by its stride."""
    grad = tiles.load(inputs[0], inputs[1], offs, tile, ALIGN, EVICT)
    return offs, grad, tiles.load(inputs[2], inputs[3], offs, tile, ALIGN, EVICT)


@triton.jit
def _product(piece: tl.tensor, tile: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    return tl.where(tiles.col_mask(piece[0], tile, ALIGN), piece[1] * piece[2], 0.0)


@triton.jit
def _dot_chunk(
    inputs: tl.tensor, tile: tl.tensor, chunk: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tensor:
    offs = tiles.chunk_offsets(chunk, BLOCK_N)
    return (tiles.row_sum((_product(_load_piece(inputs, offs, tile, 1, ""), tile, 1),)),)


@triton.jit
def softmax_backward(
    dy: tl.tensor,
    y: tl.tensor,
    dx: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    lag: tl.tensor,
    dy_stride: tl.tensor,
    y_stride: tl.tensor,
    dx_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EXTRA_N: tl.constexpr,
    PHASE: tl.constexpr,
    SLOTS: tl.constexpr,
    ALIGN: tl.constexpr,
    VEC: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    row, pad, chunk, chunks = tiles.locate(cols, y_stride, BLOCK_M, BLOCK_N, ALIGN, PHASE)
    tile, col = (lagged.behind(row, lag, rows), pad, rows, cols), tl.arange(0, BLOCK_N)[None, :]
    inputs = dy, dy_stride, y, y_stride
    pdl_wait(USE_PDL)

    if PHASE == "loop":
        acc = tl.zeros((BLOCK_M, BLOCK_N // VEC), tl.float32)
        for step in tl.range(chunks, num_stages=STAGES):
            piece = _load_piece(inputs, step * BLOCK_N + col, tile, ALIGN, "evict_last")
            acc += tl.sum(tiles.by_vector(_product(piece, tile, ALIGN), VEC), 2)
        dot = tiles.row_sum((acc,))
        for step in tl.range(chunks, num_stages=STAGES):
            start = (chunks - 1 - step) * BLOCK_N
            offs, grad, probs = _load_piece(inputs, start + col, tile, ALIGN, "evict_first")
            tiles.store(dx, dx_stride, offs, probs * (grad - dot), tile, ALIGN, "evict_first")
    else:
        EVICT: tl.constexpr = "evict_first" if PHASE == "lagged" else ""
        offsets = tiles.col_offsets(chunk, cols, BLOCK_N, EXTRA_N)
        pieces = [_load_piece(inputs, offs, tile, ALIGN, EVICT) for offs in offsets]
        if PHASE == "combine":
            dot = tiles.row_sum(tiles.load_partials(partials, tile, chunks, SLOTS, (0.0,)))
        elif PHASE == "lagged":
            found = lagged.exchange(
                _dot_chunk, inputs, partials, row, tile, chunk, BLOCK_N, SLOTS, (0.0,)
            )
            dot = tl.sum(found[0])
        else:
            dot = tiles.row_sum([_product(piece, tile, ALIGN) for piece in pieces])
        if PHASE == "partial":
            tiles.store_partials(partials, (dot,), tile, chunk, chunks)
        else:
            for i in tl.static_range(len(pieces)):
                offs, grad, probs = pieces[i]
                tiles.store(dx, dx_stride, offs, probs * (grad - dot), tile, ALIGN, EVICT)


KERNELS = (
    rowwise.kernel(
        name="softmax",
        schedule=rowwise.PerRow(
            softmax,
            vector_ops=8,
            lags=True,
            flat=rowwise.Flat(softmax_flat, instructions=21, registers=2, vectors=False),
        ),
        operands=[matrix("x"), matrix("y", "output")],
        flops=5,
        reference=reference,
        limits=rowwise.memory_limit("x", out="y"),
        peers={"liger": liger},
    ),
    rowwise.kernel(
        name="softmax_backward",
        schedule=rowwise.PerRow(
            softmax_backward, vector_ops=6, inputs=2, sums=1, reductions=1, lags=True
        ),
        operands=[matrix("dy"), matrix("y"), matrix("dx", "output")],
        flops=4,
        prepare=prepare_backward,
        reference=reference_backward,
        limits=rowwise.memory_limit("dy", "y", out="dx"),
        peers={"liger": liger_backward},
    ),
)
