"""Time `tunekit report`, start-up included, and print the size of the page. No GPU needed.

python -m scripts.bench_report
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.report.support import STUDIES, large, real, save


def measure(label: str, studies: Path, out: Path) -> None:
    command = [sys.executable, "-m", "tunekit", "report", studies, "--out", out]
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    print(f"{label}: {time.perf_counter() - started:.1f} s, {out.stat().st_size / 1e6:.1f} MB")


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    out = folder / "report.html"
    measure("one study of 5,000 trials", save(folder / "large.json", large(5000)), out)

    gemms, trials = sorted(STUDIES.glob("gemm-*.json")), 0
    for index in range(200):
        study = real(gemms[index % len(gemms)], calls=index + 1)
        study["problem"]["shape"][0] += index
        trials += len(study["trials"])
        save(folder / "workload" / f"{index}.json", study)
    measure(f"a workload of 200 GEMM studies, {trials:,} trials", folder / "workload", out)
