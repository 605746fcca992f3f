"""Triton helpers that locate, load, reduce and store a row kernel's tile.

`tile` is the tuple (row, pad, rows, cols): this program's row indices, its front padding, and the
matrix's shape. ALIGN is 1, except under REALIGN, where it is the number of values in 16 bytes.
The tile then starts `pad` values before its rows, on a 16-byte boundary, so that loads and stores
stay vectorized. A row held in registers is a tuple of one or two pieces: see `col_offsets`.
"""

import triton
import triton.language as tl


@triton.jit
def locate(
    cols: tl.tensor,
    stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ALIGN: tl.constexpr,
    PHASE: tl.constexpr,
) -> tl.tensor:
    """This program's row indices, front padding and chunk index, and the chunks in a row."""
    pid, chunk, pad = tl.program_id(0), 0, 0
    if ALIGN > 1:
        pad = pid % ALIGN * (stride % ALIGN) % ALIGN
    chunks = tl.cdiv(cols + pad, BLOCK_N)
    if PHASE != "single" and PHASE != "loop":
        pid, chunk = pid // chunks, pid % chunks
    # A program takes every ALIGN-th row, because those rows are misaligned by the same amount.
    first = (pid // ALIGN).to(tl.int64) * BLOCK_M
    row = (first + tl.arange(0, BLOCK_M)[:, None]) * ALIGN + pid % ALIGN
    return row, pad, chunk, chunks


@triton.jit
def chunk_offsets(chunk: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    return chunk * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]


@triton.jit
def col_offsets(
    chunk: tl.tensor, cols: tl.tensor, BLOCK_N: tl.constexpr, EXTRA_N: tl.constexpr
) -> tl.tensor:
    """A chunk's column offsets, in one or two pieces: 577 columns take 512 + 128, not 1024."""
    offs = chunk_offsets(chunk, BLOCK_N)
    if EXTRA_N:
        # The first piece is always full, so the compiler can drop its masks.
        tl.assume(cols >= BLOCK_N)
    return (offs, BLOCK_N + tl.arange(0, EXTRA_N)[None, :]) if EXTRA_N else (offs,)


@triton.jit
def col_mask(offs: tl.tensor, tile: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    _, pad, _, cols = tile
    return (offs - pad).to(tl.uint32) < cols if ALIGN > 1 else offs < cols


@triton.jit
def by_vector(values: tl.tensor, VEC: tl.constexpr) -> tl.tensor:
    """Put the VEC values of each load on a third axis. A thread reduces it with no barrier."""
    return values.reshape(values.shape[0], values.shape[1] // VEC, VEC)


@triton.jit
def row_sum(pieces: tl.tensor) -> tl.tensor:
    acc = tl.sum(pieces[0], 1, keep_dims=True)
    return acc + tl.sum(pieces[1], 1, keep_dims=True) if len(pieces) > 1 else acc


@triton.jit
def row_max(pieces: tl.tensor) -> tl.tensor:
    acc = tl.max(pieces[0], 1, keep_dims=True)
    return tl.maximum(acc, tl.max(pieces[1], 1, keep_dims=True)) if len(pieces) > 1 else acc


@triton.jit
def column_sum(values: tl.tensor) -> tl.tensor:
    """`tl.sum` down a tall tile meets bank conflicts for microseconds. An fp32 dot has none."""
    if values.shape[0] >= 16 and values.shape[1] >= 16:
        ones = tl.full((1, values.shape[0]), 1.0, tl.float32)
        total = tl.dot(ones, values, input_precision="ieee")
    else:
        total = tl.sum(values, 0, keep_dims=True)
    return total


@triton.jit
def load(
    matrix: tl.tensor,
    stride: tl.tensor,
    offs: tl.tensor,
    tile: tl.tensor,
    ALIGN: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tensor:
    """Load columns `offs - pad` as fp32. Values outside the rows are undefined."""
    row, pad, rows, cols = tile
    end = tl.cdiv(pad + cols, ALIGN) * ALIGN if ALIGN > 1 else cols
    ptrs = matrix + row * stride // ALIGN * ALIGN + offs
    return tl.load(ptrs, (row < rows) & (offs < end), eviction_policy=EVICT).to(tl.float32)


@triton.jit
def store(
    matrix: tl.tensor,
    stride: tl.tensor,
    offs: tl.tensor,
    values: tl.tensor,
    tile: tl.tensor,
    ALIGN: tl.constexpr,
    EVICT: tl.constexpr,
) -> None:
    row, pad, rows, cols = tile
    ptrs = matrix + row * stride // ALIGN * ALIGN + offs
    mask = col_mask(offs, tile, ALIGN)
    if ALIGN > 1:
        interior = (offs >= tl.cdiv(pad, ALIGN) * ALIGN) & (offs < (pad + cols) // ALIGN * ALIGN)
        tl.store(ptrs, values, (row < rows) & interior, eviction_policy=EVICT)
        # A row shares its first and last 16 bytes with its neighbours, so those take scalar stores.
        tl.store(ptrs, values, (row < rows) & (mask & ~interior))
    else:
        tl.store(ptrs, values, (row < rows) & mask, eviction_policy=EVICT)


@triton.jit
def store_partials(
    partials: tl.tensor, results: tl.tensor, tile: tl.tensor, chunk: tl.tensor, chunks: tl.tensor
) -> None:
    """Store up to three partial results for one chunk of each row, for the "combine" launch."""
    row, _, rows, _ = tile
    for i in tl.static_range(len(results)):
        tl.store(partials + (row * len(results) + i) * chunks + chunk, results[i], row < rows)


@triton.jit
def load_partials(
    partials: tl.tensor, tile: tl.tensor, chunks: tl.tensor, SLOTS: tl.constexpr, PADS: tl.constexpr
) -> tl.tensor:
    """Load every chunk's partial results. Slots past the last chunk get PADS."""
    row, _, rows, _ = tile
    offs, found = tl.arange(0, SLOTS)[None, :], ()
    ptrs, mask = partials + row * len(PADS) * chunks + offs, (row < rows) & (offs < chunks)
    for i in tl.static_range(len(PADS)):
        found += (tl.load(ptrs + i * chunks, mask, PADS[i]),)  # type: ignore[assignment]
    return found


@triton.jit
def opaque(values: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """The same values. The compiler then holds them in 16 bits, and not as widened earlier."""
    if PTX and values.dtype.primitive_bitwidth == 16:
        values = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [values], values.dtype, is_pure=False, pack=2
        )
    return values
