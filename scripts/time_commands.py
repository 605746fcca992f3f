"""Time whole commands with an empty Triton cache, and watch the memory of all their processes.

python scripts/time_commands.py "tune softmax" "tune gemm --mode model" ...
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def memory_bytes(pid: int, parents_command: bytes = b"") -> int:
    """The resident memory of a process and its descendants. Shared pages count in each."""
    total = 0
    with contextlib.suppress(OSError, TypeError):
        command = Path(f"/proc/{pid}/cmdline").read_bytes()
        # Between vfork and exec, a child shows its parent's memory as its own.
        if command != parents_command:
            status = Path(f"/proc/{pid}/status").read_text()
            total += 1024 * int(re.search(r"VmRSS:\s+(\d+)", status)[1])
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(memory_bytes(int(c), command) for c in children.read_text().split())
    return total


def measure(command: str, quiet: bool = False) -> tuple[float, int]:
    """Seconds, and the most bytes."""
    with tempfile.TemporaryDirectory() as scratch:
        env = os.environ | {"TRITON_CACHE_DIR": scratch, "TUNEKIT_HOME": scratch}
        started, peak = time.perf_counter(), 0
        arguments = [sys.executable, "-m", "tunekit", *command.split()]
        stdout = subprocess.DEVNULL if quiet else None
        with subprocess.Popen(arguments, cwd=scratch, env=env, stdout=stdout) as process:
            while process.poll() is None:
                peak = max(peak, memory_bytes(process.pid))
                time.sleep(0.02)
        if process.returncode:
            sys.exit(process.returncode)
        return time.perf_counter() - started, peak


if __name__ == "__main__":
    for command in sys.argv[1:]:
        seconds, peak = measure(command)
        print(f"== {command}: {seconds:.2f} s, {peak / 1e9:.2f} GB", flush=True)
