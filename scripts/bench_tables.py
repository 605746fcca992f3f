"""Turn the output of `tunekit bench --json` into studies/benchmarks.md.

python scripts/bench_tables.py studies/benchmarks/*.json.gz > studies/benchmarks.md

Results that include torch.compile make the table of peers, and the others all the rest.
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
    return json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)["results"]


def label(result):
    problem = result["problem"]
    marks = {"dtype": problem["dtype"], **problem["options"]}
    words = [
        name if mark is True else mark if isinstance(mark, str) else f"{name}={mark}"
        for name, mark in marks.items()
        if mark is True or mark not in USUAL
    ]
    return ", ".join(["x".join(map(str, problem["shape"])), *words])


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
    shares = (f"{share(result, name):.2f}" for name in ("tunekit", "untuned"))
    return [label(result), f"{time_us(result):.1f}", *shares, speed(result, "torch"), variant]


def summary(kernel, results):
    untuned = [time_us(r) / time_us(r, "untuned") for r in results]
    spreads = (list(map(share, results)), untuned)
    cells = (f"{statistics.geometric_mean(each):.3f} ({min(each):.2f})" for each in spreads)
    return [f"`{kernel}`", str(len(results)), *cells]


def main(paths):
    results = [result for path in paths for result in read(Path(path))]
    with_peers, kernels = [], defaultdict(list)
    for result in results:
        is_peer = "torch.compile" in result["timings"] | result["failures"]
        (with_peers if is_peer else kernels[result["kernel"]]).append(result)
    # cuBLAS is slow at an odd N, and its pair with an activation is not fused.
    plain = [
        r
        for r in kernels.get("gemm", ())
        if r["problem"]["shape"][1] % 8 == 0 and not r["problem"]["options"]["bias"]
    ]
    groups = {**kernels, "gemm, aligned and with no bias": plain}

    print("# Benchmarks by problem\n\n`scripts/bench_tables.py` writes this from `benchmarks/`.")
    print("[The summary](../docs/benchmarks.md#kernels) has the card and the method.")
    header = ["Kernel", "Problems", "Share of the limit", "Untuned, share of the tuned speed"]
    rows = [summary(kernel, own) for kernel, own in groups.items() if own]
    show("Geometric means, and the worst", header, rows)
    rows = [[f"`{r['kernel']}`", label(r), *(speed(r, peer) for peer in PEERS)] for r in with_peers]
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
