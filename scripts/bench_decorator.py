"""`tunekit.autotune` beside `triton.autotune`, each in a new process with empty caches.

python scripts/bench_decorator.py gemm:32 attention:32 gemm:256 attention:256 host lookup
"""

import contextlib
import itertools
import json
import os
import random
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import triton
import triton.language as tl

import tunekit


@triton.jit
def product(
    a, b, c, M, N, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
):  # fmt: skip
    """A times B transposed, for sizes that are multiples of the blocks."""
    across = N // BLOCK_N
    tile = tl.program_id(0)
    down, right = tl.swizzle2d(tile // across, tile % across, M // BLOCK_M, across, GROUP_M)
    rows, cols = down * BLOCK_M + tl.arange(0, BLOCK_M), right * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, K, BLOCK_K):
        ks = k + tl.arange(0, BLOCK_K)
        left, top = tl.load(a + rows[:, None] * K + ks), tl.load(b + cols * K + ks[:, None])
        total = tl.dot(left, top, total)
    tl.store(c + rows[:, None] * N + cols, total)


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def gemm():
    """The kernel, its key, its knobs, and a call for each of two keys."""

    def call(m, n, k):
        a, b, c = randn(m, k), randn(n, k), randn(m, n)
        return lambda kernel: kernel[lambda t: (m // t["BLOCK_M"] * (n // t["BLOCK_N"]),)](
            a, b, c, m, n, k
        )

    knobs = {"BLOCK_M": (64, 128), "BLOCK_N": (32, 64, 128, 256), "BLOCK_K": (32, 64)}
    knobs |= {"GROUP_M": (1, 8), "num_warps": (4, 8), "num_stages": (2, 3, 4, 5)}
    return product, ["M", "N", "K"], knobs, [call(4096, 4096, 4096), call(2048, 768, 3072)]


def attention():
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "attention.py"))

    def call(*shape):
        q, k, v = randn(3, *shape)
        return lambda kernel: example["attention"](q, k, v, kernel)

    knobs = {"BLOCK_M": (16, 32, 64, 128), "BLOCK_N": (16, 32, 64, 128), "num_warps": (4, 8)}
    knobs |= {"num_stages": (1, 2, 3, 4), "maxnreg": (None, 168)}
    calls = [call(4, 16, 2048, 64), call(8, 16, 1024, 64)]
    return example["attend"].fn, ["length", "DIM"], knobs, calls


def prepared(case):
    name, count = case.split(":")
    kernel, key, knobs, calls = {"gemm": gemm, "attention": attention}[name]()
    rows = random.Random(0).sample(list(itertools.product(*knobs.values())), int(count))
    configs = []
    for row in rows:
        values = dict(zip(knobs, row, strict=True))
        options = {knob: values.pop(knob) for knob in knobs if knob.islower()}
        configs.append(triton.Config(values, **options))
    return kernel, key, configs, calls


def tune(case, tuner):
    """In a process of its own: the seconds for each key, and each winner's place in the list."""
    kernel, key, configs, calls = prepared(case)
    seconds, places = [], []
    torch.cuda.synchronize()
    started = time.perf_counter()
    tuned = {"triton": triton, "tunekit": tunekit}[tuner].autotune(configs, key)(kernel)
    for call in calls:
        call(tuned)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
        places.append(configs.index(tuned.best_config))
        started = time.perf_counter()
    print(json.dumps([seconds, places, getattr(tuned, "bench_time", None) is not None]))


def compare(case):
    def child(tuner, folder):
        env = os.environ | {"TRITON_CACHE_DIR": f"{folder}/{tuner}", "TUNEKIT_HOME": folder}
        command = [sys.executable, __file__, "inside", case, tuner]
        return json.loads(subprocess.check_output(command, env=env))

    with tempfile.TemporaryDirectory() as folder:
        theirs, ours, again = (child(name, folder) for name in ("triton", "tunekit", "tunekit"))
    kernel, _, configs, calls = prepared(case)
    for at, (label, call) in enumerate(zip(("first call", "further key"), calls, strict=True)):
        winners = [triton.autotune([configs[run[1][at]]], [])(kernel) for run in (theirs, ours)]
        rounds = [
            [triton.testing.do_bench(lambda c=call, w=w: c(w), 5, 20) for w in winners]
            for _ in range(7)
        ]
        their_ms, our_ms = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{case}, {label}: {ours[0][at]:.2f} s, triton {theirs[0][at]:.2f} s, "
            f"{ours[0][at] / theirs[0][at]:.2f} of it; the winner's speed {their_ms / our_ms:.3f}"
        )
        for name, run, time_ms in (("triton", theirs, their_ms), ("tunekit", ours, our_ms)):
            print(f"  {name}: {time_ms * 1000:.1f} us, {configs[run[1][at]]}")
    print(f"{case}, second process: {again[0][0]:.2f} s, {'searched' if again[2] else 'no search'}")


def host():
    """A product so small that the GPU keeps up, so the loop's time is the host's."""
    a, b, c = randn(3, 64, 64)
    blocks = {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 64, "GROUP_M": 1}
    configs = [triton.Config(blocks, num_stages=stages) for stages in (2, 3)]
    key = ["M", "N", "K"]
    kernels = {
        "triton.jit": (product, blocks),
        "triton.autotune": (triton.autotune(configs, key)(product), {}),
        "tunekit.autotune": (tunekit.autotune(configs, key, isolate=False)(product), {}),
    }
    samples = {name: [] for name in kernels}
    for _, (name, (kernel, knobs)) in itertools.product(range(40), kernels.items()):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(250):
            kernel[lambda meta: (64 // meta["BLOCK_M"],)](a, b, c, 64, 64, 64, **knobs)
        samples[name].append((time.perf_counter() - started) * 1e6 / 250)
    print(
        "host time:", *(f"{name} {statistics.median(us):.1f} us;" for name, us in samples.items())
    )


def lookup():
    """The time to find one kernel's winner among many of its own. It needs no GPU."""
    from tunekit.core.problem import Problem
    from tunekit.store import decorated, winners

    def problem(n):
        return Problem((n,), "float32", tunekit.Config(n=n))

    names = {"kernel": "k", "code": "c", "device": "d", "triton": "t"}
    for low, high in ((0, 1000), (1000, 10000)):
        for n in range(low, high):
            config = tunekit.Config(BLOCK=n)
            winner = winners.Winner(**names, problem=problem(n), config=config, time_us=1.0)
            decorated.remember(winner)
        samples = []
        for n in random.Random(0).choices(range(high), k=3000):
            started = time.perf_counter()
            [_] = decorated.at(decorated.Address(**names, problem=problem(n)))
            samples.append((time.perf_counter() - started) * 1e6)
        print(f"look-up among {high} winners: {statistics.median(samples):.0f} us")


if sys.argv[1:2] == ["inside"]:
    tune(*sys.argv[2:])
else:
    sys.stdout.reconfigure(line_buffering=True)
    with contextlib.suppress(AssertionError, RuntimeError):
        print(torch.cuda.get_device_name())
    for word in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as os.environ["TUNEKIT_HOME"]:
            compare(word) if ":" in word else {"host": host, "lookup": lookup}[word]()
