"""GEMM whose last, partly filled wave is split along K over all SMs.

This is stream-K's balance with split-K's locality. Stream-K starts each program at another place
along K, so that with a long K no two share a panel in L2. Here a work item is a tile and one of
SPLIT_K ranges of K. Whole waves of items run as usual, and each item that is left runs in `parts`.
A second launch adds the partial tiles in a fixed order. There is no batch, bias or activation.
"""

import itertools

import triton
import triton.language as tl

from scripts.designs import Design
from tunekit.core.arithmetic import cdiv
from tunekit.core.config import Config
from tunekit.core.launch import Descriptor, Launch, Operand, Varying
from tunekit.core.problem import Problem
from tunekit.kernels._pdl import pdl_wait, supports_pdl
from tunekit.kernels.gemm import _descriptor
from tunekit.kernels.gemm.kernel import _load, _store, _tile_coords
from tunekit.kernels.gemm.tiling import transposed

_GROUP_M, _STORE_N, _SLAB = map(tl.constexpr, (8, 32, 16))


@triton.jit
def _product(
    acc, a, b, row, col, first, steps, A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr
):
    BLOCK_K: tl.constexpr = a.block_shape[2 - A_TRANSPOSED]
    for step in range(steps):
        k = (first + step) * BLOCK_K
        acc = tl.dot(_load(a, 0, row, k, A_TRANSPOSED), _load(b, 0, k, col, B_TRANSPOSED), acc)
    return acc


@triton.jit
def gemm(
    a,
    b,
    c,
    partials,
    M,
    N,
    steps,
    whole,
    parts,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPLIT_K: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """The first `whole` items stay whole. The others' parts come first in `partials`."""
    pid, tiles = tl.program_id(0), tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    last_parts = (tiles * SPLIT_K - whole) * parts
    zeros = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    pdl_wait(USE_PDL)
    for item in tl.range(pid, whole, tl.num_programs(0), flatten=True):
        split, row, col = _tile_coords(item, M, N, BLOCK_M, BLOCK_N, _GROUP_M, True)
        acc = _product(zeros, a, b, row, col, split * steps, steps, A_TRANSPOSED, B_TRANSPOSED)
        if SPLIT_K == 1:
            _store(c, acc, None, 0, row, col, M, N, _STORE_N, True, "none", False)
        else:
            _store(
                partials, acc, None, last_parts + item, 0, 0, M, N, _STORE_N, True, "none", False
            )
    if pid < last_parts:
        split, row, col = _tile_coords(whole + pid // parts, M, N, BLOCK_M, BLOCK_N, _GROUP_M, True)
        first, end = pid % parts * steps // parts, (pid % parts + 1) * steps // parts
        acc = _product(
            zeros, a, b, row, col, split * steps + first, end - first, A_TRANSPOSED, B_TRANSPOSED
        )
        _store(partials, acc, None, pid, 0, 0, M, N, _STORE_N, True, "none", False)


@triton.jit
def add_parts(
    partials,
    c,
    M,
    N,
    whole,
    parts,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPLIT_K: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """A program takes a slab of rows from one tile that has partial results."""
    SLABS: tl.constexpr = BLOCK_M // _SLAB
    tiles = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    tile = tiles - 1 - tl.program_id(0) // SLABS
    offs_m = tl.program_id(0) % SLABS * _SLAB + tl.arange(0, _SLAB)[:, None]
    offs_n, last_parts = tl.arange(0, BLOCK_N)[None, :], (tiles * SPLIT_K - whole) * parts
    pdl_wait(USE_PDL)
    acc = tl.zeros((_SLAB, BLOCK_N), tl.float32)
    for split in tl.static_range(SPLIT_K):
        item = split * tiles + tile
        first = tl.where(item < whole, last_parts + item, (item - whole) * parts)
        for slot in tl.range(first, first + tl.where(item < whole, 1, parts), loop_unroll_factor=4):
            acc += tl.load(partials + (slot * BLOCK_M + offs_m) * BLOCK_N + offs_n)
    _, row, col = _tile_coords(tile, M, N, BLOCK_M, BLOCK_N, _GROUP_M, False)
    offs_m, offs_n = row + offs_m, col + offs_n
    tl.store(c + offs_m.to(tl.int64) * N + offs_n, acc, (offs_m < M) & (offs_n < N))


def _waves(problem, config, device):
    """The tiles, the items in whole waves, and the parts of each item that is left."""
    m, n, _ = problem.shape
    tiles = cdiv(m, config["BLOCK_M"]) * cdiv(n, config["BLOCK_N"])
    left = tiles * config["SPLIT_K"] % device.sms
    return tiles, tiles * config["SPLIT_K"] - left, min(device.sms // max(left, 1), 12)


def _launches(problem, config, device, a, b, c):
    (m, n, k), (tiles, whole, parts) = problem.shape, _waves(problem, config, device)
    block_m, block_n, block_k, splits = map(
        config.get, ("BLOCK_M", "BLOCK_N", "BLOCK_K", "SPLIT_K")
    )
    slots = device.sms + whole * (splits > 1)
    partials = Operand.dense("partials", (slots, block_m, block_n), "float32", "scratch")
    flips, store = transposed(problem), (1, block_m, _STORE_N.value)
    shared = {"M": m, "N": n, "whole": Varying(whole), "parts": Varying(parts)}
    shared["USE_PDL"] = supports_pdl(device)
    main = Launch.of(
        gemm,
        device.sms,
        config,
        **shared,
        a=_descriptor(a, block_m, block_k, flips[0]),
        b=_descriptor(b, block_k, block_n, flips[1]),
        c=Descriptor(c, store),
        partials=Descriptor(partials, store),
        steps=Varying(cdiv(k, block_k * splits)),
        A_TRANSPOSED=int(flips[0]),
        B_TRANSPOSED=int(flips[1]),
    )
    programs = (tiles if splits > 1 else tiles - whole) * block_m // _SLAB.value
    knobs = config.replace(num_warps=4, num_stages=1)
    return [main, Launch.of(add_parts, programs, knobs, **shared, partials=partials, c=c).minor()]


def _configs(problem, device):
    thin = [(64, 64, 256, 4, 3), (64, 128, 128, 4, 4), (64, 256, 64, 4, 5)]
    square = [(128, 256, 64, 8, 4), (256, 128, 64, 8, 3), (128, 128, 64, 4, 6)]
    for tile, splits in itertools.product(thin if problem.shape[0] <= 64 else square, (1, 2, 3)):
        names = "BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages"
        config = Config(dict(zip(names, tile, strict=True)), SPLIT_K=splits)
        tiles, whole, parts = _waves(problem, config, device)
        if whole < tiles * splits and parts > 1 and (splits == 1 or 0 < whole <= 2 * device.sms):
            yield config


_PROBLEMS = [
    Problem((3072, 768, 32768), "bfloat16", Config(layout="tn")),
    Problem((2048, 768, 3072), "bfloat16"),
    Problem((32, 5120, 5120), "bfloat16"),
    Problem((8192, 2304, 768), "bfloat16"),
    Problem((4096, 14336, 8192), "bfloat16", Config(layout="tn")),
]
DESIGNS = [Design("split_wave", "gemm", _PROBLEMS, _configs, _launches)]
