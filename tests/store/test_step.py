from msgspec.structs import replace

import tunekit
from tests.support import DATA
from tunekit.core.trial import Timing
from tunekit.store import step

SAMPLE = tunekit.load(DATA / "study-v1.json")


def study(source, time_us, calls, **baselines):
    timings = {name: Timing(us) for name, us in baselines.items()}
    best = replace(SAMPLE.best, time_us=time_us)
    return replace(SAMPLE, source=source, best=best, calls=calls, baselines=timings)


def test_a_measured_step_is_set_against_the_faster_of_torchs_ways():
    assert step.share(study("measured", 2, 10, torch=5, fused=4, default=9)) == (40, 20)


def test_a_problem_at_which_torch_wins_stays_with_torch():
    assert step.share(study("measured", 6, 10, torch=5)) == (50, 50)
    assert step.share(study("measured", 4.9, 10, torch=5)) == (50, 50)


def test_a_modeled_step_is_set_against_the_default():
    assert step.share(study("modeled", 2, None, default=9)) == (9, 2)


def test_the_total_leaves_out_what_has_no_result():
    done = study("measured", 2, 10, torch=5)
    unfinished = [replace(done, best=None), replace(done, complete=False)]
    assert step.total([done, *unfinished, done]) == (100, 40)
    assert step.total(unfinished) is None
