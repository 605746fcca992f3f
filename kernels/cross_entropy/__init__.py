"""Cross-entropy's four kernels: their operands, launches, spaces and footprints.

They share one Triton function, which kernel.py holds and explains.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from tunekit.core.arithmetic import cdiv, next_power_of_2, powers_of_2, round_up
from tunekit.core.config import Config
from tunekit.core.device import Device
from tunekit.core.footprint import Footprint
from tunekit.core.kernel import KernelSpec, Option
from tunekit.core.launch import Launch, Operand, Role, Uniform, Varying
from tunekit.core.problem import ITEM_BYTES, Problem, Work
from tunekit.core.space import FLAG, Count, Space
from tunekit.kernels._pdl import supports_pdl
from tunekit.kernels._register_cap import cap_knob, cap_settings, no_cap
from tunekit.kernels.cross_entropy import kernel
from tunekit.model.occupancy import register_budget
from tunekit.model.resources import can_pipeline

if TYPE_CHECKING:
    from torch import Tensor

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
        return [Launch.of(kernel.cross_entropy, rows, config, **arguments)]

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
                # A quarter of the row or so stays in registers, and 1024 threads fill an SM's.
                size = 256 if cols * problem.item_bytes <= 2**16 else self._threads(problem)
                shape = (threads, vectors, config["KEEP"], config["maxnreg"])
                likely = shape == (size, 4, 1, 64 if size < 1024 else None)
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
        prepare=None if passes.loss else kernel.prepare_backward,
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
        reference=kernel.reference,
        peers={"liger": kernel.liger},
        wins_untuned=_wins_untuned,
    ),
    _kernel(
        _Passes(gradient=True),
        name="cross_entropy_backward",
        reference=kernel.reference_backward,
        options={"padded": Option(False, FLAG)},
    ),
    _kernel(
        _Passes(loss=True, gradient=True, in_place=True),
        name="linear_cross_entropy",
        reference=kernel.reference_head,
        peers={"liger": kernel.liger_head},
    ),
    _kernel(
        _Passes(gradient=True, in_place=True),
        name="linear_cross_entropy_backward",
        reference=kernel.reference_head_backward,
    ),
)
