"""Triton helpers for FLAT: short dense rows of odd width, moved as one run of 16-byte vectors.

RUN is (size, rows, cols): a block of `rows` rows, in a tile of `size` 16-bit values that starts on
the 16-byte boundary before it. A program's blocks are all padded alike, so every column keeps its
place. A vector may end in the next row: that part is its tail. Arithmetic is done on the run as it
lies, and only what is to be reduced goes through shared memory, into a layout by rows.
"""

import triton
import triton.language as tl


@triton.jit
def _pad(RUN: tl.constexpr) -> tl.tensor:
    """The values before the block. The grid is a multiple of 8, or has a program for each block."""
    return tl.program_id(0) % 8 * (RUN[1] * RUN[2] % 8) % 8


@triton.jit
def _starts(RUN: tl.constexpr) -> tl.tensor:
    """Where each vector starts in the block."""
    return 8 * tl.arange(0, RUN[0] // 8) - _pad(RUN)


@triton.jit
def _gather(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    found = tl.gather(values.reshape(values.numel), index.reshape(index.numel), 0)
    return found.reshape(index.shape)


@triton.jit
def _locate(matrix: tl.tensor, block: tl.tensor, rows: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """The run's address, its values' pointers, and how many values the block has."""
    base = matrix + tl.cast(block, tl.int64) * (RUN[1] * RUN[2]) // 8 * 8
    offs = 8 * tl.arange(0, RUN[0] // 8)[:, None] + tl.arange(0, 8)[None, :]
    return base, base + offs, tl.minimum(rows - block * RUN[1], RUN[1]) * RUN[2]


@triton.jit
def load(matrix: tl.tensor, block: tl.tensor, rows: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Its first and last vector may hold values of the neighbouring blocks."""
    _, ptrs, count = _locate(matrix, block, rows, RUN)
    return tl.load(ptrs, (_starts(RUN) < count)[:, None], 0.0)


@triton.jit
def load_vector(vector: tl.tensor, DEFAULT: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """A value for each column, such as a weight, in every row of the run."""
    col = (_starts(RUN)[:, None] + tl.arange(0, 8)[None, :] + RUN[2]) % RUN[2]
    offs = tl.arange(0, triton.next_power_of_2(RUN[2]))
    # A load at `col` would have a layout of its own, and the loop would compute in both.
    return DEFAULT if vector is None else _gather(tl.load(vector + offs, offs < RUN[2]), col)


@triton.jit
def store(
    matrix: tl.tensor, values: tl.tensor, block: tl.tensor, rows: tl.tensor, RUN: tl.constexpr
) -> None:
    base, ptrs, count = _locate(matrix, block, rows, RUN)
    values, starts = values.to(matrix.dtype.element_ty), _starts(RUN)[:, None]
    tl.store(ptrs, values, (starts >= 0) & (starts + 8 <= count))
    if RUN[1] * RUN[2] % 8:
        # The block shares its first and last vector with its neighbours.
        lane, pad = tl.arange(0, 16), _pad(RUN)
        offs = tl.minimum(tl.where(lane < 8, lane, (pad + count) // 8 * 8 + lane - 8), RUN[0])
        own = (offs >= pad) & (offs < pad + count)
        tl.store(base + offs, _gather(values, offs % RUN[0]), own)


@triton.jit
def row_indices(block: tl.tensor, rows: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """The rows of the layout by rows, and which of them the block has."""
    index = tl.arange(0, triton.next_power_of_2(RUN[1]))
    return tl.cast(block, tl.int64) * RUN[1] + index, index < tl.minimum(
        rows - block * RUN[1], RUN[1]
    )


@triton.jit
def col_mask(RUN: tl.constexpr) -> tl.tensor:
    return tl.arange(0, triton.next_power_of_2(RUN[2]))[:, None] < RUN[2]


@triton.jit
def by_row(values: tl.tensor, PAD: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Columns by rows, in fp32. Lanes run along the last axis, so a thread keeps to one row."""
    col = tl.arange(0, triton.next_power_of_2(RUN[2]))[:, None]
    # Rows past the block repeat its last one.
    row = tl.minimum(tl.arange(0, triton.next_power_of_2(RUN[1])), RUN[1] - 1)[None, :]
    found = _gather(values, tl.where(col_mask(RUN), _pad(RUN) + row * RUN[2] + col, 0))
    return tl.where(col_mask(RUN), found.to(tl.float32), PAD)


@triton.jit
def spread(result: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Each row's result, at each of its values in the run."""
    # The row after that of each vector's head.
    later = (_starts(RUN) + RUN[2]) // RUN[2]
    is_tail = tl.arange(0, 8)[None, :] >= (later * RUN[2] - _starts(RUN))[:, None]
    row = tl.minimum(tl.maximum(tl.join(later - 1, later), 0), RUN[1] - 1)
    head, tail = _gather(result, row).split()
    return tl.where(is_tail, tail[:, None], head[:, None])


@triton.jit
def spread_pair(first: tl.tensor, second: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Two fp32 results in one word, for one trip through shared memory."""
    high, low = [each.to(tl.uint32, bitcast=True).to(tl.uint64) for each in (first, second)]
    words = spread(high << 32 | low, RUN)
    return [half.to(tl.uint32).to(tl.float32, bitcast=True) for half in (words >> 32, words)]


@triton.jit
def store_column_sums(sums: tl.tensor, values: tl.tensor, RUN: tl.constexpr) -> None:
    col, own = tl.arange(0, triton.next_power_of_2(RUN[2])), row_indices(0, RUN[1], RUN)[1]
    total = tl.sum(tl.where(own[None, :], by_row(values, 0.0, RUN), 0.0), 1)
    tl.store(sums + col, total, col < RUN[2])
