"""The last launch of a persistent backward pass, which adds up its groups' column sums."""

import triton
import triton.language as tl

from tunekit.core.arithmetic import cdiv, next_power_of_2
from tunekit.core.config import Config
from tunekit.core.device import Device
from tunekit.core.footprint import Footprint
from tunekit.core.kernel import access_bytes
from tunekit.core.launch import Launch, Operand, Varying
from tunekit.kernels._pdl import pdl_wait, supports_pdl

_WARPS = 8


@triton.jit
def reduce_column_sums(
    sums: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    groups: tl.tensor,
    cols: tl.tensor,
    NUM_GRADS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Add up `sums[group, grad, col]` over the groups. Programs alternate between the gradients."""
    grad = tl.program_id(0) % NUM_GRADS
    offs = tl.program_id(0) // NUM_GRADS * BLOCK_N + tl.arange(0, BLOCK_N)
    pdl_wait(USE_PDL)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, groups, BLOCK_M):
        group = start + tl.arange(0, BLOCK_M)[:, None].to(tl.int64)
        ptrs = sums + (NUM_GRADS * group + grad) * cols + offs
        acc += tl.load(ptrs, (group < groups) & (offs < cols), 0.0)
    result = tl.sum(acc, 0)
    if dweight is not None:
        tl.store(dweight + offs, result, offs < cols * (1 - grad))
    if dbias is not None:
        tl.store(dbias + offs, result, offs < cols * grad)


def scratch(groups: int, num_grads: int, cols: int) -> Operand:
    return Operand.dense("sums", (groups, num_grads, cols), "float32", "scratch")


def launch(
    sums: Operand, cols: int, device: Device, dweight: Operand | None, dbias: Operand | None
) -> Launch:
    """`cols` may be `Fixed`, so that the masks fold away."""
    groups, num_grads, _ = sums.shape
    block_m, block_n = _tile(cols)
    return Launch.of(
        reduce_column_sums,
        num_grads * cdiv(cols, block_n),
        Config(BLOCK_M=block_m, BLOCK_N=block_n, num_warps=_WARPS),
        sums=sums,
        dweight=dweight,
        dbias=dbias,
        groups=Varying(groups),
        cols=cols,
        NUM_GRADS=num_grads,
        USE_PDL=supports_pdl(device),
    ).minor()


def footprint(cols: int, groups: int, num_grads: int, item: int) -> Footprint:
    block_m, block_n = _tile(cols)
    programs, steps = num_grads * cdiv(cols, block_n), cdiv(groups, block_m)
    return Footprint(
        num_warps=_WARPS,
        programs=programs,
        tiles=programs,
        steps=steps,
        stages=1,
        tile_elements=block_m * block_n,
        # The sums are mostly still in L2, but are written back to DRAM in the end.
        dram_bytes=4 * groups * cols,
        step_load_bytes=4 * min(block_m, groups) * block_n,
        tile_store_bytes=block_n * item,
        tile_accesses=steps * block_m * block_n * 4 // access_bytes(4, cols),
        tile_vector_ops=block_m * block_n * (6 * steps + 10),
        tile_reductions=2,
        tile_barriers=2,
    )


def _tile(cols: int) -> tuple[int, int]:
    """Narrow enough to give every SM a program, and as tall as fits."""
    block_n = min(max(next_power_of_2(cols) // 128, 8), 1024)
    return 4096 // block_n, block_n
