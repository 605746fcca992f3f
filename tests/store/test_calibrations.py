import json
import shutil

import pytest
from msgspec.structs import replace

from tests.support import DATA, cli, cli_json
from tunekit.core.device import Calibration
from tunekit.model import catalog
from tunekit.store import calibrations

SAMPLE = DATA / "calibration-v1.json"
MEASURED = Calibration(
    dram_gbps=800.0, l2_gbps=4000.0, matrix_tflops=250.0, latency_us=0.4, launch_us=1.5
)
A100 = catalog.find("a100-80gb")
EXPLAIN = ("explain", "softmax", "--shape", "16384x4096", "--device", A100.name)


@pytest.fixture
def stored():
    path = calibrations.path(A100)
    path.parent.mkdir()
    return shutil.copy(SAMPLE, path)


def test_format_1_opens_whole(stored):
    assert calibrations.apply(A100) == replace(A100, calibration=MEASURED)


def test_it_is_kept_for_that_card_alone():
    calibrations.remember(A100, MEASURED)
    assert calibrations.apply(A100).calibration == MEASURED
    assert calibrations.apply(replace(A100, sms=14)).calibration is None
    assert calibrations.apply(catalog.find("l4")).calibration is None


@pytest.mark.parametrize("value", [0, -1, 80000, 1e300, "fast", None])
def test_a_senseless_figure_costs_a_warning(stored, value):
    record = json.loads(SAMPLE.read_text())
    record["calibration"]["dram_gbps"] = value
    stored.write_text(json.dumps(record))
    with pytest.warns(UserWarning, match="dram_gbps"):
        assert calibrations.apply(A100) == A100


def test_predictions_follow_it_and_say_when_there_is_none(tmp_path):
    assumed = cli_json(*EXPLAIN, cwd=tmp_path)
    assert not assumed["calibrated"]
    assert "not calibrated" in cli(*EXPLAIN, cwd=tmp_path).stdout
    tuned = cli("tune", *EXPLAIN[1:], "--mode", "model", "--trials", 1, cwd=tmp_path)
    assert "not calibrated" in tuned.stdout

    calibrations.remember(A100, MEASURED)
    measured = cli_json(*EXPLAIN, cwd=tmp_path)
    assert measured["calibrated"]
    assert measured["caveat"] == "The constants for sm_80 are borrowed from the H100."
    copy_us = 2 * 16384 * 4096 * 2 / 800e3
    assert measured["predicted_us"] == pytest.approx(copy_us, rel=0.06)
    assert assumed["predicted_us"] < 0.6 * copy_us
    assert sum(measured["parts_us"].values()) == pytest.approx(measured["predicted_us"], abs=1e-3)


def test_calibrating_needs_a_gpu(tmp_path):
    done = cli("calibrate", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "no GPU was found" in done.stderr
