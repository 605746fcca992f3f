"""Triton helpers that find, load and store a row kernel's tile.

`tile` is (row, lead, rows, cols): this program's rows, their lead, and the matrix's shape.
VECTOR is 1 unless rows start off 16-byte boundaries. Then it is the number of values in 16
bytes, and tiles start `lead` values before the row so that their loads and stores stay wide.
"""

import triton
import triton.language as tl


@triton.jit
def locate(
    cols: tl.tensor,
    stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    VECTOR: tl.constexpr,
    PHASE: tl.constexpr,
) -> tl.tensor:
    """This program's rows, their lead, its chunk of them, and the number of chunks."""
    program, chunk, lead = tl.program_id(0), 0, 0
    if VECTOR > 1:
        lead = program % VECTOR * (stride % VECTOR) % VECTOR
    chunks = tl.cdiv(cols + lead, BLOCK_N)
    if PHASE == "summarize" or PHASE == "finish":
        program, chunk = program // chunks, program % chunks
    # Rows that are VECTOR apart have the same lead.
    first = (program // VECTOR).to(tl.int64) * BLOCK_M
    row = (first + tl.arange(0, BLOCK_M)[:, None]) * VECTOR + program % VECTOR
    return row, lead, chunk, chunks


@triton.jit
def pieces(
    chunk: tl.tensor, cols: tl.tensor, BLOCK_N: tl.constexpr, EXTRA_N: tl.constexpr
) -> tl.tensor:
    """The columns of a chunk. Two pieces hold 577 columns in 512 + 128, where one takes 1024."""
    at = chunk * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    if EXTRA_N:
        # The first piece is full, and so needs no masks.
        tl.assume(cols >= BLOCK_N)
    return (at, BLOCK_N + tl.arange(0, EXTRA_N)[None, :]) if EXTRA_N else (at,)


@triton.jit
def runs(values: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """A third axis of the values that one thread loaded together. Reducing it needs no barrier."""
    return values.reshape(values.shape[0], values.shape[1] // RUN, RUN)


@triton.jit
def row_sum(pieces: tl.tensor) -> tl.tensor:
    total = tl.sum(pieces[0], 1, keep_dims=True)
    return total + tl.sum(pieces[1], 1, keep_dims=True) if len(pieces) > 1 else total


@triton.jit
def row_max(pieces: tl.tensor) -> tl.tensor:
    peak = tl.max(pieces[0], 1, keep_dims=True)
    return tl.maximum(peak, tl.max(pieces[1], 1, keep_dims=True)) if len(pieces) > 1 else peak


@triton.jit
def load(
    matrix: tl.tensor,
    stride: tl.tensor,
    at: tl.tensor,
    tile: tl.tensor,
    VECTOR: tl.constexpr,
    POLICY: tl.constexpr,
) -> tl.tensor:
    """Columns `at - lead` in fp32. What lies outside the rows is undefined."""
    row, lead, rows, cols = tile
    end = tl.cdiv(lead + cols, VECTOR) * VECTOR if VECTOR > 1 else cols
    pointers = matrix + row * stride // VECTOR * VECTOR + at
    return tl.load(pointers, (row < rows) & (at < end), eviction_policy=POLICY).to(tl.float32)


@triton.jit
def store(
    matrix: tl.tensor,
    stride: tl.tensor,
    at: tl.tensor,
    values: tl.tensor,
    tile: tl.tensor,
    VECTOR: tl.constexpr,
    POLICY: tl.constexpr,
) -> None:
    row, lead, rows, cols = tile
    pointers = matrix + row * stride // VECTOR * VECTOR + at
    inside = within(at, tile, VECTOR)
    if VECTOR > 1:
        whole = (at >= tl.cdiv(lead, VECTOR) * VECTOR) & (at < (lead + cols) // VECTOR * VECTOR)
        tl.store(pointers, values, (row < rows) & whole, eviction_policy=POLICY)
        # The two vectors that a row shares with its neighbours go value by value.
        tl.store(pointers, values, (row < rows) & (inside & ~whole))
    else:
        tl.store(pointers, values, (row < rows) & inside, eviction_policy=POLICY)


@triton.jit
def within(at: tl.tensor, tile: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    _, lead, _, cols = tile
    return (at - lead).to(tl.uint32) < cols if VECTOR > 1 else at < cols


@triton.jit
def save_pair(
    partials: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    row: tl.tensor,
    chunk: tl.tensor,
    rows: tl.tensor,
    chunks: tl.tensor,
) -> None:
    """Leave two numbers about one chunk of each row for the next launch."""
    pointers = partials + 2 * row * chunks + chunk
    tl.store(pointers, first, row < rows)
    tl.store(pointers + chunks, second, row < rows)


@triton.jit
def load_pairs(
    partials: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    chunks: tl.tensor,
    PARTS: tl.constexpr,
    PADDING: tl.constexpr,
) -> tl.tensor:
    """Every chunk's two numbers. Past the last chunk they are PADDING and zero."""
    part = tl.arange(0, PARTS)[None, :]
    pointers, inside = partials + 2 * row * chunks + part, (row < rows) & (part < chunks)
    return tl.load(pointers, inside, PADDING), tl.load(pointers + chunks, inside, 0.0)
