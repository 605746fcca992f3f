"""RMSNorm of each row, alone or after a residual add, and its gradients, computed in fp32.

With h = x + residual (or x), rstd = 1 / sqrt(mean(h^2) + eps), and wdy = (offset + weight) * dy:

    y = h * rstd * (offset + weight)
    dx = dh + rstd * (wdy - h * rstd^2 * mean(wdy * h))    along each row
    dweight = sum(dy * h * rstd)                           down each column

The forward kernel is layernorm's. The backward one computes rstd again, in the reduction that it
needs anyway, so the forward pass saves no statistics.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

import triton
import triton.language as tl

from tunekit.core.config import Config
from tunekit.core.device import Device
from tunekit.core.launch import Fixed, Launch, Operand
from tunekit.core.problem import Problem
from tunekit.kernels import norm, rowwise
from tunekit.kernels._pdl import pdl_wait
from tunekit.kernels.norm import EPS, Outputs
from tunekit.kernels.rowwise import geometry, lagged, matrix, persistent, runs, tiles, vector

if TYPE_CHECKING:
    from torch import Tensor


def reference(
    problem: Problem, x: "Tensor", weight: "Tensor", residual: "Tensor | None" = None
) -> Outputs:
    from torch.nn.functional import rms_norm

    h = x if residual is None else x + residual
    y = rms_norm(h, h.shape[-1:], weight, EPS)
    return {"y": y} if residual is None else {"y": y, "h": h}


def liger(
    problem: Problem, x: "Tensor", weight: "Tensor", residual: "Tensor | None" = None
) -> Outputs:
    # Its "gemma" mode is the one that stays in fp32 to the end.
    if residual is None:
        return {
            "y": rowwise.liger("rms_norm").rms_norm_forward(x, weight, EPS, 0.0, "gemma", None)[0]
        }
    forward = rowwise.liger("fused_add_rms_norm").fused_add_rms_norm_forward
    return dict(zip("yh", forward(x, residual, weight, EPS, 0.0, "gemma"), strict=False))


def reference_backward(
    problem: Problem,
    dy: "Tensor",
    h: "Tensor",
    weight: "Tensor",
    rstd: "Tensor",
    dh: "Tensor | None" = None,
) -> Outputs:
    import torch

    if h.is_cuda:
        rstd = rstd.to(torch.promote_types(h.dtype, torch.float32))
        backward = torch.ops.aten._fused_rms_norm_backward
        dx, dweight = backward(dy, h, h.shape[-1:], rstd, weight, [True, True])
    else:
        # torch has no such kernel for the CPU.
        _, pullback = torch.func.vjp(lambda *args: reference(problem, *args)["y"], h, weight)[:2]
        dx, dweight = pullback(dy)
    return {"dx": dx if dh is None else dx + dh, "dweight": dweight}


def liger_backward(
    problem: Problem,
    dy: "Tensor",
    h: "Tensor",
    weight: "Tensor",
    rstd: "Tensor",
    dh: "Tensor | None" = None,
) -> Outputs:
    ops = rowwise.liger("rms_norm" if dh is None else "fused_add_rms_norm")
    # These are the settings that Liger's forward pass would have saved.
    saved = h, weight, rstd, 0.0, ops._str_to_casting_mode["gemma"]
    block, warps = ops.calculate_settings(problem.shape[1])
    if dh is None:
        grads = ops.rms_norm_backward(dy, *saved, block, warps, False, None)
    else:
        grads = ops.fused_add_rms_norm_backward(dy, dh, *saved, block, warps, 2, False)
    return {"dx": grads[0], "dweight": grads[-1]}


def prepare_backward(h: "Tensor", rstd: "Tensor", **others: "Tensor") -> None:
    rstd.copy_((h.float().square().mean(-1, keepdim=True) + EPS).rsqrt())


def _rstd(problem: Problem) -> Operand:
    """Only torch and Liger read it, so that they too are timed on their backward pass alone."""
    return Operand.dense("rstd", (problem.shape[0], 1), "float32")


@triton.jit
def _init(
    offs: tl.tensor, weight: tl.tensor, cols: tl.tensor, BLOCK_M: tl.constexpr, OFFSET: tl.constexpr
) -> tl.tensor:
    """The state that a program carries for one piece: (offs, weight, dweight)."""
    if weight is None:
        w = tl.full(offs.shape, 1.0, tl.float32)
    else:
        w = tl.load(weight + offs, offs < cols, 0.0).to(tl.float32)
        if OFFSET != 0:
            w += OFFSET
    return offs, w, tl.zeros((BLOCK_M, offs.shape[1]), tl.float32)


@triton.jit
def _load(inputs: tl.tensor, state: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """A piece: (state, dy, h). `inputs` start with each matrix and its stride."""
    grad = persistent.load(inputs[0], inputs[1], state[0], tile)
    return state, grad, persistent.load(inputs[2], inputs[3], state[0], tile)


@triton.jit
def _widen(pieces: tl.tensor) -> tl.tensor:
    return [(p[0], p[1].to(tl.float32), p[2].to(tl.float32)) for p in pieces]


@triton.jit
def _reduce(pieces: tl.tensor) -> tl.tensor:
    """sum(h^2) and sum(wdy * h), reduced as one tensor to share barriers."""
    return tiles.row_sum([tl.join(p[2] * p[2], p[1] * p[0][1] * p[2]) for p in pieces]).split()


@triton.jit
def _reduce_chunk(
    inputs: tl.tensor, tile: tl.tensor, chunk: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """`inputs` end with the weight and OFFSET."""
    state = _init(tiles.chunk_offsets(chunk, BLOCK_N), inputs[4], tile[3], 1, inputs[5])
    return _reduce(_widen((_load(inputs, state, tile),)))


@triton.jit
def rms_norm_backward(
    dy: tl.tensor,
    dh: tl.tensor,
    h: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    partials: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    lag: tl.tensor,
    dy_stride: tl.tensor,
    dh_stride: tl.tensor,
    h_stride: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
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
    states = [_init(offs, weight, cols, BLOCK_M, OFFSET) for offs in offsets]

    groups = tl.num_programs(0) // chunks
    for step in tl.range(group, persistent.steps(rows, lag, BLOCK_M), groups, num_stages=STAGES):
        ahead = persistent.row_indices(step, rows, BLOCK_M, PHASE)
        row = lagged.behind(ahead, lag, rows)
        tile = (row, 0, rows, cols)
        if PREFETCH:
            lagged.prefetch(dy, dy_stride, ahead + groups, tile, chunk, BLOCK_N)
            lagged.prefetch(h, h_stride, ahead + groups, tile, chunk, BLOCK_N)
            if dh is not None:
                lagged.prefetch(dh, dh_stride, row + groups, tile, chunk, BLOCK_N)
        pieces = [_load((dy, dy_stride, h, h_stride), state, tile) for state in states]
        if dh is not None and PHASE != "partial":
            skips = [persistent.load(dh, dh_stride, offs, tile) for offs in offsets]
        if PHASE == "lagged":
            found = lagged.exchange(
                _reduce_chunk,
                (dy, dy_stride, h, h_stride, weight, OFFSET),
                partials,
                ahead,
                tile,
                chunk,
                BLOCK_N,
                SLOTS,
                (0.0, 0.0),
            )
        pieces = _widen(pieces)

        if PHASE == "combine":
            square, dot = persistent.total(
                tiles.load_partials(partials, tile, chunks, SLOTS, (0.0, 0.0))
            )
        elif PHASE == "lagged":
            square, dot = lagged.scalars(persistent.total(found))
        else:
            square, dot = _reduce(pieces)
        if PHASE == "partial":
            tiles.store_partials(partials, (square, dot), tile, chunk, chunks)
        else:
            # With an eps of zero, a row of padding would put NaN in the column sums.
            rstd = tl.where(row < rows, tl.rsqrt(square / cols + eps), 0.0)
            slope = dot * rstd / cols
            for i in tl.static_range(len(pieces)):
                state, grad, values = pieces[i]
                result = (grad * state[1] - values * rstd * slope) * rstd
                if dh is not None:
                    result += skips[i]
                tiles.store(dx, cols, state[0], result, tile, 1, "")
            states = [(p[0][0], p[0][1], p[0][2] + p[1] * (p[2] * rstd)) for p in pieces]

    if sums is not None:
        for piece in tl.static_range(len(states)):
            col, _, dweight = states[piece]
            tl.store(sums + group.to(tl.int64) * cols + col, tiles.column_sum(dweight), col < cols)


@triton.jit
def rms_norm_backward_flat(
    dy: tl.tensor,
    dh: tl.tensor,
    h: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    RUN: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    blocks = tl.cdiv(rows, RUN[1])
    pdl_wait(USE_PDL)
    w = runs.load_vector(weight, 1.0, RUN)
    if weight is not None and OFFSET != 0:
        w = w.to(tl.float32) + OFFSET
    dweight = tl.zeros((RUN[0] // 8, 8), tl.float32)
    for block in tl.range(tl.program_id(0), blocks, tl.num_programs(0), num_stages=STAGES):
        grad, values = (
            runs.load(dy, block, rows, RUN).to(tl.float32),
            runs.load(h, block, rows, RUN),
        )
        skip = 0.0 if dh is None else runs.load(dh, block, rows, RUN)
        wdy, hs = runs.by_row(grad * w, 0.0, RUN), runs.by_row(values, 0.0, RUN)
        square, dot = [tl.sum(terms * hs, 0) * (1 / RUN[2]) for terms in (hs, wdy)]
        rstd = tl.where(runs.row_indices(block, rows, RUN)[1], tl.rsqrt(square + eps), 0.0)
        rstds, slopes = runs.spread_pair(rstd, dot * rstd, RUN)
        xhat = values * rstds
        runs.store(dx, (grad * w - xhat * slopes) * rstds + skip, block, rows, RUN)
        dweight += grad * xhat

    if sums is not None:
        runs.store_column_sums(sums + tl.program_id(0) * RUN[2], dweight, RUN)


def _launches_backward(
    schedule: rowwise.Persistent,
    problem: Problem,
    config: Config,
    device: Device,
    offset: float = 0.0,
    **given: Any,
) -> list[Launch]:
    defaults = {"eps": EPS, "weight": None, "dh": None, "dh_stride": None}
    if (cols := problem.shape[1]) % geometry.tile_width(config) == 0:
        given["cols"] = Fixed(cols)
    return schedule.launches(problem, config, device, **defaults | given, OFFSET=offset)


_forward = partial(rowwise.PerRow, norm.norm, sums=1, reductions=1, shared_vectors=1, lags=True)
_backward = partial(rowwise.Persistent, rms_norm_backward, num_grads=1, dot_sums=True, lags=True)
_FORWARD = _forward(vector_ops=6, flat=rowwise.Flat(norm.norm_flat, instructions=20, registers=3.2))
_ADD = _forward(
    vector_ops=10,
    inputs=2,
    outputs=2,
    flat=rowwise.Flat(norm.norm_flat, instructions=24, registers=3.5),
)
_BACKWARD = _backward(
    vector_ops=11, flat=rowwise.Flat(rms_norm_backward_flat, instructions=30, registers=6)
)
_ADD_BACKWARD = _backward(
    vector_ops=13,
    inputs=3,
    flat=rowwise.Flat(rms_norm_backward_flat, instructions=33, registers=6.5),
)
# 8192 tokens of Llama 3.2 1B and of Qwen3 0.6B, which also normalizes each head of q and of k.
_HIDDEN = rowwise.suite((8192, 2048), (8192, 1024))
_HEADS = rowwise.suite((131072, 128), (65536, 128))
_OTHERS = rowwise.suite(*rowwise.ODD_SHAPES, *rowwise.LONG_SHAPES)
_SAVED = [matrix("h"), vector("weight"), _rstd]
_GRADS = [matrix("dx", "output"), vector("dweight", "output")]

KERNELS = (
    rowwise.kernel(
        name="rms_norm",
        schedule=_FORWARD,
        operands=[matrix("x"), vector("weight"), matrix("y", "output")],
        flops=4,
        launches=partial(norm.launches, _FORWARD, rms=True),
        reference=reference,
        limits=rowwise.memory_limit("x", out="y"),
        peers={"liger": liger},
        suite=_HIDDEN + _HEADS + _OTHERS,
        bucket=rowwise.coarse_bucket,
    ),
    rowwise.kernel(
        name="add_rms_norm",
        schedule=_ADD,
        operands=[
            matrix("x"),
            matrix("residual"),
            vector("weight"),
            matrix("y", "output"),
            matrix("h", "output"),
        ],
        flops=5,
        launches=partial(norm.launches, _ADD, rms=True),
        reference=reference,
        limits=rowwise.memory_limit("x", "residual", out=("y", "h")),
        peers={"liger": liger},
        suite=_HIDDEN,
        bucket=rowwise.coarse_bucket,
    ),
    rowwise.kernel(
        name="rms_norm_backward",
        schedule=_BACKWARD,
        operands=[matrix("dy"), *_SAVED, *_GRADS],
        flops=11,
        launches=partial(_launches_backward, _BACKWARD),
        prepare=prepare_backward,
        reference=reference_backward,
        limits=rowwise.memory_limit("dy", "h", out="dx"),
        peers={"liger": liger_backward},
        suite=_HIDDEN + _HEADS + _OTHERS + rowwise.suite(*rowwise.HIDDEN_SHAPES),
        bucket=rowwise.coarse_bucket,
    ),
    rowwise.kernel(
        name="add_rms_norm_backward",
        schedule=_ADD_BACKWARD,
        operands=[matrix("dy"), matrix("dh"), *_SAVED, *_GRADS],
        flops=12,
        launches=partial(_launches_backward, _ADD_BACKWARD),
        prepare=prepare_backward,
        reference=reference_backward,
        limits=rowwise.memory_limit("dy", "dh", "h", out="dx"),
        peers={"liger": liger_backward},
        suite=_HIDDEN,
        bucket=rowwise.coarse_bucket,
    ),
)
