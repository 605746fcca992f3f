"""Triton helpers for LAG: rows too long for one program, read from DRAM only once.

A program reduces one chunk of a row that lies ahead, and publishes the partial results. It then
writes the same chunk of an earlier row, which is still in L2, and whose other chunks' results have
been published meanwhile. Any that do not come, it computes itself. So no program has to be
resident, and the launch cannot hang under MPS, beside another stream, or in any order of programs.
"""

import triton
import triton.language as tl
from msgspec.structs import replace

from tunekit.core.arithmetic import cdiv
from tunekit.core.config import Config
from tunekit.core.device import Device
from tunekit.core.footprint import Footprint
from tunekit.core.kernel import access_bytes
from tunekit.core.launch import Launch, Operand, Varying
from tunekit.core.problem import Problem
from tunekit.kernels._pdl import pdl_wait, supports_pdl

# The bits of a partial result that is not there yet. Each is its own flag, so none needs a fence.
_MISSING = tl.constexpr(-1)
_POLLS = tl.constexpr(16)
_CLEAR_BLOCK, _CLEAR_WARPS = 1024, 4
_PREFETCH = tl.constexpr(
    "{ .reg .pred first; .reg .b32 thread; mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;"
    "@first cp.async.bulk.prefetch.L2.global [$1], $2; }"
)


def is_offered(problem: Problem, device: Device) -> bool:
    """It pays only with wide loads, and where all SMs share one L2."""
    wide = access_bytes(problem.item_bytes, problem.shape[1]) == 16
    return wide and device.arch.vendor == "nvidia"


def saves_traffic(problem: Problem, inputs: int, device: Device) -> bool:
    """Smaller inputs stay in L2 for a second launch."""
    rows, cols = problem.shape
    return inputs * rows * cols * problem.item_bytes > device.l2_bytes


@triton.jit
def clear(partials: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr, USE_PDL: tl.constexpr) -> None:
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(USE_PDL)
    tl.store(partials.to(tl.pointer_type(tl.int32)) + offs, _MISSING, offs < size)


def clear_launch(partials: Operand, device: Device) -> Launch:
    size, knobs = partials.span, Config(BLOCK=_CLEAR_BLOCK, num_warps=_CLEAR_WARPS)
    arguments = {"partials": partials, "size": Varying(size), "USE_PDL": supports_pdl(device)}
    return Launch.of(clear, cdiv(size, _CLEAR_BLOCK), knobs, **arguments).minor()


def footprint(combine: Footprint, step_loads: int, partials: Operand) -> Footprint:
    """That of the "combine" launch, plus the chunk ahead and the launch that clears."""
    programs = cdiv(partials.span, _CLEAR_BLOCK)
    clearing = Footprint(
        num_warps=_CLEAR_WARPS,
        programs=programs,
        tiles=programs,
        steps=1,
        stages=1,
        tile_elements=_CLEAR_BLOCK,
        dram_bytes=partials.size_bytes,
        step_load_bytes=0,
        tile_store_bytes=4 * _CLEAR_BLOCK,
    )
    return replace(
        combine,
        tile_accesses=combine.tile_accesses + combine.steps * step_loads,
        # The count has the reduction already, so the chunk ahead adds only its conversion and mask.
        tile_vector_ops=5 * combine.tile_vector_ops // 4,
        tile_barriers=combine.tile_barriers + 2 * combine.steps,
        minor=(clearing,),
    )


@triton.jit
def behind(row: tl.tensor, lag: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The row to write while `row` is reduced. At first it is `rows`, which every mask rejects."""
    return row if lag is None else tl.where(row < lag, rows, row - lag)


@triton.jit
def _bits(result: tl.tensor) -> tl.tensor:
    """A result that looks missing is a NaN, and becomes another."""
    bits = tl.sum(result).to(tl.int32, bitcast=True)
    return tl.where(bits == _MISSING, _MISSING - 1, bits)


@triton.jit
def _poll(ptrs: tl.tensor, found: tl.tensor, chunks: tl.tensor) -> tl.tensor:
    polled = ()
    for i in tl.static_range(len(found)):
        polled += (tl.load(ptrs + i * chunks, found[i] == _MISSING, found[i], volatile=True),)  # type: ignore[assignment]
    return polled


@triton.jit
def _first_missing(found: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """Each slot is read by one thread alone, so all threads agree on the answer."""
    missing = found[0] == _MISSING
    for i in tl.static_range(1, len(found)):
        missing |= found[i] == _MISSING
    return tl.min(tl.where(missing, slot, slot.numel))


@triton.jit
def exchange(
    REDUCE: tl.constexpr,
    inputs: tl.tensor,
    partials: tl.tensor,
    ahead: tl.tensor,
    tile: tl.tensor,
    chunk: tl.tensor,
    BLOCK_N: tl.constexpr,
    SLOTS: tl.constexpr,
    PADS: tl.constexpr,
) -> tl.tensor:
    """Publish a chunk of the row `ahead`, and return what `tiles.load_partials` would for `tile`.

    `REDUCE(inputs, tile, chunk, BLOCK_N)` gives a chunk's partial results. It has one place in the
    code, so they have the same bits whichever program computes them.
    """
    rows, chunks = tile[2], tl.cdiv(tile[3], BLOCK_N)
    row, target, slot = tl.sum(tile[0]), tl.sum(ahead), tl.arange(0, SLOTS)[None, :]
    words, stride = partials.to(tl.pointer_type(tl.int32)), len(PADS) * chunks
    needed, polls, found = slot < tl.where(row < rows, chunks, 0), 0, ()
    for i in tl.static_range(len(PADS)):
        found += (tl.where(needed, _MISSING, _bits(tl.full((1,), PADS[i], tl.float32))),)  # type: ignore[assignment]
    while chunk < chunks:
        found = _poll(words + row * stride + slot, found, chunks)
        wanted = tl.full((1, 1), target, tl.int64), 0, rows, tile[3]
        results, known = REDUCE(inputs, wanted, chunk, BLOCK_N), ()
        for i in tl.static_range(len(PADS)):
            bits = _bits(results[i])
            tl.store(words + target * stride + i * chunks + chunk, bits, target < rows)
            known += (tl.where(slot == tl.where(target == row, chunk, -1), bits, found[i]),)  # type: ignore[assignment]
        found, target, chunk = known, row, _first_missing(known, slot)
        while (chunk < chunks) & (polls < _POLLS):
            found = _poll(words + row * stride + slot, found, chunks)
            chunk, polls = _first_missing(found, slot), polls + 1
    return [bits.to(tl.float32, bitcast=True) for bits in found]  # type: ignore[var-annotated]


@triton.jit
def scalars(results: tl.tensor) -> tl.tensor:
    """One row's results with no layout, or the whole chunk would be converted to that of slots."""
    return [tl.sum(result) for result in results]


@triton.jit
def prefetch(
    matrix: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    tile: tl.tensor,
    chunk: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> None:
    """Into L2, since Triton cannot pipeline a loop that polls. It needs Hopper and 16-byte rows."""
    start = matrix + tl.minimum(tl.sum(row), tile[2] - 1) * stride + chunk * BLOCK_N
    values = tl.minimum(tile[3] - chunk * BLOCK_N, BLOCK_N)
    arguments = [start.to(tl.int64), values * matrix.dtype.element_ty.primitive_bitwidth // 8]
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", arguments, tl.int32, is_pure=False, pack=1)
