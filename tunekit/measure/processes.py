"""The compilers and the GPU worker, kept between searches: they take seconds to start."""

import atexit
import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future

from tunekit.compat import triton as compat
from tunekit.compat.jit import FrontEnd, Specialized
from tunekit.compile.pool import Build, CompilePool, cores
from tunekit.core.config import Config
from tunekit.measure.client import WorkerClient
from tunekit.measure.context import DeviceContext

# They hold memory, on the GPU too, so they end once the first calls seem to be over.
IDLE_S = 60.0
_HASHING_S = 5.0


class SharedProcesses:
    def __init__(self) -> None:
        self._lock, self._starting = threading.RLock(), threading.RLock()
        self._timer: threading.Timer | None = None
        self._pool: CompilePool | None = None
        self._worker: WorkerClient | None = None
        # The GPU that the worker has been given, if any.
        self._index: int | None = None
        self._hashing: threading.Thread | None = None

    @contextlib.contextmanager
    def searching(self) -> Iterator[None]:
        """One search at a time, or they would disturb each other's times."""
        with self._lock:
            try:
                yield
            finally:
                self._restart_timer()

    def pool(self) -> CompilePool:
        with self._starting:
            if self._pool is None:
                # One core is left to the worker and the front end.
                self._pool = CompilePool(cores() - 1, variables=compat.compiler_variables())
                self._hash_triton()
            return self._pool

    def worker(self) -> WorkerClient:
        with self._starting:
            self._worker = self._worker or WorkerClient()
            return self._worker

    def move_worker(self, index: int) -> None:
        """A worker serves one GPU, since the kernels that it has loaded launch on no other."""
        with self._starting:
            if self._worker and self._index not in (None, index):
                self._worker.close()
                self._worker = None
            self.worker().index = self._index = index

    def start_worker(self) -> None:
        """Ahead of a search. It ends again if none comes."""
        self.worker()
        self._hash_triton()
        self._restart_timer()

    def compile_ahead(
        self, front_end: FrontEnd, candidate: Specialized, context: DeviceContext
    ) -> Future[Build]:
        """For a search that comes later, which finds the binary ready and the worker started."""
        assert context.device is not None
        if context.supports_ipc:
            self.worker()
        self._restart_timer()
        lower = functools.partial(front_end.lower, candidate)
        build = self.pool().resume(Config(), candidate.key, lower, context.device.arch)
        build.add_done_callback(lambda _: self._restart_timer())
        return build

    def stop(self) -> None:
        """Unless another thread is searching. The children end with this process in any case."""
        if self._lock.acquire(blocking=False):
            try:
                self.kill()
            finally:
                self._lock.release()

    def kill(self) -> None:
        with self._starting:
            pool, worker, self._pool, self._worker = self._pool, self._worker, None, None
            self._index = None
        for process in (pool, worker):
            if process:
                process.close()

    def finish_hashing(self) -> None:
        """That thread imports modules, and a forked process would inherit their locks held."""
        if self._hashing:
            self._hashing.join(_HASHING_S)

    def _hash_triton(self) -> None:
        """The first winner's launch would otherwise wait for it."""
        with self._starting:
            if self._hashing is None:
                thread = threading.Thread(target=compat.warm_compiler, daemon=True)
                thread.start()
                self._hashing = thread

    def _restart_timer(self) -> None:
        with self._starting:
            if self._timer:
                self._timer.cancel()
            if self._pool or self._worker:
                self._timer = threading.Timer(IDLE_S, self.stop)
                self._timer.daemon = True
                self._timer.start()


PROCESSES = SharedProcesses()
atexit.register(PROCESSES.stop)
# Before `atexit`, Python waits for the pool's threads, and so for compiles that nobody needs.
threading._register_atexit(PROCESSES.stop)  # type: ignore[attr-defined]
# A forked process must not talk to its parent's children.
os.register_at_fork(
    before=PROCESSES.finish_hashing, after_in_child=lambda: SharedProcesses.__init__(PROCESSES)
)
