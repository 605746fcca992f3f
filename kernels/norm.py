"""Layer normalization of each row, computed in fp32. It is memory-bound.

    y = (x - mean) * rstd * weight + bias,  rstd = 1 / sqrt(variance + eps)

The statistics use the shifted-data algorithm: they are those of x - shift, where the shift is a
first estimate of the mean. So a large offset costs no precision, and a constant row gives the bias.

It serves RMSNorm too, where the shift and the mean are zero: see rms_norm.py.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

import triton
import triton.language as tl
from msgspec.structs import replace

from tunekit.core.config import Config
from tunekit.core.device import Device
from tunekit.core.kernel import access_bytes
from tunekit.core.launch import Launch, Operand, Varying
from tunekit.core.problem import ITEM_BYTES, Problem
from tunekit.kernels import rowwise
from tunekit.kernels._pdl import pdl_wait
from tunekit.kernels.rowwise import geometry, lagged, matrix, runs, tiles, vector

if TYPE_CHECKING:
    from torch import Tensor

EPS = 1e-5
Outputs = dict[str, "Tensor"]


def reference(problem: Problem, x: "Tensor", weight: "Tensor", bias: "Tensor") -> Outputs:
    from torch.nn.functional import layer_norm

    return {"y": layer_norm(x, x.shape[-1:], weight, bias, EPS)}


def liger(problem: Problem, x: "Tensor", weight: "Tensor", bias: "Tensor") -> Outputs:
    return {"y": rowwise.liger("layer_norm").layer_norm_forward(x, weight, bias, EPS)[0]}


@triton.jit
def _shifted(
    offs: tl.tensor, values: tl.tensor, shift: tl.tensor, tile: tl.tensor, ALIGN: tl.constexpr
) -> tl.tensor:
    """`values - shift`, and zero outside the row so that padding enters no sum."""
    return tl.where(tiles.col_mask(offs, tile, ALIGN), values - shift, 0.0)


@triton.jit
def _mean(pieces: tl.tensor, count: tl.tensor, RMS: tl.constexpr) -> tl.tensor:
    return tl.zeros((pieces[0].shape[0], 1), tl.float32) if RMS else tiles.row_sum(pieces) / count


@triton.jit
def _moments(
    values: tl.tensor, squares: tl.tensor, count: tl.tensor, RMS: tl.constexpr
) -> tl.tensor:
    """A row's mean and M2 (the sum of squared deviations), from pieces of values and squares."""
    mean = _mean(values, count, RMS)
    return mean, tl.maximum(tiles.row_sum(squares) - mean * mean * count, 0.0, tl.PropagateNan.ALL)


@triton.jit
def _load(
    x: tl.tensor,
    residual: tl.tensor,
    h: tl.tensor,
    strides: tl.tensor,
    offs: tl.tensor,
    tile: tl.tensor,
    ALIGN: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tensor:
    """x, or x + residual rounded as h holds it."""
    values = tiles.load(x, strides[0], offs, tile, ALIGN, EVICT)
    if residual is not None:
        values += tiles.load(residual, strides[1], offs, tile, ALIGN, EVICT)
        values = values.to(h.dtype.element_ty).to(tl.float32)
    return values


@triton.jit
def _reduce(
    pieces: tl.tensor, count: tl.tensor, tile: tl.tensor, ALIGN: tl.constexpr, RMS: tl.constexpr
) -> tl.tensor:
    """The shift, mean and M2 of `count` values, in pieces of (offs, values)."""
    shift = _mean([_shifted(p[0], p[1], 0.0, tile, ALIGN) for p in pieces], count, RMS)
    diffs = [_shifted(p[0], p[1], shift, tile, ALIGN) for p in pieces]
    mean, m2 = _moments(diffs, [diff * diff for diff in diffs], count, RMS)
    return shift, mean, m2


@triton.jit
def _reduce_chunk(
    inputs: tl.tensor, tile: tl.tensor, chunk: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """`inputs` are (x, residual, h, strides, RMS)."""
    offs, count = (
        tiles.chunk_offsets(chunk, BLOCK_N),
        tl.minimum(tile[3] - chunk * BLOCK_N, BLOCK_N),
    )
    values = _load(inputs[0], inputs[1], inputs[2], inputs[3], offs, tile, 1, "")
    return _reduce(((offs, values),), count, tile, 1, inputs[4])


@triton.jit
def _merge(
    found: tl.tensor, cols: tl.tensor, BLOCK_N: tl.constexpr, RMS: tl.constexpr
) -> tl.tensor:
    """A row's shift, mean and M2 from its chunks', as in Chan's parallel algorithm."""
    shifts, means, m2s = found
    starts = tl.minimum(tl.arange(0, shifts.shape[1])[None, :], tl.cdiv(cols, BLOCK_N)) * BLOCK_N
    counts = tl.minimum(tl.maximum(cols - starts, 0), BLOCK_N)
    shift = _mean((shifts * counts,), cols, RMS)
    means += shifts - shift
    mean, m2 = _moments((means * counts,), (m2s + means * means * counts,), cols, RMS)
    return shift, mean, m2


@triton.jit
def _load_affine(
    weight: tl.tensor,
    bias: tl.tensor,
    offs: tl.tensor,
    tile: tl.tensor,
    ALIGN: tl.constexpr,
    BROADCAST: tl.constexpr,
) -> tl.tensor:
    col, mask = offs - tile[1], tiles.col_mask(offs, tile, ALIGN)
    if BROADCAST:
        # Loaded at the tile's full shape they get its layout, and ptxas drops the repeated loads.
        col = col.broadcast_to(tile[0].shape[0], offs.shape[1])
    w = 1.0 if weight is None else tl.load(weight + col, mask, eviction_policy="evict_last")
    b = 0.0 if bias is None else tl.load(bias + col, mask, eviction_policy="evict_last")
    return w, b


@triton.jit
def _affine(
    xhat: tl.tensor, wb: tl.tensor, like: tl.tensor, OFFSET: tl.constexpr, CAST_FIRST: tl.constexpr
) -> tl.tensor:
    w, b = wb
    if CAST_FIRST:
        xhat = xhat.to(like.dtype.element_ty).to(tl.float32)
    if OFFSET != 0:
        w = w.to(tl.float32) + OFFSET
    return xhat * w + b


@triton.jit
def norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    h: tl.tensor,
    stats: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    lag: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    y_stride: tl.tensor,
    eps: tl.tensor,
    stats_rows: tl.tensor,
    RMS: tl.constexpr,
    OFFSET: tl.constexpr,
    CAST_FIRST: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EXTRA_N: tl.constexpr,
    PHASE: tl.constexpr,
    SLOTS: tl.constexpr,
    ALIGN: tl.constexpr,
    VEC: tl.constexpr,
    BROADCAST: tl.constexpr,
    KEEP_FIRST: tl.constexpr,
    PRELOAD: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    ahead, pad, chunk, chunks = tiles.locate(cols, x_stride, BLOCK_M, BLOCK_N, ALIGN, PHASE)
    row = lagged.behind(ahead, lag, rows)
    tile, col = (row, pad, rows, cols), tl.arange(0, BLOCK_N)[None, :]
    strides = (x_stride, x_stride if residual is None else residual_stride)
    like = x if residual is None else h
    pdl_wait(USE_PDL)

    if PHASE == "loop":
        # The shift is the first chunk's mean. Each thread keeps its own sums until the loop ends.
        first = _load(x, residual, h, strides, col, tile, ALIGN, "evict_last")
        shift = _mean((_shifted(col, first, 0.0, tile, ALIGN),), BLOCK_N - pad, RMS)
        diff = tiles.by_vector(_shifted(col, first, shift, tile, ALIGN), VEC)
        sums, squares = tl.sum(diff, 2), tl.sum(diff * diff, 2)
        for step in tl.range(1, chunks, num_stages=STAGES):
            offs = step * BLOCK_N + col
            values = _load(x, residual, h, strides, offs, tile, ALIGN, "evict_last")
            diff = tiles.by_vector(_shifted(offs, values, shift, tile, ALIGN), VEC)
            sums += tl.sum(diff, 2)
            squares += tl.sum(diff * diff, 2)
        mean, m2 = _moments((sums,), (squares,), cols, RMS)
        rstd = tl.rsqrt(m2 / cols + eps)
        if KEEP_FIRST:
            # L2 would evict the first chunk soonest, so it has been kept in registers.
            wb = _load_affine(weight, bias, col, tile, ALIGN, BROADCAST)
            result = _affine((first - shift - mean) * rstd, wb, like, OFFSET, CAST_FIRST)
            tiles.store(y, y_stride, col, result, tile, ALIGN, "evict_first")
            if residual is not None:
                tiles.store(h, y_stride, col, first, tile, ALIGN, "evict_first")
        for step in tl.range(chunks - KEEP_FIRST, num_stages=STAGES):
            offs = (chunks - 1 - step) * BLOCK_N + col
            values = _load(x, residual, h, strides, offs, tile, ALIGN, "evict_first") - shift
            wb = _load_affine(weight, bias, offs, tile, ALIGN, BROADCAST)
            result = _affine((values - mean) * rstd, wb, like, OFFSET, CAST_FIRST)
            tiles.store(y, y_stride, offs, result, tile, ALIGN, "evict_first")
            if residual is not None:
                tiles.store(h, y_stride, offs, values, tile, ALIGN, "evict_first")
    else:
        EVICT: tl.constexpr = "evict_first" if PHASE == "lagged" else ""
        offsets = tiles.col_offsets(chunk, cols, BLOCK_N, EXTRA_N)
        pieces = [(o, _load(x, residual, h, strides, o, tile, ALIGN, EVICT)) for o in offsets]
        if PRELOAD and PHASE != "partial":
            wbs = [_load_affine(weight, bias, offs, tile, ALIGN, BROADCAST) for offs in offsets]
        if PHASE == "combine":
            found = tiles.load_partials(partials, tile, chunks, SLOTS, (0.0, 0.0, 0.0))
            shift, mean, m2 = _merge(found, cols, BLOCK_N, RMS)
        elif PHASE == "lagged":
            found = lagged.exchange(
                _reduce_chunk,
                (x, residual, h, strides, RMS),
                partials,
                ahead,
                tile,
                chunk,
                BLOCK_N,
                SLOTS,
                (0.0, 0.0, 0.0),
            )
            shift, mean, m2 = lagged.scalars(_merge(found, cols, BLOCK_N, RMS))
        else:
            count = tl.minimum(cols - chunk * BLOCK_N, BLOCK_N) if PHASE == "partial" else cols
            shift, mean, m2 = _reduce(pieces, count, tile, ALIGN, RMS)
        rstd = tl.rsqrt(m2 / cols + eps)
        if PHASE == "partial":
            tiles.store_partials(partials, (shift, mean, m2), tile, chunk, chunks)
        else:
            for i in tl.static_range(len(pieces)):
                offs, values = pieces[i]
                wb = wbs[i] if PRELOAD else _load_affine(weight, bias, offs, tile, ALIGN, BROADCAST)
                result = _affine((values - shift - mean) * rstd, wb, like, OFFSET, CAST_FIRST)
                tiles.store(y, y_stride, offs, result, tile, ALIGN, EVICT)
                if residual is not None:
                    tiles.store(h, y_stride, offs, values, tile, ALIGN, EVICT)

    # Inference passes stats_rows = 0 at run time, so that it shares its binary with training.
    if PHASE != "partial" and not RMS:  # noqa: SIM102 (the outer test is resolved at compile time)
        if (stats_rows > 0) & (chunk == 0):
            tl.store(stats + row, shift + mean, row < rows)
            tl.store(stats + rows + row, rstd, row < rows)


@triton.jit
def norm_flat(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    h: tl.tensor,
    stats: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    stats_rows: tl.tensor,
    RMS: tl.constexpr,
    OFFSET: tl.constexpr,
    CAST_FIRST: tl.constexpr,
    RUN: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    blocks = tl.cdiv(rows, RUN[1])
    pdl_wait(USE_PDL)
    wb = runs.load_vector(weight, 1.0, RUN), runs.load_vector(bias, 0.0, RUN)
    for block in tl.range(tl.program_id(0), blocks, tl.num_programs(0), num_stages=STAGES):
        values = runs.load(x, block, rows, RUN)
        if residual is not None:
            total = values.to(tl.float32) + runs.load(residual, block, rows, RUN).to(tl.float32)
            values = total.to(h.dtype.element_ty)
            runs.store(h, values, block, rows, RUN)
        diffs = runs.by_row(values, 0.0, RUN)
        if not RMS:
            # Similar 16-bit values add up exactly, so a refined quotient needs no shift.
            row_sum = tl.sum(diffs, 0)
            mean = row_sum * (1 / RUN[2])
            mean += tl.fma(mean, -1.0 * RUN[2], row_sum) * (1 / RUN[2])
            diffs = tl.where(runs.col_mask(RUN), diffs - mean[None, :], 0.0)
        rstd = tl.rsqrt(tl.sum(diffs * diffs, 0) * (1 / RUN[2]) + eps)
        if RMS:
            xhat = values * runs.spread(rstd, RUN)
        else:
            means, rstds = runs.spread_pair(mean, rstd, RUN)
            xhat = (values - means) * rstds
            if stats_rows > 0:
                row, mask = runs.row_indices(block, rows, RUN)
                tl.store(stats + row, mean, mask)
                tl.store(stats + rows + row, rstd, mask)
        runs.store(y, _affine(xhat, wb, x, OFFSET, CAST_FIRST), block, rows, RUN)


def launches(
    schedule: rowwise.PerRow,
    problem: Problem,
    config: Config,
    device: Device,
    x: Operand,
    y: Operand,
    weight: Operand | None = None,
    bias: Operand | None = None,
    stats: Operand | None = None,
    rms: bool = False,
    offset: float = 0.0,
    cast_first: bool = False,
    **given: Any,
) -> list[Launch]:
    """`stats`, if given, receives every row's mean and then every row's rstd.

    `given` may hold `eps`, and a `residual` with the `h` that receives its sum with x.
    """
    # If the weights' layout differs from x's, the tile is converted through shared memory. So they
    # claim no more alignment than x has, and are broadcast if they are too few for the threads.
    (rows, cols), item = x.shape, ITEM_BYTES[x.dtype]
    width = access_bytes(item, cols, x.strides[0])
    weight, bias = (
        replace(v, align_bytes=min(v.align_bytes, width)) if v else None for v in (weight, bias)
    )
    block_n, threads = config.count("BLOCK_N"), geometry.num_threads(config, device)
    per_thread = config.count("BLOCK_M") * block_n / threads
    return schedule.launches(
        problem,
        config,
        device,
        x=x,
        y=y,
        weight=weight,
        bias=bias,
        **{"eps": EPS, "residual": None, "residual_stride": None, "h": None} | given,
        # With no stats the pointer is never written through, so any will do.
        stats=None if rms else stats or Operand.dense(y.name, (1,), "float32", "output"),
        stats_rows=Varying(rows if stats else 0),
        RMS=rms,
        OFFSET=offset if weight else 0.0,
        CAST_FIRST=cast_first,
        # With fewer than four chunks L2 still has the first, and the registers are better saved.
        KEEP_FIRST=int(cols >= 4 * block_n and not config["SPLIT"]),
        # With few rows no other program hides the weights' latency, so they are loaded with x.
        # RMSNorm has registers to spare, and one binary then serves any number of rows.
        PRELOAD=per_thread <= 16 if rms else rows <= 128 and per_thread <= 32,
        BROADCAST=(config.count("EXTRA_N") or block_n) * item < threads * width,
    )


_FORWARD = rowwise.PerRow(
    norm,
    vector_ops=10,
    sums=3,
    shared_vectors=2,
    lags=True,
    flat=rowwise.Flat(norm_flat, instructions=23, registers=4.5),
)

KERNELS = (
    rowwise.kernel(
        name="layernorm",
        schedule=_FORWARD,
        operands=[matrix("x"), vector("weight"), vector("bias"), matrix("y", "output")],
        flops=8,
        launches=partial(launches, _FORWARD),
        reference=reference,
        limits=rowwise.memory_limit("x", out="y"),
        peers={"liger": liger},
    ),
)
