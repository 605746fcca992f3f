"""Cross-entropy of each row of logits against a class index, and its gradient, in fp32.

    z = scale * logits, or softcap * tanh(scale * logits)
    q = weight * ((1 - smoothing) * one_hot(target) + smoothing / cols)
    loss = sum(q * (logsumexp(z) - z))
    dz = dloss * (sum(q) * softmax(z) - q)

One program takes one row. One Triton function makes all four kernels: it reduces the row if it is
given `loss`, and writes the gradient if it is given `dlogits`. The fused head's two kernels write
the gradient over a chunk of logits, whose rows are padded for cuBLAS. The one that also reduces
the row needs it twice. It holds the first KEEP blocks in registers, so that L2 can hold the rest.

`stats` holds a row's logsumexp as two terms, max(z) and log(sum(exp(z - max(z)))), since their sum
would round away the second. `counts` is what a row adds to the divisor of a mean: its target's
weight, 0 if it is ignored, and -inf if its target is out of range.
"""

from typing import TYPE_CHECKING, Any

import triton
import triton.language as tl

from tunekit.core.problem import Problem
from tunekit.kernels import rowwise
from tunekit.kernels._pdl import pdl_wait
from tunekit.kernels.rowwise.tiles import opaque

if TYPE_CHECKING:
    from torch import Tensor

_LOG2_E = tl.constexpr(1.4426950408889634)


def reference(problem: Problem, logits: "Tensor", target: "Tensor") -> dict[str, "Tensor"]:
    import torch

    wide, index = torch.promote_types(logits.dtype, torch.float32), target[:, None]
    loss = -logits.log_softmax(-1, dtype=wide).gather(1, index)
    row_max = logits.amax(1, keepdim=True).to(wide)
    stats = torch.cat([row_max, loss - (row_max - logits.gather(1, index))], 1)
    return {"loss": loss[:, 0], "stats": stats, "counts": torch.ones_like(loss[:, 0])}


def _reference_gradient(logits: "Tensor", target: "Tensor", dloss: "Tensor | None") -> "Tensor":
    import torch

    grad = logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    grad.scatter_(1, target[:, None], grad.gather(1, target[:, None]) - 1)
    return (grad if dloss is None else grad.mul_(dloss[:, None])).to(logits.dtype)


def reference_backward(problem: Problem, stats: "Tensor", **given: Any) -> dict[str, "Tensor"]:
    return {"dlogits": _reference_gradient(**given)}


def reference_head(problem: Problem, logits: "Tensor", target: "Tensor") -> dict[str, "Tensor"]:
    return reference(problem, logits, target) | {
        "logits": _reference_gradient(logits, target, None)
    }


def reference_head_backward(problem: Problem, stats: "Tensor", **given: Any) -> dict[str, "Tensor"]:
    return {"logits": _reference_gradient(**given)}


def prepare_backward(logits: "Tensor", target: "Tensor", stats: "Tensor", dloss: "Tensor") -> None:
    stats.copy_(reference(Problem((), ""), logits, target)["stats"])


def _liger(logits: "Tensor", target: "Tensor") -> Any:
    """Its one kernel also writes the gradient over the logits, if they require one."""
    import torch

    forward = rowwise.liger("cross_entropy").cross_entropy_forward
    settings = None, -100, 0.0, 0.0, "none", None, False
    return forward(logits, target, *settings, loss_dtype=torch.float32)


def liger(problem: Problem, logits: "Tensor", target: "Tensor") -> dict[str, "Tensor"]:
    return {"loss": _liger(logits, target)[0]}


def liger_head(problem: Problem, logits: "Tensor", target: "Tensor") -> dict[str, "Tensor"]:
    loss, *_, grad = _liger(logits.detach().requires_grad_(), target)
    return {"loss": loss, "logits": grad.detach()}


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """exp2 is one instruction, while exp adds three to keep subnormals."""
    return tl.exp2(x * _LOG2_E)


@triton.jit
def _finite(row_max: tl.tensor) -> tl.tensor:
    """If a row has held only -inf so far, subtracting its maximum would give NaN."""
    return tl.where(row_max == -float("inf"), 0.0, row_max)


@triton.jit
def _transform(x: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """z, and its derivative by the logits."""
    z, slope = x.to(tl.float32), 1.0
    if scale is not None:
        z, slope = z * scale, scale
    if softcap is not None:
        tanh = 1 - 2 / (_exp(2 * z) + 1)
        z, slope = softcap * tanh, slope * softcap * (1 - tanh * tanh)
    return z, slope


@triton.jit
def _weights(weight: tl.tensor, col: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return 1.0 if weight is None else tl.load(weight + col, mask, 0.0).to(tl.float32)


@triton.jit
def _aligned(offset: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """The same offset, in a form that shows the compiler that ALIGN divides it."""
    return offset // ALIGN * ALIGN


@triton.jit
def _load(
    logits: tl.tensor,
    start: tl.tensor,
    offs: tl.tensor,
    end: tl.tensor,
    BLOCK_N: tl.constexpr,
    LOAD_ALIGN: tl.constexpr,
    SHIFTED: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tensor:
    """BLOCK_N values from `start + offs`. From `start + end` on they are -inf, unless SHIFTED."""
    if not SHIFTED:
        col = offs + tl.arange(0, BLOCK_N)
        ptrs = logits + _aligned(start, LOAD_ALIGN) + col
        x = tl.load(ptrs, col < end, -float("inf"), eviction_policy=EVICT)
    else:
        # Eight 16-bit values that straddle two aligned vectors: load both, and shift them together.
        word = offs // 8 * 2 + tl.arange(0, BLOCK_N // 4)
        ptrs = logits.to(tl.pointer_type(tl.uint64)) + start // 8 * 2 + word
        a, b = tl.load(ptrs, word < end // 8 * 2).reshape(BLOCK_N // 8, 2).split()
        c, d = tl.load(ptrs + 2, word < end // 8 * 2).reshape(BLOCK_N // 8, 2).split()
        skip, bits = start % 8 >= 4, (start % 4 * 16).to(tl.uint64)
        a, b, c = tl.where(skip, b, a), tl.where(skip, c, b), tl.where(skip, d, c)
        # Two shifts, since one by all 64 bits is undefined.
        words = tl.join(a >> bits | b << 1 << 63 - bits, b >> bits | c << 1 << 63 - bits)
        pairs = tl.join(words.to(tl.uint32), (words >> 32).to(tl.uint32))
        x = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).reshape(BLOCK_N)
        x = x.to(logits.dtype.element_ty, bitcast=True)
    return x


@triton.jit
def _accumulate(
    state: tl.tensor,
    x: tl.tensor,
    col: tl.tensor,
    mask: tl.tensor,
    weight: tl.tensor,
    smoothing: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
) -> tl.tensor:
    """Online softmax. Each thread keeps its own maxima and sums, so a step needs no barrier."""
    maxes, sums, z_sums = state
    VEC: tl.constexpr = x.shape[0] // maxes.shape[0]
    z = _transform(x, scale, softcap)[0]
    if smoothing is not None:
        weighted = tl.where(mask, z * _weights(weight, col, mask), 0)
        z_sums += tl.sum(weighted.reshape(maxes.shape[0], VEC), 1)
    if scale is not None or softcap is not None:
        z = tl.where(mask, z, -float("inf"))
    z = z.reshape(maxes.shape[0], VEC)
    new_maxes = tl.maximum(maxes, tl.max(z, 1))
    shift = _finite(new_maxes)
    return new_maxes, sums * _exp(maxes - shift) + tl.sum(_exp(z - shift[:, None]), 1), z_sums


@triton.jit
def _gradient(
    x: tl.tensor,
    col: tl.tensor,
    mask: tl.tensor,
    q_label: tl.tensor,
    terms: tl.tensor,
    weight: tl.tensor,
    smoothing: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
) -> tl.tensor:
    row_max, log_sum, q_sum, q_rest = terms
    z, slope = _transform(x, scale, softcap)
    if x.dtype == tl.float32:
        grad = q_sum * _exp(z - row_max - log_sum)
    else:
        # One multiply-add in place of three instructions. Its rounding does not show in 16 bits.
        grad = q_sum * tl.exp2(z * _LOG2_E - (row_max + log_sum) * _LOG2_E)
    if q_label is not None:
        grad -= q_label
    if smoothing is not None:
        grad -= q_rest * _weights(weight, col, mask)
    return grad * slope


@triton.jit
def cross_entropy(
    logits: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    weight_mean: tl.tensor,
    loss: tl.tensor,
    counts: tl.tensor,
    stats: tl.tensor,
    dloss: tl.tensor,
    gain: tl.tensor,
    dlogits: tl.tensor,
    cols: tl.tensor,
    logits_stride: tl.tensor,
    dlogits_stride: tl.tensor,
    ignore_index: tl.tensor,
    smoothing: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    BLOCK_N: tl.constexpr,
    KEEP: tl.constexpr,
    ALIGN: tl.constexpr,
    LOAD_ALIGN: tl.constexpr,
    SHIFTED: tl.constexpr,
    EDGES: tl.constexpr,
    IN_PLACE: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    row, block = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_N)
    # The loops cover the `body` columns from `first`, which lie between 16-byte boundaries, so
    # that they move whole vectors. The few columns on either side are one more tile, the edges.
    first = 0
    if EDGES:
        first = tl.minimum((ALIGN - row * dlogits_stride % ALIGN) % ALIGN, cols).to(tl.int32)
    # A shifted load reads one vector ahead, which must still lie in the row.
    body = tl.maximum((cols - first) // ALIGN - SHIFTED, 0) * ALIGN
    edge = tl.arange(0, 4 * ALIGN)
    edge = tl.where(edge < first, edge, edge + body)
    start = row * logits_stride + first
    if dlogits is not None:
        dst = dlogits + _aligned(row * dlogits_stride + first, ALIGN)
    steps = tl.cdiv(body, BLOCK_N)
    # A row that is read twice should stay in the caches in between, and no longer.
    TWICE: tl.constexpr = loss is not None and dlogits is not None
    STAY: tl.constexpr = "evict_last" if TWICE else ""
    DROP: tl.constexpr = "evict_first" if TWICE else ""
    pdl_wait(USE_PDL)

    label = tl.load(target + row)
    if label == ignore_index:
        if loss is not None:
            tl.store(loss + row, 0.0)
            tl.store(counts + row, 0.0)
            tl.store(stats + 2 * row + tl.arange(0, 2), 0.0)
        if dlogits is not None:
            for step in range(steps):
                tl.store(dst + step * BLOCK_N + block, 0.0, step * BLOCK_N + block < body)
            if EDGES:
                tl.store(dlogits + row * dlogits_stride + edge, 0.0, edge < cols)
        return

    valid = (label >= 0) & (label < cols)
    count = tl.where(valid, _weights(weight, label, valid), float("nan"))
    q_label, q_rest, q_smooth = count, 0.0, 0.0
    if smoothing is not None:
        q_label, q_rest = (1 - smoothing) * count, smoothing / cols
        q_smooth = smoothing if weight is None else smoothing * tl.load(weight_mean)
    if EDGES:
        x_edge = tl.load(logits + row * logits_stride + edge, edge < cols, 0.0)
    x_label = tl.load(logits + row * logits_stride + label, valid, 0.0)

    kept = ()
    if loss is None:
        row_max, log_sum = tl.load(stats + 2 * row), tl.load(stats + 2 * row + 1)
    else:
        zeros = tl.zeros((BLOCK_N // ALIGN,), tl.float32)
        state = zeros - float("inf"), zeros, zeros
        for step in tl.range(KEEP, steps, num_stages=STAGES):
            x = _load(logits, start, step * BLOCK_N, body, BLOCK_N, LOAD_ALIGN, SHIFTED, STAY)
            col, mask = first + step * BLOCK_N + block, step * BLOCK_N + block < body
            state = _accumulate(state, x, col, mask, weight, smoothing, scale, softcap)
        # These come last, so that the loops have the registers to themselves.
        for i in tl.static_range(KEEP):
            ptrs = logits + _aligned(start, LOAD_ALIGN) + block + i * BLOCK_N
            kept += (tl.load(ptrs, eviction_policy=DROP),)  # type: ignore[assignment]
        for i in tl.static_range(KEEP):
            col = first + i * BLOCK_N + block
            state = _accumulate(state, kept[i], col, True, weight, smoothing, scale, softcap)
        maxes, sums, z_sums = state
        row_max, row_sum, z_sum = tl.max(maxes), 0.0, 0.0
        if EDGES:
            z_edge = _transform(x_edge, scale, softcap)[0]
            if smoothing is not None:
                z_sum = tl.sum(
                    tl.where(edge < cols, z_edge * _weights(weight, edge, edge < cols), 0)
                )
            z_edge = tl.where(edge < cols, z_edge, -float("inf"))
            row_max = tl.maximum(row_max, tl.max(z_edge))
            row_sum = tl.sum(_exp(z_edge - row_max))
        log_sum = tl.log(row_sum + tl.sum(sums * _exp(maxes - row_max)))
        row_loss = q_label * (row_max - _transform(x_label, scale, softcap)[0] + log_sum)
        if smoothing is not None:
            row_loss += q_smooth * (row_max + log_sum) - q_rest * (z_sum + tl.sum(z_sums))
        tl.store(loss + row, row_loss)
        tl.store(counts + row, tl.where(valid, count, -float("inf")))
        tl.store(stats + 2 * row, row_max)
        tl.store(stats + 2 * row + 1, log_sum)

    if dlogits is not None:
        factor = 1.0 if dloss is None else tl.load(dloss + row)
        if gain is not None:
            factor *= tl.load(gain)
        q_sum = factor * (q_label + q_smooth)
        terms = row_max, log_sum, q_sum, factor * q_rest
        if IN_PLACE:
            # Every warp must have read the target's logit before any writes over it.
            tl.debug_barrier()
        for i in tl.static_range(KEEP):
            x, col = opaque(kept[i], USE_PDL), first + i * BLOCK_N + block
            grad = _gradient(x, col, True, None, terms, weight, smoothing, scale, softcap)
            tl.store(dst + block + i * BLOCK_N, grad, eviction_policy=DROP)
        for step in tl.range(KEEP, steps, num_stages=STAGES):
            # A second pass runs backwards, since the end of the row is the likeliest to be cached.
            lead = (steps - 1 - step + KEEP if TWICE else step) * BLOCK_N
            x = _load(logits, start, lead, body, BLOCK_N, LOAD_ALIGN, SHIFTED, DROP)
            col, mask = first + lead + block, lead + block < body
            grad = _gradient(x, col, mask, None, terms, weight, smoothing, scale, softcap)
            tl.store(dst + lead + block, grad, mask, eviction_policy=DROP)
        if EDGES:
            grad = _gradient(
                x_edge, edge, edge < cols, None, terms, weight, smoothing, scale, softcap
            )
            tl.store(dlogits + row * dlogits_stride + edge, grad, edge < cols)
        # Writing the target's column again, and last, spares the loop a test of every column.
        q_label *= factor
        grad = _gradient(x_label, label, valid, q_label, terms, weight, smoothing, scale, softcap)
        tl.debug_barrier()
        tl.store(dlogits + row * dlogits_stride + label, grad, valid)
