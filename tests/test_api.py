import subprocess
import sys

import pytest

import tunekit
from tests.support import ROOT, environment
from tunekit.evaluate.modeled import Modeled

MODEL = {"device": "h100-sxm", "mode": "model"}


def python(code, cwd=ROOT):
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=cwd, env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_tune_save_load(tmp_path):
    study = tunekit.tune("softmax", shape=(4096, 4096), dtype="bf16", trials=32, **MODEL)
    assert study.best.config in [trial.config for trial in study.trials]
    assert tunekit.load(study.save(tmp_path / "s.json")) == study


def test_an_interruption_carries_the_study(monkeypatch):
    def interrupt(self, finalists):
        raise KeyboardInterrupt

    monkeypatch.setattr(Modeled, "confirm", interrupt)
    with pytest.raises(tunekit.Interrupted) as caught:
        tunekit.tune("softmax", trials=2, **MODEL)
    assert not caught.value.study.complete
    assert [trial.status for trial in caught.value.study.trials[:2]] == ["ok", "ok"]


def test_importing_is_light():
    heavy = "{'torch', 'optuna', 'triton', 'numpy'}"
    assert python(f"import sys, tunekit, tunekit.cli; print({heavy} & set(sys.modules))") == "set()"


def test_the_kernels_folder_does_not_pose_as_hugging_faces_package():
    code = "import importlib.util as u; s = u.find_spec('kernels'); print(s and s.origin)"
    assert not python(code).startswith(str(ROOT / "kernels"))


def test_transformers_imports_from_the_checkout():
    pytest.importorskip("transformers")
    assert python("import transformers.integrations.hub_kernels; print('ok')").endswith("ok")
