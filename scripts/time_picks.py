"""Time the model's pick as the ops ask for it, at shapes that it has not seen. No GPU needed.

python -m scripts.time_picks
"""

import statistics
import time

from scripts.record_compiles import cases
from tunekit.runtime import lookup

times_ms = {}
for number in range(1000, 1100):
    for case in cases(number):
        task = case.task("sm_90")
        lookup._picks.cache_clear()
        started = time.perf_counter()
        next(lookup.predicted(task))
        times_ms.setdefault(case.kernel, []).append(1000 * (time.perf_counter() - started))
for kernel, (first, *rest) in times_ms.items():
    median = statistics.median(rest)
    print(f"{kernel}: first {first:.2f} ms, median {median:.2f} ms, longest {max(rest):.2f} ms")
