"""What version 0.1.0 saved opens whole."""

import gzip
import json
import shutil
import warnings
from unittest import mock

import msgspec
import pytest
import torch
import triton

import tunekit
from tests.released import program
from tests.support import DATA, DEVICE, make_task
from tunekit.measure.versions import versions
from tunekit.runtime import lookup
from tunekit.search.history import History
from tunekit.store import winners
from tunekit.workload import file

SAMPLES = DATA / "release-0.1.0"
STUDY = tunekit.load(SAMPLES / "study.json.gz")
interpreted = pytest.mark.skipif(DEVICE == "cuda", reason="the samples are the interpreter's")


@pytest.fixture
def released_store(store, monkeypatch):
    shutil.copytree(SAMPLES / "store", store, dirs_exist_ok=True)
    monkeypatch.setattr(triton, "__version__", STUDY.versions["triton"])
    monkeypatch.setenv("TUNEKIT_ON_MISS", "error")


def holds(whole, part):
    if isinstance(part, dict):
        return all(holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("path", [SAMPLES / "study.json.gz", *SAMPLES.glob("store/studies/*")])
def test_a_study_loses_nothing(path):
    text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    assert holds(msgspec.to_builtins(tunekit.load(path)), json.loads(text))


def test_a_search_resumes_from_optunas_storage(tmp_path, monkeypatch):
    path = tmp_path / "storage.sqlite3"
    path.write_bytes(gzip.decompress((SAMPLES / "storage.sqlite3.gz").read_bytes()))
    monkeypatch.setitem(versions(), "triton", STUDY.versions["triton"])
    monkeypatch.setitem(versions(), "tunekit", "0.2.0")

    def resume(trials):
        # Afresh, another seed would try other configs first.
        settings = {"mode": "model", "sampler": "random", "trials": trials, "seed": trials}
        problem, url = ("softmax", (64, 256), "fp16"), f"sqlite:///{path}"
        study = tunekit.tune(*problem, device="h100-sxm", storage=url, **settings)
        return [trial.config for trial in study.trials[:trials]]

    stopped = mock.patch.object(History, "add", side_effect=KeyboardInterrupt)
    with stopped, pytest.warns(UserWarning, match="earlier"), pytest.raises(KeyboardInterrupt):
        resume(8)
    with pytest.warns(UserWarning, match="from an earlier version"):
        first = resume(8)
    task = make_task("softmax", (64, 256), "fp16")
    assert first[:6] == [task.complete(trial.config) for trial in STUDY.trials[:6]]
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert resume(9)[:8] == first


@interpreted
def test_a_built_in_kernels_winner_is_found(released_store):
    (saved,) = (winner for winner in winners.everything() if winner.kernel == "softmax")
    task = make_task("softmax", (8, 96), "fp32")
    assert lookup.stored(task)[0].config == task.complete(saved.config)
    x = torch.randn(8, 96)
    torch.testing.assert_close(tunekit.ops.softmax(x), x.softmax(-1))


@interpreted
@pytest.mark.parametrize(("n", "options"), [(100, {}), (200, {"reference": program.twice})])
def test_a_decorated_kernels_winner_is_found(released_store, n, options):
    assert program.call(program.decorated(**options), n) == 64


@interpreted
def test_an_older_winner_counts_as_checked_only_once_it_has_been(released_store, monkeypatch):
    def checks():
        kernel = program.decorated(reference=program.twice)
        assert (program.call(kernel, 200), kernel.study) == (64, None)
        return [winner.check[:10] for winner in winners.everything() if winner.check]

    assert checks() == ["0.1.0 refe"]
    monkeypatch.delenv("TUNEKIT_ON_MISS")
    assert checks() == ["reference:"]


def test_a_workload_loses_nothing():
    saved = json.loads((SAMPLES / "workload.json").read_text())
    entries = file.read(SAMPLES / "workload.json")
    assert [(e.kernel, e.calls) for e in entries] == [(e["kernel"], e["calls"]) for e in saved]


def test_a_pickled_patched_model_runs():
    model = torch.load(SAMPLES / "patched-model.pt", weights_only=False)
    assert [type(m) for m in model] == [tunekit.nn.Linear, tunekit.nn.LayerNorm, tunekit.nn.Softmax]
    x = torch.randn(4, 8, device=DEVICE)
    patched = model.to(DEVICE)(x)
    torch.testing.assert_close(patched, tunekit.unpatch(model)(x))
