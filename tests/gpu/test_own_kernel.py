import pytest

from tests.support import ROOT, cli_json
from tunekit.store import winners

pytestmark = pytest.mark.gpu


def test_a_users_kernel_is_measured_and_resumed(tmp_path):
    example = (ROOT / "examples" / "rmsnorm.py").read_text()
    (tmp_path / "mine.py").write_text(example.replace("    footprint=footprint,\n", ""))
    arguments = ("tune", "mine.py:RMSNORM", "--shape", "2048x500", "--storage", "sqlite:///s.db")
    first, second = (cli_json(*arguments, "--trials", n, cwd=tmp_path, gpu=True) for n in (5, 6))
    assert (second["source"], second["best"]["predicted_us"]) == ("measured", None)
    assert second["baselines"].keys() == {"torch", "default"}
    assert [trial["status"] for trial in second["trials"]] == ["ok"] * 6
    assert [t["config"] for t in second["trials"][:5]] == [t["config"] for t in first["trials"]]
    assert winners.everything() == []
