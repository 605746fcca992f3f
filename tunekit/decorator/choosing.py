"""Which config serves a key that this process has not met: a stored winner, or a search."""

import contextlib
import math
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import triton
from msgspec.structs import replace

from tunekit.api import NoWinnerError
from tunekit.compat import triton as compat
from tunekit.core.config import Config
from tunekit.core.errors import InputError, TunekitError
from tunekit.core.problem import Problem
from tunekit.decorator import site as sites
from tunekit.decorator.configs import flattened, pruned
from tunekit.decorator.crew import CREW
from tunekit.decorator.identity import fingerprint, python_function
from tunekit.decorator.searching import search
from tunekit.decorator.terms import Invocation, Terms
from tunekit.runtime.switches import on_miss
from tunekit.store import winners
from tunekit.store.study import Study
from tunekit.store.winners import Address


class Choice(NamedTuple):
    config: triton.Config
    # False for a guess that a search should replace when one becomes possible.
    final: bool = True
    # Why it is a guess, or what went unchecked. A kernel says each kind of thing once.
    note: str | None = None
    study: Study | None = None
    timings_us: Mapping[triton.Config, float] = {}
    search_s: float = 0.0


class Chooser:
    def __init__(
        self, configs: Sequence[triton.Config], terms: Terms, call: Invocation, problem: Problem
    ) -> None:
        self._terms, self._call = terms, call
        self._site = sites.current(call.stack.interpreted)
        self._configs = flattened(pruned(configs, terms.prune_configs_by, call))
        for config in self._configs.values():
            call.keywords(config)
        code = fingerprint(
            call.stack.top,
            *(part for heuristic in call.stack.heuristics for part in heuristic),
            sorted(map(str, flattened(configs))),
            *dict.fromkeys(config.pre_hook for config in configs),
            # A winner that passed a weaker check, or won by another clock, is not this one's.
            terms.check,
            terms.reference,
            bool(terms.do_bench),
        )
        name = python_function(call.stack.top).__name__
        self._address = Address(name, code, self._site.name, triton.__version__, problem)

    def known(self) -> Choice | None:
        """What needs no search."""
        if len(self._configs) == 1:
            return Choice(*self._configs.values())
        stored = self._usable(winners.at(self._address))
        return Choice(stored[0]) if stored else None

    def choose(self, obstacle: str | None) -> Choice:
        """`obstacle` is why no search is possible now."""
        if choice := self.known():
            return choice
        address, policy = self._address, on_miss("tune")
        if policy == "error":
            raise TunekitError(
                f"TUNEKIT_ON_MISS=error, and {address.device} has no winner for {address.kernel} "
                f"at {address.problem.options or 'its key'} ({address.problem.dtype})"
            )
        if policy == "predict":
            return self._guess("TUNEKIT_ON_MISS=predict", final=True)
        if obstacle or self._site.capturing():
            return self._guess(obstacle or "a CUDA graph is being captured", final=False)
        # Whoever comes second finds the first one's winner.
        with CREW.working(), winners.locked(address):
            return self.known() or self._search()

    def _usable(self, found: Sequence[winners.Winner]) -> list[triton.Config]:
        """Only the kernel's own configs ever run, whatever a file says."""
        by_knobs = {_set_knobs(form): config for form, config in self._configs.items()}
        return [by_knobs[form] for w in found if (form := _set_knobs(w.config)) in by_knobs]

    def _search(self) -> Choice:
        address, started = self._address, time.perf_counter()
        study, undecided, exception = search(
            address.kernel, address.problem, self._configs, self._call, self._terms, self._site
        )
        try:
            if study.best:
                winners.remember_decorated(replace(winners.Winner.of(study), code=address.code))
            study.save(winners.study_path(address))
        except InputError as error:
            warnings.warn(f"tunekit cannot store {address.kernel}'s winner: {error}", stacklevel=2)
        if study.best is None:
            raise NoWinnerError(study) from exception
        timings_us = {self._configs[t.config]: t.time_us or math.inf for t in study.trials}
        search_s = time.perf_counter() - started
        note = (
            f"tunekit, tuning {address.kernel}, leaves {', '.join(undecided)} unchecked, since the "
            "configs reach no clear agreement. Pass reference=, or name the outputs in check=, "
            "or pass check=False."
        )
        config = self._configs[study.best.config]
        return Choice(config, True, note if undecided else None, study, timings_us, search_s)

    def _guess(self, why: str, final: bool) -> Choice:
        mine = self._address.problem.options
        stored = sorted(winners.beside(self._address), key=lambda w: _distance(w.problem, mine))
        nearest = self._usable(stored)
        failure = None
        for config in dict.fromkeys([*nearest, *self._configs.values()]):
            try:
                if kernel := self._call.run(self._call.hooked(config), warmup=True):
                    compat.load(kernel)
            except compat.BUILD_ERRORS as error:
                failure = failure or error
                continue
            which = "the nearest key's winner" if config in nearest else "the first that fits"
            note = f"tunekit runs {self._address.kernel} untuned, since {why}: {config} is {which}"
            return Choice(config, final, note)
        raise TunekitError(f"no config of {self._address.kernel} fits") from failure


def _set_knobs(config: Config) -> Config:
    return Config({name: value for name, value in config.items() if value is not None})


def _distance(problem: Problem, options: Config) -> tuple[int, float]:
    """The key values that differ and have no size, and then the ratios of those that have."""
    unlike, ratios = 0, 0.0
    for name, mine in options.items():
        theirs = problem.options.get(name)
        with contextlib.suppress(TypeError, ValueError, ZeroDivisionError):
            if not isinstance(mine, bool):
                ratios += abs(math.log(mine / theirs))  # type: ignore[operator]
                continue
        unlike += mine != theirs
    return unlike, ratios
