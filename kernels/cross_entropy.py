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

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import triton
import triton.language as tl
from msgspec.structs import replace

from tunekit.core.arithmetic import cdiv, next_power_of_2, powers_of_2, round_up
from tunekit.core.config import Config
from tunekit.core.device import Device
from tunekit.core.footprint import Footprint
from tunekit.core.kernel import KernelSpec, Option
from tunekit.core.launch import Launch, Operand, Role, Uniform, Varying
from tunekit.core.problem import ITEM_BYTES, Problem, Work
from tunekit.core.space import FLAG, Count, Space
from tunekit.kernels import rowwise
from tunekit.kernels._pdl import pdl_wait, supports_pdl
from tunekit.kernels._register_cap import cap_knob, cap_settings, no_cap
from tunekit.kernels.rowwise.tiles import opaque
from tunekit.model.occupancy import register_budget
from tunekit.model.resources import can_pipeline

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


_OPTIONAL = ("weight", "weight_mean", "loss", "counts", "dloss", "gain", "dlogits")
_SHAPES = [(8192, 128256), (8192, 151936), (16384, 50257), (16384, 30522)]
# The chunks into which the fused head cuts those.
_CHUNK_SHAPES = [(2048, 128256), (1664, 151936), (4096, 50257), (8192, 30522)]
# On fewer logits, torch's kernels take less time than the host needs to launch ours.
_MIN_ELEMENTS = 2**25
# A program for each row wastes most of its threads on a shorter one.
_MIN_COLS = 512
# Rows from this length on give the largest program a few steps.
_VOCABULARY = 30000
# What a thread needs beside the blocks that it keeps.
_WORKING_REGISTERS = 40


@dataclass(frozen=True)
class _Passes:
    """What a kernel does with a row, from which its operands, launch and cost follow."""

    loss: bool = False
    gradient: bool = False
    in_place: bool = False

    @property
    def twice(self) -> bool:
        return self.loss and self.gradient

    def operands(self, problem: Problem) -> list[Operand]:
        rows, cols = problem.shape

        def matrix(name: str, role: Role, padded: object) -> Operand:
            stride = round_up(cols, 64) if padded and cols % 8 else cols
            return Operand(name, (rows, cols), (stride, 1), problem.dtype, role)

        operands = [
            matrix("logits", "inout" if self.in_place else "input", self.in_place),
            Operand.dense("target", (rows,), "int64", init=Uniform(0, cols)),
            Operand.dense("stats", (rows, 2), "float32", "output" if self.loss else "input"),
        ]
        if self.loss:
            operands += [Operand.dense(n, (rows,), "float32", "output") for n in ("loss", "counts")]
        else:
            operands.append(Operand.dense("dloss", (rows,), "float32"))
        if self.gradient and not self.in_place:
            operands.append(matrix("dlogits", "output", problem.options.get("padded")))
        return operands

    def launches(
        self,
        problem: Problem,
        config: Config,
        device: Device,
        ignore_index: int = -100,
        smoothing: float = 0.0,
        scale: float = 1.0,
        softcap: float | None = None,
        **given: Operand,
    ) -> list[Launch]:
        (rows, cols), logits = problem.shape, given["logits"]
        if self.in_place:
            given["dlogits"] = logits
        # Vectors follow the rows that are written. Those that are read may lie otherwise.
        anchor = given.get("dlogits", logits)
        align = min(anchor.align_bytes // ITEM_BYTES[anchor.dtype], config.count("BLOCK_N"))
        alike = (logits.strides[0] - anchor.strides[0]) % align == 0
        alike = alike and logits.align_bytes >= anchor.align_bytes
        shifted = not alike and align == 8 and logits.align_bytes == 16
        # A config is tuned without these settings, which take about a block's registers.
        crowded = scale != 1 or bool(softcap or smoothing)
        arguments: dict[str, Any] = dict.fromkeys(_OPTIONAL) | given
        arguments |= {
            "cols": Varying(cols),
            "logits_stride": Varying(logits.strides[0]),
            "dlogits_stride": Varying(anchor.strides[0]),
            "ignore_index": Varying(ignore_index),
            "smoothing": smoothing or None,
            "scale": None if scale == 1 else scale,
            "softcap": softcap,
            "ALIGN": align,
            "LOAD_ALIGN": align if alike else 1,
            "SHIFTED": int(shifted),
            "EDGES": bool(cols % align or anchor.strides[0] % align or shifted),
            "IN_PLACE": self.in_place,
            "KEEP": max(_kept_blocks(problem, config) - crowded, 0),
            "STAGES": config["num_stages"],
            "USE_PDL": supports_pdl(device),
        }
        return [Launch.of(cross_entropy, rows, config, **arguments)]

    def work(self, problem: Problem) -> Work:
        rows, cols = problem.shape
        matrix_bytes = rows * cols * problem.item_bytes
        return Work(
            4 * (self.loss + self.gradient) * rows * cols,
            (1 + self.gradient) * matrix_bytes,
            "fp32",
        )

    def footprint(self, problem: Problem, config: Config, device: Device) -> Footprint:
        (rows, cols), item = problem.shape, problem.item_bytes
        block_n, warps = config.count("BLOCK_N"), config.count("num_warps")
        steps, passes, vec = cdiv(cols, block_n), self.loss + self.gradient, 16 // item
        loads = 2 if _is_shifted(problem) else passes
        accesses = (loads + self.gradient) * block_n // vec
        kept_bytes = _kept_blocks(problem, config) * block_n * item
        return Footprint(
            num_warps=warps,
            programs=rows,
            tiles=rows,
            steps=passes * steps,
            stages=config.count("num_stages"),
            tile_elements=block_n,
            dram_bytes=self.work(problem).dram_bytes,
            step_load_bytes=cols * item // steps,
            tile_store_bytes=self.gradient * cols * item,
            tile_accesses=steps * accesses,
            tile_lookups=1,
            tile_reread_bytes=(passes - 1) * cols * item - kept_bytes,
            tile_vector_ops=6 * passes * steps * block_n
            + 40 * self.loss * warps * device.arch.lanes,
            tile_reductions=2 * self.loss,
            tile_barriers=2 * self.loss * (warps > 1),
            live_bytes=kept_bytes,
            working_bytes=4 * block_n,
            carried_bytes=8 * self.loss * block_n // vec + kept_bytes,
            step_accesses=accesses,
            step_buffer_bytes=block_n * item,
            **cap_settings(config),
        )

    def space(self, problem: Problem, device: Device) -> Space:
        lanes, widest = device.arch.lanes, max(next_power_of_2(problem.shape[1]), 16)
        item = problem.item_bytes

        def allowed(config: Config) -> bool:
            block_n, warps = config.count("BLOCK_N"), config.count("num_warps")
            # Each thread loads one to eight vectors in a step, unless the row is too short.
            vectors = block_n * item / (16 * warps * lanes)
            busy = 1 <= vectors <= 8 or (vectors < 1 and warps == 1)
            busy = busy and (config["num_stages"] == 1 or block_n < widest)
            return busy and (not self.twice or _keeps_well(problem, config, device))

        narrowest = min(max(widest // 16, min(widest, 256)), 4096 // item)
        knobs: dict[str, Any] = {
            "BLOCK_N": powers_of_2(narrowest, min(widest, 32768)),
            "num_warps": powers_of_2(1, 1024 // lanes),
            "num_stages": (1, 2, 3, 4) if can_pipeline(device.arch, 16) else (1,),
            **{name: (none,) for name, none in no_cap(device).items()},
        }
        if self.twice:
            keeps = supports_pdl(device) and problem.shape[1] >= _VOCABULARY
            knobs |= {"KEEP": tuple(range(13)), **cap_knob(device)} if keeps else {"KEEP": (0,)}
        return Space.product(knobs, allowed)

    def default(self, problem: Problem, device: Device) -> Config:
        block_n = min(max(next_power_of_2(problem.shape[1]), 16), 4096)
        config = Config(BLOCK_N=block_n, num_warps=4, num_stages=1, **no_cap(device))
        return config.replace(KEEP=0) if self.twice else config

    def shortlist(self, problem: Problem, device: Device) -> Iterator[Config]:
        rows, cols = problem.shape
        large = rows >= 4 * device.sms and cols >= _VOCABULARY
        for config in self.space(problem, device).configs:
            threads = config.count("num_warps") * device.arch.lanes
            vectors = config.count("BLOCK_N") * problem.item_bytes // (16 * threads)
            if large and self.twice and supports_pdl(device):
                # Two or four programs share an SM, so that one loads while another computes.
                shape = (2 * threads, vectors, config["KEEP"], config["maxnreg"])
                likely = shape == (self._threads(problem), 4, 1, 64)
            elif config.get("KEEP"):
                likely = False
            elif large:
                likely = (threads, vectors, config["num_stages"]) == (self._threads(problem), 2, 1)
            else:
                short = threads == device.arch.lanes and config.count("BLOCK_N") >= cols
                likely = (vectors in (2, 4) or short) and config["num_stages"] in (1, 3)
            if likely:
                yield config

    def _threads(self, problem: Problem) -> int:
        """The fastest program size for a large problem on Hopper, which the model does not find."""
        if not self.gradient:
            # Many small programs hide each other's reductions.
            return 128
        if self.loss:
            # The fewer long rows are in flight, the more of each is cached for its second pass.
            return 1024 if problem.shape[1] * problem.item_bytes > 2**17 else 512
        return 512 if _is_shifted(problem) else 1024

    def move(self, logits: "Tensor", dlogits: "Tensor | None" = None, **_: Any) -> None:
        """The speed limit: a torch call that moves as many bytes with next to no arithmetic."""
        flat = logits.as_strided((logits.numel(),), (1,))
        if dlogits is not None:
            dlogits.as_strided(flat.shape, (1,)).copy_(flat)
        elif self.in_place:
            flat.neg_()
        else:
            flat.sum()


def _whole_blocks(problem: Problem, config: Config) -> int:
    """The blocks that lie between the edges of every row, and so need no mask."""
    return max(problem.shape[1] - 16, 0) // config.count("BLOCK_N")


def _kept_blocks(problem: Problem, config: Config) -> int:
    return min(config.count("KEEP"), _whole_blocks(problem, config)) if "KEEP" in config else 0


def _is_shifted(problem: Problem) -> bool:
    """Whether the gradient's rows are aligned where those of the logits are not."""
    return bool(problem.options.get("padded") and problem.shape[1] % 8)


def _keeps_well(problem: Problem, config: Config, device: Device) -> bool:
    """Whether the kept blocks fit the registers, and take much of them or hold the whole row."""
    caps, keep, warps = cap_settings(config), config.count("KEEP"), config.count("num_warps")
    if not keep:
        return not any(caps.values())
    block_registers = config.count("BLOCK_N") * problem.item_bytes / (4 * warps * device.arch.lanes)
    budget = register_budget(device.arch, warps, **caps)
    binding = not any(caps.values()) or budget < register_budget(device.arch, warps)
    most = min((budget - _WORKING_REGISTERS) // block_registers, _whole_blocks(problem, config))
    # A step of more than four vectors needs more than the working registers.
    fits = block_registers <= 16 and most - 1 <= keep <= most
    return fits and binding and warps >= 4 and config["num_stages"] == 1


def _bucket(problem: Problem) -> Problem:
    rows, cols = problem.shape
    # Past a few waves, the number of rows no longer changes which config wins.
    return replace(problem, shape=(min(max(next_power_of_2(rows), 8), 2048), cols))


def _wins_untuned(problem: Problem) -> bool:
    rows, cols = problem.shape
    return rows * cols >= _MIN_ELEMENTS and cols >= _MIN_COLS


def _kernel(passes: _Passes, **fields: Any) -> KernelSpec:
    shapes = _CHUNK_SHAPES if passes.in_place else _SHAPES
    keep = {"KEEP": Count(0, 32)} if passes.twice else {}
    return KernelSpec(
        axes=("ROWS", "COLS"),
        default_shape=(4096, 32000),
        suite=tuple(Problem(shape, "bfloat16") for shape in shapes),
        knobs={"BLOCK_N": Count(16, 2**20, power_of_2=True)} | keep,
        operands=passes.operands,
        prepare=None if passes.loss else prepare_backward,
        limits={"copy" if passes.gradient else "sum": passes.move},
        work=passes.work,
        launches=passes.launches,
        space=passes.space,
        shortlist=passes.shortlist,
        default=passes.default,
        footprint=passes.footprint,
        bucket=_bucket,
        **fields,
    )


KERNELS = (
    _kernel(
        _Passes(loss=True),
        name="cross_entropy",
        reference=reference,
        peers={"liger": liger},
        wins_untuned=_wins_untuned,
    ),
    _kernel(
        _Passes(gradient=True),
        name="cross_entropy_backward",
        reference=reference_backward,
        options={"padded": Option(False, FLAG)},
    ),
    _kernel(
        _Passes(loss=True, gradient=True, in_place=True),
        name="linear_cross_entropy",
        reference=reference_head,
        peers={"liger": liger_head},
    ),
    _kernel(
        _Passes(gradient=True, in_place=True),
        name="linear_cross_entropy_backward",
        reference=reference_head_backward,
    ),
)
