"""The two Triton programs behind GEMM, and the pieces that they share."""

import triton
import triton.language as tl


@triton.jit
def _locate(
    tile: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GROUP_M: tl.constexpr,
    BATCHED: tl.constexpr,
) -> tl.tensor:
    """A tile's batch, first row and first column.

    Tiles run down GROUP_M tile rows before they move right, so that the programs in flight
    cover a compact block and share their panels of A and B in L2.
    """
    tile_rows, tile_cols = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    batch = 0
    if BATCHED:
        batch = tile // (tile_rows * tile_cols)
        tile = tile % (tile_rows * tile_cols)
    top = tile // (GROUP_M * tile_cols) * GROUP_M
    height = tl.minimum(tile_rows - top, GROUP_M)
    within = tile - top * tile_cols
    return batch, (top + within % height) * BLOCK_M, within // height * BLOCK_N


@triton.jit
def _finish(
    total: tl.tensor, bias: tl.tensor, col: tl.tensor, N: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tensor:
    """Add the bias and apply the activation, still in fp32."""
    if bias is not None:
        cols = col + tl.arange(0, total.shape[1])
        total += tl.load(bias + cols, cols < N).to(tl.float32)[None, :]
    if ACTIVATION == "relu":
        total = tl.where(total < 0, 0.0, total)
    elif ACTIVATION == "gelu":
        total *= 0.5 + 0.5 * tl.erf(total * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), for u = sqrt(2 / pi) * (x + 0.044715 x^3).
        total *= tl.sigmoid(total * (1.5957691216057308 + 0.07135481627260025 * total * total))
    elif ACTIVATION == "silu":
        total *= tl.sigmoid(total)
    return total


@triton.jit
def gemm_tiled(
    a: tl.tensor,
    b: tl.tensor,
    bias: tl.tensor,
    c: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    a_batch_stride: tl.tensor,
    a_m_stride: tl.tensor,
    a_k_stride: tl.tensor,
    b_batch_stride: tl.tensor,
    b_k_stride: tl.tensor,
    b_n_stride: tl.tensor,
    c_batch_stride: tl.tensor,
    c_m_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
    BATCHED: tl.constexpr,
    WHOLE_K: tl.constexpr,
    PRECISION: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """One program for each output tile, loading through pointers. It runs on any GPU."""
    batch, row, col = _locate(tl.program_id(0), M, N, BLOCK_M, BLOCK_N, GROUP_M, BATCHED)
    rows = row + tl.arange(0, BLOCK_M)[:, None]
    cols = col + tl.arange(0, BLOCK_N)[None, :]
    ks = tl.arange(0, BLOCK_K)
    # Offsets are 64-bit: an operand may have more than 2^31 elements.
    batch = tl.cast(batch, tl.int64)
    a += batch * a_batch_stride + rows.to(tl.int64) * a_m_stride
    b += batch * b_batch_stride + cols.to(tl.int64) * b_n_stride
    a += ks.to(tl.int64)[None, :] * a_k_stride
    b += ks.to(tl.int64)[:, None] * b_k_stride

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(K, BLOCK_K)):
        a_inside, b_inside = rows < M, cols < N
        if not WHOLE_K:
            a_inside &= ks[None, :] < K - step * BLOCK_K
            b_inside &= ks[:, None] < K - step * BLOCK_K
        total = tl.dot(
            tl.load(a, a_inside, 0.0), tl.load(b, b_inside, 0.0), total, input_precision=PRECISION
        )
        a += tl.cast(a_k_stride, tl.int64) * BLOCK_K
        b += tl.cast(b_k_stride, tl.int64) * BLOCK_K

    c += batch * c_batch_stride + rows.to(tl.int64) * c_m_stride + cols
    tl.store(c, _finish(total, bias, col, N, ACTIVATION), (rows < M) & (cols < N))


@triton.jit
def _load(
    source: tl.tensor, batch: tl.tensor, row: tl.tensor, col: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """The block at (row, col) of an operand that may be stored transposed."""
    if TRANSPOSED:
        block = source.load([batch, col, row])
        block = block.reshape(block.shape[1], block.shape[2]).T
    else:
        block = source.load([batch, row, col])
        block = block.reshape(block.shape[1], block.shape[2])
    return block


@triton.jit
def _store(
    c: tl.tensor,
    total: tl.tensor,
    bias: tl.tensor,
    batch: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    N: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    result = _finish(total, bias, col, N, ACTIVATION).to(c.dtype)
    c.store([batch, row, col], result.reshape(1, total.shape[0], total.shape[1]))


@triton.jit
def gemm_persistent(
    a: tl.tensor,
    b: tl.tensor,
    bias: tl.tensor,
    c: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    tiles: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
    SPLIT_STORE: tl.constexpr,
    BATCHED: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Programs that stay on their SMs and take tile after tile, through the TMA engine.

    The engine pads and clips at the edges, so nothing is masked. Flattening the two loops lets
    the pipeline fetch the next tile's operands while this one is stored.
    """
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        batch, row, col = _locate(tile, M, N, BLOCK_M, BLOCK_N, GROUP_M, BATCHED)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(K, BLOCK_K)):
            a_block = _load(a, batch, row, step * BLOCK_K, A_TRANSPOSED)
            b_block = _load(b, batch, step * BLOCK_K, col, B_TRANSPOSED)
            total = tl.dot(a_block, b_block, total, input_precision=PRECISION)

        if SPLIT_STORE:
            # Half the staging buffer leaves shared memory for one more stage.
            left, right = total.reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
            _store(c, left, bias, batch, row, col, N, ACTIVATION)
            _store(c, right, bias, batch, row, col + BLOCK_N // 2, N, ACTIVATION)
        else:
            _store(c, total, bias, batch, row, col, N, ACTIVATION)
