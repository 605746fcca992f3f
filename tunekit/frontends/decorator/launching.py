"""One launch of one config: on which memory, in which process, and with the user's hooks."""

import dataclasses
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from tunekit.compile.child import summarize
from tunekit.compile.pool import Build
from tunekit.core.arithmetic import gibibytes
from tunekit.core.binary import Binary
from tunekit.core.errors import MachineError, TunekitError
from tunekit.frontends.decorator.errors import resource_reason
from tunekit.frontends.decorator.options import AutotuneOptions, Invocation
from tunekit.measure.base import TrialFailed
from tunekit.measure.buffers import Buffers, Slot, copy_bytes
from tunekit.measure.client import WorkerUnavailable
from tunekit.measure.compare import same_bits
from tunekit.measure.context import DeviceContext
from tunekit.measure.inputs import leaves, map_leaves
from tunekit.measure.processes import PROCESSES
from tunekit.measure.shared_memory import Pointer, SharedBlock
from tunekit.measure.timers import Stopwatch

# A launch counts as hung after this long, plus this many times the slowest so far.
FIRST_HANG_S = 20.0
_HANG_FLOOR_S = 3.0
_HANG_FACTOR = 100


@dataclasses.dataclass
class Prepared:
    """A launch whose config's own hook has run."""

    call: Invocation
    keywords: dict[str, Any]
    binary: Binary | None
    # The tensors from outside the arguments that the hook has put into descriptors, by name.
    foreign: dict[str, Tensor]
    # The grid's sizes, once it has been launched.
    sizes: tuple[int, ...] = ()

    def grid(self, bound: dict[str, Any]) -> tuple[int, ...]:
        grid = self.call.grid(bound) if callable(self.call.grid) else self.call.grid
        self.sizes = (*map(int, grid), 1, 1)[:3]
        return self.sizes

    def run(self) -> None:
        self.call.stack.top.run(*self.call.args, grid=self.grid, warmup=False, **self.keywords)


class Launcher:
    """Close it, or buffers that were tuned in place are left as the last trial left them."""

    def __init__(self, call: Invocation, options: AutotuneOptions, context: DeviceContext) -> None:
        self._options, self._context = options, context
        self._block: SharedBlock | None = None
        self._stopwatch: Stopwatch | None = None
        self._slowest_s = 0.0
        context.synchronize()
        named, trusted = call.named, options.isolate and context.supports_ipc
        self.has_pointers = not trusted and context.holds_pointers(named)
        self._arena = self._allocate(call)
        # Dead once the copies have been freed.
        self.copies = weakref.ref(self if self._arena is None else self._arena.untyped_storage())
        spare = torch.device("cpu") if context.lacking_bytes(copy_bytes(named)) else context.where
        self.buffers = Buffers(named, self._arena, spare)
        self._call = call.map_tensors(self.buffers.swap)

    @property
    def survives_faults(self) -> bool:
        return bool(self._block) or (self._call.stack.interpreted and not self.has_pointers)

    def close(self) -> None:
        if self._block:
            PROCESSES.worker().release()
        self.buffers.close()

    def arguments(self) -> dict[str, Any]:
        """The arguments by name, as a trial finds them before its hooks."""
        self.buffers.reset()
        return self._call.defaults | self._zeroed().named

    def load(self, binaries: Sequence[Binary] = ()) -> None:
        """Get the worker ready, if there is one. That can take seconds, and launches nothing."""
        if self._block is None:
            return
        worker = PROCESSES.worker()
        try:
            worker.setup("attach", self._block)
        except WorkerUnavailable as error:
            _warn(str(error), "in this process")
            self._block = None
        else:
            worker.load(binaries)

    def prepare(self, config: triton.Config, build: Build | None = None) -> Prepared:
        call = self._zeroed()
        keywords, foreign = call.hooked(config), {}
        for name, value in call.named.items() if config.pre_hook else ():
            if not isinstance(value, Tensor) and isinstance(getattr(value, "base", None), Tensor):
                # The hook may have reached one of the caller's own tensors through a closure.
                value.base = self.buffers.swap(value.base)
                if not self.buffers.holds(value.base):
                    foreign[name] = value.base
        return Prepared(
            call, keywords, build.calls[0].binary if build and build.calls else None, foreign
        )

    def between_hooks(self, launch: Prepared, action: Callable[[], float]) -> float:
        """Run `action` between the autotuner's own two hooks."""
        pre_hook, post_hook = self._options.pre_hook, self._options.post_hook
        named = launch.call.named | launch.keywords | launch.call.launching
        if pre_hook:
            pre_hook(named)
        try:
            time_us = action()
        except Exception as error:
            if post_hook:
                post_hook(named, exception=error)
            raise
        if post_hook:
            post_hook(named, exception=None)
        return time_us

    def run(self, launch: Prepared) -> float:
        """Microseconds for one launch on the buffers as they are."""
        return self._in_worker(launch) or self._here(launch)

    def time_us(self, action: Callable[[], object]) -> float:
        """Microseconds for what `action` launches in this process."""
        if self._context.where.type == "cpu":
            return _host_us(action)
        self._stopwatch = self._stopwatch or Stopwatch()
        return self._stopwatch.time_us(action)

    def run_to_check(self, launch: Prepared) -> tuple[float, Sequence[Slot]]:
        """As `run`. What goes to a foreign tensor is copied to the argument that it replaces.

        The slots are those for which that is not possible.
        """
        before = {name: tensor.clone() for name, tensor in launch.foreign.items()}
        time_us, unknown = self.run(launch), []
        for name, tensor in launch.foreign.items():
            if slot := self.buffers.slot(name):
                written = slot in self.buffers.outputs or not same_bits(tensor, before[name])
                if written and (slot.work.shape, slot.work.dtype) == (tensor.shape, tensor.dtype):
                    slot.work.copy_(tensor)
                else:
                    unknown.append(slot)
        return time_us, unknown

    def _zeroed(self) -> Invocation:
        """The call with `reset_to_zero` done, and with descriptors that no hook has changed."""
        named = self._call.named
        for tensor in leaves([named.get(name) for name in self._options.reset_to_zero]):
            tensor.zero_()
        return self._call.map_tensors(lambda tensor: tensor)

    def _allocate(self, call: Invocation) -> Tensor | None:
        """Room for copies of the arguments; None if the trials must run in place."""
        context, options, named = self._context, self._options, call.named
        if self.has_pointers or any(t.device != context.where for t in leaves([*named.values()])):
            return None
        size_bytes = copy_bytes(named)
        if lacking := context.lacking_bytes(size_bytes):
            _warn(
                f"it lacks {gibibytes(lacking)} of GPU memory for copies of the arguments",
                "in place, with backups on the host",
            )
            return None
        wanted = options.isolate is not False and not options.do_bench
        if wanted and context.supports_ipc and context.device and call.stack.jit:
            # It loads torch while the configs compile.
            PROCESSES.move_worker(context.index)
            try:
                arena, self._block = context.share(size_bytes)
            except TunekitError as error:
                _warn(f"it cannot share GPU memory ({error})", "in this process")
            else:
                return arena
        return torch.empty(size_bytes, dtype=torch.uint8, device=context.where)

    def _in_worker(self, launch: Prepared) -> float:
        """0 if no worker can make this launch."""
        if self._block is None or self._arena is None or launch.binary is None or launch.foreign:
            return 0
        call, base, worker = launch.call, self._arena.data_ptr(), PROCESSES.worker()
        bound, values = call.stack.runtime_arguments(
            self._context.index, call.args, launch.keywords
        )
        arguments = map_leaves(
            values,
            Tensor,
            lambda t: Pointer(t.data_ptr() - base if t.numel() else 0, t.dtype),
        )
        self.load()
        if self._block is None:
            return 0
        limit_s = (
            _HANG_FLOOR_S + _HANG_FACTOR * self._slowest_s if self._slowest_s else FIRST_HANG_S
        )
        self._context.synchronize()
        job = launch.binary.key, launch.grid(bound), arguments
        time_us: float = worker.run("launch", *job, binaries=[launch.binary], limit_s=limit_s)
        self._slowest_s = max(self._slowest_s, time_us / 1e6)
        return max(time_us, 1e-3)

    def _here(self, launch: Prepared) -> float:
        # A `do_bench` may be capturing a graph, so then nothing here may wait for the GPU.
        return _host_us(launch.run) if self._options.do_bench else self.time_us(launch.run)


def _host_us(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return (time.perf_counter() - started) * 1e6


def as_failure(error: Exception) -> TrialFailed:
    """What an exception from a launch says of its config."""
    if isinstance(error, MachineError):
        raise error
    if isinstance(error, TrialFailed):
        return error
    if isinstance(error, triton.OutOfResources):
        return TrialFailed("pruned", resource_reason(error))
    compiling = isinstance(error, triton.CompilationError)
    return TrialFailed("compile_error" if compiling else "launch_error", summarize(error))


def _warn(cause: str, way: str) -> None:
    warnings.warn(f"tunekit tunes {way}, where a fault is fatal: {cause}", stacklevel=2)
