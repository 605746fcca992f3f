"""The calls of one `Autotuner`, decorated or installed: each one's key, config and launch."""

import contextlib
import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import triton

from tunekit.compat.jit import Stack, autotuning_listener, is_tritons, printing
from tunekit.compat.torch import current_device
from tunekit.compat.tracers import never_traced
from tunekit.frontends.decorator import choosing
from tunekit.frontends.decorator.cold import Choice, ColdCall
from tunekit.frontends.decorator.deferring import DeferredSearch
from tunekit.frontends.decorator.keys import Hashes, Key, key_of, varying
from tunekit.frontends.decorator.options import AutotuneOptions, Invocation
from tunekit.frontends.decorator.warm import WarmLaunch, may_keep
from tunekit.measure.compare import bits
from tunekit.measure.inputs import leaves
from tunekit.store import decorated
from tunekit.store.study import Study

_MAX_WARM_LAUNCHES = 8192
# After a search on inputs that proved nothing, this many calls are watched for better ones.
_WATCHED_CALLS = 32
# Triton's interpreter patches `triton.language` for the whole process while it runs.
_interpreting = threading.RLock()


class Engine:
    """It reads and sets `kernel`'s attributes as Triton's own `run` does."""

    def __init__(self, kernel: Any, options: AutotuneOptions) -> None:
        self.kernel, self.name, self._options = kernel, kernel.base_fn.__name__, options
        self.stack = Stack(kernel.fn)
        # Gives the last new key's study. A stored one is read only when it is asked for.
        self.study: Callable[[], Study | None] = type(None)
        # For a key: the arguments that were constant in its search, and the calls left to watch.
        self.watched: dict[Key, tuple[frozenset[str], int]] = {}
        self.deferred: dict[Key, DeferredSearch] = {}
        # The arguments that a config or a heuristic will set. The binder needs a value for each.
        tuned = {name for config in kernel.configs for name in config.all_kwargs()}
        tuned.update(name for name, _ in self.stack.heuristics)
        self.tuned_names = tuned.intersection(kernel.fn.arg_names)
        self._placeholders = dict.fromkeys(self.tuned_names)
        self._warm: dict[tuple[Any, ...], WarmLaunch] = {}
        self._hashes: tuple[object, Hashes] | None = None
        # The keys at which a lone config has met the reference. `cache` is for several configs.
        self._checked: dict[Key, triton.Config] = {}
        self._warned: set[str] = set()

    @never_traced
    def launch(self, args: Sequence[Any], kwargs: dict[str, Any], grid: Any) -> Any:
        kernel, stack = self.kernel, self.stack
        if not stack.plain():
            return self._launch_through_triton(Invocation(stack, args, kwargs, grid))
        device = current_device()
        try:
            bound, kinds, options = stack.binder(device)(*args, **kwargs, **self._placeholders)
            values = [*map(bound.get, kernel.keys)]
            signature = (device, *kinds, *values, *options.items())
            warm = self._warm.get(signature)
        except TypeError:
            bound = None
        if bound is None:
            return self._launch_through_triton(Invocation(stack, args, kwargs, grid))

        # A program may change `cache` or pin one of `configs`, as it may with Triton's.
        pinned = kernel.configs[0] if len(kernel.configs) == 1 else None
        if warm is None or warm.config is not (pinned or kernel.cache.get(warm.key)):
            key, choice = self.settle(Invocation(stack, args, kwargs, grid))
            warm = WarmLaunch(stack, key, choice.config)
            if choice.final and key not in self.watched and may_keep(values):
                if len(self._warm) >= _MAX_WARM_LAUNCHES:
                    self._warm.clear()
                self._warm[signature] = warm
        kernel.best_config = warm.config
        return warm.launch(device, bound, args, kwargs, grid)

    def options(self) -> AutotuneOptions:
        """The decorator's arguments, with Triton's attributes as they are now."""
        kernel, own = self.kernel, vars(self.kernel)
        # Reading the attribute `do_bench` stores Triton's default in it.
        timers = (timer for timer in (own.get("do_bench"), own["_do_bench"]) if timer)
        return dataclasses.replace(
            self._options,
            early_config_prune=own["early_config_prune"],
            perf_model=own["perf_model"],
            top_k=kernel.configs_top_k,
            reset_to_zero=tuple(kernel.reset_to_zero),
            restore_value=tuple(kernel.restore_value),
            # Triton's own hooks only zero and restore buffers, which a search does for itself.
            pre_hook=None if is_tritons(kernel.pre_hook) else kernel.pre_hook,
            post_hook=None if is_tritons(kernel.post_hook) else kernel.post_hook,
            do_bench=next((timer for timer in timers if not is_tritons(timer)), own["_do_bench"]),
        )

    def hashes(self, options: AutotuneOptions) -> Hashes:
        configs = self.kernel.configs
        if self._hashes is None or self._hashes[0] != (configs, options):
            self._hashes = (list(configs), options), Hashes.of(self.stack, configs, options)
        return self._hashes[1]

    def key(self, call: Invocation) -> Key:
        return key_of(call.named, self.kernel.arg_names, self.kernel.keys, self._options.buckets)[0]

    def cold_call(self, key: Key, call: Invocation) -> ColdCall:
        kernel, options = self.kernel, self.options()
        problem = key_of(call.named, kernel.arg_names, kernel.keys, options.buckets)[1]()
        hashes = self.hashes(options)
        return ColdCall.of(call, kernel.configs, options, hashes, problem, key in self.watched)

    def settle(
        self, call: Invocation, unsupported_reason: str | None = None, may_defer: bool = True
    ) -> tuple[Key, Choice]:
        """The call's key and its config, by a search if need be and if nothing rules one out."""
        key, config = self._look_up(call)
        if config is not None:
            return key, Choice(config)
        return key, self._adopt(key, self.choose(key, call, unsupported_reason, may_defer), call)

    def known(self, call: Invocation, required: bool = True) -> triton.Config | None:
        """The call's config, if that takes no search. It is `required` of a frozen lock."""
        key, config = self._look_up(call)
        if config is None and (choice := choosing.known(self.cold_call(key, call), required)):
            return self._adopt(key, choice, call).config
        return config

    def choose(self, key: Key, call: Invocation, reason: str | None, may_defer: bool) -> Choice:
        """For a key that has no config yet."""
        describe = functools.partial(self.cold_call, key, call)
        try:
            if may_defer and (search := self.deferred.get(key)):
                found = search.resume(call, describe) or search
            else:
                found = choosing.choose(describe(), reason, may_defer)
        except Exception:
            self.deferred.pop(key, None)
            raise
        if isinstance(found, DeferredSearch):
            self.deferred[key] = found
            return Choice(found.guess, final=False)
        self.deferred.pop(key, None)
        return found

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            self.warn(message)

    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=3)

    def warn_of_reset(self, call: Invocation) -> None:
        for name in self.kernel.reset_to_zero:
            if call.readable and any(bits(tensor).any() for tensor in leaves(call.named.get(name))):
                self.warn_once(
                    "reset_to_zero",
                    f"tunekit: {name} is in the reset_to_zero of {self.name}, and is "
                    "not zero. triton.autotune would zero it on a key's first call alone, and "
                    "tunekit never does. If the kernel adds to it, zero it before each call.",
                )

    @property
    def _choices(self) -> dict[Key, triton.Config]:
        return self.kernel.cache if len(self.kernel.configs) > 1 else self._checked

    def _look_up(self, call: Invocation) -> tuple[Key, triton.Config | None]:
        configs = self.kernel.configs
        if len(configs) == 1 and not self._options.reference:
            return (), configs[0]
        key = self.key(call)
        config = self._choices.get(key)
        if config is not None and (len(configs) > 1 or config is configs[0]):
            if key not in self.watched or not self._has_better_inputs(key, call):
                return key, config
            self._choices.pop(key, None)
        return key, None

    def _adopt(self, key: Key, choice: Choice, call: Invocation) -> Choice:
        if choice.final:
            self._choices[key] = choice.config
        for message in choice.warnings:
            self.warn(message)
        for note in choice.notes:
            self.warn_once(note if choice.study else "untuned", note)
        if study := choice.study:
            self.study, self.kernel.bench_time = lambda: study, choice.search_s
        elif choice.winner:
            self.study = functools.cache(functools.partial(decorated.study_of, choice.winner))
        # Each argument is a reason to search again only once.
        if choice.final and (
            constant := choice.constant & self.watched.pop(key, (choice.constant, 0))[0]
        ):
            self.watched[key] = constant, _WATCHED_CALLS
        if choice.timings_us:
            timings_ms = {config: [us / 1000] * 3 for config, us in choice.timings_us.items()}
            self.kernel.configs_timings = timings_ms
            self._announce(key, choice)
            self.warn_of_reset(call)
        return choice

    def _announce(self, key: Key, choice: Choice) -> None:
        if choice.study and printing():
            print(
                f"Triton autotuning for function {self.name}, with key as {key}, "
                f"finished after {choice.search_s:.2f}s, best config selected: {choice.config};"
            )
        if listener := autotuning_listener():
            listener(
                fn=self.stack.bottom,
                key=key,
                best_config=choice.config,
                configs_timings=self.kernel.configs_timings,
                duration=choice.search_s,
                cache_hit=choice.study is None,
            )

    def _has_better_inputs(self, key: Key, call: Invocation) -> bool:
        """Whether an argument that was empty or constant during the key's search no longer is."""
        if not call.readable:
            return False
        constant, calls_left = self.watched[key]
        if varying({name: call.named.get(name) for name in constant}):
            return True
        self.watched[key] = constant, calls_left - 1
        if calls_left <= 1:
            del self.watched[key]
        return False

    def _launch_through_triton(self, call: Invocation) -> Any:
        with _interpreting if call.stack.interpreted else contextlib.nullcontext():
            config = self.kernel.best_config = self.settle(call)[1].config
            return call.run(call.hooked(config))
