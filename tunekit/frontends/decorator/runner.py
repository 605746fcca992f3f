"""A decorated kernel's call as the evaluator's target. Its trials run on the call's arguments."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future

import triton

from tunekit.compat.jit import FrontEnd, Lowered, Specialized
from tunekit.compile.child import summarize
from tunekit.compile.pool import Build
from tunekit.core.config import Config
from tunekit.core.errors import TunekitError
from tunekit.core.trial import Timing
from tunekit.frontends.decorator import stragglers
from tunekit.frontends.decorator.configs import compile_cost
from tunekit.frontends.decorator.errors import out_of_resources
from tunekit.frontends.decorator.launching import Launcher, as_failure
from tunekit.frontends.decorator.options import AutotuneOptions, Invocation
from tunekit.frontends.decorator.reference import UserReference
from tunekit.frontends.decorator.stragglers import Stragglers
from tunekit.frontends.decorator.turns import Turns
from tunekit.measure.base import Entrant, Outcome, TrialFailed
from tunekit.measure.context import DeviceContext
from tunekit.measure.discovery import Discovery
from tunekit.measure.measured import Target
from tunekit.measure.processes import PROCESSES
from tunekit.measure.runner import TrialRunner
from tunekit.measure.timers import LaunchTimer
from tunekit.measure.validate import Validator
from tunekit.store.codehash import names_used

_ROUGH_LAUNCHES = 5
# The finalists take turns for about this long, within these numbers of rounds.
_FINAL_US = 1e5
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 25
# More rounds would not overturn such a lead.
_CLEAR_LEAD = 1.15
# When this many configs have crashed and none has run, the fault is not theirs.
_MOST_CRASHES = 6
_POLL_S = 0.05


class ArgumentRunner(TrialRunner, Target):
    # Each launch starts on a flushed cache, so the order does not matter.
    rotates = False

    def __init__(
        self,
        configs: Mapping[Config, triton.Config],
        call: Invocation,
        options: AutotuneOptions,
        context: DeviceContext,
        may_randomize: bool,
        turns: Turns,
    ) -> None:
        super().__init__()
        self._configs, self._options, self._context = configs, options, context
        self._turns, self._front_end = turns, FrontEnd()
        self._launcher_build: threading.Thread | None = None
        # A `do_bench` of the user's may care for something else than time.
        gpu = context.device
        self._stragglers = Stragglers(gpu.arch) if gpu and not options.do_bench else None
        # The configs whose compiles were stopped, and each compile's config and key in the pool.
        self.given_up: set[Config] = set()
        self._compiles: dict[Future[Build], tuple[Config, str]] = {}
        self._prepared = False
        self._builds: dict[Config, Future[Build]] = {}
        self.launcher = launcher = Launcher(call, options, context)
        # A lone config that runs here is compiled here, and so waits for no process.
        alone = len(configs) == 1 and options.isolate is False
        self._pool = PROCESSES.pool() if context.device and call.stack.jit and not alone else None
        self.width, self.uuid = self._pool.size if self._pool else 1, context.uuid
        self.validator = Validator(
            launcher.buffers, options.tolerance, context.keep, options.check or False
        )
        self.validator.overwritable = options.restore_value
        # With no compiler to ask, a dot is taken to use the matrix units.
        self.validator.matrix_units = not self._pool and "dot" in names_used(call.stack.top)
        self.discovery = Discovery(launcher.buffers, may_randomize)
        self._reference = options.reference and UserReference(
            options.reference, self.validator, launcher.arguments, context.keep
        )
        # What configs have raised in this process, in order.
        self.exceptions: dict[Config, Exception] = {}
        self._times_us: dict[Config, float] = {}
        self._crashes = 0
        # The interpreter's own times mean little, and a lone config has no rival.
        self._once = len(configs) == 1 or (call.stack.interpreted and not options.do_bench)

    def compile(self, config: Config) -> Future[Build]:
        if self._pool and self.width == len(self._configs) > self._pool.size and not self._builds:
            # All are about to be asked for. With the slowest first, the compilers end together.
            slowest_first = sorted(self._configs.items(), key=lambda pair: -compile_cost(pair[1]))
            self._builds = {form: self._submit(form) for form, _ in slowest_first}
        return self._builds.get(config) or self._submit(config)

    def wait(self, builds: Sequence[Future[Build]], wait_s: float | None) -> set[Future[Build]]:
        if self._prepared and any(build.done() for build in builds):
            return super().wait(builds, 0)
        patience_s = self._patience_s(builds)
        with self._turns.released():
            if not self._prepared:
                # Both would otherwise come after the first compile, and not beside it.
                self._prepared = True
                self.launcher.load()
                if self._launcher_build:
                    self._launcher_build.join()
            if patience_s < (math.inf if wait_s is None else wait_s):
                return self._wait_or_give_up(builds, patience_s, wait_s)
            return super().wait(builds, wait_s)

    def be_patient(self) -> None:
        """From now on, wait for every compile. Those that were given up may be asked for again."""
        self._stragglers = None
        for config in self.given_up:
            self._builds.pop(config, None)
        self.given_up.clear()

    def evaluate(self, build: Build, slow_us: float) -> Outcome:
        if build.status == "compile_error" and build.config in self.given_up:
            return Outcome("pruned", stragglers.REASON)
        if build.status != "ok":
            reason = build.reason or ""
            error = out_of_resources(reason) if build.status == "pruned" else TunekitError(reason)
            self.exceptions.setdefault(build.config, error)
            self._tell_hooks(build.config)
            return Outcome(build.status, build.reason)
        # The trial meets any failure again, and reports it.
        with self._turns.released(), contextlib.suppress(TrialFailed):
            self.launcher.load([call.binary for call in build.calls])
        outcome = super().evaluate(build, slow_us)
        if outcome.timing:
            self._times_us[build.config] = outcome.timing.time_us
            if self._stragglers:
                self._stragglers.add(build)
        self._crashes += outcome.status == "crashed"
        if self._crashes >= _MOST_CRASHES and not self._times_us:
            raise TunekitError(
                f"{self._crashes} configs crashed and none has run: {outcome.reason}. If the "
                "kernel reaches memory that is not among its arguments, pass isolate=False."
            )
        return outcome

    def validate(self, build: Build) -> str | None:
        launcher, config = self.launcher, build.config
        # Its launches skip the hooks and use disturbed values, which memory behind pointers keeps.
        if config not in self._times_us and self._options.check and not launcher.has_pointers:
            try:
                with self._isolated(config):
                    self._discover(build)
            except TrialFailed:
                self._tell_hooks(config)
                raise
        if self._reference:
            self._reference.update()

        mismatch: str | None = None

        def check() -> float:
            nonlocal mismatch
            self._checked_us, unknown = launcher.run_to_check(launch)
            # Before the post_hook, which may put the buffers back.
            mismatch = self.validator.observe(config, launch.sizes, unknown)
            return self._checked_us

        with self._isolated(config):
            launcher.buffers.reset(marked=True)
            launch = launcher.prepare(self._configs[config], build)
            launcher.between_hooks(launch, check)
        return mismatch

    def timer(self, build: Build, likely_us: float = math.inf) -> LaunchTimer:
        if self._once:
            return LaunchTimer(lambda: self._checked_us, 1)
        samples = 1 if self._options.do_bench else _ROUGH_LAUNCHES
        return LaunchTimer(lambda: self._sample_us(build), samples)

    def rounds(self, finalists: Mapping[Entrant, Build]) -> int:
        if self._once or self._options.do_bench:
            return 0 if self._once else _FEWEST_ROUNDS
        best_us, *others_us = sorted(self._times_us[b.config] for b in finalists.values()) or [1]
        if all(time_us > _CLEAR_LEAD * best_us for time_us in others_us):
            return _FEWEST_ROUNDS
        rounds = int(_FINAL_US / (best_us + sum(others_us)))
        return min(max(rounds, _FEWEST_ROUNDS), _MOST_ROUNDS)

    def reference_timing(self) -> Timing | None:
        """The reference's own time, by the search's timer."""
        reference, launcher = self._reference, self.launcher
        if not reference:
            return None
        samples = 1 if self._context.where.type == "cpu" else _ROUGH_LAUNCHES
        self._turns.pause()
        return LaunchTimer(lambda: launcher.time_us(reference.launch()), samples).rough(math.inf)

    def _patience_s(self, builds: Sequence[Future[Build]]) -> float:
        if not self._stragglers or not all(build in self._compiles for build in builds):
            return math.inf
        patience_s = self._stragglers.patience_s([self._compiles[build][0] for build in builds])
        # Where configs disagree, every further result helps to tell who is right.
        return patience_s if patience_s == math.inf or self.validator.unanimous() else math.inf

    def _wait_or_give_up(
        self, builds: Sequence[Future[Build]], patience_s: float, wait_s: float | None
    ) -> set[Future[Build]]:
        assert self._pool is not None
        deadline = time.monotonic() + (math.inf if wait_s is None else wait_s)
        done = Target.wait(self, builds, patience_s)
        while not done and time.monotonic() < deadline:
            for config, key in map(self._compiles.__getitem__, builds):
                if self._pool.interrupt(key, stragglers.LEAST_COMPILE_S):
                    self.given_up.add(config)
            done = Target.wait(self, builds, _POLL_S)
        return done

    def _submit(self, config: Config) -> Future[Build]:
        ready, chosen = Future[Build](), self._configs[config]
        if not (self._pool and self._context.device):
            # Triton compiles it, or interprets it, at its first launch.
            ready.set_result(Build(config))
            return ready
        try:
            if chosen.pre_hook:
                self.launcher.buffers.invalidate()
            # The hook comes first, since it may set a descriptor's block.
            launch = self.launcher.prepare(chosen)
            call = launch.call
            seen = call.stack.specialize(self._context.index, call.args, launch.keywords)
            if self._launcher_build is None:
                self._launcher_build = threading.Thread(target=seen.build_launcher, daemon=True)
                self._launcher_build.start()
            lower = functools.partial(self._lower, seen)
            build = self._pool.resume(config, seen.key, lower, self._context.device.arch)
            self._compiles[build] = config, seen.key
            return build
        except Exception as error:
            self.exceptions[config] = error
            ready.set_result(Build(config, status="compile_error", reason=summarize(error)))
            return ready

    def _lower(self, seen: Specialized) -> Lowered:
        with self._turns.released():
            return self._front_end.lower(seen)

    def _discover(self, build: Build) -> None:
        """No hook of the autotuner's sees the disturbed values that this takes."""
        launcher = self.launcher

        def prepare() -> Callable[[], object]:
            launcher.buffers.reset()
            launch = launcher.prepare(self._configs[build.config], build)
            return lambda: launcher.run_to_check(launch)

        self.discovery.examine(prepare, launcher.survives_faults)

    def _sample_us(self, build: Build) -> float:
        launcher, do_bench = self.launcher, self._options.do_bench

        def once() -> float:
            # A `do_bench` times all of this, so it gets no more than Triton would give it.
            if do_bench and self._options.restore_value:
                launcher.buffers.reset()
            launch = launcher.prepare(self._configs[build.config], build)
            return launcher.between_hooks(launch, lambda: launcher.run(launch))

        with self._isolated(build.config):
            launcher.buffers.reset()
            if do_bench is None:
                return once()
            result = do_bench(once, quantiles=(0.5, 0.2, 0.8))
        time_ms = float(result[0] if isinstance(result, Sequence) else result)
        if not 0 <= time_ms < math.inf:
            raise TrialFailed("launch_error", f"do_bench gave {time_ms}")
        return time_ms * 1000

    def _tell_hooks(self, config: Config) -> None:
        """As under Triton, the post_hook hears of a config that cannot launch."""

        def fail() -> float:
            raise self.exceptions[config]

        if self._options.post_hook:
            with contextlib.suppress(TrialFailed), self._isolated(config):
                self.launcher.between_hooks(self.launcher.prepare(self._configs[config]), fail)

    @contextlib.contextmanager
    def _isolated(self, config: Config) -> Iterator[None]:
        """Whatever goes wrong costs this config alone, unless it took our own context with it."""
        self._turns.pause()
        try:
            yield
        except Exception as error:
            self.launcher.buffers.invalidate()
            try:
                self._context.synchronize()
            except RuntimeError:
                message = f"{config} faulted in this process: {summarize(error)}"
                raise TunekitError(message) from error
            self.exceptions.setdefault(config, error)
            raise as_failure(error) from error.__cause__
