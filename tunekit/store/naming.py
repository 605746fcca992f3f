"""Names for study files."""

import itertools
from pathlib import Path

from tunekit.core.config import spell
from tunekit.core.kernel import Task
from tunekit.core.problem import SHORT_DTYPES


def stem(task: Task) -> str:
    """Such as `gemm-64x64x64-bf16-layout_nn`: options appear unless they are the defaults."""
    problem = task.problem
    options = [
        f"{name}_{spell(value)}"
        for name, value in problem.options.items()
        if value != task.kernel.options[name].default
    ]
    return "-".join([task.kernel.name, problem.shape_text, SHORT_DTYPES[problem.dtype], *options])


def in_folder(task: Task, measured: bool, objective: str = "time") -> str:
    """A name that studies of other devices, sources and objectives do not take."""
    words = [task.device.name, stem(task)]
    words += [objective] * (objective != "time") + ["modeled"] * (not measured)
    return f"{'-'.join(words)}.json"


def tagged(path: Path, tag: object) -> Path:
    """`name.json.gz` as `name-tag.json.gz`."""
    suffix = ".json.gz" if path.name.endswith(".json.gz") else path.suffix
    return path.with_name(f"{path.name.removesuffix(suffix)}-{tag}{suffix}")


def unused(path: Path) -> Path:
    """`path`, or the first of `name-2.json`, `name-3.json` and so on that is free."""
    numbered = (tagged(path, number) for number in itertools.count(2))
    return next(p for p in itertools.chain([path], numbered) if not p.exists())
