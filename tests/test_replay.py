import gzip
import json

import pytest
from msgspec.structs import replace

import tunekit
from tests.support import DATA, ROOT, cli, cli_json, make_task
from tunekit.core.settings import SAMPLERS
from tunekit.model.assess import assess, picks
from tunekit.replay import replay
from tunekit.store import sweep as sweeps

T4 = DATA / "results-t4.json"
PUBLIC = ROOT.parent / "shared" / "data" / "convolution_A100_T4.json.gz"


def result(time=1.0, unit="", name="time", **rest):
    plain = {"configuration": {"a": 1}, "times": {}, "invalidity": "correct", "correctness": 1}
    return {**plain, "measurements": [{"name": name, "value": time, "unit": unit}], **rest}


@pytest.fixture
def read(tmp_path):
    def read(*results, **rest):
        path = tmp_path / "t4.json"
        path.write_text(json.dumps({"results": results, **rest}))
        return sweeps.read(path)

    return read


@pytest.fixture(scope="module")
def task():
    return make_task("softmax", (4096, 4096))


@pytest.fixture(scope="module")
def study(task):
    """Its times are the model's, and its recorded predictions are upside down."""
    trials = [assess(task, config).as_trial() for config in task.space().configs]
    trials = [replace(t, predicted_us=t.time_us and 1 / t.time_us) for t in trials]
    sample = tunekit.load(DATA / "study-v1.json")
    device = replace(sample.device, name=task.device.name)
    fields = {"kernel": "softmax", "problem": task.problem, "device": device, "source": "measured"}
    return replace(sample, **fields, trials=tuple(trials))


class TestT4:
    @pytest.mark.parametrize(
        ("record", "metadata", "time_us"),
        [
            (result(2), {}, 2000),
            (result(2), {"timeunit": "miliseconds"}, 2000),
            (result(2), {"timeunit": "Microseconds"}, 2),
            (result(2, "s"), {"timeunit": "milliseconds"}, 2e6),
            (result("2.5"), {}, 2500),
            (result([1, 2]), {}, 1500),
            (result(2000, "ns", "duration", objectives=["duration"]), {}, 2),
            (result(9, "", "GFLOP/s", objectives=["GFLOP/s"], times={"runtimes": [1, 3]}), {}, 2e3),
        ],
    )
    def test_times(self, read, record, metadata, time_us):
        assert read(record, metadata=metadata).best_us == time_us

    @pytest.mark.parametrize(
        ("record", "statuses"),
        [
            (result(0.1, invalidity="compile"), ["compile_error"]),
            (result(0.1, invalidity="runtime"), ["launch_error"]),
            (result(0.1, invalidity="timeout"), ["timeout"]),
            (result(0.1, invalidity="correctness"), ["wrong"]),
            (result(0.1, correctness=0), ["wrong"]),
            (result("RuntimeFailedConfig"), ["launch_error"]),
            (result(1e20), ["launch_error"]),
            (result(0.1, invalidity="constraints"), []),
        ],
    )
    def test_failures_have_no_time(self, read, record, statuses):
        sweep = read(record, result(configuration={"a": 2}))
        assert [trial.status for trial in sweep.trials.values()] == [*statuses, "ok"]
        assert sweep.best_us == 1000

    def test_repeats_and_uneven_parameters(self, read):
        repeats = [result(1), result(9), result(2), result(invalidity="timeout")]
        other = {"configuration": {"b": [1, 2], "a": 1.0}}
        sweep = read(*repeats, result(**other), result(**other, correctness=0))
        assert [(dict(config), t.time_us) for config, t in sweep.trials.items()] == [
            ({"a": 1, "b": None}, 2000),
            ({"a": 1, "b": "[1, 2]"}, None),
        ]

    @pytest.mark.parametrize(
        ("records", "rest", "words"),
        [
            ([], {}, "no config in it has a time"),
            ([result(invalidity="compile")], {}, "1 compile_error"),
            ([result(), result(0)], {}, r"results\[1\]: a time must be"),
            ([result("fast")], {}, "not 'fast'"),
            ([result(10**400)], {}, "t4.json"),
            ([result(name="GFLOP/s")], {}, "it has no time"),
            ([result(unit="cycles")], {}, "unknown unit of time 'cycles'"),
            ([result(invalidity="odd")], {}, "unknown invalidity 'odd'"),
            ([result(configuration=[1])], {}, "configuration"),
            ([result(configuration={})], {}, "0 knobs"),
            ([result(configuration=dict.fromkeys(range(65)))], {}, "65 knobs"),
            ([result()], {"schema_version": "2.0.0"}, "2.0.0"),
            ([0] * 100_001, {}, "more than 100000 results"),
        ],
    )
    def test_bad_files(self, read, records, rest, words):
        with pytest.raises(tunekit.InputError, match=words):
            read(*records, **rest)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_whole_sweep_gives_its_best(sampler):
    found = replay(sweeps.read(T4), sampler, 100, 2, width=2)
    assert (found.share_of_best, found.trials_used, found.model_prior) == (1, 3, False)


def test_the_share_is_a_mean_over_seeds():
    found = replay(sweeps.read(T4), "random", 1, 20)
    shares = [run.share_of_best for run in found.runs]
    assert set(shares) == {0, 0.25, 1}
    assert found.share_of_best == sum(shares) / 20
    assert found.worst_share_of_best == shares[found.worst_seed] == 0


def test_the_prior_is_todays_model(task, study):
    found = replay(study, trials=1, seeds=1)
    assert (found.runs[0].config, found.model_prior) == (picks(task)[0], True)


def test_a_pruned_best_still_sets_the_bar(task, study):
    hopeless = task.default().replace(BLOCK_M=64, num_warps=1)
    trials = (*study.trials, tunekit.Trial(hopeless, "ok", time_us=0.01))
    found = replay(replace(study, trials=trials), "grid", seeds=1)
    assert found.pruned >= 1
    assert found.share_of_best < 0.01


def test_other_studies_have_no_model(study):
    own = tuple(replace(t, config=t.config.replace(UNROLL=1)) for t in study.trials)
    elsewhere = replace(study.device, name="some-gpu")
    for change in ({"kernel": "mine"}, {"device": elsewhere}, {"trials": own}):
        assert not replay(replace(study, **change), trials=2, seeds=1).model_prior


def test_the_command(tmp_path, study):
    (tmp_path / "[b]t4").write_bytes(gzip.compress(T4.read_bytes()))
    found = cli_json("replay", "[b]t4", "--sampler", "grid", "--trials", 2, cwd=tmp_path)
    assert (found["share_of_best"], found["best_us"], found["source"]) == (0.25, 500, "measured")

    replace(study, source="modeled").save(tmp_path / "[b]s.json")
    done = cli("replay", "[b]s.json", "--seeds", 1, cwd=tmp_path)
    assert "[b]s.json, modeled" in done.stdout
    assert "predictions" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([DATA / "winners-v1.json"], "neither a tunekit study"), ([T4, "--seeds", 0], "seeds must")],
)
def test_bad_input(tmp_path, arguments, words):
    done = cli("replay", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr


@pytest.mark.skipif(not PUBLIC.exists(), reason="the public A100 sweep is absent")
def test_guided_leads_on_the_public_sweep():
    sweep = sweeps.read(PUBLIC)
    assert (len(sweep.trials), round(sweep.best_us, 1)) == (4362, 553.6)
    guided, tpe, random = (replay(sweep, sampler, 100, 20) for sampler in SAMPLERS[:3])
    assert guided.share_of_best > max(random.share_of_best, tpe.share_of_best)
    assert len({run.config for run in guided.runs}) > 1
