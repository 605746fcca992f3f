"""The model of a decorated kernel's call, read from its IR. Nothing here raises or launches."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import triton
from msgspec.structs import replace

from tunekit.compat.jit import FrontEnd, Specialized, compile_lowered
from tunekit.compile.child import summarize
from tunekit.compile.pool import Build
from tunekit.core.config import Config
from tunekit.core.footprint import Footprint, Unmodeled
from tunekit.core.trial import Trial
from tunekit.frontends.decorator.options import AutotuneOptions, Invocation
from tunekit.frontends.decorator.runner import ArgumentRunner
from tunekit.ir.analysis import Analysis
from tunekit.measure.context import DeviceContext
from tunekit.model import catalog
from tunekit.model.advice import recorded_usage
from tunekit.model.assess import Assessment, judge
from tunekit.search import prior
from tunekit.search.studies import diagnosed
from tunekit.store.study import Best, Study


class CallModel:
    """Under Triton's interpreter it models the default card, and prunes nothing."""

    def __init__(
        self,
        configs: Mapping[Config, triton.Config],
        call: Invocation,
        context: DeviceContext,
        front_end: FrontEnd,
        flushed: bool = False,
    ) -> None:
        """`front_end` keeps each IR, so that reading a config and compiling it share one.

        `flushed` is for times that are to be set against those of the default timer.
        """
        self._configs, self._call, self._context = configs, call, context
        self._front_end = front_end
        self._device = context.device or catalog.find(catalog.DEFAULT_DEVICE)
        self._analysis = Analysis(self._device, flushed)
        self._footprints: dict[Config, Footprint | Unmodeled] = {}

    def footprint(self, config: Config) -> Footprint | Unmodeled:
        if config not in self._footprints:
            try:
                self._footprints[config] = self._read(self._configs[config])
            except Exception as error:
                self._footprints[config] = Unmodeled(_failure(error))
        return self._footprints[config]

    def verdict(self, config: Config) -> Assessment:
        try:
            return judge(self.footprint(config), self._device, config)
        except Exception as error:
            return judge(Unmodeled(_failure(error)), self._device, config)

    def forecast(
        self, reads: int = prior.MAX_READS, limit_s: float = math.inf
    ) -> tuple[dict[Config, Trial], dict[Config, float]]:
        """The configs that are certain not to launch, and the times to expect of the rest."""
        configs, interpreted = list(self._configs), self._call.stack.interpreted
        pruned, times_us = prior.forecast_lazily(
            configs, self.verdict, not interpreted, reads, limit_s
        )
        # If none fits, the compiler's own figures make the better error.
        return (pruned if len(pruned) < len(configs) else {}), times_us

    def compile(self, config: Config) -> None:
        """Into Triton's cache, so that its launch need not run the front end a second time."""
        if self._call.stack.jit:
            # The launch meets any failure again, and reports it.
            with contextlib.suppress(Exception):
                seen = self._specialize(*self._arguments(self._configs[config]))
                compile_lowered(self._front_end.lower(seen))

    def annotate(self, study: Study) -> Study:
        """With the winner's diagnosis, and a prediction for each trial whose IR has been read."""
        try:
            return self._annotate(study, self.footprint(study.best.config)) if study.best else study
        except Exception as error:
            return replace(study, unmodeled=_failure(error))

    def _annotate(self, study: Study, footprint: Footprint | Unmodeled) -> Study:
        if self._call.stack.interpreted:
            study = diagnosed(study, footprint, self._device)
            if diagnosis := study.diagnosis:
                note = f"It ran in Triton's interpreter, and is modeled on {self._device.name}."
                diagnosis = replace(diagnosis, assumed=(note, *diagnosis.assumed))
            # The interpreter's times must not be set against a GPU's peaks.
            device = replace(study.device, peak_gbps=None, peak_tflops=None)
            return replace(study, diagnosis=diagnosis, device=device)
        read = set(map(prior.constants, self._footprints))
        trials = {
            trial.config: replace(trial, predicted_us=self._predicted_us(trial))
            if trial.time_us and prior.constants(trial.config) in read
            else trial
            for trial in study.trials
        }
        best = study.best and Best.of(trials[study.best.config])
        study = replace(study, best=best, trials=tuple(trials.values()))
        return diagnosed(study, footprint, self._device)

    def _predicted_us(self, trial: Trial) -> float | None:
        if isinstance(footprint := self.footprint(trial.config), Unmodeled):
            return None
        usage = recorded_usage(footprint, self._device, trial.resources)
        return judge(footprint, self._device, trial.config, usage).predicted_us

    def _read(self, config: triton.Config) -> Footprint | Unmodeled:
        stack, grid = self._call.stack, self._call.grid
        if stack.interpreted:
            return self._analysis.of_call(stack.top, grid, *self._arguments(config))
        if self._context.device is None:
            return Unmodeled(f"the model does not know the architecture of {self._context.name}")
        if stack.jit is None:
            return Unmodeled("a decorator below the autotuner may change its arguments")
        seen = self._specialize(*self._arguments(config))
        return self._analysis.of_specialized(seen, grid, self._front_end)

    def _specialize(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Specialized:
        return self._call.stack.specialize(self._context.index, args, keywords)

    def _arguments(self, config: triton.Config) -> tuple[Sequence[Any], dict[str, Any]]:
        call = self._call
        described = [name for name, value in call.named.items() if hasattr(value, "block_shape")]
        if config.pre_hook and described:
            # The hook may set a descriptor's block. On meta tensors it can do nothing else.
            probe = call.map_tensors(lambda tensor: tensor.to("meta"))
            probe.hooked(config)
            call = call.map_tensors(lambda tensor: tensor)
            for name in described:
                call.named[name].block_shape = probe.named[name].block_shape
        return call.args, call.keywords(config)


def _failure(error: Exception) -> str:
    return f"modeling it failed: {summarize(error)}"


class ModeledRunner(ArgumentRunner):
    """Reads the IR of the configs under way, whenever it would only wait for the compilers."""

    def __init__(
        self,
        configs: Mapping[Config, triton.Config],
        call: Invocation,
        options: AutotuneOptions,
        context: DeviceContext,
        *rest: Any,
    ) -> None:
        super().__init__(configs, call, options, context, *rest)
        self.model = CallModel(configs, call, context, self._front_end, not options.do_bench)
        self._unread: deque[Config] = deque()

    def compile(self, config: Config) -> Future[Build]:
        self._unread.append(config)
        return super().compile(config)

    def wait(self, builds: Sequence[Future[Build]], wait_s: float | None) -> set[Future[Build]]:
        deadline = time.monotonic() + (math.inf if wait_s is None else wait_s)

        def idle() -> bool:
            return time.monotonic() < deadline and not any(build.done() for build in builds)

        if self._unread and idle():
            with self._turns.released():
                while self._unread and idle():
                    self.model.footprint(self._unread.popleft())
        return super().wait(builds, wait_s and max(deadline - time.monotonic(), 0))
