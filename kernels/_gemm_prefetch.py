"""Fetching a program's descriptors and first blocks into L2 while the kernel before it ends.

L2 is coherent, so this is safe even where that kernel is still writing them. Triton has no word
for it and cannot pass a descriptor to inline PTX, so the PTX names the kernel's parameter.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _ptx(parameter: int, instruction: str) -> str:
    return (
        "{ .reg .pred first; .reg .b32 thread; .reg .b64 map;"
        "mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;"
        f"mov.b64 map, gemm_persistent_param_{parameter}; cvta.param.u64 map, map;"
        f"@first {instruction}; }}"
    )


@triton.jit
def prefetch_descriptor(PARAMETER: tl.constexpr) -> None:
    ptx: tl.constexpr = _ptx(PARAMETER, "prefetch.tensormap [map]")
    tl.inline_asm_elementwise(ptx, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch_block(
    PARAMETER: tl.constexpr,
    batch: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> None:
    ptx: tl.constexpr = _ptx(
        PARAMETER, "cp.async.bulk.prefetch.tensor.3d.L2.global.tile [map, {$1, $2, $3}]"
    )
    at = [row, col, batch] if TRANSPOSED else [col, row, batch]
    at = [tl.cast(index, tl.int32) for index in at]
    tl.inline_asm_elementwise(ptx, "=r,r,r,r", at, tl.int32, is_pure=False, pack=1)
