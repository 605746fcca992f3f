"""Turn the output of `tunekit bench --json` into studies/benchmarks.md.

python scripts/bench_tables.py studies/benchmarks/* studies/h100-sxm/* > studies/benchmarks.md

A study stands in for a problem that has no earlier result. Results that include torch.compile make
the table of peers.
"""

import gzip
import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

# The first of these that a kernel has is its speed limit. torch stands for cuBLAS.
LIMITS = ("copy", "add", "move", "sum", "torch")
PEERS = ("torch", "torch.compile", "liger")
USUAL = ("bfloat16", "nt", 1, False, "none", "silu", 0)


def read(path):
    data = path.read_bytes()
    found = json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)
    if "results" in found:
        return found["results"]
    timings = {"tunekit": found["best"], **found["baselines"]}
    own = {"config": found["best"]["config"], "study_us": found["best"]["time_us"]}
    return [found | own | {"timings": timings, "failures": {}}]


def label(result):
    problem = result["problem"]
    marks = {"dtype": problem["dtype"], **problem["options"]}
    words = [
        name if mark is True else mark if isinstance(mark, str) else f"{name}={mark}"
        for name, mark in marks.items()
        if mark is True or mark not in USUAL
    ]
    return ", ".join(["x".join(map(str, problem["shape"])), *words])


def has_hidden_size(problem):
    """As in training: many aligned rows in bf16, as wide as a model."""
    rows, cols = problem["shape"]
    wide = 768 <= cols <= 16384 and cols % 8 == 0
    return wide and rows >= 8192 and problem["dtype"] == "bfloat16"


def time_us(result, name="tunekit"):
    return result["timings"][name]["time_us"]


def share(result, name="tunekit"):
    limit = next(limit for limit in LIMITS if limit in result["timings"])
    return time_us(result, limit) / time_us(result, name)


def speed(result, rival):
    return f"{time_us(result, rival) / time_us(result):.2f}" if rival in result["timings"] else "-"


def show(title, header, rows):
    print(f"\n## {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")


def details(result):
    variant = next((knob for knob in ("FLAT", "LAG") if result["config"].get(knob)), "")
    shares = (
        f"{share(result, name):.2f}" if name in result["timings"] else "-"
        for name in ("tunekit", "untuned")
    )
    return [label(result), f"{time_us(result):.1f}", *shares, speed(result, "torch"), variant]


def summary(kernel, results):
    untuned = [time_us(r) / time_us(r, "untuned") for r in results if "untuned" in r["timings"]]
    cells = (
        f"{statistics.geometric_mean(each):.3f} ({min(each):.2f})" if each else "-"
        for each in (list(map(share, results)), untuned)
    )
    return [f"`{kernel}`", str(len(results)), *cells]


def main(paths):
    results = [result for path in paths for result in read(Path(path))]
    with_peers = [r for r in results if "torch.compile" in r["timings"] | r["failures"]]
    kernels = defaultdict(list)
    for result in results:
        if label(result) not in map(label, kernels[result["kernel"]]):
            kernels[result["kernel"]].append(result)
    kernels = dict(sorted(kernels.items()))
    # cuBLAS is slow at an odd N, and its pair with an activation is not fused.
    plain = [
        r
        for r in kernels.get("gemm", ())
        if r["problem"]["shape"][1] % 8 == 0 and not r["problem"]["options"]["bias"]
    ]
    groups = {**kernels, "gemm, aligned and with no bias": plain}
    for kernel in ("layernorm_backward", "rms_norm_backward"):
        own = [r for r in kernels.get(kernel, ()) if has_hidden_size(r["problem"])]
        groups[f"{kernel}, hidden sizes of 768 to 16384"] = own

    print("# Benchmarks by problem\n\n`scripts/bench_tables.py` writes this.")
    print("[The summary](../docs/benchmarks.md#kernels) has the card and the method.")
    header = ["Kernel", "Problems", "Share of the limit", "Untuned, share of the tuned speed"]
    rows = [summary(kernel, own) for kernel, own in groups.items() if own]
    show("Geometric means, and the worst", header, rows)
    rows = [[f"`{r['kernel']}`", label(r), *(speed(r, peer) for peer in PEERS)] for r in with_peers]
    if rows:
        show("Speed against peers", ["Kernel", "Problem", *PEERS], rows)
    header = ["Problem", "Tuned, us", "Share of the limit", "… untuned", "Against torch", "Variant"]
    for kernel, own in kernels.items():
        show(f"`{kernel}`", header, map(details, own))

    drift = max(abs(result["study_us"] / time_us(result) - 1) for result in results)
    print(f"\nThe studies' times are within {drift:.1%} of these.")
    for result in results:
        for name, reason in result["failures"].items():
            print(f"\n{name} failed on `{result['kernel']}` {label(result)}: {reason}")


if __name__ == "__main__":
    main(sys.argv[1:])
