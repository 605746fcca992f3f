"""Layernorm's backward pass in one read, for rows of up to 16384 columns in any number of pieces.

The column sums take two registers for each value. So x, dy and the weights wait for the row's sums
in 16 bits, and are widened again. Under RELOAD they come from L1 again instead, and an L2 prefetch
takes the pipeline's place.
"""

import itertools

import triton
import triton.language as tl

from scripts.designs import Design
from tunekit.core.arithmetic import cdiv
from tunekit.core.config import Config
from tunekit.core.launch import Launch, Varying
from tunekit.kernels import rowwise
from tunekit.kernels._pdl import pdl_wait, supports_pdl
from tunekit.kernels.rowwise import persistent
from tunekit.kernels.rowwise.tiles import opaque

_PREFETCH = tl.constexpr(
    "{ .reg .pred first; .reg .b32 thread; mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;"
    "@first cp.async.bulk.prefetch.L2.global [$1], $2; }"
)


@triton.jit
def _prefetch(pointer, size):
    arguments = [pointer.to(tl.int64), tl.cast(size, tl.int32)]
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", arguments, tl.int32, is_pure=False, pack=1)


@triton.jit
def _load(row, offsets, COLS: tl.constexpr):
    return [tl.load(row + offs, offs < COLS, 0.0) for offs in offsets]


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
    BLOCK_N: tl.constexpr,
    PIECES: tl.constexpr,
    RELOAD: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    offsets, programs = (), tl.num_programs(0)
    for i in tl.static_range(PIECES):
        offsets += (i * BLOCK_N + tl.arange(0, BLOCK_N),)
    dweights = [tl.zeros((BLOCK_N,), tl.float32) for _ in offsets]
    dbiases = dweights
    pdl_wait(USE_PDL)
    held = _load(weight, offsets, COLS)

    for row in tl.range(tl.program_id(0), rows, programs, num_stages=STAGES):
        start = tl.cast(row, tl.int64) * COLS
        if RELOAD and USE_PDL:
            later = tl.cast(tl.minimum(row + 2 * programs, rows - 1), tl.int64) * COLS
            _prefetch(dy + later, 2 * COLS)
            _prefetch(x + later, 2 * COLS)
        grads, values = _load(dy + start, offsets, COLS), _load(x + start, offsets, COLS)
        mean, rstd = tl.load(stats + row), tl.load(stats + rows + row)
        weights = _load(weight, offsets, COLS) if RELOAD else [opaque(w, USE_PDL) for w in held]

        terms = tl.zeros((BLOCK_N // 8, 2), tl.float32)
        for i in tl.static_range(PIECES):
            wdy = grads[i].to(tl.float32) * weights[i].to(tl.float32)
            both = wdy, wdy * (values[i].to(tl.float32) - mean)
            terms += tl.join(*[tl.sum(each.reshape(BLOCK_N // 8, 8), 1) for each in both])
        c1, c2 = (tl.sum(terms, 0) * (1 / COLS)).split()

        new_weights, new_biases = (), ()
        for i in tl.static_range(PIECES):
            if RELOAD:
                again = [
                    tl.load(ptr + offsets[i], offsets[i] < COLS, 0.0, cache_modifier=".ca")
                    for ptr in (dy + start, x + start, weight)
                ]
            else:
                again = [opaque(piece, USE_PDL) for piece in (grads[i], values[i], held[i])]
            grad, value, w = [piece.to(tl.float32) for piece in again]
            xhat = (value - mean) * rstd
            result = (grad * w - c1 - xhat * (c2 * rstd)) * rstd
            tl.store(dx + start + offsets[i], result, offsets[i] < COLS)
            new_weights += (dweights[i] + grad * xhat,)
            new_biases += (dbiases[i] + grad,)
        dweights, dbiases = new_weights, new_biases

    sums += 2 * tl.program_id(0) * COLS
    for i in tl.static_range(PIECES):
        tl.store(sums + offsets[i], dweights[i], offsets[i] < COLS)
        tl.store(sums + COLS + offsets[i], dbiases[i], offsets[i] < COLS)


def _launches(problem, config, device, dweight, dbias, **given):
    rows, cols = problem.shape
    programs = min(rows, device.sms * config["programs_per_sm"])
    sums = persistent.column_sums(programs, 2, cols)
    given |= {
        "sums": sums,
        "rows": Varying(rows),
        "COLS": cols,
        "PIECES": cdiv(cols, config["BLOCK_N"]),
        "STAGES": config["num_stages"],
        "USE_PDL": supports_pdl(device),
    }
    main = Launch.of(layernorm_backward, programs, config, **given)
    return [main, persistent.reduce_launch(sums, cols, device, dweight, dbias)]


def _configs(problem, device):
    cols = problem.shape[1]
    for warps, resident in itertools.product((4, 8, 16, 32), (1, 2, 3)):
        block_n, budget = 8 * 32 * warps, min(65536 // (32 * warps * resident) // 8 * 8, 255)
        pieces = cdiv(cols, block_n)
        if pieces * block_n > 1.25 * cols or not budget / 3 < 24 * pieces <= budget - 16:
            continue
        tile = Config(BLOCK_N=block_n, programs_per_sm=resident, num_warps=warps, maxnreg=budget)
        yield tile.replace(RELOAD=True, num_stages=1)
        if 32 * pieces <= budget - 24:
            yield from (tile.replace(RELOAD=False, num_stages=stages) for stages in (3, 4))


_PROBLEMS = rowwise.suite((16384, 3072), (16384, 5120), (8192, 8192), (8192, 12288), (4096, 16384))
DESIGNS = [Design("pieces", "layernorm_backward", _PROBLEMS, _configs, _launches)]
