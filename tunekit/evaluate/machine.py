"""Deciding which device to tune for and whether to measure, and owning the processes for it."""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Self

from tunekit.core.arithmetic import gibibytes
from tunekit.core.config import Value
from tunekit.core.device import Device
from tunekit.core.errors import InputError, choose, unknown
from tunekit.core.kernel import Kernel, Task
from tunekit.core.problem import Shape
from tunekit.core.settings import MODES
from tunekit.evaluate.base import Evaluator
from tunekit.evaluate.measured import Measured
from tunekit.evaluate.modeled import Modeled
from tunekit.evaluate.pool import CompilePool, cores
from tunekit.evaluate.remote import RemoteGpu, driver_present
from tunekit.model import catalog
from tunekit.store import calibrations

# Modeling compiles only a few finalists at a time.
_MODELING_COMPILERS = 4


class Machine:
    """A device, with the compilers and GPU worker that every study on it shares."""

    def __init__(self, device: str | None, mode: str) -> None:
        self._stack = ExitStack()
        self._pool: CompilePool | None = None
        # The worker, if times are to be measured.
        self.gpu: RemoteGpu | None = None
        # What to tell the user about the choice of device.
        self.note: str | None = None
        try:
            self.device = calibrations.apply(self._select(device, choose("mode", mode, MODES)))
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()

    @property
    def pool(self) -> CompilePool:
        return self._pool or self._start_pool(min(cores(), _MODELING_COMPILERS))

    def full_pool(self) -> CompilePool:
        """A compiler on every core."""
        return self._pool or self._start_pool(cores())

    def task(
        self,
        kernel: Kernel,
        shape: Shape | None,
        dtype: object,
        options: Mapping[str, Value] | None,
    ) -> Task:
        """The task that a user's words describe, if this machine can take it on."""
        if not self.gpu:
            kernel.require_footprint()
        problem = kernel.problem(self.device, shape, dtype, options)
        sizes = [(o.size_bytes, o.role) for o in kernel.operands(problem)]
        # Each tensor also exists at twice the width, and torch makes outputs of its own.
        needed = sum(size * (3 if role == "input" else 4) for size, role in sizes)
        if self.gpu and needed > self.device.memory_bytes:
            raise InputError(
                f"measuring {kernel.name} {problem.shape_text} needs {gibibytes(needed)} with its "
                f"reference, and {self.device.name} has {gibibytes(self.device.memory_bytes)}. "
                "Use a smaller shape, or --mode model."
            )
        return Task(kernel, problem, self.device)

    def evaluator(self, task: Task) -> Evaluator:
        return Measured(task, self.pool, self.gpu) if self.gpu else Modeled(task, self.pool)

    def _start_pool(self, size: int) -> CompilePool:
        self._pool = CompilePool(size)
        self._stack.callback(self._pool.close)
        return self._pool

    def _select(self, name: str | None, mode: str) -> Device:
        index, named = _parse_device(name)
        if named and mode == "model":
            return named

        worker, local = None, []
        if driver_present():
            worker = RemoteGpu()
            self._stack.callback(worker.close)
            if mode != "model":
                # One core is left to the worker, and all start while it imports torch.
                self._start_pool(cores() - 1)
            local = [catalog.describe(gpu) for gpu in worker.survey()]

        matches = [
            i
            for i, gpu in enumerate(local)
            if (gpu.name == named.name if named else i == (index or 0))
        ]
        if worker and matches and mode != "model":
            self.gpu, worker.index = worker, matches[0]
        elif worker:
            worker.close()
        if matches:
            return local[matches[0]]

        if mode == "measure" or index is not None:
            raise _absent(name, local)
        if named is None:
            self.note = f"No GPU was found, so this is for {catalog.DEFAULT_DEVICE}, by the model."
        return named or catalog.find(catalog.DEFAULT_DEVICE)


def _parse_device(name: str | None) -> tuple[int | None, Device | None]:
    """A local GPU's index, or a catalog entry, or neither."""
    if name is None:
        return None, None
    word = str(name).strip().lower()
    if local := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", word):
        return int(local[1] or 0), None
    if word not in catalog.devices():
        raise unknown("device", name, [*catalog.devices(), "cuda:N"])
    return None, catalog.find(word)


def _absent(name: str | None, local: list[Device]) -> InputError:
    advice = "`tune --mode model` predicts times for any device in the catalog"
    if not local:
        return InputError(
            f"no GPU was found{f' for {name}' if name else ' to measure on'}. "
            f"Check the driver, and that torch is a GPU build. {advice}."
        )
    present = ", ".join(f"cuda:{index} ({gpu.name})" for index, gpu in enumerate(local))
    return InputError(f"{name} is not in this machine, which has {present}. {advice}.")
