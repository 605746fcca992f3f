"""Replacing `Autotuner.run`, which every autotuned kernel reaches: made early or late, or a
library's subclass that calls `super().run`.
"""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from tunekit.core.errors import InputError, TunekitError, quote

# Triton's own `Autotuner.run`.
Run = Callable[..., Any]


class Patch:
    def __init__(self) -> None:
        self.exclude: list[str] = []
        self._active = True
        self._expects_search = False
        self._launch: Callable[..., Any] | None = None
        # A class, a method's name, the original and its replacement.
        self._replaced: list[tuple[type, str, Run, Run]] = []

    def __reduce__(self) -> tuple[Callable[..., "Patch"], tuple[list[str]]]:
        return _install, (self.exclude,)

    def apply(self, triton: Any) -> None:
        if not self._active:
            return
        autotuner = triton.runtime.Autotuner
        tritons_init, tritons_run = autotuner.__init__, autotuner.run
        tritons_bench = autotuner._bench

        @functools.wraps(tritons_init)
        def init(kernel: Any, /, *args: Any, **kwargs: Any) -> None:
            tritons_init(kernel, *args, **kwargs)
            if self._active and not self._expects_search:
                # The first search meets any failure again, and reports it.
                with contextlib.suppress(Exception):
                    self._expect_search(kernel)

        @functools.wraps(tritons_run)
        def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._active and (launch := self._launch or self._load()):
                return launch(kernel, args, kwargs, tritons_run, self.exclude)
            return tritons_run(kernel, *args, **kwargs)

        # A subclass with a whole `run` of its own still comes here to time a config.
        @functools.wraps(tritons_bench)
        def bench(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._active:
                _refuse_if_frozen(kernel.base_fn.__name__)
            return tritons_bench(kernel, *args, **kwargs)

        for name, replacement in {"__init__": init, "run": run, "_bench": bench}.items():
            self._replaced.append((autotuner, name, getattr(autotuner, name), replacement))
            setattr(autotuner, name, replacement)

    def remove(self) -> None:
        self._active = False
        for autotuner, name, original, replacement in self._replaced:
            # A library may have wrapped it since, as flash-linear-attention does. That stays.
            if getattr(autotuner, name) is replacement:
                setattr(autotuner, name, original)

    def _expect_search(self, kernel: Any) -> None:
        """The worker takes seconds to load torch, and can do so while the model loads."""
        # torch may be what is importing the kernel, or may come later. Another kernel tries again.
        if len(kernel.configs) < 2 or not hasattr(sys.modules.get("torch"), "compile"):
            return
        from tunekit.runtime import switches

        if switches.is_excluded(kernel.base_fn, self.exclude):
            return
        self._expects_search = True
        from tunekit.compat.torch import when_cuda_starts
        from tunekit.compat.triton import interpreting
        from tunekit.measure.context import GpuContext
        from tunekit.measure.processes import PROCESSES

        def start() -> None:
            with contextlib.suppress(Exception):
                tunes = self._active and switches.policy() == "tune" and not switches.frozen()
                if tunes and GpuContext.supports_ipc and not interpreting():
                    PROCESSES.start_worker()

        when_cuda_starts(start)

    def _load(self) -> Callable[..., Any] | None:
        """At the first launch, since torch may be what is importing Triton now."""
        try:
            from tunekit.frontends.installed.engine import launch
        except Exception as error:
            _refuse_if_frozen("any kernel")
            warn(f"tunekit leaves every kernel to Triton's own tuner, and cannot load: {error}")
            self._active = False
            return None
        self._launch = launch
        return launch


_patch: Patch | None = None


def install(exclude: Iterable[str] = ()) -> None:
    """Tune every `triton.autotune` here and in multiprocessing's children, as `autotune` would.

    Kernels whose name or `module.name` matches a pattern in `exclude`, such as `all_reduce_*`,
    are left to Triton. A second call adds its patterns. docs/libraries.md has the rest.
    """
    patterns = [exclude] if isinstance(exclude, str) else exclude
    patterns = list(patterns) if isinstance(patterns, Iterable) else [patterns]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError(f"exclude must be a list of kernels' names, not {quote(exclude)}")
    _install(patterns)


def _install(patterns: list[str]) -> Patch:
    global _patch
    if _patch is None:
        import wrapt

        _patch = _inherited()["tunekit"] = Patch()
        # Triton reads variables when it is imported, which the program may have yet to set.
        wrapt.register_post_import_hook(_patch.apply, "triton")
    if patterns:
        # A new list tells each kernel to match its name again.
        _patch.exclude = [*_patch.exclude, *patterns]
    return _patch


def uninstall() -> None:
    """Give Triton its own tuner back. The configs that kernels have chosen stay."""
    global _patch
    if _patch:
        _patch.remove()
    _patch = None
    _inherited().pop("tunekit", None)


def _inherited() -> dict[str, object]:
    """What multiprocessing pickles for each process that it spawns."""
    import multiprocessing

    return multiprocessing.current_process()._config  # type: ignore[attr-defined,no-any-return]


def warn(message: str) -> None:
    """Even under `-W error`, installing must not end a program."""
    try:
        warnings.warn(message, stacklevel=2)
    except UserWarning:
        print(message, file=sys.stderr)


def _refuse_if_frozen(name: str) -> None:
    from tunekit.runtime import account, switches

    if switches.frozen():
        account.record(account.Event(name, name, "missing"))
        raise TunekitError(f"the run is frozen, and tunekit cannot choose the config of {name}")
