"""Studies as plain JSON documents."""


def bare_study(trials, shape, device):
    """Only the keys that a study must have."""
    best = min((t for t in trials if t["time_us"]), key=lambda t: t["time_us"], default=None)
    return {
        "schema_version": 1,
        "kernel": "mine",
        "problem": {"shape": shape, "dtype": "bfloat16", "options": {}},
        "device": {"name": device},
        "versions": {},
        "source": "measured",
        "best": best and {"config": best["config"], "time_us": best["time_us"]},
        "trials": list(trials),
    }
