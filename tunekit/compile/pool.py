"""Compiling on every core, in processes that can crash or be killed without harm."""

import functools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from msgspec import Struct, field

from tunekit.compile.child import Child, ChildDied, ChildError, ChildHung
from tunekit.core.binary import Binary, Call, specialize
from tunekit.core.config import Config
from tunekit.core.device import Architecture
from tunekit.core.kernel import Task
from tunekit.core.trial import Resources, Status
from tunekit.model.assess import resources
from tunekit.model.resources import Usage, cannot_launch_reason

COMPILE_LIMIT_S = 60.0
# A compiler takes a few hundred MB, and no search keeps more than this many busy.
_MAX_PROCESSES = 32
# A long workload must not hold every binary. One that is dropped comes back from Triton's cache.
_KEPT_BINARIES = 128
# Triton's compiler grows by about 0.1 MB with each kernel, so its process is replaced in time.
_CALLS_PER_PROCESS = 200


class Build(Struct, frozen=True):
    """A compiled config. If it cannot launch, `status` and `reason` say why."""

    config: Config
    calls: tuple[Call, ...] = ()
    # That of its main launch.
    usage: Usage | None = None
    status: Status = "ok"
    reason: str | None = None
    resources: Resources = field(default_factory=Resources)

    @property
    def identity(self) -> object:
        """Equal for builds that launch the same code in the same way; empty if that is unknown."""
        return tuple((c.binary.digest, c.grid, _scalars(c)) for c in self.calls if c.arguments)


def _scalars(call: Call) -> tuple[object, ...]:
    """The numbers that are passed at launch, which a knob may set without changing the code."""
    pairs = zip(call.binary.signature.values(), call.arguments, strict=False)
    return tuple(a for kind, a in pairs if kind != "constexpr" and isinstance(a, int | float))


def cores() -> int:
    return len(os.sched_getaffinity(0))


class CompilePool:
    def __init__(
        self,
        size: int,
        factory: str = "tunekit.compile.compiler:Compiler",
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self.size = max(1, min(size, _MAX_PROCESSES))
        self._new_child = functools.partial(Child, factory, variables)
        self._threads = ThreadPoolExecutor(self.size, thread_name_prefix="tunekit-compile")
        # All start now, so that they load Triton while the caller ranks its space.
        self._children = [self._new_child() for _ in range(self.size)]
        self._calls = [0] * self.size
        self._idle: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(self.size):
            self._idle.put(slot)
        self._compile = functools.lru_cache(_KEPT_BINARIES)(functools.partial(self._call, "build"))
        self._resumed: dict[str, tuple[Binary, Usage]] = {}
        # For each key that is being resumed: its process, and when that took it.
        self._running: dict[str, tuple[Child, float]] = {}
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, task: Task, config: Config) -> Future[Build]:
        arch = task.device.arch

        def compiled() -> Iterable[tuple[Call, Usage, bool]]:
            for launch in task.launches(config):
                binary, usage = self._compile(specialize(launch), arch)
                yield (
                    Call(binary, launch.grid, tuple(launch.arguments.values())),
                    usage,
                    launch.main,
                )

        return self._threads.submit(_build, config, compiled(), arch)

    def resume(
        self, config: Config, key: str, lower: Callable[[], Any], arch: Architecture
    ) -> Future[Build]:
        """Finish a kernel that only the caller can read. `lower` is its front end, and runs now.

        The caller supplies the grid and the arguments at each launch.
        """
        lowered = None if key in self._resumed else lower()

        def compiled() -> Iterable[tuple[Call, Usage, bool]]:
            if key not in self._resumed:
                self._resumed[key] = self._call("resume", lowered, arch, key=key)
            binary, usage = self._resumed[key]
            yield Call(binary, (1, 1, 1), ()), usage, True

        return self._threads.submit(_build, config, compiled(), arch)

    def interrupt(self, key: str, after_s: float) -> bool:
        """Stop a resumed compile if it has run that long. Its build is then a `compile_error`."""
        with self._lock:
            if key not in self._running:
                return False
            child, started = self._running[key]
            if overdue := time.monotonic() - started >= after_s:
                child.kill()
            return overdue

    def listing(self, task: Task, config: Config, stage: str) -> str:
        """The code of each of a config's launches, at one stage of the compiler."""
        sources = map(specialize, task.launches(config))
        return "\n".join(self._call("listing", s, task.device.arch, stage) for s in sources)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for child in self._children:
                child.kill()
        self._threads.shutdown(cancel_futures=True)
        for child in self._children:
            child.close()

    def _call(self, method: str, *arguments: Any, key: str = "") -> Any:
        slot = self._idle.get()
        try:
            with self._lock:
                if self._closed:
                    raise ChildDied("the compilers were stopped")
                if not self._children[slot].alive or self._calls[slot] >= _CALLS_PER_PROCESS:
                    self._children[slot].close()
                    self._children[slot], self._calls[slot] = self._new_child(), 0
                self._calls[slot] += 1
                self._running[key] = self._children[slot], time.monotonic()
            return self._children[slot].call(method, *arguments, limit_s=COMPILE_LIMIT_S)
        finally:
            with self._lock:
                self._running.pop(key, None)
            self._idle.put(slot)


def _build(
    config: Config, compiled: Iterable[tuple[Call, Usage, bool]], arch: Architecture
) -> Build:
    """`compiled` compiles each launch as it is read, and says whether it is the main one."""
    calls, usages = [], []
    try:
        for call, usage, main in compiled:
            if reason := cannot_launch_reason(usage, arch):
                return Build(config, (), usage, "pruned", reason, resources(usage, arch))
            calls.append(call)
            usages += [usage] * main
    except ChildHung as error:
        return Build(config, status="timeout", reason=f"compiling: {error}")
    except ChildError as error:
        return Build(config, status="compile_error", reason=str(error))
    return Build(config, tuple(calls), usages[0], resources=resources(usages[0], arch))
