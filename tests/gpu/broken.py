"""A copy kernel whose FAULT knob makes it go wrong in each way that a config can."""

import triton
import triton.language as tl

from tunekit.core.launch import Launch


@triton.jit
def copy(x, y, n, FAULT: tl.constexpr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    values = tl.load(x + at)
    if FAULT == "endless":
        while tl.load(x, volatile=True) < 1e30:
            values += 1
    if FAULT == "wild":
        y += 2**45
    tl.store(y + at, values * (2 if FAULT == "off" else 1), at < n - (FAULT == "short"))


def reference(problem, x):
    return {"y": x.clone()}


def launches(problem, config, device, x, y):
    return [Launch.of(copy, x.span // 1024, config, x=x, y=y, n=x.span)]
