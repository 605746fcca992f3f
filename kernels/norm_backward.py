"""The gradients of layer normalization, computed in fp32. They are memory-bound.

With xhat = (x - mean) * rstd and wdy = weight * dy:

    dx = rstd * (wdy - mean(wdy) - xhat * mean(wdy * xhat))    along each row
    dweight = sum(dy * xhat),  dbias = sum(dy)                 down each column
"""

from functools import partial
from typing import TYPE_CHECKING

import triton
import triton.language as tl

from tunekit.core.launch import Operand
from tunekit.core.problem import Problem
from tunekit.kernels import rowwise
from tunekit.kernels._pdl import pdl_wait
from tunekit.kernels.norm import EPS, Outputs
from tunekit.kernels.rowwise import lagged, matrix, persistent, runs, tiles, vector

if TYPE_CHECKING:
    from torch import Tensor


def reference_backward(
    problem: Problem, dy: "Tensor", x: "Tensor", weight: "Tensor", stats: "Tensor"
) -> Outputs:
    import torch

    # On the CPU, torch needs the statistics in the input's dtype.
    mean, rstd = (stats if x.is_cuda else stats.to(x.dtype))[..., None]
    backward = torch.ops.aten.native_layer_norm_backward
    # torch reads only the shape and dtype of the bias, so the weight stands in for it.
    dx, dweight, dbias = backward(dy, x, x.shape[-1:], mean, rstd, weight, weight, [True] * 3)
    return {"dx": dx, "dweight": dweight, "dbias": dbias}


def liger_backward(
    problem: Problem, dy: "Tensor", x: "Tensor", weight: "Tensor", stats: "Tensor"
) -> Outputs:
    grads = rowwise.liger("layer_norm").layer_norm_backward(dy, x, weight, weight, *stats)
    return dict(zip(("dx", "dweight", "dbias"), grads, strict=True))


def prepare_backward(dy: "Tensor", x: "Tensor", weight: "Tensor", stats: "Tensor") -> None:
    wide = x.float()
    stats[0], stats[1] = wide.mean(-1), (wide.var(-1, correction=0) + EPS).rsqrt()


@triton.jit
def _init(offs: tl.tensor, weight: tl.tensor, cols: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """The state that a program carries for one piece: (offs, weight, dweight, dbias)."""
    if weight is None:
        w = tl.full(offs.shape, 1.0, tl.float32)
    else:
        w = tl.load(weight + offs, offs < cols, 0.0).to(tl.float32)
    zeros = tl.zeros((BLOCK_M, offs.shape[1]), tl.float32)
    return offs, w, zeros, zeros


@triton.jit
def _load(inputs: tl.tensor, offs: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """dy and x, from `inputs` that start with each matrix and its stride."""
    grad = persistent.load(inputs[0], inputs[1], offs, tile)
    return grad, persistent.load(inputs[2], inputs[3], offs, tile)


@triton.jit
def _load_stats(stats: tl.tensor, tile: tl.tensor) -> tl.tensor:
    row, _, rows, _ = tile
    return tl.load(stats + row, row < rows, 0.0), tl.load(stats + rows + row, row < rows, 0.0)


@triton.jit
def _accumulate(state: tl.tensor, loaded: tl.tensor, mean: tl.tensor, rstd: tl.tensor) -> tl.tensor:
    """For one piece of some rows: wdy, xhat, and the state with these rows added."""
    offs, w, dweight, dbias = state
    grad, xhat = loaded[0].to(tl.float32), (loaded[1] - mean) * rstd
    return grad * w, xhat, (offs, w, dweight + grad * xhat, dbias + grad)


@triton.jit
def _reduce(pieces: tl.tensor) -> tl.tensor:
    """c1 = sum(wdy) and c2 = sum(wdy * xhat), reduced as one tensor to share barriers."""
    return tiles.row_sum([tl.join(p[0], p[0] * p[1]) for p in pieces]).split()


@triton.jit
def _reduce_chunk(
    inputs: tl.tensor, tile: tl.tensor, chunk: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """`inputs` end with the weight and the statistics."""
    offs = tiles.chunk_offsets(chunk, BLOCK_N)
    loaded, stats = _load(inputs, offs, tile), _load_stats(inputs[5], tile)
    return _reduce((_accumulate(_init(offs, inputs[4], tile[3], 1), loaded, *stats),))


@triton.jit
def layernorm_backward(
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    stats: tl.tensor,
    dx: tl.tensor,
    partials: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    lag: tl.tensor,
    dy_stride: tl.tensor,
    x_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EXTRA_N: tl.constexpr,
    PHASE: tl.constexpr,
    SLOTS: tl.constexpr,
    PREFETCH: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    chunks = 1 if PHASE == "single" else tl.cdiv(cols, BLOCK_N)
    group, chunk = tl.program_id(0) // chunks, tl.program_id(0) % chunks
    pdl_wait(USE_PDL)
    offsets = tiles.col_offsets(chunk, cols, BLOCK_N, EXTRA_N)
    states = [_init(offs, weight, cols, BLOCK_M) for offs in offsets]

    groups, inputs = tl.num_programs(0) // chunks, (dy, dy_stride, x, x_stride, weight, stats)
    for step in tl.range(group, persistent.steps(rows, lag, BLOCK_M), groups, num_stages=STAGES):
        ahead = persistent.row_indices(step, rows, BLOCK_M, PHASE)
        row = lagged.behind(ahead, lag, rows)
        tile, mask = (row, 0, rows, cols), row < rows
        if PREFETCH:
            lagged.prefetch(dy, dy_stride, ahead + groups, tile, chunk, BLOCK_N)
            lagged.prefetch(x, x_stride, ahead + groups, tile, chunk, BLOCK_N)
        mean, rstd = _load_stats(stats, tile)
        loaded = [(s, _load(inputs, s[0], tile)) for s in states]
        if PHASE == "lagged":
            found = lagged.exchange(
                _reduce_chunk, inputs, partials, ahead, tile, chunk, BLOCK_N, SLOTS, (0.0, 0.0)
            )
        pieces = [_accumulate(each[0], each[1], mean, rstd) for each in loaded]
        states = [p[2] for p in pieces]

        if PHASE == "combine":
            c1, c2 = persistent.total(
                tiles.load_partials(partials, tile, chunks, SLOTS, (0.0, 0.0))
            )
        elif PHASE == "lagged":
            c1, c2 = lagged.scalars(persistent.total(found))
        else:
            c1, c2 = _reduce(pieces)
        if PHASE == "partial":
            tiles.store_partials(partials, (c1, c2), tile, chunk, chunks)
        else:
            for i in tl.static_range(len(pieces)):
                result = (pieces[i][0] - c1 / cols - pieces[i][1] * (c2 / cols)) * rstd
                tl.store(dx + row * cols + states[i][0], result, mask & (states[i][0] < cols))

    if sums is not None:
        sums += 2 * group.to(tl.int64) * cols
        for piece in tl.static_range(len(states)):
            col, _, dweight, dbias = states[piece]
            tl.store(sums + col, tl.sum(dweight, 0, keep_dims=True), col < cols)
            tl.store(sums + cols + col, tl.sum(dbias, 0, keep_dims=True), col < cols)


@triton.jit
def layernorm_backward_flat(
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    stats: tl.tensor,
    dx: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    RUN: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    blocks = tl.cdiv(rows, RUN[1])
    pdl_wait(USE_PDL)
    w = runs.load_vector(weight, 1.0, RUN)
    zeros = tl.zeros((RUN[0] // 8, 8), tl.float32)
    dweight, dbias = zeros, zeros
    for block in tl.range(tl.program_id(0), blocks, tl.num_programs(0), num_stages=STAGES):
        grad, values = (
            runs.load(dy, block, rows, RUN).to(tl.float32),
            runs.load(x, block, rows, RUN),
        )
        row, mask = runs.row_indices(block, rows, RUN)
        mean, rstd = tl.load(stats + row, mask, 0.0), tl.load(stats + rows + row, mask, 0.0)
        wdy, diffs = runs.by_row(grad * w, 0.0, RUN), runs.by_row(values, 0.0, RUN) - mean[None, :]
        c1, c2 = [tl.sum(terms, 0) * (1 / RUN[2]) for terms in (wdy, wdy * diffs)]
        means, rstds = runs.spread_pair(mean, rstd, RUN)
        c1s, c2s = runs.spread_pair(c1 * rstd, c2 * rstd * rstd, RUN)
        xhat = (values - means) * rstds
        runs.store(dx, grad * w * rstds - c1s - xhat * c2s, block, rows, RUN)
        dweight, dbias = dweight + grad * xhat, dbias + grad

    if sums is not None:
        runs.store_column_sums(sums + 2 * tl.program_id(0) * RUN[2], dweight, RUN)
        runs.store_column_sums(sums + (2 * tl.program_id(0) + 1) * RUN[2], dbias, RUN)


_BACKWARD = rowwise.Persistent(
    layernorm_backward,
    vector_ops=13,
    num_grads=2,
    flat=rowwise.Flat(layernorm_backward_flat, instructions=40, registers=7),
    lags=True,
)

KERNELS = (
    rowwise.kernel(
        name="layernorm_backward",
        schedule=_BACKWARD,
        operands=[
            matrix("dy"),
            matrix("x"),
            vector("weight"),
            lambda problem: Operand.dense("stats", (2, problem.shape[0]), "float32"),
            matrix("dx", "output"),
            vector("dweight", "output"),
            vector("dbias", "output"),
        ],
        flops=13,
        launches=partial(_BACKWARD.launches, weight=None),
        prepare=prepare_backward,
        reference=reference_backward,
        limits=rowwise.memory_limit("dy", "x", out="dx"),
        peers={"liger": liger_backward},
        suite=tuple(dict.fromkeys(rowwise.SUITE + rowwise.suite(*rowwise.HIDDEN_SHAPES))),
    ),
)
