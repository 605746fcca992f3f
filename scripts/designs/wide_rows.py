"""Softmax and its gradient, for aligned rows too long to hold, with one read from DRAM.

kept: a program takes a row, and holds KEEP blocks of it in registers so that L2 can hold the rest.

lagged: program i reduces chunk i of the matrix, and writes the result for chunk i - LAG, which is
still in L2 whatever the width. That needs the partial results of earlier programs. If they do not
come, it computes them itself, so it cannot hang in any order of scheduling.

With no `dy`, `x` holds logits. With one, `x` holds their softmax and `out` is the gradient.
"""

import itertools
from functools import partial

import triton
import triton.language as tl

from scripts.designs import Design
from tunekit.core.arithmetic import cdiv
from tunekit.core.config import Config
from tunekit.core.launch import Launch, Operand, Varying
from tunekit.kernels import rowwise
from tunekit.kernels._pdl import pdl_wait, supports_pdl
from tunekit.kernels.rowwise.tiles import opaque
from tunekit.kernels.softmax import _exp

_POLLS = tl.constexpr(32)


@triton.jit
def _load(x, dy, offs, mask, EVICT: tl.constexpr):
    if dy is None:
        block = (tl.load(x + offs, mask, -float("inf"), eviction_policy=EVICT),)
    else:
        block = [tl.load(matrix + offs, mask, 0.0, eviction_policy=EVICT) for matrix in (x, dy)]
    return block


@triton.jit
def _accumulate(state, block):
    """Each thread's maxima and sums. The gradient needs only a sum, and leaves the maxima alone."""
    maxes, sums = state
    values = [each.to(tl.float32).reshape(sums.numel, 8) for each in block]
    if len(block) == 1:
        highest = tl.maximum(maxes, tl.max(values[0], 1))
        state = highest, sums * _exp(maxes, highest) + tl.sum(_exp(values[0], highest[:, None]), 1)
    else:
        state = maxes, sums + tl.sum(values[0] * values[1], 1)
    return state


@triton.jit
def _empty(BLOCK_N: tl.constexpr):
    zeros = tl.zeros((BLOCK_N // 8,), tl.float32)
    return zeros - float("inf"), zeros


@triton.jit
def _combine(state, dy):
    maxes, sums = state
    highest = 0.0
    if dy is None:
        highest = tl.max(maxes)
        sums *= _exp(maxes, highest)
    return highest, tl.sum(sums)


@triton.jit
def _store(ptrs, block, mask, stats):
    values = [each.to(tl.float32) for each in block]
    if len(block) == 1:
        result = _exp(values[0], stats[0]) * (1 / stats[1])
    else:
        result = values[0] * (values[1] - stats[1])
    tl.store(ptrs, result, mask, eviction_policy="evict_first")


@triton.jit
def kept(x, dy, out, cols, BLOCK_N: tl.constexpr, KEEP: tl.constexpr, USE_PDL: tl.constexpr):
    start, col = tl.program_id(0).to(tl.int64) * cols, tl.arange(0, BLOCK_N)
    x, out, steps = x + start, out + start, tl.cdiv(cols, BLOCK_N)
    if dy is not None:
        dy += start
    pdl_wait(USE_PDL)

    state = _empty(BLOCK_N)
    for step in range(KEEP, steps):
        offs = step * BLOCK_N + col
        state = _accumulate(state, _load(x, dy, offs, offs < cols, "evict_last"))
    blocks = ()
    for i in tl.static_range(KEEP):
        blocks += (_load(x, dy, i * BLOCK_N + col, True, "evict_first"),)
    for i in tl.static_range(KEEP):
        state = _accumulate(state, blocks[i])
    stats = _combine(state, dy)
    for i in tl.static_range(KEEP):
        _store(out + i * BLOCK_N + col, [opaque(v, USE_PDL) for v in blocks[i]], True, stats)
    for step in range(steps - KEEP):
        offs = (steps - 1 - step) * BLOCK_N + col
        _store(out + offs, _load(x, dy, offs, offs < cols, "evict_first"), offs < cols, stats)


@triton.jit
def clear(partials, size, BLOCK: tl.constexpr, USE_PDL: tl.constexpr):
    """A pair of NaNs marks a partial result that is not there yet."""
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(USE_PDL)
    tl.store(partials + offs, -1, offs < size)


@triton.jit
def _pack(stats):
    """Both in one word, so that a reader sees both or neither with no fence."""
    high, low = [each.to(tl.uint32, bitcast=True).to(tl.int64) for each in stats]
    return high << 32 | low


@triton.jit
def _merge(words, mask, dy):
    maxes, sums = [w.to(tl.int32).to(tl.float32, bitcast=True) for w in (words >> 32, words)]
    return _combine((tl.where(mask, maxes, -float("inf")), tl.where(mask, sums, 0.0)), dy)


@triton.jit
def _locate(index, chunks, rows, cols, BLOCK_N: tl.constexpr):
    """A chunk's offsets and mask. One outside the matrix is all masked."""
    col = tl.maximum(index, 0) % chunks * BLOCK_N + tl.arange(0, BLOCK_N)
    inside = (index >= 0) & (index < rows * chunks)
    return (index // chunks).to(tl.int64) * cols + col, col < tl.where(inside, cols, 0)


@triton.jit
def _reduce(block, dy):
    return _pack(_combine(_accumulate(_empty(block[0].numel), block), dy))


@triton.jit
def lagged(
    x,
    dy,
    out,
    partials,
    rows,
    cols,
    lag,
    BLOCK_N: tl.constexpr,
    SLOTS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """SLOTS is at least the number of threads, so that all branch on one reading of each word."""
    pid, chunks, slot = tl.program_id(0), tl.cdiv(cols, BLOCK_N), tl.arange(0, SLOTS)
    first = tl.maximum(pid - lag, 0) // chunks * chunks
    needed = slot < tl.where(pid >= lag, chunks, 0)
    pdl_wait(USE_PDL)

    offs, mask = _locate(pid, chunks, rows, cols, BLOCK_N)
    ahead = _load(x, dy, offs, mask, "")
    offs, mask = _locate(pid - lag, chunks, rows, cols, BLOCK_N)
    behind = _load(x, dy, offs, mask, "evict_first")
    words = tl.load(partials + first + slot, needed, volatile=True)
    tl.store(partials + pid, _reduce(ahead, dy), pid < rows * chunks)

    highest, total = _merge(words, needed, dy)
    polls = 0
    while (total != total) & (polls < _POLLS):
        words = tl.load(partials + first + slot, needed, volatile=True)
        highest, total = _merge(words, needed, dy)
        polls += 1
    if total != total:
        for chunk in range(chunks):
            where, inside = _locate(first + chunk, chunks, rows, cols, BLOCK_N)
            words = tl.where(slot == chunk, _reduce(_load(x, dy, where, inside, ""), dy), words)
        highest, total = _merge(words, needed, dy)
    _store(out + offs, [opaque(v, USE_PDL) for v in behind], mask, (highest, total))


def _launches(function, problem, config, device, y, x=None, dy=None, dx=None):
    rows, cols = problem.shape
    given = {"x": x or y, "dy": dy, "out": dx or y, "cols": cols, "USE_PDL": supports_pdl(device)}
    if function is kept:
        return [Launch.of(kept, rows, config, **given)]
    chunks = cdiv(cols, config["BLOCK_N"])
    size, lag = rows * chunks, config["LAG"]
    given["partials"] = Operand.dense("partials", (size,), "int64", "scratch")
    given |= {"rows": Varying(rows), "size": Varying(size), "lag": Varying(lag)}
    slots = max(32 * config["num_warps"], triton.next_power_of_2(chunks))
    return [
        Launch.of(clear, cdiv(size, 1024), Config(BLOCK=1024, num_warps=4), **given).minor(),
        Launch.of(lagged, size + lag, config, **given, SLOTS=slots),
    ]


def _kept_configs(inputs, problem, device):
    for warps, registers, vectors in itertools.product((8, 16, 32), (64, 128), (2, 4)):
        block_n = 8 * vectors * 32 * warps // inputs
        most = min((registers - 40) // (4 * vectors), problem.shape[1] // block_n)
        if 32768 <= 32 * warps * registers <= 65536:
            for keep in {most, max(most - 1, 1)}:
                yield Config(BLOCK_N=block_n, KEEP=keep, num_warps=warps, maxnreg=registers)


def _lagged_configs(inputs, problem, device):
    for warps, vectors, lag_mib in itertools.product((4, 8), (2, 4), (6, 10, 16)):
        block_n = 8 * vectors * 32 * warps // inputs
        lag = lag_mib * 2**20 // (2 * inputs * block_n)
        yield Config(BLOCK_N=block_n, LAG=lag, num_warps=warps)


_PROBLEMS = rowwise.suite((2048, 65536), (1024, 131072), (512, 262144))
DESIGNS = [
    Design(name, kernel, _PROBLEMS, partial(configs, inputs), partial(_launches, function))
    for kernel, inputs in (("softmax", 1), ("softmax_backward", 2))
    for name, function, configs in (
        ("kept", kept, _kept_configs),
        ("lagged", lagged, _lagged_configs),
    )
]
