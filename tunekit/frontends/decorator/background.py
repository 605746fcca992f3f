"""The threads of deferred searches: one feeds the compilers, and one runs a search at a time."""

import contextlib
import contextvars
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from tunekit.compat.jit import FrontEnd, Specialized
from tunekit.compile.pool import Build
from tunekit.frontends.decorator.turns import SharedTurns
from tunekit.measure.context import DeviceContext
from tunekit.measure.processes import PROCESSES

# The length of a turn. The program then runs for at least this many times as long.
TURN_S, REST_FACTOR = 0.05, 3
# Compiling starts once no cold call has come for this long, so as not to slow their own compiles.
QUIET_S = 1.0
_LONGEST_DELAY_S = 30.0
_EXIT_S = 10.0


class _Batch(NamedTuple):
    candidates: Sequence[Specialized]
    context: DeviceContext
    deadline: float
    # Set once all have been sent to the compilers.
    builds: Future[list[Future[Build]]]


class _Search(NamedTuple):
    thread: threading.Thread
    turns: SharedTurns
    context: DeviceContext
    # The only one who may give it turns, or None for anyone.
    owner: object


class Background:
    def __init__(self) -> None:
        self._search: _Search | None = None
        self._next_turn = 0.0
        self._claim = threading.Lock()
        self._batches = queue.SimpleQueue[_Batch | None]()
        self._feeder = threading.Thread(target=self._feed, name="tunekit-defer", daemon=True)
        self._cold_calls: set[int] = set()
        self._last_cold_call = 0.0
        self._stopping = threading.Event()

    @property
    def idle(self) -> bool:
        return not (self._search and self._search.thread.is_alive())

    @property
    def rested(self) -> bool:
        """Whether the program has had its share of the time since the last turn."""
        return time.monotonic() >= self._next_turn

    @contextlib.contextmanager
    def cold_call(self) -> Iterator[None]:
        self._cold_calls.add(threading.get_ident())
        try:
            yield
        finally:
            self._last_cold_call = time.monotonic()
            self._cold_calls.discard(threading.get_ident())

    @contextlib.contextmanager
    def claimed(self) -> Iterator[bool]:
        """One of the program's threads at a time starts a search or gives it a turn."""
        mine = self._claim.acquire(blocking=False)
        try:
            yield mine
        finally:
            if mine:
                self._claim.release()

    def compile(
        self, candidates: Sequence[Specialized], context: DeviceContext
    ) -> Callable[[], bool]:
        """The result tells whether all are done."""
        if not candidates:
            return lambda: True
        builds = Future[list[Future[Build]]]()
        self._batches.put(_Batch(candidates, context, time.monotonic() + _LONGEST_DELAY_S, builds))
        # It raises if it has been started.
        with contextlib.suppress(RuntimeError):
            self._feeder.start()
        return lambda: builds.done() and all(build.done() for build in builds.result())

    def search(
        self, run: Callable[[SharedTurns], None], context: DeviceContext, owner: object
    ) -> None:
        turns = SharedTurns(context.synchronize)

        def work() -> None:
            try:
                run(turns)
            finally:
                turns.release()

        # Triton keeps its allocator in a context variable.
        target = contextvars.copy_context().run
        thread = threading.Thread(None, target, "tunekit-search", [work], daemon=True)
        self._search = _Search(thread, turns, context, owner)
        thread.start()

    def give_turn(self, giver: object, context: DeviceContext) -> None:
        """If a search on this device wants one, wait for the program's own work and then for it."""
        search = self._search
        if not (search and search.turns.wanted):
            return
        if search.context == context and search.owner in (None, giver):
            context.synchronize()
            turn_s = search.turns.give(TURN_S)
            self._next_turn = time.monotonic() + REST_FACTOR * min(turn_s, 1.0)

    def interrupt(self) -> None:
        """End the search that is under way, since another is needed now."""
        search = self._search
        if search and not self.idle and search.thread is not threading.current_thread():
            search.turns.cancel()
            search.thread.join(_EXIT_S)

    def stop(self) -> None:
        """A program's exit waits for no search. A thread left inside Triton would abort it."""
        feeding = self._feeder.is_alive()
        if self.idle and not feeding:
            return
        self._stopping.set()
        self._batches.put(None)
        if self._search:
            self._search.turns.cancel()
        if feeding:
            self._feeder.join(_EXIT_S)
        PROCESSES.kill()
        self.interrupt()

    def _feed(self) -> None:
        while batch := self._batches.get():
            builds, front_end = [], FrontEnd()
            for candidate in batch.candidates:
                if not self._wait_for_quiet(batch.deadline):
                    return
                # The search meets any failure again, and reports it.
                with contextlib.suppress(Exception):
                    builds.append(PROCESSES.compile_ahead(front_end, candidate, batch.context))
            batch.builds.set_result(builds)

    def _wait_for_quiet(self, deadline: float) -> bool:
        """False if the process is ending."""
        while (now := time.monotonic()) < deadline and (
            self._cold_calls or now < self._last_cold_call + QUIET_S
        ):
            if self._stopping.wait(QUIET_S / 4):
                break
        return not self._stopping.is_set()


BACKGROUND = Background()
# This runs before Python waits for the compilers' threads, and `atexit` only after.
threading._register_atexit(BACKGROUND.stop)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=lambda: Background.__init__(BACKGROUND))
