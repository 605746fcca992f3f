"""A warp-specialized GEMM in Gluon. The interpreter cannot run it, so it has only been compiled.

One warp loads through TMA into a ring of buffers. With one consumer, all other warps share a tile.
With two (CUTLASS's ping-pong), warpgroups take tiles in turn, so that one's epilogue overlaps the
other's dots. There is no batch, bias or activation.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from scripts.designs import Design
from tunekit.core.arithmetic import cdiv
from tunekit.core.config import Config
from tunekit.core.launch import Descriptor, Launch, Operand, Varying
from tunekit.core.problem import Problem
from tunekit.kernels._pdl import pdl_wait
from tunekit.kernels.gemm.kernel import _tile_coords
from tunekit.kernels.gemm.tiling import transposed

# Triton 3.6 has these under the longer names.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.jit
def _barriers(COUNT: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=1)
    return barriers


@gluon.jit
def _buffers(desc, COUNT: gl.constexpr):
    shape: gl.constexpr = desc.block_type.shape
    return gl.allocate_shared_memory(desc.dtype, [COUNT, shape[0], shape[1]], desc.layout)


@gluon.jit
def _coords(turn, M, N, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr):
    tile = gl.program_id(0) + turn * gl.num_programs(0)
    return _tile_coords(tile, M, N, BLOCK_M, BLOCK_N, 8, False)[1:]


@gluon.jit
def _produce(a, b, ring, sizes, TILE: gl.constexpr):
    a_buffers, b_buffers, ready, empty = ring
    M, N, steps, turns = sizes
    for turn in range(turns):
        row, col = _coords(turn, M, N, TILE[0], TILE[1])
        for step in range(steps):
            count, k = turn * steps + step, step * TILE[2]
            slot = count % ready.shape[0]
            # A new barrier counts as past the odd phase, so the first lap does not wait.
            mbarrier.wait(empty.index(slot), count // ready.shape[0] & 1 ^ 1)
            mbarrier.expect(ready.index(slot), a.block_type.nbytes + b.block_type.nbytes)
            a_at, b_at = [k, row] if TILE[3] else [row, k], [col, k] if TILE[4] else [k, col]
            _tma_load(a, a_at, ready.index(slot), a_buffers.index(slot))
            _tma_load(b, b_at, ready.index(slot), b_buffers.index(slot))


@gluon.jit
def _store(c, buffer, values, row, col):
    HALF: gl.constexpr = values.shape[1] // 2
    if buffer.shape[1] <= HALF:
        left, right = values.reshape(values.shape[0], 2, HALF).permute(0, 2, 1).split()
        _store(c, buffer, left, row, col)
        _store(c, buffer, right, row, col + HALF)
    else:
        tma.store_wait(0)
        _barrier()
        buffer.store(values)
        hopper.fence_async_shared()
        _barrier()
        _tma_store(c, [row, col], buffer)


@gluon.jit
def _consume(c, staging, order, ring, sizes, TILE: gl.constexpr, INDEX: gl.constexpr):
    a_buffers, b_buffers, ready, empty = ring
    M, N, steps, turns = sizes
    BLOCK_M: gl.constexpr = TILE[0]
    BLOCK_N: gl.constexpr = TILE[1]
    STAGES: gl.constexpr = ready.shape[0]
    CONSUMERS: gl.constexpr = order.shape[0]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, BLOCK_N, 16])
    for turn in range(INDEX, turns, CONSUMERS):
        # Without this order, a consumer that is laps ahead would mistake an old phase for its own.
        if CONSUMERS == 2:
            mbarrier.wait(order.index(INDEX), turn // 2 & 1 ^ (1 - INDEX))
        acc = gl.zeros([BLOCK_M, BLOCK_N], gl.float32, layout)
        for count in range(turn * steps, (turn + 1) * steps):
            mbarrier.wait(ready.index(count % STAGES), count // STAGES & 1)
            a_block, b_block = a_buffers.index(count % STAGES), b_buffers.index(count % STAGES)
            left = a_block.permute([1, 0]) if TILE[3] else a_block
            right = b_block.permute([1, 0]) if TILE[4] else b_block
            pending = hopper.warpgroup_mma(left, right, acc, is_async=True)
            # The dot before this one is then complete, so its buffers are free.
            acc = hopper.warpgroup_mma_wait(1, deps=[pending])
            _barrier()
            mbarrier.arrive(empty.index((count + STAGES - 1) % STAGES), pred=count > turn * steps)
        if CONSUMERS == 2:
            mbarrier.arrive(order.index(1 - INDEX))
        acc = hopper.warpgroup_mma_wait(0, deps=[acc])
        _barrier()
        mbarrier.arrive(empty.index(((turn + 1) * steps - 1) % STAGES))
        row, col = _coords(turn, M, N, TILE[0], TILE[1])
        _store(c, staging.index(INDEX), acc.to(c.dtype), row, col)
    tma.store_wait(0)


@gluon.jit
def gemm(
    a,
    b,
    c,
    M,
    N,
    steps,
    TILE: gl.constexpr,
    STAGES: gl.constexpr,
    CONSUMERS: gl.constexpr,
    USE_PDL: gl.constexpr,
):
    """TILE is M, N and K of a block, and whether A and B are stored transposed."""
    tiles = gl.cdiv(M, TILE[0]) * gl.cdiv(N, TILE[1])
    sizes = M, N, steps, gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0))
    ring = _buffers(a, STAGES), _buffers(b, STAGES), _barriers(STAGES), _barriers(STAGES)
    staging, order = _buffers(c, CONSUMERS), _barriers(CONSUMERS)
    hopper.fence_async_shared()
    pdl_wait(USE_PDL)
    if CONSUMERS == 1:
        gl.warp_specialize(
            [
                (_consume, (c, staging, order, ring, sizes, TILE, 0)),
                (_produce, (a, b, ring, sizes, TILE)),
            ],
            [1],
            [40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (c, staging, order, ring, sizes, TILE, 0)),
                (_consume, (c, staging, order, ring, sizes, TILE, 1)),
                (_produce, (a, b, ring, sizes, TILE)),
            ],
            [4, 1],
            [232, 40],
        )


def _descriptor(operand, rows, cols, flipped=False):
    matrix = Operand(operand.name, operand.shape[1:], operand.strides[1:], operand.dtype)
    block = [cols, rows] if flipped else [rows, cols]
    layout = gl.NVMMASharedLayout.get_default_for(block, gl.float16)
    return Descriptor(matrix.transposed() if flipped else matrix, tuple(block), repr(layout))


def _launches(problem, config, device, a, b, c):
    (m, n, k), flips = problem.shape, transposed(problem)
    block_m, block_n, block_k = map(config.get, ("BLOCK_M", "BLOCK_N", "BLOCK_K"))
    launch = Launch.of(
        gemm,
        min(cdiv(m, block_m) * cdiv(n, block_n), device.sms),
        config,
        a=_descriptor(a, block_m, block_k, flips[0]),
        b=_descriptor(b, block_k, block_n, flips[1]),
        c=_descriptor(c, block_m, config["STORE_N"]),
        M=Varying(m),
        N=Varying(n),
        steps=Varying(cdiv(k, block_k)),
        TILE=(block_m, block_n, block_k, *flips),
        USE_PDL=True,
    )
    return [launch]


def _configs(problem, device):
    names = "BLOCK_M", "BLOCK_N", "BLOCK_K", "STORE_N", "STAGES", "CONSUMERS", "num_warps"
    for values in (
        (128, 256, 64, 128, 4, 1, 8),
        (256, 128, 64, 64, 4, 1, 8),
        (128, 128, 64, 128, 6, 1, 8),
        (128, 128, 64, 64, 6, 2, 4),
        (64, 256, 64, 64, 5, 2, 4),
    ):
        yield Config(dict(zip(names, values, strict=True)), maxnreg=168)


_PROBLEMS = [
    Problem((4096, 4096, 4096), "bfloat16"),
    Problem((2048, 768, 3072), "bfloat16"),
    Problem((32768, 3072, 768), "bfloat16"),
    Problem((8192, 2048, 8192), "bfloat16", Config(layout="nn")),
    Problem((8192, 2048, 8192), "bfloat16", Config(layout="tn")),
]
DESIGNS = [Design("specialized", "gemm", _PROBLEMS, _configs, _launches)]
