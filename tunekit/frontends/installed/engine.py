"""A library's own `Autotuner` on tunekit's engine, with Triton's tuner to fall back on."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import triton
from torch.compiler import is_dynamo_compiling

from tunekit.compat import jit, tracers
from tunekit.core.errors import UnsupportedError
from tunekit.core.tolerance import Tolerance
from tunekit.frontends.decorator.cold import Choice, several_ranks
from tunekit.frontends.decorator.configs import pruned
from tunekit.frontends.decorator.engine import Engine
from tunekit.frontends.decorator.errors import MissError
from tunekit.frontends.decorator.keys import Key
from tunekit.frontends.decorator.options import AutotuneOptions, Invocation
from tunekit.frontends.installed import fallback
from tunekit.frontends.installed.patching import Run, warn
from tunekit.measure import context as contexts
from tunekit.runtime import switches
from tunekit.store.codehash import names_used

_DEFAULTS = AutotuneOptions(
    buckets={},
    trials=None,
    timeout_s=None,
    reference=None,
    check=True,
    tolerance=Tolerance.parse(None, None, ()),
    isolate=None,
    installed=True,
)
# Prefixes of torch.distributed's names. `broadcast` and `gather` are also those of plain ops.
_COLLECTIVES = ("all_gather", "all_reduce", "all_to_all", "barrier", "broadcast_object")


@tracers.never_traced
def launch(
    kernel: Any, args: Sequence[Any], kwargs: dict[str, Any], run: Run, exclude: list[str]
) -> Any:
    if is_dynamo_compiling():
        from tunekit.frontends.decorator.tracing import outside_the_graph

        return outside_the_graph(launch, kernel, args, kwargs, run, exclude)
    if "grid" not in kwargs or tracers.lacks_data(args, kwargs):
        return run(kernel, *args, **kwargs)
    attached = kernel.__dict__.get("_tunekit")
    # A copy of a kernel has its original's attributes, and a program may wrap or replace `fn`.
    if (
        attached is None
        or attached.kernel is not kernel
        or attached.fn is not kernel.fn
        or attached.exclude is not exclude
    ):
        attached = kernel.__dict__["_tunekit"] = _Attachment(kernel, exclude)
    if attached.engine is None:
        return run(kernel, *args, **kwargs)
    return attached.engine.run(args, kwargs, run)


class _Attachment:
    """A kernel's engine, or None where there can be none, as on a device that torch lacks."""

    def __init__(self, kernel: Any, exclude: list[str]) -> None:
        self.kernel, self.fn, self.exclude = kernel, kernel.fn, exclude
        self.engine: InstalledEngine | None = None
        try:
            engine = InstalledEngine(kernel, exclude)
            contexts.current(engine.stack.interpreted)
            self.engine = engine
        except Exception as error:
            # A frozen run fails later, and only if Triton's tuner has something to time.
            if not switches.frozen():
                fallback.announce(getattr(kernel.base_fn, "__name__", "a kernel"), error)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A kernel is pickled or deep-copied as if tunekit had never met it."""
        return type(None), ()


class _Fallback(Exception):
    """Triton's tuner is to take this call."""


class InstalledEngine(Engine):
    def __init__(self, kernel: Any, exclude: Sequence[str] = ()) -> None:
        super().__init__(kernel, _DEFAULTS)
        self._left_to_triton = switches.is_excluded(kernel.base_fn, exclude)
        # Its `do_bench`, and whether that is Triton's own, wrapped or not.
        self._timer: tuple[object, bool] = None, False

    def run(self, args: Sequence[Any], kwargs: dict[str, Any], run: Run) -> Any:
        grid, warmup = kwargs.pop("grid"), kwargs.pop("warmup", False)
        if not self._left_to_triton:
            try:
                if not warmup:
                    return self.launch(args, kwargs, grid)
                return self._compile(Invocation(self.stack, args, kwargs, grid))
            except _Fallback:
                pass
        return fallback.run(self, Invocation(self.stack, args, kwargs, grid), warmup, run)

    def options(self) -> AutotuneOptions:
        options = super().options()
        if type(self.kernel).prune_configs is not triton.runtime.Autotuner.prune_configs:
            options = dataclasses.replace(options, early_config_prune=self._prune, perf_model=None)
        # On a GPU, flash-linear-attention gives every kernel a wrapper of Triton's timer. To call
        # it would take a tenth of a second for each timing, and would rule out the worker.
        if do_bench := options.do_bench:
            if do_bench is not self._timer[0]:
                may_ask = not (self.stack.interpreted or _calls_a_collective(do_bench))
                wraps = may_ask and jit.wraps_default_timer(do_bench)
                self._timer = do_bench, wraps or jit.is_tritons(do_bench)
            if self._timer[1]:
                options = dataclasses.replace(options, do_bench=None)
        return options

    def key(self, call: Invocation) -> Key:
        """Exactly Triton's, since a subclass may fill `cache` itself."""
        kernel = self.kernel
        named = {name: value for name, value in call.named.items() if name in kernel.arg_names}
        dtypes = [str(value.dtype) for value in named.values() if hasattr(value, "dtype")]
        return (*[named[name] for name in kernel.keys if name in named], *dtypes)

    def settle(
        self, call: Invocation, unsupported_reason: str | None = None, may_defer: bool = True
    ) -> tuple[Key, Choice]:
        try:
            return super().settle(call, unsupported_reason, may_defer)
        except MissError:
            raise
        except Exception as error:
            # A mistake in these is the user's, and no reason to fall back.
            switches.policy()
            switches.current_lock()
            fallback.announce(self.name, error)
            self._left_to_triton = True
            raise _Fallback from None

    def choose(self, key: Key, call: Invocation, reason: str | None, may_defer: bool) -> Choice:
        first_call = key not in self.deferred and key not in self.watched
        may_search = switches.policy() in ("tune", "defer") and not switches.frozen()
        if first_call and may_search and several_ranks():
            self._require_no_communication(call)
        choice = super().choose(key, call, reason, may_defer)
        # A graph that is being captured would zero the buffers at every replay.
        if first_call and call.readable:
            self.reset(call, choice.config)
        # What went unchecked is in the study. Nobody can add a reference to a library's kernel.
        return choice._replace(notes=()) if choice.study else choice

    def reset(self, call: Invocation, config: triton.Config) -> None:
        """Triton's last step in tuning a key, which zeroes `reset_to_zero` in the real buffers."""
        kernel, options = self.kernel, self.options()
        if not (kernel.reset_to_zero or options.pre_hook):
            return
        if jit.TUNES_A_LONE_CONFIG or len(pruned(kernel.configs, options, call)) > 1:
            named = {**call.positional, **call.keywords(config), **call.launching}
            kernel.pre_hook(named, reset_only=True)

    def warn_of_reset(self, call: Invocation) -> None:
        """An installed kernel's buffers are zeroed, as under Triton."""

    def warn(self, message: str) -> None:
        warn(message)

    def _compile(self, call: Invocation) -> Any:
        """The arguments may be stand-ins, with a dtype and no memory."""
        try:
            config = self.known(call, required=False)
            config = config or pruned(self.kernel.configs, self.options(), call)[0]
        except Exception:
            raise _Fallback from None
        return call.run(call.hooked(config), warmup=True)

    def _prune(self, _: object, named: Mapping[str, Any], /, **kwargs: Any) -> Any:
        self.kernel.nargs = dict(named)
        return self.kernel.prune_configs(kwargs)

    def _require_no_communication(self, call: Invocation) -> None:
        """One rank searches while the others wait, so a trial that needs them would never end.

        It comes before the store is read, so that ranks with different stores decide alike.
        """
        options = self.options()
        hooks = {options.pre_hook, options.post_hook, *(c.pre_hook for c in self.kernel.configs)}
        if _calls_a_collective(options.do_bench, *hooks):
            raise UnsupportedError("its do_bench or a hook calls a collective")
        if call.readable and contexts.current(self.stack.interpreted).holds_pointers(call.named):
            raise UnsupportedError("its raw pointers may lead to another rank's memory")


def _calls_a_collective(*functions: object) -> bool:
    names = names_used(*functions)
    broadcasts = "broadcast" in names and not names.isdisjoint({"dist", "distributed"})
    return broadcasts or any(name.startswith(_COLLECTIVES) for name in names)
