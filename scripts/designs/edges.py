"""REALIGN whose first and last 16 bytes of each row are stored as a small tile of their own.

The built-in kernels store those under a mask over the whole tile, which costs a scalar store for
every value. Here they are loaded and computed a second time.
"""

import itertools
from functools import partial

import triton
import triton.language as tl

from scripts.designs import Design
from tunekit.core.arithmetic import cdiv, next_power_of_2
from tunekit.core.config import Config
from tunekit.core.launch import Launch, Varying
from tunekit.kernels import norm, rowwise
from tunekit.kernels._pdl import pdl_wait, supports_pdl
from tunekit.kernels.rowwise import geometry, tiles
from tunekit.kernels.softmax import _exp


@triton.jit
def edge_offsets(tile):
    """The offsets of the two vectors that a row may share with its neighbours, and its part."""
    row, pad, rows, cols = tile
    lane = tl.arange(0, 16)[None, :]
    offs = tl.where(lane < 8, lane, (pad + cols) // 8 * 8 + lane - 8)
    return offs, (row < rows) & tiles.col_mask(offs, tile, 8) & (lane + 8 * pad >= 8)


@triton.jit
def pointers(matrix, offs, tile):
    return matrix + tile[0] * tile[3] // 8 * 8 + offs


@triton.jit
def store_interior(matrix, offs, values, tile):
    row, pad, rows, cols = tile
    inside = (offs >= tl.cdiv(pad, 8) * 8) & (offs < (pad + cols) // 8 * 8)
    tl.store(pointers(matrix, offs, tile), values, (row < rows) & inside)


@triton.jit
def _locate(rows, COLS: tl.constexpr, BLOCK_M: tl.constexpr, N: tl.constexpr, EXTRA: tl.constexpr):
    row, pad, _, _ = tiles.locate(COLS, COLS, BLOCK_M, N, 8, "single")
    return (row, pad, rows, tl.cast(COLS, tl.int32)), tiles.col_offsets(0, COLS + pad, N, EXTRA)


@triton.jit
def _load(matrix, offs, tile, PAD: tl.constexpr):
    values = tiles.load(matrix, tile[3], offs, tile, 8, "")
    return tl.where(tiles.col_mask(offs, tile, 8), values, PAD)


@triton.jit
def softmax(
    x,
    y,
    rows,
    COLS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EXTRA_N: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    tile, offsets = _locate(rows, COLS, BLOCK_M, BLOCK_N, EXTRA_N)
    edges, mask = edge_offsets(tile)
    pdl_wait(USE_PDL)
    pieces = [_load(x, offs, tile, -float("inf")) for offs in offsets]
    ends = tl.load(pointers(x, edges, tile), mask).to(tl.float32)
    highest = tiles.row_max(pieces)
    exps = [_exp(logits, highest) for logits in pieces]
    scale = 1 / tiles.row_sum(exps)
    for i in tl.static_range(len(pieces)):
        store_interior(y, offsets[i], exps[i] * scale, tile)
    tl.store(pointers(y, edges, tile), _exp(ends, highest) * scale, mask)


@triton.jit
def softmax_backward(
    dy,
    y,
    dx,
    rows,
    COLS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EXTRA_N: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    tile, offsets = _locate(rows, COLS, BLOCK_M, BLOCK_N, EXTRA_N)
    edges, mask = edge_offsets(tile)
    pdl_wait(USE_PDL)
    pieces = [(_load(dy, offs, tile, 0.0), _load(y, offs, tile, 0.0)) for offs in offsets]
    grad, probs = [tl.load(pointers(each, edges, tile), mask).to(tl.float32) for each in (dy, y)]
    dot = tiles.row_sum([piece[0] * piece[1] for piece in pieces])
    for i in tl.static_range(len(pieces)):
        store_interior(dx, offsets[i], pieces[i][1] * (pieces[i][0] - dot), tile)
    tl.store(pointers(dx, edges, tile), probs * (grad - dot), mask)


@triton.jit
def _affine(xhat, weight, bias, offs, tile):
    w, b = norm._load_affine(weight, bias, offs, tile, 8, True)
    return xhat * w + b


@triton.jit
def layernorm(
    x,
    weight,
    bias,
    y,
    rows,
    eps,
    COLS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EXTRA_N: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    tile, offsets = _locate(rows, COLS, BLOCK_M, BLOCK_N, EXTRA_N)
    edges, mask = edge_offsets(tile)
    pdl_wait(USE_PDL)
    pieces = [(offs, _load(x, offs, tile, 0.0)) for offs in offsets]
    ends = tl.load(pointers(x, edges, tile), mask).to(tl.float32)
    mean = tiles.row_sum([piece[1] for piece in pieces]) * (1 / COLS)
    diffs = [norm._shifted(piece[0], piece[1], mean, tile, 8) for piece in pieces]
    rstd = tl.rsqrt(tiles.row_sum([diff * diff for diff in diffs]) * (1 / COLS) + eps)
    for i in tl.static_range(len(pieces)):
        result = _affine(diffs[i] * rstd, weight, bias, offsets[i], tile)
        store_interior(y, offsets[i], result, tile)
    result = _affine((ends - mean) * rstd, weight, bias, edges, tile)
    tl.store(pointers(y, edges, tile), result, mask)


def _launches(function, problem, config, device, **given):
    rows, cols = problem.shape
    given |= {"rows": Varying(rows), "eps": norm.EPS, "COLS": cols, "USE_PDL": supports_pdl(device)}
    return [Launch.of(function, 8 * cdiv(rows, 8 * config["BLOCK_M"]), config, **given)]


def _configs(problem, device):
    width = problem.shape[1] + 7
    extra = geometry.extra_width(width)
    block_n = next_power_of_2(width) // (2 if extra else 1)
    for warps, vectors in itertools.product((1, 2, 4), (2, 4)):
        if block_m := 8 * vectors * 32 * warps // block_n:
            yield Config(BLOCK_M=block_m, BLOCK_N=block_n, EXTRA_N=extra, num_warps=warps)


_PROBLEMS = rowwise.suite((262144, 77), (131072, 197), (65536, 577), (32768, 1025))
DESIGNS = [
    Design("edges", function.__name__, _PROBLEMS, _configs, partial(_launches, function))
    for function in (softmax, softmax_backward, layernorm)
]
