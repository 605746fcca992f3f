"""Measure the kernels' suites on the local GPU into studies/DEVICE/, and ship their winners.

python scripts/refresh_studies.py [--missing] [--bench FILE] [KERNEL]...
"""

import argparse
from pathlib import Path

import msgspec

from tunekit import load, registry
from tunekit.bench import compare, suite
from tunekit.core.settings import Settings
from tunekit.measure.machine import Machine
from tunekit.search.tuner import Tuner
from tunekit.store import files, naming, winners

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("kernels", nargs="*", default=registry.names())
parser.add_argument("--missing", action="store_true", help="keep the studies that are there")
parser.add_argument("--bench", type=Path, help="write what `tunekit bench --no-peers --json` would")
args = parser.parse_args()

with Machine(None, "measure") as machine:
    folder = Path(__file__).parents[1] / "studies" / machine.device.name
    studies, results = {path: load(path) for path in folder.glob("*.json")}, []
    for task in (task for name in args.kernels for task in suite(registry.find(name), machine)):
        path = folder / f"{naming.stem(task)}.json"
        # Files are written after each problem, so that a run that is cut short loses nothing.
        if not (args.missing and path in studies):
            tuner = Tuner(task, Settings(), machine)
            tuner.run()
            studies[path] = tuner.study()
            studies[path].save(path)
            found = [winners.Winner.of(s) for _, s in sorted(studies.items()) if s.best]
            files.write_atomically(winners.shipped_path(machine.device.name), winners.encode(found))
        study = studies[path]
        if args.bench and study.best:
            results.append(compare(machine, task, study.best, peers=False))
            args.bench.write_bytes(msgspec.json.encode({"results": results}))
        rivals = {name: timing.time_us for name, timing in study.baselines.items()}
        print(path.stem, study.best and study.best.time_us, rivals, flush=True)
