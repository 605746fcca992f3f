"""One search for a decorated kernel, and what to tell its user."""

import contextlib
import dataclasses
import gc
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
import triton
from msgspec.structs import replace

from tunekit.compat.jit import printing
from tunekit.compat.torch import without_modes
from tunekit.core.config import Config
from tunekit.core.settings import Settings
from tunekit.core.space import Space
from tunekit.core.trial import Trial, tally
from tunekit.frontends.decorator.keys import Hashes
from tunekit.frontends.decorator.modeling import CallModel, ModeledRunner
from tunekit.frontends.decorator.options import AutotuneOptions, Invocation
from tunekit.frontends.decorator.runner import ArgumentRunner
from tunekit.frontends.decorator.turns import Turns
from tunekit.measure import validate
from tunekit.measure.context import DeviceContext
from tunekit.measure.measured import Measured
from tunekit.search.studies import build_study
from tunekit.store.decorated import Address
from tunekit.store.study import DeviceInfo, Study

# Try every config of a small space, and half of a large one that cannot be modeled.
_EXHAUSTIVE_BELOW, _MAX_TRIALS = 64, 128
REJECTED = ("wrong", "crashed", "timeout")
_UNINFORMATIVE = "no output, or only zeros, NaN or one value, on which any config is right"


class SearchResult(NamedTuple):
    study: Study
    # Whether a wrong config could have shown itself on these inputs.
    informative: bool
    # What the user should know of the check.
    notes: list[str]
    # If no config worked: the first exception that one raised.
    exception: Exception | None


def search(
    address: Address,
    hashes: Hashes,
    configs: Mapping[Config, triton.Config],
    call: Invocation,
    options: AutotuneOptions,
    context: DeviceContext,
    turns: Turns = Turns(),  # noqa: B008 (it has no state)
    may_randomize: bool = True,
) -> SearchResult:
    if len(configs) == 1:
        # It is only being checked, and Triton would not call a do_bench for it.
        options = dataclasses.replace(options, do_bench=None)

    def show(trial: Trial) -> None:
        if printing():
            print(f"Autotuning kernel {address.kernel} with config {trial.config}: {_words(trial)}")

    with torch.no_grad(), without_modes():
        runner = ModeledRunner(configs, call, options, context, may_randomize, turns)
        with contextlib.closing(runner.launcher):
            with turns.released():
                # Only now, so that the samplers load while the other processes start.
                from tunekit.search.loop import Search

                settings, pruned, predicted_us = _plan(len(configs), options, runner.model)
            if settings.sampler == "grid" and runner.width > 1:
                # No result steers the next config, so the compilers need never wait for a trial.
                runner.width = len(configs)
            space, evaluator = Space.of(list(configs)), Measured(runner)
            loop = Search(space, pruned, predicted_us, settings)
            loop.run(evaluator, show)
            if settings.trials is None and _misled(tried := [*loop.evaluated.values()], options):
                settings = replace(settings, trials=loop.spent + _budget(len(configs)))
                loop = Search(space, pruned, {}, settings)
                loop.resume(tried)
                loop.run(evaluator, show)
            failed = not loop.best or any(t.status == "wrong" for t in loop.evaluated.values())
            if runner.given_up and failed:
                # The others did not hold up, as when a race shows only at the second look.
                tried = [t for t in loop.evaluated.values() if t.config not in runner.given_up]
                runner.be_patient()
                loop = Search(space, pruned, predicted_us, settings)
                loop.resume(tried)
                loop.run(evaluator, show)
            timing = runner.reference_timing() if loop.best and len(configs) > 1 else None
    best, gpu = loop.best, context.device
    device = DeviceInfo(context.name, *((gpu.product, gpu.arch.name, gpu.sms) if gpu else ()))
    study = build_study(
        address.kernel, address.problem, device, evaluator, loop, "decorator", hashes.code
    )
    # A lone config that is checked in the caller's process must not keep a deferred call waiting.
    if len(configs) > 1 or options.isolate is not False:
        with torch.no_grad(), without_modes(), turns.released():
            study = runner.model.annotate(study)
    # What lies behind raw pointers cannot be seen, so there the search is taken on trust.
    trusted = not options.check or runner.launcher.has_pointers
    informative = (
        not best
        or trusted
        or (runner.validator.informative(best.config) and not runner.discovery.one_value)
    )
    unchecked = study.unchecked if informative else (f"all outputs: it has {_UNINFORMATIVE}",)
    study = replace(
        study,
        search=study.search and replace(study.search, options_hash=hashes.options),
        baselines={"reference": timing} if timing else {},
        check=hashes.check if informative else None,
        unchecked=unchecked
        + ("memory behind raw pointers: it is no argument",) * runner.launcher.has_pointers,
    )
    notes = list(_notes(runner, best.config, options, informative)) if best else []
    exception = None if best else next(iter(runner.exceptions.values()), None)
    retry = not best and runner.discovery.randomized

    # The copies may be most of the memory. Exceptions, which some of Optuna's imports keep for
    # ever, hold on to this frame; and those of configs hold the copies in cycles.
    copies = runner.launcher.copies
    del runner, evaluator
    if copies() is not None:
        gc.collect()
    if retry:
        # The random inputs may have been invalid, which is no fault of the configs.
        return search(address, hashes, configs, call, options, context, turns, may_randomize=False)
    return SearchResult(study, informative, notes, exception)


def _plan(
    count: int, options: AutotuneOptions, model: CallModel
) -> tuple[Settings, dict[Config, Trial], dict[Config, float]]:
    """How to search `count` configs, those that are pruned, and the times to expect of the rest."""
    budget = options.trials or _budget(count)
    timeout_s = options.timeout_s
    if budget >= count and timeout_s is None:
        return Settings(sampler="grid", trials=budget), {}, {}
    # Reading the IR comes before the timeout starts, so it may add only a quarter to it.
    pruned, predicted_us = model.forecast(limit_s=timeout_s / 4 if timeout_s else math.inf)
    # With a prior, it stops by itself as `tune` does.
    settles = predicted_us and budget < count and not options.trials
    return Settings(trials=None if settles else budget, timeout_s=timeout_s), pruned, predicted_us


def _budget(count: int) -> int:
    return max(_EXHAUSTIVE_BELOW, min(count // 2, _MAX_TRIALS))


def _misled(trials: list[Trial], options: AutotuneOptions) -> bool:
    """Whether to go on without the model, to which configs that skip work look the fastest."""
    working = sum(trial.status == "ok" for trial in trials)
    failed = sum(trial.status not in ("ok", "pruned") for trial in trials)
    return not working or (failed > working and options.timeout_s is None)


def _notes(
    runner: ArgumentRunner, winner: Config, options: AutotuneOptions, informative: bool
) -> Iterator[str]:
    if not informative:
        yield (
            f"sees {_UNINFORMATIVE}. The winner is unchecked, and is not stored. "
            "Make the first call on real data, or pass check=False."
        )
        return
    advice = "Pass reference=, or name the outputs in check=, or pass check=False."
    for name, reason in runner.validator.unchecked(winner).items():
        if reason in (validate.NO_AGREEMENT, validate.OTHER_LAYOUT):
            yield f"leaves {name} unchecked, since {reason}. {advice}"
        elif reason == validate.CHANGED_INPUT:
            yield f"finds that every config changes {name}, which the reference only reads."
        elif reason == validate.STRAYS:
            yield f"finds that every config writes outside {name}, and cannot check those values."
    written = {name for slot in runner.validator.buffers.outputs for name in slot.names}
    for name in () if isinstance(options.check, bool) else options.check:
        if name not in written and runner.validator.buffers.slot(name):
            checked = ", ".join(slot.name for slot in runner.validator.watched)
            yield f"finds that check= names {name}, which no config writes. It checks {checked}."


def _words(trial: Trial) -> str:
    return f"{trial.time_us} us" if trial.time_us else f"{trial.status}: {trial.reason}"


def failures(study: Study) -> list[str]:
    """What its user should know of the configs that lost."""
    notes = [
        f"rejects {trial.config}: {_words(trial)}"
        for trial in study.trials
        if trial.status in REJECTED
    ]
    notes += [
        f"skips {count} of its configs, such as {trial.config}: {_words(trial)}"
        for count, trial in tally(study.trials)
        if trial.status in ("compile_error", "launch_error")
        and "Assertion" not in str(trial.reason)
    ]
    if study.conditions and study.conditions.warning:
        notes.append(f"finds that {study.conditions.warning}")
    return [f"tunekit, tuning {study.kernel}, {note}" for note in notes if study.best]
