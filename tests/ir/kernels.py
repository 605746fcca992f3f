"""Kernels for the analysis to read. None of them is run, so the tensors are on the meta device."""

import runpy

import torch
import triton
import triton.language as tl

from tests.support import ROOT
from tunekit.core.footprint import Footprint
from tunekit.ir.analysis import Analysis
from tunekit.model import catalog

H100 = catalog.find("h100-sxm")
ANALYSIS = Analysis(H100)
ATTEND = runpy.run_path(str(ROOT / "examples" / "attention.py"))["attend"].fn


def tensor(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def attempt(kernel, grid, *args, **kwargs):
    return ANALYSIS.of_call(kernel, grid, args, kwargs)


def read(kernel, grid, *args, **kwargs):
    found = attempt(kernel, grid, *args, **kwargs)
    assert isinstance(found, Footprint), found
    return found


@triton.jit
def scale(x, y, n, stride, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + offs, 2 * tl.load(x + offs * stride, offs < n), offs < n)


@triton.jit
def gemm(a, b, c, M, N, K, BLOCK: tl.constexpr, STYLE: tl.constexpr):
    """The same product, with its operands reached in each of several ways."""
    row, col = tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK
    rows, cols = row + tl.arange(0, BLOCK)[:, None], col + tl.arange(0, BLOCK)[None, :]
    ks = tl.arange(0, 64)
    if STYLE == "block pointers":
        left = tl.make_block_ptr(a, (M, K), (K, 1), (row, 0), (BLOCK, 64), (1, 0))
        right = tl.make_block_ptr(b, (K, N), (N, 1), (0, col), (64, BLOCK), (1, 0))
    elif STYLE == "descriptors":
        left = tl.make_tensor_descriptor(a, (M, K), (K, 1), (BLOCK, 64))
        right = tl.make_tensor_descriptor(b, (K, N), (N, 1), (64, BLOCK))
    elif STYLE == "host descriptors":
        left, right = a, b
    else:
        down, across = rows * K, cols
        if STYLE == "clamped":
            across = tl.where(cols < N, cols, 0)
        if STYLE == "hinted columns":
            across = tl.multiple_of(cols % (N + 1), [1, BLOCK])
        if STYLE == "hinted rows":
            down = tl.multiple_of(row + tl.arange(0, BLOCK), BLOCK)[:, None] * (K + 1)
        if STYLE == "in heads":
            across = cols // 16 * 32 + cols % 16
        left, right = a + down + ks[None, :], b + ks[:, None] * N + across
    acc = tl.zeros((BLOCK, BLOCK), tl.float32)
    for k in range(0, K, 64):
        if STYLE == "block pointers":
            x, y = tl.load(left, boundary_check=(0, 1)), tl.load(right, boundary_check=(0, 1))
            left, right = tl.advance(left, (0, 64)), tl.advance(right, (64, 0))
        elif STYLE == "descriptors" or STYLE == "host descriptors":
            x, y = left.load([row, k]), right.load([k, col])
        else:
            mask = 2 * cols < N if STYLE == "doubled mask" else None
            x, y = tl.load(left), tl.load(right, mask)
            left, right = left + 64, right + 64 * N
        if STYLE == "turned":
            x = x.T
        if STYLE == "reordered":
            x = x.reshape(64, BLOCK).reshape(BLOCK, 64, can_reorder=True)
        if STYLE == "two precisions":
            acc = tl.dot(x, y, acc, input_precision="tf32")
        if STYLE == "gram":
            x = y.T
        acc = tl.dot(x, y, acc, input_precision="ieee")
    tl.store(c + rows * N + cols, acc)


@triton.jit
def persistent_gemm(a, b, c, N, BLOCK: tl.constexpr):
    across, offs = N // BLOCK, tl.arange(0, BLOCK)
    for tile in range(tl.program_id(0), across * across, tl.num_programs(0)):
        rows, cols = tile // across * BLOCK + offs[:, None], tile % across * BLOCK + offs[None, :]
        acc = tl.zeros((BLOCK, BLOCK), tl.float32)
        for k in range(0, N, BLOCK):
            left = tl.load(a + rows * N + k + offs[None, :])
            acc = tl.dot(left, tl.load(b + (k + offs[:, None]) * N + cols), acc)
        tl.store(c + rows * N + cols, acc)


@triton.jit
def square_sum(x, y, n, BLOCK: tl.constexpr, WHILE: tl.constexpr):
    x += tl.program_id(0) * n
    offs, acc = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
    if WHILE:
        start = 0
        while start < n:
            values = tl.load(x + start + offs, start + offs < n, 0).to(tl.float32)
            acc += values * values
            start += BLOCK
    else:
        for start in range(0, n, BLOCK):
            values = tl.load(x + start + offs, start + offs < n, 0).to(tl.float32)
            acc += values * values
    tl.store(y + tl.program_id(0), tl.sum(acc))


@triton.jit
def segment_sum(x, starts, y, WIDTH: tl.constexpr):
    segment, offs = tl.program_id(0), tl.arange(0, WIDTH)
    acc = tl.zeros((WIDTH,), tl.float32)
    for row in range(tl.load(starts + segment), tl.load(starts + segment + 1)):
        acc += tl.load(x + row * WIDTH + offs)
    tl.store(y + segment * WIDTH + offs, acc)


@triton.jit
def scatter_add(x, index, y, WIDTH: tl.constexpr):
    row, offs = tl.program_id(0), tl.arange(0, WIDTH)
    target = tl.load(index + row)
    if target < 0:
        return
    tl.atomic_add(y + target * WIDTH + offs, tl.load(x + row * WIDTH + offs))


@triton.jit
def shifting(x, y, n, BLOCK: tl.constexpr):
    """Its pointer starts misaligned, and moves by an aligned step before each load."""
    offs, acc = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
    pointers = x + 1 + offs
    for _ in range(n):
        acc += tl.load(pointers)
        pointers += BLOCK
        acc += tl.load(pointers)
    tl.store(y + offs, acc)


@triton.jit
def add_pair(pair, y, n):
    start = tl.program_id(0) * 1024
    if start >= n:
        return
    offs = start + tl.arange(0, 1024)
    tl.store(y + offs, tl.load(pair[0] + offs) + tl.load(pair[1] + offs))


@triton.jit
def fp4_product(x, y):
    rows, ks = tl.arange(0, 128), tl.arange(0, 64)
    packed = tl.load(x + rows[:, None] * 64 + ks[None, :])
    scales = tl.full((128, 4), 127, tl.uint8)
    product = tl.dot_scaled(packed, scales, "e2m1", packed.T, scales, "e2m1")
    tl.store(y + rows[:, None] * 128 + rows[None, :], product)


@triton.jit(noinline=True)
def apart(x):
    tl.store(x, tl.load(x) + 1)


@triton.jit
def odd(x, n, KIND: tl.constexpr):
    if KIND == "noinline":
        apart(x)
    if KIND == "unrolled":
        for _ in tl.static_range(400):
            x += n
            tl.store(x, 1)
    if KIND == "gather":
        offs = tl.arange(0, 64)
        tl.store(x + offs, tl.load(x + tl.load(x + offs).to(tl.int32)))
    if KIND == "endless":
        while n > 0:
            tl.store(x + n, 1)
            n += 1
    if KIND == "hash":
        state = n
        for _ in range(100):
            state = state * state * 1103515245 + 12345
            tl.store(x + (state & 63), 1)
    if KIND == "returns":
        for i in tl.static_range(40):
            if tl.load(x + i) > 0:  # noqa: SIM102 (each is a jump of its own)
                if tl.load(x + i + 1) > 0:
                    return
            tl.store(x + i, 1)
    if KIND == "periodic":
        for i in range(n):
            if i % 4 == 0:
                tl.store(x + i, 2.0 * i)
    if KIND == "pointer table":
        rows = tl.load(x).to(tl.pointer_type(tl.float32))
        for i in range(tl.load(x + 1)):
            offs = i * 64 + tl.arange(0, 64)
            tl.store(rows + offs, 2 * tl.load(rows + offs))
    tl.static_assert(KIND != "refused", "no such config")


@triton.jit
def adjusted_product(x, y, KIND: tl.constexpr):
    ks = tl.arange(0, 64)
    offs, acc = ks[:, None] * 64 + ks[None, :], tl.zeros((64, 64), tl.float32)
    for k in range(8):
        left, right = tl.load(x + k * 4096 + offs), tl.load(y + k * 4096 + offs)
        if KIND == "computed":
            right += 1
        if KIND == "late":
            right *= tl.load(y + k * 64 + ks)[None, :]
        acc = tl.dot(left, right, acc)
        if KIND == "decayed":
            acc *= 0.5
    tl.store(y + offs, acc)


@triton.jit
def add(x, y, out):
    offs = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + offs, tl.load(x + offs) + tl.load(y + offs))


@triton.jit
def normalize(x, BLOCK: tl.constexpr):
    pointers = x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(pointers)
    tl.store(pointers, row / tl.sum(row))
