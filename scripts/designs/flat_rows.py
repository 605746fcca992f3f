"""Narrow rows of odd width, moved as one flat run of 16-byte vectors.

BLOCK_M dense rows, a multiple of eight, start and end on a 16-byte boundary. So no access is
scalar. For the reductions, `tl.gather` rearranges the run through shared memory so that each thread
holds values of one row. A vector may end in the next row: that part is its tail.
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

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _layout(COLS: tl.constexpr, VECTORS: tl.constexpr):
    """Each value's offset and whether it is in a tail, and the row of each vector's head."""
    start = 8 * tl.arange(0, VECTORS)
    row, lane = start // COLS, tl.arange(0, 8)[None, :]
    return start[:, None] + lane, lane >= ((row + 1) * COLS - start)[:, None], row


@triton.jit
def _block(block, rows, COLS: tl.constexpr, BLOCK_M: tl.constexpr, VECTORS: tl.constexpr):
    """A block's first offset, and which of its vectors exist."""
    count = tl.minimum(rows - block * BLOCK_M, BLOCK_M) * COLS // 8
    return tl.cast(block, tl.int64) * (BLOCK_M * COLS), (tl.arange(0, VECTORS) < count)[:, None]


@triton.jit
def _gather(values, index):
    return tl.gather(values.reshape(values.numel), index.reshape(index.numel), 0).reshape(
        index.shape
    )


@triton.jit
def _by_row(values, PAD: tl.constexpr, COLS: tl.constexpr, ROWS: tl.constexpr):
    """Columns by rows, in fp32. Lanes run along the last axis, so a thread keeps to one row."""
    col = tl.arange(0, triton.next_power_of_2(COLS))[:, None]
    # Rows past the block repeat its last one.
    start = tl.minimum(tl.arange(0, ROWS), values.numel // 8 // COLS * 8 - 1)[None, :] * COLS
    found = _gather(values, tl.where(col < COLS, start + col, 0))
    return tl.where(col < COLS, found.to(tl.float32), PAD), col < COLS


@triton.jit
def _spread(results, row, tail):
    """Some results of each row, for each of its values."""
    joined = tl.join(results[0], results[len(results) - 1])
    index = 2 * tl.minimum(tl.join(row, row + 1), joined.shape[0] - 1)
    parts = [each.split() for each in _gather(joined, tl.join(index, index + 1)).split()]
    return [tl.where(tail, part[1][:, None], part[0][:, None]) for part in parts]


@triton.jit
def softmax(
    x,
    y,
    rows,
    COLS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    VECTORS: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    offs, tail, row = _layout(COLS, VECTORS)
    blocks = tl.cdiv(rows, BLOCK_M)
    pdl_wait(USE_PDL)
    for block in tl.range(tl.program_id(0), blocks, tl.num_programs(0), num_stages=STAGES):
        base, mask = _block(block, rows, COLS, BLOCK_M, VECTORS)
        values = tl.load(x + base + offs, mask, 0.0)
        logits, _ = _by_row(values, -float("inf"), COLS, ROWS)
        highest = tl.max(logits, 0)
        total = tl.sum(tl.exp2((logits - highest[None, :]) * _LOG2_E), 0)
        shift, log_total = _spread((highest, tl.log2(total)), row, tail)
        tl.store(y + base + offs, tl.exp2((values - shift) * _LOG2_E - log_total), mask)


@triton.jit
def softmax_backward(
    dy,
    y,
    dx,
    rows,
    COLS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    VECTORS: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    offs, tail, row = _layout(COLS, VECTORS)
    blocks = tl.cdiv(rows, BLOCK_M)
    pdl_wait(USE_PDL)
    for block in tl.range(tl.program_id(0), blocks, tl.num_programs(0), num_stages=STAGES):
        base, mask = _block(block, rows, COLS, BLOCK_M, VECTORS)
        grad = tl.load(dy + base + offs, mask, 0.0).to(tl.float32)
        probs = tl.load(y + base + offs, mask, 0.0).to(tl.float32)
        dot, _ = _spread((tl.sum(_by_row(grad * probs, 0.0, COLS, ROWS)[0], 0),), row, tail)
        tl.store(dx + base + offs, probs * (grad - dot), mask)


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
    VECTORS: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    offs, tail, row = _layout(COLS, VECTORS)
    blocks = tl.cdiv(rows, BLOCK_M)
    pdl_wait(USE_PDL)
    # Every block has the same columns in the same places, so these scalar loads happen once.
    w, b = tl.load(weight + offs % COLS), tl.load(bias + offs % COLS)
    for block in tl.range(tl.program_id(0), blocks, tl.num_programs(0), num_stages=STAGES):
        base, mask = _block(block, rows, COLS, BLOCK_M, VECTORS)
        values = tl.load(x + base + offs, mask, 0.0)
        by_row, inside = _by_row(values, 0.0, COLS, ROWS)
        mean = tl.sum(by_row, 0) * (1 / COLS)
        diffs = tl.where(inside, by_row - mean[None, :], 0.0)
        rstd = tl.rsqrt(tl.sum(diffs * diffs, 0) * (1 / COLS) + eps)
        mean, rstd = _spread((mean, rstd), row, tail)
        tl.store(y + base + offs, (values - mean) * rstd * w + b, mask)


def _block_rows(cols, vectors):
    return vectors // cols * 8


def _launches(function, problem, config, device, **given):
    rows, cols = problem.shape
    block_m = _block_rows(cols, config["VECTORS"])
    programs = min(cdiv(rows, block_m), device.sms * config["programs_per_sm"])
    arguments = given | {
        "rows": Varying(rows),
        "eps": norm.EPS,
        "COLS": cols,
        "BLOCK_M": block_m,
        "ROWS": next_power_of_2(block_m),
        "STAGES": config["num_stages"],
        "USE_PDL": supports_pdl(device),
    }
    return [Launch.of(function, programs, config, **arguments)]


def _configs(problem, device):
    for vectors, (per_thread, threads_per_sm) in itertools.product((256, 512, 1024), _LOADS):
        warps = vectors // (32 * per_thread)
        tile = Config(VECTORS=vectors, num_warps=warps, maxnreg=65536 // threads_per_sm // 8 * 8)
        if resident := threads_per_sm // (32 * warps):
            yield tile.replace(programs_per_sm=resident, num_stages=3)


# The vectors of a thread, and the threads of an SM.
_LOADS = (2, 1024), (2, 512), (4, 512), (4, 384)
_PROBLEMS = rowwise.suite((262144, 77), (131072, 197))
DESIGNS = [
    Design("flat", function.__name__, _PROBLEMS, _configs, partial(_launches, function))
    for function in (softmax, softmax_backward, layernorm)
]
