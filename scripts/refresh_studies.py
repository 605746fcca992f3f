"""Measure every kernel's suite on the local GPU, into studies/DEVICE/.

python scripts/refresh_studies.py [KERNEL]...
"""

import subprocess
import sys
from pathlib import Path

from tunekit import registry
from tunekit.evaluate.machine import Machine

with Machine(None, "measure") as machine:
    folder = Path(__file__).parents[1] / "studies" / machine.device.name

for name in sys.argv[1:] or registry.names():
    shapes = [f"--shape={'x'.join(map(str, shape))}" for shape in registry.find(name).suite]
    command = ["tune", name, *shapes, "--mode=measure", f"--out={folder}/"]
    subprocess.run([sys.executable, "-m", "tunekit", *command], check=True)
