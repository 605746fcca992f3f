"""Layernorm's backward pass on rows of odd width, with the forward kernels' REALIGN.

A program takes every eighth row. Those are misaligned by the same amount, so its weights and its
column sums keep their places in the tile. Aligned loads can also be pipelined.
"""

import itertools

import triton
import triton.language as tl

from scripts.designs import Design
from tunekit.core.arithmetic import cdiv, next_power_of_2
from tunekit.core.config import Config
from tunekit.core.launch import Launch, Varying
from tunekit.kernels import rowwise
from tunekit.kernels._pdl import pdl_wait, supports_pdl
from tunekit.kernels.rowwise import geometry, persistent, tiles


@triton.jit
def _load(matrix, offs, tile, COLS: tl.constexpr):
    """Zero outside the row, so that a neighbour's values enter no sum."""
    row, _, rows, _ = tile
    values = tiles.load(matrix, COLS, offs, tile, 8, "")
    return tl.where((row < rows) & tiles.col_mask(offs, tile, 8), values, 0.0)


@triton.jit
def _init(weight, offs, pad, COLS: tl.constexpr, BLOCK_M: tl.constexpr):
    col = (offs - pad).broadcast_to(BLOCK_M, offs.shape[1])
    zeros = tl.zeros(col.shape, tl.float32)
    return offs, tl.load(weight + col, (col >= 0) & (col < COLS), 0.0).to(tl.float32), zeros, zeros


@triton.jit
def _accumulate(state, dy, x, mean, rstd, tile, COLS: tl.constexpr):
    offs, w, dweight, dbias = state
    grad, xhat = _load(dy, offs, tile, COLS), (_load(x, offs, tile, COLS) - mean) * rstd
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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EXTRA_N: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    pid = tl.program_id(0)
    pad = pid % 8 * COLS % 8
    offsets = tiles.col_offsets(0, COLS + pad, BLOCK_N, EXTRA_N)
    pdl_wait(USE_PDL)
    states = [_init(weight, offs, pad, COLS, BLOCK_M) for offs in offsets]
    blocks = tl.cdiv(rows, 8 * BLOCK_M)
    for block in tl.range(pid // 8, blocks, tl.num_programs(0) // 8, num_stages=STAGES):
        row = (tl.cast(block, tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]) * 8 + pid % 8
        tile, mask = (row, pad, rows, COLS), row < rows
        mean, rstd = tl.load(stats + row, mask, 0.0), tl.load(stats + rows + row, mask, 0.0)
        pieces = [_accumulate(state, dy, x, mean, rstd, tile, COLS) for state in states]
        states = [p[2] for p in pieces]
        c1, c2 = (tiles.row_sum([tl.join(p[0], p[0] * p[1]) for p in pieces]) * (1 / COLS)).split()
        for i in tl.static_range(len(pieces)):
            result = (pieces[i][0] - c1 - pieces[i][1] * c2) * rstd
            tiles.store(dx, COLS, offsets[i], result, tile, 8, "")

    for i in tl.static_range(len(states)):
        col, _, dweight, dbias = states[i]
        ptrs, inside = sums + 2 * pid * COLS + col - pad, (col >= pad) & (col < pad + COLS)
        tl.store(ptrs, tiles.column_sum(dweight), inside)
        tl.store(ptrs + COLS, tiles.column_sum(dbias), inside)


def _launches(problem, config, device, dweight, dbias, **given):
    rows, cols = problem.shape
    resident = max(device.sms * config["programs_per_sm"] // 8, 1)
    programs = 8 * min(cdiv(rows, 8 * config["BLOCK_M"]), resident)
    sums = persistent.column_sums(programs, 2, cols)
    given |= {"sums": sums, "rows": Varying(rows), "COLS": cols, "STAGES": config["num_stages"]}
    main = Launch.of(layernorm_backward, programs, config, **given, USE_PDL=supports_pdl(device))
    return [main, persistent.reduce_launch(sums, cols, device, dweight, dbias)]


def _configs(problem, device):
    width = problem.shape[1] + 7
    extra = geometry.extra_width(width)
    block_n = next_power_of_2(width) // (2 if extra else 1)
    for warps, vectors in itertools.product((1, 2, 4, 8), (1, 2)):
        block_m = 8 * vectors * 32 * warps // block_n
        if block_m:
            tile = Config(BLOCK_M=block_m, BLOCK_N=block_n, EXTRA_N=extra, num_warps=warps)
            resident = max(16 // (vectors * warps), 1)
            yield from (tile.replace(programs_per_sm=resident, num_stages=n) for n in (3, 4))


_PROBLEMS = rowwise.suite((262144, 77), (131072, 197), (65536, 577), (32768, 1025))
DESIGNS = [Design("realigned", "layernorm_backward", _PROBLEMS, _configs, _launches)]
