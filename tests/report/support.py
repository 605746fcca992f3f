"""Studies to report on. The scripts use these too."""

import json
import random
from pathlib import Path

from tests.documents import bare_study

STUDIES = Path(__file__).parents[2] / "studies" / "h100-sxm"
GEMM = STUDIES / "gemm-4096x4096x4096-bf16.json"
SOFTMAX = STUDIES / "softmax-8192x8192-bf16.json"
# Without these, Chromium reaches for the network by itself.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def save(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def real(path=GEMM, **changes):
    return json.loads(path.read_text()) | changes


def ok(time_us, **config):
    return {"config": config, "status": "ok", "reason": None, "time_us": time_us, "resources": {}}


def lost(status, reason, **config):
    return {"config": config, "status": status, "reason": reason, "time_us": None, "resources": {}}


def minimal(*trials, **changes):
    return bare_study(trials, [64, 64], "some-gpu") | changes


def modeled(path=GEMM, **changes):
    study = real(path, source="modeled")
    for trial in [study["best"], *study["trials"]]:
        trial["spread_us"] = None
    return study | {"baselines": {"default": study["baselines"]["default"]}} | changes


def with_energy():
    """Made-up joules, in which slower configs draw less power."""
    study, noise, front = real(), random.Random(0), []
    timed = sorted((t for t in study["trials"] if t["time_us"]), key=lambda t: t["time_us"])
    for trial in timed:
        watts = 700 * (timed[0]["time_us"] / trial["time_us"]) ** 0.8 * noise.uniform(0.9, 1)
        joules = watts * trial["time_us"] / 1e6
        trial["energy"] = {"joules": joules, "watts": watts, "sustained_us": trial["time_us"]}
        if not front or joules < front[-1]["energy"]["joules"]:
            front.append(trial)
    study["baselines"]["torch"]["energy"] = {"joules": 0.125, "watts": 690, "sustained_us": 181}
    return study | {"best": timed[0], "front": front}


def large(count):
    """A GEMM study in which every trial has times of its own."""
    study, noise = real(), random.Random(0)
    trials = [
        pattern
        | ok(round(noise.uniform(180, 2000), 3), **pattern["config"] | {"GROUP_M": index})
        | {
            "spread_us": round(noise.uniform(0, 3), 3),
            "predicted_us": round(noise.uniform(180, 2000), 3),
            "resources": pattern["resources"],
        }
        for index, pattern in enumerate(noise.choices(study["trials"], k=count))
    ]
    return study | {"trials": trials, "best": min(trials, key=lambda trial: trial["time_us"])}
