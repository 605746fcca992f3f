import csv
import io
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tunekit
from tests.export.studies import ENERGY, MEASURED, hostile, make, numbers, riddled, trial
from tunekit.core.errors import InputError
from tunekit.export import table

FORMULA = re.compile(r"[\t\r]|[\s\0\u200b\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def cells(study, delimiter=","):
    return list(csv.reader(io.StringIO(table.render(study), newline=""), delimiter=delimiter))


def rows(study):
    header, *body = cells(study)
    return [dict(zip(header, row, strict=True)) for row in body]


def test_a_row_for_each_trial():
    study = tunekit.load(MEASURED)
    found = rows(study)
    assert [row["status"] for row in found] == [trial.status for trial in study.trials]
    (best,) = (row for row in found if row["best"] == "true")
    assert list(best.values())[:3] == ["gemm", "1024x1024x1024", "bfloat16"]
    assert (best["device"], best["source"], best["compiled"]) == ("h100-sxm", "measured", "true")
    assert float(best["measured_us"]) == study.best.time_us
    assert float(best["predicted_us"]) == study.best.predicted_us
    assert int(best["BLOCK_M"]) == study.best.config["BLOCK_M"]
    assert int(best["registers"]) == study.best.resources.registers
    assert found[-1]["reason"] == study.trials[-1].reason


def test_a_modeled_time_is_only_a_prediction():
    (row,) = rows(make([trial({"a": 1}, 2.5)], source="modeled"))
    assert (row["source"], row["measured_us"], row["predicted_us"]) == ("modeled", "", "2.5")


def test_energy_and_knobs_that_only_some_trials_have():
    first, second = rows(make([trial({"a": True}, 2.5, energy=ENERGY), trial({"b": 1}, 3)]))
    assert {name: float(first[name]) for name in ENERGY} == ENERGY
    assert (first["a"], first["b"], second["a"], second["joules"]) == ("true", "", "", "")


def test_knobs_keep_apart_from_the_fixed_columns_and_each_other():
    names = ["status", "Source", "knob.status", "a;=b", "a;'=b", ""]
    (row,) = rows(make([trial({name: index for index, name in enumerate(names)}, 1)]))
    assert (row["status"], row["knob.status"], row["knob.Source"]) == ("ok", "0", "1")
    assert [value for name, value in row.items() if name.startswith("knob.")] == list("012345")


@settings(max_examples=300)
@given(hostile)
@example('=HYPERLINK("x")')
@example(" \u3000\uff1d1+1")
@example('a;"=1+1')
@example("a\n@SUM(1)")
def test_no_text_becomes_a_formula_however_it_is_split(text):
    study = riddled(text)
    for delimiter in ",;\t":
        assert not [cell for row in cells(study, delimiter) for cell in row if FORMULA.match(cell)]
    assert rows(study)[1]["reason"].replace("'", "") == text.replace("'", "")


@given(numbers | st.sampled_from(["a-b", "x; y", "'quoted'", "a=1,b=2", "\u00e9"]))
def test_numbers_and_harmless_text_are_left_alone(value):
    (row,) = rows(make([trial({"a": value}, 1)]))
    assert type(value)(row["a"]) == value


def test_limits(monkeypatch):
    with pytest.raises(InputError, match="65 knobs, and the limit is 64"):
        table.render(make([trial({f"k{index}": 1}, 1) for index in range(65)]))
    monkeypatch.setattr(table, "MAX_CHARACTERS", 2**20)
    with pytest.raises(InputError, match="over 1 MiB"):
        table.render(make([trial({"a": 1}, 1)] * 2000, kernel="k" * 1000))
