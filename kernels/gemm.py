"""GEMM: C = activation(A @ B + bias), for A of M x K and B of K x N, accumulated in fp32.

It does 2MNK flops on MK + KN + MN elements. `layout` says whether A and B are stored as they
are (n) or transposed (t); `nn.Linear` is `nt`. The programs are in _gemm_programs.py, and the
search space and footprint in _gemm_space.py.
"""

from typing import TYPE_CHECKING, Any

from tunekit.core.config import Config
from tunekit.core.device import Device
from tunekit.core.kernel import Kernel, Option
from tunekit.core.launch import Descriptor, Launch, Operand, Varying
from tunekit.core.problem import MAX_EXTENT, Problem
from tunekit.core.space import FLAG, Count, OneOf
from tunekit.kernels import _gemm_space
from tunekit.kernels._gemm_programs import gemm_persistent, gemm_tiled

if TYPE_CHECKING:
    from torch import Tensor


def reference(
    problem: Problem, a: "Tensor", b: "Tensor", bias: "Tensor | None" = None
) -> dict[str, "Tensor"]:
    from torch.nn import functional

    if len(a) == 1:
        c = (a[0] @ b[0] if bias is None else bias.addmm(a[0], b[0]))[None]
    else:
        c = a @ b if bias is None else bias.baddbmm(a, b)
    match problem.options["activation"]:
        case "gelu_tanh":
            c = functional.gelu(c, approximate="tanh")
        case "relu" | "gelu" | "silu" as name:
            c = getattr(functional, name)(c)
    return {"c": c}


def launches(
    problem: Problem,
    config: Config,
    device: Device,
    a: Operand,
    b: Operand,
    c: Operand,
    bias: Operand | None = None,
) -> list[Launch]:
    m, n, k = problem.shape
    block_m, block_n, block_k = _gemm_space.blocks(config)
    tiles, programs = _gemm_space.grid(problem, config, device)
    a_transposed, b_transposed = _gemm_space.transposed(problem)
    common: dict[str, Any] = {
        "bias": bias,
        # Loads run along M only in a transposed A; elsewhere one binary serves every M.
        "M": m if a_transposed else Varying(m),
        "N": n,
        "K": k,
        "BATCHED": problem.options.count("batch") > 1,
        "PRECISION": "tf32" if _gemm_space.unit(problem, device) == "tf32" else "ieee",
        "ACTIVATION": problem.options["activation"],
    }
    if config["variant"] == "persistent":
        launch = Launch.of(
            gemm_persistent,
            programs,
            config,
            a=_descriptor(a, block_m, block_k, a_transposed),
            b=_descriptor(b, block_k, block_n, b_transposed),
            c=_descriptor(c, block_m, block_n // 2 if config["SPLIT_STORE"] else block_n, False),
            tiles=Varying(tiles),
            A_TRANSPOSED=a_transposed,
            B_TRANSPOSED=b_transposed,
            **common,
        )
        return [launch]

    strides = {
        f"{operand.name}_{axis}_stride": stride if axis != "batch" or common["BATCHED"] else 0
        for operand, axes in ((a, "mk"), (b, "kn"), (c, "mn"))
        for axis, stride in zip(("batch", *axes), operand.strides, strict=True)
    }
    common |= {"a": a, "b": b, "c": c, "WHOLE_K": k % block_k == 0, **strides}
    return [Launch.of(gemm_tiled, programs, config, **common)]


def _descriptor(operand: Operand, rows: int, cols: int, transposed: bool) -> Descriptor:
    if transposed:
        return Descriptor(operand.transposed(), (1, cols, rows))
    return Descriptor(operand, (1, rows, cols))


def operands(problem: Problem) -> list[Operand]:
    m, n, k = problem.shape
    batch = problem.options.count("batch")

    def matrix(name: str, rows: int, cols: int, transposed: bool) -> Operand:
        if transposed:
            return Operand.dense(name, (batch, cols, rows), problem.dtype).transposed()
        return Operand.dense(name, (batch, rows, cols), problem.dtype)

    a_transposed, b_transposed = _gemm_space.transposed(problem)
    return [
        matrix("a", m, k, a_transposed),
        matrix("b", k, n, b_transposed),
        *([Operand.dense("bias", (n,), problem.dtype)] if problem.options["bias"] else []),
        Operand.dense("c", (batch, m, n), problem.dtype, "output"),
    ]


KERNEL = Kernel(
    name="gemm",
    axes=("M", "N", "K"),
    default_shape=(4096, 4096, 4096),
    suite=(
        (4096, 4096, 4096),
        (1024, 1024, 1024),
        (16, 4096, 4096),
        (128, 14336, 4096),
        (2048, 768, 3072),
        (512, 4096, 14336),
        (8192, 2304, 768),
    ),
    options={
        "layout": Option("nt", OneOf(("nt", "nn", "tn", "tt"))),
        "batch": Option(1, Count(1, MAX_EXTENT)),
        "bias": Option(False, FLAG),
        "activation": Option("none", OneOf(("none", "relu", "gelu", "gelu_tanh", "silu"))),
        "precision": Option("ieee", OneOf(("ieee", "tf32")), dtypes=("float32",)),
    },
    knobs=_gemm_space.KNOBS,
    operands=operands,
    reference=reference,
    work=_gemm_space.work,
    launches=launches,
    space=_gemm_space.space,
    default=_gemm_space.default,
    footprint=_gemm_space.footprint,
    unsupported=_gemm_space.unsupported,
)
