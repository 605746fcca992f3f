"""Layernorm's backward pass in one read, for aligned rows that several programs must share.

A program keeps to one chunk of the columns, and so holds its weights and column sums. At each
step it publishes its chunk's sums for one row, and finishes the row before it, which it has kept
in registers. If the other chunks' sums do not come, it computes them itself, so it cannot hang.
"""

import itertools

import triton
import triton.language as tl

from scripts.designs import Design
from scripts.designs.pieces import _prefetch
from scripts.designs.wide_rows import _pack, clear
from tunekit.core.arithmetic import cdiv, next_power_of_2
from tunekit.core.config import Config
from tunekit.core.launch import Launch, Operand, Varying
from tunekit.kernels import rowwise
from tunekit.kernels._pdl import pdl_wait, supports_pdl
from tunekit.kernels.rowwise import persistent
from tunekit.kernels.rowwise.tiles import opaque

_POLLS = tl.constexpr(64)


@triton.jit
def _load(inputs, row, offs):
    """dy, x, and the row's mean and rstd. A row past the last is zero."""
    dy, x, stats, rows, cols = inputs
    at, mask = tl.cast(row, tl.int64) * cols + offs, offs < tl.where(row < rows, cols, 0)
    mean, rstd = [tl.load(each + row, row < rows, 0.0) for each in (stats, stats + rows)]
    return tl.load(dy + at, mask, 0.0), tl.load(x + at, mask, 0.0), mean, rstd


@triton.jit
def _reduce(loaded, w):
    grad, values, mean, _ = loaded
    wdy = grad.to(tl.float32) * w.to(tl.float32)
    both = [tl.sum(each.reshape(w.numel // 8, 8), 1) for each in (wdy, wdy * (values - mean))]
    return _pack(tl.sum(tl.join(*both), 0).split())


@triton.jit
def _merge(words):
    both = [w.to(tl.int32).to(tl.float32, bitcast=True) for w in (words >> 32, words)]
    return tl.sum(tl.join(*both), 0).split()


@triton.jit
def layernorm_backward(
    dy,
    x,
    weight,
    stats,
    dx,
    partials,
    sums,
    rows,
    cols,
    BLOCK_N: tl.constexpr,
    SLOTS: tl.constexpr,
    AHEAD: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    chunks, slot, col = tl.cdiv(cols, BLOCK_N), tl.arange(0, SLOTS), tl.arange(0, BLOCK_N)
    group, chunk = tl.program_id(0) // chunks, tl.program_id(0) % chunks
    groups, offs = tl.num_programs(0) // chunks, chunk * BLOCK_N + col
    inputs = dy, x, stats, rows, cols
    pdl_wait(USE_PDL)
    held = tl.load(weight + offs, offs < cols, 0.0)
    dweight, dbias = tl.zeros((BLOCK_N,), tl.float32), tl.zeros((BLOCK_N,), tl.float32)
    behind = _load(inputs, group, offs)
    tl.store(partials + group * chunks + chunk, _reduce(behind, held))

    for row in range(group, rows, groups):
        if AHEAD and USE_PDL:
            later = tl.minimum(row + (1 + AHEAD) * groups, rows - 1).to(tl.int64) * cols
            size = 2 * tl.minimum(cols - chunk * BLOCK_N, BLOCK_N)
            _prefetch(dy + later + chunk * BLOCK_N, size)
            _prefetch(x + later + chunk * BLOCK_N, size)
        ahead = _load(inputs, row + groups, offs)
        word = _reduce(ahead, opaque(held, USE_PDL))
        tl.store(partials + (row + groups) * chunks + chunk, word, row + groups < rows)

        words = tl.load(partials + row * chunks + slot, slot < chunks, 0, volatile=True)
        c1, c2 = _merge(words)
        polls = 0
        while (c1 != c1) & (polls < _POLLS):
            words = tl.load(partials + row * chunks + slot, slot < chunks, 0, volatile=True)
            c1, c2 = _merge(words)
            polls += 1
        if c1 != c1:
            for other in range(chunks):
                at = other * BLOCK_N + col
                word = _reduce(_load(inputs, row, at), tl.load(weight + at, at < cols, 0.0))
                words = tl.where(slot == other, word, words)
            c1, c2 = _merge(words)

        grad, values, w = [opaque(v, USE_PDL).to(tl.float32) for v in (behind[0], behind[1], held)]
        xhat, rstd = (values - behind[2]) * behind[3], behind[3]
        result = (grad * w - c1 / cols - xhat * (c2 * rstd / cols)) * rstd
        tl.store(dx + tl.cast(row, tl.int64) * cols + offs, result, offs < cols)
        dweight, dbias, behind = dweight + grad * xhat, dbias + grad, ahead

    tl.store(sums + 2 * group * cols + offs, dweight, offs < cols)
    tl.store(sums + (2 * group + 1) * cols + offs, dbias, offs < cols)


def _launches(problem, config, device, dweight, dbias, **given):
    rows, cols = problem.shape
    chunks = cdiv(cols, config["BLOCK_N"])
    groups = min(max(device.sms * config["programs_per_sm"] // chunks, 1), rows)
    given |= {
        "partials": Operand.dense("partials", (rows * chunks,), "int64", "scratch"),
        "sums": (sums := persistent.column_sums(groups, 2, cols)),
        "rows": Varying(rows),
        "cols": cols,
        "size": Varying(rows * chunks),
        "SLOTS": max(32 * config["num_warps"], next_power_of_2(chunks)),
        "USE_PDL": supports_pdl(device),
    }
    knobs = Config(BLOCK=1024, num_warps=4)
    return [
        Launch.of(clear, cdiv(rows * chunks, 1024), knobs, **given).minor(),
        Launch.of(layernorm_backward, groups * chunks, config, **given),
        persistent.reduce_launch(sums, cols, device, dweight, dbias),
    ]


def _configs(problem, device):
    sizes = (16, 128), (16, 168), (32, 248)
    for warps, (values, registers), ahead in itertools.product((2, 4, 8), sizes, (1, 2)):
        tile = Config(BLOCK_N=32 * warps * values, AHEAD=ahead, num_warps=warps, maxnreg=registers)
        yield tile.replace(programs_per_sm=2048 // (registers * warps))


_PROBLEMS = rowwise.suite((4096, 16384), (2048, 65536), (512, 262144))
DESIGNS = [Design("shared", "layernorm_backward", _PROBLEMS, _configs, _launches)]
