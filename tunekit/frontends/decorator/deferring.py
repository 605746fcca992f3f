"""TUNEKIT_ON_MISS=defer: a key's search, spread over the program's later calls.

First its configs compile in the background, beside those of other keys. Then a call's arguments
are copied, and a thread searches on the copies. That thread uses the GPU only in short turns, for
which a later call lets the program's own work finish and then waits.
"""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from tunekit.compat.jit import Specialized
from tunekit.compat.torch import without_modes
from tunekit.compile.child import summarize
from tunekit.frontends.decorator import stored, tuning
from tunekit.frontends.decorator.background import BACKGROUND
from tunekit.frontends.decorator.cold import Choice, ColdCall
from tunekit.frontends.decorator.keys import flat
from tunekit.frontends.decorator.options import Invocation
from tunekit.frontends.decorator.searching import REJECTED
from tunekit.frontends.decorator.turns import Abandoned, SharedTurns
from tunekit.measure import context as contexts
from tunekit.measure.buffers import copy_bytes
from tunekit.measure.context import DeviceContext
from tunekit.measure.processes import PROCESSES
from tunekit.store import winners

# Of a larger space, the search compiles the rest when it comes to them.
_MOST_COMPILED_AHEAD = 256
# When the copies did not fit.
_RETRY_S = 10.0


def defer(cold: ColdCall) -> "Choice | DeferredSearch":
    """It costs the caller the guess's compile."""
    call, context = cold.call, cold.context
    with BACKGROUND.cold_call():
        guess, which = tuning.guess(cold, checked=bool(cold.options.reference))
        if not (call.stack.interpreted or (call.stack.jit and context.device)):
            why = "its configs cannot be compiled in the background"
            return tuning.untuned(cold, guess, which, why)
        ahead: list[Specialized] = []
        for config in [*cold.configs.values()][:_MOST_COMPILED_AHEAD] if call.stack.jit else ():
            # The search meets any failure again, and reports it.
            with contextlib.suppress(Exception):
                keywords = tuning.compile_keywords(cold, config)
                seen = call.stack.specialize(context.index, call.args, keywords)
                ahead.append(seen._replace(bound={}))
        cold.record("deferred")
        return DeferredSearch(guess, which, ahead, context)


class DeferredSearch:
    """It holds none of the program's tensors while it waits."""

    def __init__(
        self, guess: triton.Config, which: str, ahead: Sequence[Specialized], context: DeviceContext
    ) -> None:
        self.guess, self._which, self._context = guess, which, context
        self._compiled = BACKGROUND.compile(ahead, context)
        self._outcome: Choice | Exception | None = None
        self._not_before, self._pid = 0.0, os.getpid()

    def resume(self, call: Invocation, describe: Callable[[], ColdCall]) -> Choice | None:
        """At a later call of its key: make some progress, and return the result if there is one."""
        if self._outcome is None and BACKGROUND.rested and call.readable:
            context = contexts.current(call.stack.interpreted)
            with BACKGROUND.claimed() as mine:
                if mine and BACKGROUND.idle and self._ready and context == self._context:
                    cold = describe()
                    try:
                        self._start(cold)
                    except Exception as error:
                        self._fail(cold, error)
                if mine:
                    BACKGROUND.give_turn(self, context)
        outcome, self._outcome = self._outcome, None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    @property
    def _ready(self) -> bool:
        # A forked process has none of its parent's compilers.
        compiled = self._pid != os.getpid() or self._compiled()
        return compiled and self._outcome is None and time.monotonic() >= self._not_before

    def _start(self, cold: ColdCall) -> None:
        context, named = cold.context, cold.call.named
        # Another process may have finished its search meanwhile.
        if found := stored.find(cold):
            self._outcome = stored.take(cold, found)
        elif context.holds_pointers(named):
            why = "the memory behind its raw pointers cannot be copied for a deferred search"
            self._outcome = tuning.untuned(cold, self.guess, self._which, why)
        # One copy is kept, and trials run on another.
        elif not _has_room(context, 2 * copy_bytes(named)):
            self._not_before = time.monotonic() + _RETRY_S
        else:
            copied = dataclasses.replace(cold, call=_snapshot(cold))
            # A hook may reach the program's own tensors, so it runs only at its kernel's calls.
            owner = self if cold.hooks else None
            BACKGROUND.search(lambda turns: self._run(copied, turns), context, owner)

    def _run(self, cold: ColdCall, turns: SharedTurns) -> None:
        try:
            turns.acquire()
            if cold.context.where.type == "cuda":
                torch.cuda.set_device(cold.context.where)
            self._outcome = self._search(cold, turns)
        except Abandoned:
            # The next call of its key starts it again.
            pass
        except Exception as error:
            self._fail(_waited(cold, turns), error)

    def _fail(self, cold: ColdCall, error: Exception) -> None:
        if not cold.options.installed:
            self._outcome = error
            return
        # Triton's tuner would stall a call, and zero buffers that are in use by now.
        why = f"its deferred search failed ({summarize(error)})"
        self._outcome = tuning.untuned(cold, self.guess, self._which, why)

    def _search(self, cold: ColdCall, turns: SharedTurns) -> Choice:
        """No other process waits for it, and the first to finish decides."""
        with PROCESSES.searching():
            result = tuning.run_search(cold, turns)
        with contextlib.ExitStack() as stack:
            with turns.released():
                stack.enter_context(winners.locked(cold.address.path))
            cold = _waited(cold, turns)
            found = stored.find(cold)
            choice = stored.take(cold, found) if found else tuning.conclude(cold, result)
        trials = (t for t in result.study.trials if cold.configs.get(t.config) is self.guess)
        if any(trial.status in REJECTED for trial in trials):
            note = f"tunekit has run {cold.address.kernel} with the rejected {self.guess} until now"
            return choice._replace(warnings=[*choice.warnings, note])
        return choice


def _has_room(context: DeviceContext, size_bytes: int) -> bool:
    """The copies stay for many steps, so they must fit beside the program's peak."""

    def lacking_bytes() -> int:
        growth_bytes, where = 0, context.where
        if where.type == "cuda":
            # An allocator of the program's own keeps no such figures.
            with contextlib.suppress(RuntimeError):
                peak_bytes = torch.cuda.max_memory_allocated(where)
                growth_bytes = max(peak_bytes - torch.cuda.memory_reserved(where), 0)
        return context.lacking_bytes(size_bytes + growth_bytes)

    # Asking may empty torch's cache, which the program will fill again.
    return not (lacking_bytes() or lacking_bytes())


def _waited(cold: ColdCall, turns: SharedTurns) -> ColdCall:
    """The account counts only the time for which the program waited."""
    return dataclasses.replace(cold, started=time.perf_counter() - turns.given_s)


def _snapshot(cold: ColdCall) -> Invocation:
    """The call on copies of its tensors, and with its grid as that is now for each config."""
    call, configs = cold.call, cold.configs.values()
    storages: dict[int, Any] = {}

    def copy(tensor: Tensor) -> Tensor:
        theirs = tensor.untyped_storage()
        if theirs.data_ptr() not in storages:
            storages[theirs.data_ptr()] = theirs.clone()  # type: ignore[no-untyped-call]
        view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return view.set_(storages[theirs.data_ptr()], *place)

    with torch.inference_mode(False), without_modes():
        copied = call.map_tensors(copy)
    if not callable(call.grid):
        return copied
    # The function may read variables that the program goes on to change.
    knobs = [
        name for name in call.stack.top.arg_names if any(name in c.all_kwargs() for c in configs)
    ]
    grids: dict[str, Any] = {}
    for config in configs:
        # A config whose grid cannot be computed fails in its trial.
        with contextlib.suppress(Exception):
            bound = call.bound(config)
            grids[repr([flat(bound[name]) for name in knobs])] = tuple(call.grid(bound))
    return dataclasses.replace(
        copied, grid=lambda bound: grids[repr([flat(bound[name]) for name in knobs])]
    )
