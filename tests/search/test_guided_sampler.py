"""`tunekit.GuidedSampler` in other people's studies."""

import itertools
import math
import pickle
import re
import threading

import numpy as np
import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from tests.support import ROOT
from tunekit import GuidedSampler, InputError

SPACE = {"block": [16, 32, 64, 128], "warps": range(1, 9), "mix": [0.1, 0.2, 0.3], "v": ["x", None]}
BEST = {"block": 64, "warps": 6, "mix": 0.3, "v": None}
TINY = {"a": range(3), "b": range(2)}


def cost(p):
    tile = (math.log2(p["block"]) - 6) ** 2 + (p["warps"] - 6) ** 2 / 4
    return 10 + tile + 10 * (0.3 - p["mix"]) + bool(p["v"])


def objective(trial):
    trial.suggest_categorical("block", [128, 64, 32, 16])
    trial.suggest_int("warps", 1, 8, log=True)
    trial.suggest_float("mix", 0.1, 0.3, step=0.1)
    trial.suggest_categorical("v", [None, "x"])
    return cost(trial.params)


def tiny(trial):
    return 1 + trial.suggest_int("a", 0, 2) + trial.suggest_int("b", 0, 1)


def new(space=SPACE, direction="minimize", **options):
    sampler = GuidedSampler(space, **{"seed": 0, **options})
    return optuna.create_study(sampler=sampler, direction=direction)


def tried(study):
    return [tuple(trial.params.values()) for trial in study.trials]


def test_the_manuals_example():
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/search.md").read_text(), re.S)
    exec(code, names := {})
    everything = itertools.product([16, 32, 64, 128, 256, 512], range(1, 17))
    best, study = min(itertools.starmap(names["run"], everything)), names["study"]
    assert study.best_value < 1.01 * best < study.trials[0].value


@pytest.mark.parametrize(
    ("direction", "shape"),
    [
        ("minimize", lambda c: c),
        ("minimize", lambda c: c - 10),
        ("minimize", lambda c: 1e6 * (c - 13)),
        ("maximize", lambda c: 1 / c),
        ("maximize", lambda c: -c),
    ],
)
def test_it_finds_the_best_with_no_model(direction, shape):
    study = new(direction=direction)
    study.optimize(lambda trial: shape(objective(trial)), n_trials=30)
    assert study.best_params == BEST
    assert len(set(tried(study))) == 30


def test_the_models_best_comes_first_and_then_the_starts():
    start = {"block": 16, "warps": 1, "mix": 0.1 + 0.2, "v": "x"}
    study = new(model=cost, starts=[start], direction="maximize")
    study.optimize(lambda trial: 1 / objective(trial), n_trials=2)
    assert [trial.params for trial in study.trials] == [BEST, {**start, "mix": 0.3}]


@pytest.mark.parametrize(
    "options",
    [
        {"space": TINY, "constraint": lambda p: p["a"] != p["b"]},
        {"space": [{"b": b, "a": a} for a in np.arange(3) for b in range(2) if a != b] * 2},
    ],
)
def test_optimize_ends_with_the_allowed_configs(options):
    study = new(**options)
    study.optimize(tiny, n_trials=100)
    assert sorted(tried(study)) == [(0, 1), (1, 0), (2, 0), (2, 1)]
    with pytest.warns(UserWarning, match="no untried config"):
        study.optimize(tiny, n_trials=100)
    assert len(study.trials) == 5


def test_ask_and_tell_with_distributions():
    space = {
        "x": FloatDistribution(-0.3, 0.3, step=0.1),
        "n": IntDistribution(2, 6, step=2),
        "c": CategoricalDistribution([True, 1 / 3]),
        "one": IntDistribution(4, 4),
    }
    study, running = new(space), []
    while not study.sampler.should_stop(study):
        running.append(study.ask(space))
        if len(running) == 5:
            trial = running.pop(2)
            study.tell(trial, trial.params["x"] * trial.params["n"])
    assert len(study.trials) == len(set(tried(study))) == 7 * 3 * 2
    assert {type(trial.params["n"]) for trial in study.trials} == {int}
    assert 0 in {trial.params["x"] for trial in study.trials}


def test_failed_pruned_and_infeasible_trials():
    def fragile(trial):
        value = objective(trial)
        if trial.number < 2 or trial.params["block"] == 128:
            raise RuntimeError
        if trial.params["warps"] == 8:
            trial.report(0.001, 0)
            raise optuna.TrialPruned
        trial.set_constraint("fits", trial.params["block"] == 16)
        return {16: 0.001, 32: math.inf}.get(trial.params["block"], value)

    study = new()
    study.optimize(fragile, n_trials=60, catch=RuntimeError)
    assert study.best_params == BEST
    assert len(set(tried(study))) == 60


def test_enqueued_trials():
    study = new(model=cost)
    for params in ({"warps": 2}, BEST, {"warps": 2}, {"mix": 0.25}):
        study.enqueue_trial(params)
    with pytest.warns(UserWarning, match="out of range"):
        study.optimize(objective, n_trials=20)
    assert [trial.params["warps"] for trial in study.trials[:3]] == [2, 6, 2]
    assert len(set(tried(study))) == 20


def test_a_parameter_may_go_unused():
    study = new(TINY)
    study.optimize(lambda trial: trial.suggest_int("a", 0, 2), n_trials=100)
    assert sorted(tried(study)) == [(0,), (0,), (1,), (1,), (2,), (2,)]


def test_resuming_and_pickling_change_nothing(tmp_path):
    options = {"model": lambda p: cost(p) * p["warps"], "seed": 1}
    whole = new(**options)
    whole.optimize(objective, n_trials=15)
    place = {"storage": f"sqlite:///{tmp_path}/s.db", "study_name": "s", "load_if_exists": True}
    used = pickle.loads(pickle.dumps(whole.sampler))
    for sampler in (GuidedSampler(SPACE, **options), used, whole.sampler):
        study = optuna.create_study(sampler=sampler, **place)
        study.optimize(objective, n_trials=5)
    assert [t.params for t in study.trials] == [t.params for t in whole.trials]


def test_threads_take_different_configs():
    together = threading.Barrier(4, timeout=60)

    def crowded(trial):
        together.wait()
        return objective(trial)

    study = new(model=cost)
    study.optimize(crowded, n_trials=40, n_jobs=4)
    assert len(set(tried(study))) == 40


def test_hyperband_sees_no_repeats():
    study = optuna.create_study(
        sampler=GuidedSampler(TINY), pruner=optuna.pruners.HyperbandPruner(max_resource=9)
    )

    def reporting(trial):
        trial.report(value := tiny(trial), 0)
        trial.should_prune()
        return value

    study.optimize(reporting, n_trials=100)
    assert len(study.trials) == len(set(tried(study))) == 6


@pytest.mark.parametrize(("stop_early", "count"), [(True, 16), (False, 40)])
def test_stopping_is_an_option(stop_early, count):
    study = new(model=cost, stop_early=stop_early)
    study.optimize(objective, n_trials=40)
    assert (len(study.trials), study.sampler.should_stop(study)) == (count, stop_early)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"space": {}}, "1 to 64"),
        ({"space": []}, "no config"),
        ({"space": 3}, "must be a dict"),
        ({"space": {"a": []}}, "no values"),
        ({"space": {"a": "xy"}}, "list of values"),
        ({"space": {"a": FloatDistribution(0, 1)}}, "with steps"),
        ({"space": {"a": [(1, 2)]}}, "must be a number"),
        ({"space": [{"a": 1}, {"b": 1}]}, "every config"),
        ({"space": dict.fromkeys("abcdefg", range(10**12))}, "1000000 combinations"),
        ({"space": {"a": range(100_001)}}, "100000 configs"),
        ({"constraint": lambda p: False}, "the constraint allows"),
        ({"model": lambda p: 0}, "above 0"),
        ({"model": lambda p: math.nan}, "above 0"),
        ({"model": {}}, "must be a function"),
        ({"starts": [{"block": 16}]}, "configs of the space"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(InputError, match=words):
        new(**options)


def test_an_objective_that_disagrees_with_the_space():
    with pytest.raises(InputError, match="Did you mean warps"):
        new().ask().suggest_int("warp", 1, 8)
    with pytest.raises(InputError, match="warps=6"):
        new(model=cost).ask().suggest_int("warps", 1, 4)
    with pytest.raises(ValueError, match="multi-objective"):
        optuna.create_study(sampler=GuidedSampler(TINY), directions=["minimize"] * 2).ask()
