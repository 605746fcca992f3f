"""Rows of odd width under REALIGN, in a loop over blocks of rows.

A program takes every eighth row. Those are misaligned by the same amount, so its masks, weights
and column sums keep their places in the tile. Aligned loads can also be pipelined.

The built-in kernels store a row's first and last 16 bytes under a mask over the whole tile, which
costs a scalar store for every value. Under EDGES those are loaded again, as a tile of their own.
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
from tunekit.kernels.rowwise import geometry, persistent, tiles
from tunekit.kernels.softmax import _exp


@triton.jit
def _columns(COLS: tl.constexpr, TILE: tl.constexpr):
    """The padding, the offsets of the tile's pieces, and those of the two edges."""
    pad, lane = tl.program_id(0) % 8 * COLS % 8, tl.arange(0, 16)[None, :]
    edges = tl.where(lane < 8, tl.where(pad > 0, lane, -1), (pad + COLS) // 8 * 8 + lane - 8)
    return pad, tiles.col_offsets(0, COLS + pad, TILE[1], TILE[2]), edges


@triton.jit
def _tile(block, pad, rows, COLS: tl.constexpr, TILE: tl.constexpr):
    row = tl.cast(block, tl.int64) * TILE[0] + tl.arange(0, TILE[0])[:, None]
    return row * 8 + tl.program_id(0) % 8, pad, rows, tl.cast(COLS, tl.int32)


@triton.jit
def _inside(offs, tile):
    return (tile[0] < tile[2]) & tiles.col_mask(offs, tile, 8)


@triton.jit
def _pointers(matrix, offs, tile):
    return matrix + tile[0] * tile[3] // 8 * 8 + offs


@triton.jit
def _load(matrix, offs, tile, PAD: tl.constexpr):
    """PAD outside the row, so that a neighbour's values enter no sum."""
    return tl.where(_inside(offs, tile), tiles.load(matrix, tile[3], offs, tile, 8, ""), PAD)


@triton.jit
def _load_edges(matrix, edges, tile):
    return tl.load(_pointers(matrix, edges, tile), _inside(edges, tile)).to(tl.float32)


@triton.jit
def _load_vector(vector, offs, pad, COLS: tl.constexpr, TILE: tl.constexpr):
    col = (offs - pad).broadcast_to(TILE[0], offs.shape[1])
    return tl.load(vector + col, (col >= 0) & (col < COLS), 0.0).to(tl.float32)


@triton.jit
def _store(matrix, offs, values, tile, EDGES: tl.constexpr):
    row, pad, rows, cols = tile
    if EDGES:
        interior = (offs >= tl.cdiv(pad, 8) * 8) & (offs < (pad + cols) // 8 * 8)
        tl.store(_pointers(matrix, offs, tile), values, (row < rows) & interior)
    else:
        tiles.store(matrix, cols, offs, values, tile, 8, "")


@triton.jit
def softmax(
    x,
    y,
    rows,
    COLS: tl.constexpr,
    TILE: tl.constexpr,
    EDGES: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    pad, offsets, edges = _columns(COLS, TILE)
    first, step = tl.program_id(0) // 8, tl.num_programs(0) // 8
    pdl_wait(USE_PDL)
    for block in tl.range(first, tl.cdiv(rows, 8 * TILE[0]), step, num_stages=STAGES):
        tile = _tile(block, pad, rows, COLS, TILE)
        pieces = [_load(x, offs, tile, -float("inf")) for offs in offsets]
        ends = _load_edges(x, edges, tile)
        highest = tiles.row_max(pieces)
        exps = [_exp(logits, highest) for logits in pieces]
        scale = 1 / tiles.row_sum(exps)
        for i in tl.static_range(len(pieces)):
            _store(y, offsets[i], exps[i] * scale, tile, EDGES)
        if EDGES:
            tl.store(_pointers(y, edges, tile), _exp(ends, highest) * scale, _inside(edges, tile))


@triton.jit
def softmax_backward(
    dy,
    y,
    dx,
    rows,
    COLS: tl.constexpr,
    TILE: tl.constexpr,
    EDGES: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    pad, offsets, edges = _columns(COLS, TILE)
    first, step = tl.program_id(0) // 8, tl.num_programs(0) // 8
    pdl_wait(USE_PDL)
    for block in tl.range(first, tl.cdiv(rows, 8 * TILE[0]), step, num_stages=STAGES):
        tile = _tile(block, pad, rows, COLS, TILE)
        pieces = [(_load(dy, offs, tile, 0.0), _load(y, offs, tile, 0.0)) for offs in offsets]
        grad, probs = _load_edges(dy, edges, tile), _load_edges(y, edges, tile)
        dot = tiles.row_sum([piece[0] * piece[1] for piece in pieces])
        for i in tl.static_range(len(pieces)):
            _store(dx, offsets[i], pieces[i][1] * (pieces[i][0] - dot), tile, EDGES)
        if EDGES:
            tl.store(_pointers(dx, edges, tile), probs * (grad - dot), _inside(edges, tile))


@triton.jit
def layernorm(
    x,
    weight,
    bias,
    y,
    rows,
    eps,
    COLS: tl.constexpr,
    TILE: tl.constexpr,
    EDGES: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    pad, offsets, edges = _columns(COLS, TILE)
    first, step = tl.program_id(0) // 8, tl.num_programs(0) // 8
    pdl_wait(USE_PDL)
    weights = [_load_vector(weight, offs, pad, COLS, TILE) for offs in offsets]
    biases = [_load_vector(bias, offs, pad, COLS, TILE) for offs in offsets]
    w, b = [_load_vector(vector, edges, pad, COLS, TILE) for vector in (weight, bias)]
    for block in tl.range(first, tl.cdiv(rows, 8 * TILE[0]), step, num_stages=STAGES):
        tile = _tile(block, pad, rows, COLS, TILE)
        pieces = [(offs, _load(x, offs, tile, 0.0)) for offs in offsets]
        ends = _load_edges(x, edges, tile)
        mean = tiles.row_sum([piece[1] for piece in pieces]) * (1 / COLS)
        diffs = [norm._shifted(piece[0], piece[1], mean, tile, 8) for piece in pieces]
        rstd = tl.rsqrt(tiles.row_sum([diff * diff for diff in diffs]) * (1 / COLS) + eps)
        for i in tl.static_range(len(pieces)):
            _store(y, offsets[i], diffs[i] * rstd * weights[i] + biases[i], tile, EDGES)
        if EDGES:
            tl.store(_pointers(y, edges, tile), (ends - mean) * rstd * w + b, _inside(edges, tile))


@triton.jit
def _init(weight, offs, pad, COLS: tl.constexpr, TILE: tl.constexpr):
    w = _load_vector(weight, offs, pad, COLS, TILE)
    return offs, w, tl.zeros_like(w), tl.zeros_like(w)


@triton.jit
def _accumulate(state, dy, x, mean, rstd, tile):
    offs, w, dweight, dbias = state
    grad, xhat = _load(dy, offs, tile, 0.0), (_load(x, offs, tile, 0.0) - mean) * rstd
    return grad * w, xhat, (offs, w, dweight + grad * xhat, dbias + grad)


@triton.jit
def layernorm_backward(
    dy,
    x,
    weight,
    stats,
    dx,
    sums,
    rows,
    COLS: tl.constexpr,
    TILE: tl.constexpr,
    EDGES: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    pad, offsets, edges = _columns(COLS, TILE)
    first, step = tl.program_id(0) // 8, tl.num_programs(0) // 8
    pdl_wait(USE_PDL)
    states = [_init(weight, offs, pad, COLS, TILE) for offs in offsets]
    w = _load_vector(weight, edges, pad, COLS, TILE)
    for block in tl.range(first, tl.cdiv(rows, 8 * TILE[0]), step, num_stages=STAGES):
        tile = _tile(block, pad, rows, COLS, TILE)
        row = tile[0]
        mean, rstd = [tl.load(each + row, row < rows, 0.0) for each in (stats, stats + rows)]
        grad, ends = _load_edges(dy, edges, tile), _load_edges(x, edges, tile)
        pieces = [_accumulate(state, dy, x, mean, rstd, tile) for state in states]
        states = [p[2] for p in pieces]
        c1, c2 = (tiles.row_sum([tl.join(p[0], p[0] * p[1]) for p in pieces]) * (1 / COLS)).split()
        for i in tl.static_range(len(pieces)):
            _store(dx, offsets[i], (pieces[i][0] - c1 - pieces[i][1] * c2) * rstd, tile, EDGES)
        if EDGES:
            result = (grad * w - c1 - (ends - mean) * rstd * c2) * rstd
            tl.store(_pointers(dx, edges, tile), result, _inside(edges, tile))

    for i in tl.static_range(len(states)):
        col, _, dweight, dbias = states[i]
        ptrs = sums + 2 * tl.program_id(0) * COLS + col - pad
        inside = (col >= pad) & (col < pad + COLS)
        tl.store(ptrs, tiles.column_sum(dweight), inside)
        tl.store(ptrs + COLS, tiles.column_sum(dbias), inside)


def _launches(function, problem, config, device, dweight=None, dbias=None, **given):
    rows, cols = problem.shape
    programs = 8 * cdiv(rows, 8 * config["BLOCK_M"])
    if config["programs_per_sm"]:
        programs = min(programs, max(device.sms * config["programs_per_sm"] // 8, 1) * 8)
    given |= {
        "sums": (sums := persistent.column_sums(programs, 2, cols)),
        "rows": Varying(rows),
        "eps": norm.EPS,
        "COLS": cols,
        "TILE": (config["BLOCK_M"], config["BLOCK_N"], config["EXTRA_N"]),
        "STAGES": config["num_stages"],
        "USE_PDL": supports_pdl(device),
    }
    main = Launch.of(function, programs, config, **given)
    return [main, persistent.reduce_launch(sums, cols, device, dweight, dbias)] if dbias else [main]


def _configs(function, problem, device):
    width, summing = problem.shape[1] + 7, function is layernorm_backward
    extra = geometry.extra_width(width)
    block_n = next_power_of_2(width) // (2 if extra else 1)
    for warps, vectors, edges in itertools.product((1, 4), (1, 2, 4), (False, True)):
        block_m = 8 * vectors * 32 * warps // block_n
        if not block_m or (vectors == 4 and block_m > 1) or (extra and warps > 1 and not summing):
            continue
        tile = Config(BLOCK_M=block_m, BLOCK_N=block_n, EXTRA_N=extra, EDGES=edges, num_warps=warps)
        registers = {1: 96, 2: 128, 4: 248}[vectors] if summing else {1: 64, 2: 96, 4: 128}[vectors]
        resident = 2048 // (registers * warps)
        yield tile.replace(programs_per_sm=resident, num_stages=3, maxnreg=registers)
        if edges and vectors > 1 and not summing:
            yield tile.replace(programs_per_sm=0, num_stages=1)


_PROBLEMS = rowwise.suite((262144, 77), (131072, 197), (65536, 577), (32768, 1025))
DESIGNS = [
    Design("realigned", f.__name__, _PROBLEMS, partial(_configs, f), partial(_launches, f))
    for f in (softmax, softmax_backward, layernorm, layernorm_backward)
]
