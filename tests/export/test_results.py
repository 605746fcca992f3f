import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tunekit
from tests.export.studies import ENERGY, FRUGAL, MEASURED, hostile, make, trial, values
from tunekit.export.results import render
from tunekit.replay import replay
from tunekit.store import sweep


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("t4") / "results.json"

    def read(text):
        path.write_bytes(text.encode())
        return sweep.read(path)

    return read


def test_every_status_has_its_invalidity():
    failures = ["pruned", "compile_error", "launch_error", "crashed", "wrong", "timeout"]
    study = make([trial({"a": 0}, 2.5), *(trial({"a": s}, None, s, "why") for s in failures)])
    file = json.loads(render(study))
    assert (file["schema_version"], file["metadata"]["timeunit"]) == ("1.0.0", "microseconds")
    good, *bad = file["results"]
    assert good == {
        "configuration": {"a": 0},
        "invalidity": "correct",
        "correctness": 1,
        "times": {"runtimes": [2.5]},
        "measurements": [{"name": "time", "value": 2.5, "unit": "us"}],
        "objectives": ["time"],
    }
    kinds = ["constraints", "compile", "runtime", "runtime", "correctness", "timeout"]
    assert [result["invalidity"] for result in bad] == kinds
    for result in bad:
        assert (result["times"], result["measurements"], result["reason"]) == ({}, [], "why")
    # To the schema, a boolean is no number.
    assert [repr(result["correctness"]) for result in file["results"]] == ["1"] + ["0"] * 6


def test_energy_is_a_further_measurement(read):
    text = render(make([trial({"a": 1}, 9.0, energy=ENERGY), trial({"a": 2}, 8.0)], search=FRUGAL))
    first, second = json.loads(text)["results"]
    figures = [tuple(measurement.values()) for measurement in first["measurements"]]
    assert figures == [("time", 9.0, "us"), ("energy", 0.125, "J"), ("power", 650.5, "W")]
    assert (first["objectives"], len(second["measurements"])) == (["energy"], 1)
    assert read(text).best_us == 8.0


def test_a_measured_study_replays_to_its_winner(read):
    study = tunekit.load(MEASURED)
    result = replay(read(render(study)), "grid", seeds=1)
    assert (result.source, result.best_us) == ("measured", study.best.time_us)
    assert result.runs[0].config == study.best.config


def test_the_winner_of_a_tie_stays_the_winner(read):
    trials = [trial({"a": a}, 2.0 if a else 3.0) for a in range(8)]
    study = make(trials, best={"config": {"a": 6}, "time_us": 2.0})
    assert replay(read(render(study)), "grid", seeds=1).runs[0].config == {"a": 6}


def test_a_modeled_time_stays_modeled_even_without_the_metadata(read):
    file = json.loads(render(make([trial({"a": 1}, 2.5)], source="modeled")))
    (result,) = file["results"]
    assert result["times"] == {}
    assert result["measurements"] == [{"name": "modeled_time", "value": 2.5, "unit": "us"}]
    assert file.pop("metadata")["source"] == "modeled"
    found = read(json.dumps(file))
    assert (found.source, found.best_us) == ("modeled", 2.5)


@pytest.mark.parametrize(
    ("given", "source"), [("modeled", "modeled"), ("a.cu", "measured"), ({"a": 1}, "measured")]
)
def test_the_source_in_another_tools_metadata(read, given, source):
    file = json.loads(render(make([trial({"a": 1}, 2.5)])))
    assert read(json.dumps(file | {"metadata": {"source": given}})).source == source


@given(
    name=hostile,
    rows=st.lists(st.tuples(values, st.floats(1e-3, 1e9)), min_size=1, max_size=6),
    source=st.sampled_from(["measured", "modeled"]),
)
def test_configs_and_times_come_back_exactly(read, name, rows, source):
    trials = [trial({name: value, "index": i}, time_us) for i, (value, time_us) in enumerate(rows)]
    study = make(trials, source=source, kernel=name)
    found = read(render(study))
    assert found.source == source
    assert list(found.trials.values()) == list(study.trials)
