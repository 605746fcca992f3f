"""Studies to export, read from documents that have only the required keys."""

import json
from pathlib import Path

from hypothesis import strategies as st

from tests.documents import bare_study
from tests.support import ROOT
from tunekit.store import study as studies

MEASURED = ROOT / "studies" / "h100-sxm" / "gemm-1024x1024x1024-bf16.json"
ENERGY = {"joules": 0.125, "watts": 650.5, "sustained_us": 192.5}
FRUGAL = {"sampler": "grid", "seed": 0, "trials": 2, "timeout_s": None, "prune": True}
FRUGAL |= {"space_size": 2, "objective": "energy"}

_PIECES = [*"=+-@\t\r\n\f\v\0;, '\"\\#\x1a\x85\xa0\u2028\u202e\u200b\ufeff\U0001f600"]
_PIECES += [*"\uff1d\uff0b\uff0d\uff20\u3000", "1+1", '"""', "coding: utf-7", "+AAo-", "boom()"]
hostile = st.lists(st.sampled_from(_PIECES), max_size=8).map("".join) | st.text(max_size=8)
numbers = st.integers(-(2**70), 2**70) | st.floats(allow_nan=False, allow_infinity=False)
values = st.none() | st.booleans() | numbers | hostile


def trial(config, time_us=None, status="ok", reason=None, **more):
    required = {"config": config, "status": status, "reason": reason, "time_us": time_us}
    return required | {"predicted_us": None, "resources": {}} | more


def document(trials, **changes):
    return bare_study(trials, [64, 128], "h100-sxm") | changes


def make(trials, **changes):
    parsed = json.loads(json.dumps(document(trials, **changes)))
    return studies.decode(Path("study.json"), parsed, studies.Study, 1, "study")


def riddled(text):
    """A study with `text` wherever text can be."""
    problem = {"shape": [1], "dtype": text, "options": {text: text}}
    used = {"limiters": [text], "matrix_instruction": text}
    return make(
        [trial({text: text}, 1.5, resources=used), trial({text: 0}, None, "crashed", text)],
        kernel=text,
        problem=problem,
        device={"name": text},
        versions={"triton": text},
        conditions={"warning": text},
    )
