"""The model and the search, replayed on the sweeps that nothing was fitted to."""

from statistics import fmean

import pytest

from scripts.accuracy import scores, sweeps
from scripts.accuracy.scores import Spread
from tunekit.model.assess import picks

# A little short of what is reached: the first pick's mean and worst share of the best speed, the
# same after 16 guided trials, the median error of the time, and the rank correlation.
FLOORS = {
    ("h100-sxm", "gemm"): (0.965, 0.87, 0.993, 0.96, 0.08, 0.91),
    ("h100-sxm", "layernorm"): (0.94, 0.83, 0.995, 0.97, 0.11, 0.82),
    ("h100-sxm", "layernorm_backward"): (0.91, 0.76, 0.995, 0.97, 0.105, 0.84),
    ("h100-sxm", "softmax"): (0.955, 0.81, 0.99, 0.92, 0.085, 0.78),
    ("h100-sxm", "softmax_backward"): (0.965, 0.87, 0.993, 0.97, 0.07, 0.85),
    ("h200", "gemm"): (0.93, 0.78, 0.98, 0.90, 0.08, 0.91),
    ("h200", "layernorm"): (0.93, 0.88, 0.98, 0.90, 0.115, 0.83),
    ("h200", "layernorm_backward"): (0.84, 0.71, 0.995, 0.98, 0.115, 0.83),
    ("h200", "softmax"): (0.95, 0.85, 0.985, 0.95, 0.105, 0.77),
    ("h200", "softmax_backward"): (0.975, 0.95, 0.99, 0.96, 0.095, 0.86),
}

# The mean share of the pick for a problem's bucket, which is what the ops take: H100, then H200.
OPS_FLOORS = {
    "gemm": (0.935, 0.86),
    "layernorm": (0.935, 0.925),
    "layernorm_backward": (0.895, 0.81),
    "softmax": (0.955, 0.945),
    "softmax_backward": (0.97, 0.975),
}


@pytest.fixture(params=OPS_FLOORS)
def kernel(request):
    """The kernels that have recorded sweeps. A new kernel needs none."""
    return request.param


@pytest.fixture(params=["h100-sxm", "h200"])
def card(request):
    return request.param


@pytest.fixture
def own(card, kernel):
    return sweeps.by_kernel(sweeps.read(card, "held-out"))[kernel]


def test_the_recorded_kernels_are_those_that_have_floors(card):
    """So sweeps can neither vanish nor be added and then go unchecked."""
    recorded = sweeps.by_kernel(sweeps.read(card, "held-out")).keys()
    assert recorded == {kernel for name, kernel in FLOORS if name == card} == OPS_FLOORS.keys()


def test_the_model_is_no_worse(card, kernel, own):
    mean, least, _, _, error, correlation = FLOORS[card, kernel]
    first = Spread.of(map(scores.first_pick, own))
    assert first.mean >= mean
    assert first.least >= least
    assert fmean(map(scores.ops_pick, own)) >= OPS_FLOORS[kernel][card == "h200"]
    assert fmean(map(scores.time_error, own)) <= error
    assert fmean(map(scores.rank_correlation, own)) >= correlation
    # A pick that was never timed could be as bad as any: record the sweep again.
    # The sweeps have no config with FLAT or LAG, whose picks the benchmarks time.
    for sweep in own:
        ordinary = (c for c in picks(sweep.task) if not (c.get("FLAT") or c.get("LAG")))
        assert next(ordinary) in sweep.times_us


def test_the_search_is_no_worse(card, kernel, own):
    _, _, mean, least, _, _ = FLOORS[card, kernel]
    guided = Spread.of(scores.searched(sweep, "guided", seeds=3)[0] for sweep in own)
    assert guided.mean >= mean
    assert guided.least >= least


def test_pruning_takes_what_cannot_launch_and_nothing_fast(own):
    pruned, doomed = scores.doomed(own)
    assert pruned >= 0.95 * doomed
    assert scores.best_pruned(own) < 0.95


def test_no_problem_that_is_set_aside_was_fitted_to(kernel, own):
    fitted = sweeps.by_kernel(sweeps.read("h100-sxm", "fit"))[kernel]
    assert not {sweep.name for sweep in own} & {sweep.name for sweep in fitted}


def test_the_gemm_space_has_not_shrunk():
    for sweep in sweeps.by_kernel(sweeps.read("h100-sxm", "held-out"))["gemm"]:
        assert len(sweep.task.space().configs) >= sweep.study.search.space_size >= 500
