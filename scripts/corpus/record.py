"""Sweeping the corpus on the local GPU, through `tunekit.autotune`."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from importlib import metadata
from pathlib import Path
from unittest import mock

import torch
import triton
from msgspec.structs import replace

import tunekit
from scripts.corpus.capture import Launch, capture
from scripts.corpus.case import Case, Shape, Tensors
from scripts.corpus.cases import SEARCH_TIMES, sweep_path
from tunekit.compat.triton import interpreting
from tunekit.core.errors import TunekitError
from tunekit.core.problem import Problem
from tunekit.core.trial import tally
from tunekit.measure import context
from tunekit.measure.processes import PROCESSES
from tunekit.store.study import Study

ROOT = Path(__file__).parents[2]
# The problems that are compiled together, and whose tensors are held at once.
BATCH = 12


def sweep(case: Case, shape: Shape, launch: Launch) -> Study:
    """Time and check every config. The library's first config is the study's first trial."""
    configs = list(launch.configs.values())
    tuned = tunekit.autotune(
        configs, reset_to_zero=launch.reset_to_zero, trials=len(configs), isolate=True
    )(launch.kernel)
    # With an empty store, no earlier winner can stand in for the search.
    with (
        tempfile.TemporaryDirectory() as home,
        mock.patch.dict(os.environ, TUNEKIT_HOME=home, TUNEKIT_ON_MISS="tune"),
        warnings.catch_warnings(action="ignore"),
    ):
        tuned[launch.grid](**launch.arguments)
    study = tuned.study
    # A sweep holds nothing of the model's, which is to be scored on it.
    trials = {trial.config: replace(trial, predicted_us=None) for trial in study.trials}
    if any(t.status == "pruned" and not t.resources.compiled for t in trials.values()):
        raise TunekitError("the model pruned some configs, and a sweep must run them all")
    return replace(
        study,
        kernel=case.name,
        problem=Problem(shape, study.problem.dtype, launch.signature),
        versions=study.versions | {case.library: metadata.version(case.library)},
        best=replace(study.best, predicted_us=None),
        diagnosis=None,
        work=None,
        trials=tuple(trials[config] for config in launch.configs),
    )


def record(problems: Sequence[tuple[Case, Shape]], folder: Path, limit_s: float) -> list[str]:
    """Sweep those that have no file yet, and start none after `limit_s`. Returns the rest."""
    here, deadline = context.current(interpreting()), time.monotonic() + limit_s

    def missing() -> list[tuple[Case, Shape]]:
        return [p for p in problems if not sweep_path(folder / here.name, *p).exists()]

    waiting = missing()
    while waiting and time.monotonic() < deadline:
        batch, waiting = waiting[:BATCH], waiting[BATCH:]
        for case, shape, launch in _compiled(batch, here):
            if time.monotonic() >= deadline:
                break
            with _reporting(case.stem(shape)):
                started, study = time.monotonic(), sweep(case, shape, launch)
                study.save(sweep_path(folder / here.name, case, shape))
                _tell(case.stem(shape), study, time.monotonic() - started)
    return [case.stem(shape) for case, shape in missing()]


def _compiled(
    batch: Sequence[tuple[Case, Shape]], here: context.DeviceContext
) -> list[tuple[Case, Shape, Launch]]:
    """Compile the batch at once. A lone sweep would idle most cores during its slowest config."""
    launches, builds, started = [], [], time.monotonic()
    with PROCESSES.searching():
        for case, shape in batch:
            with _reporting(case.stem(shape)):
                launches.append((case, shape, launch := _launch(case, shape, here)))
                for form in launch.configs if here.device else ():
                    # The sweep meets the same error, and records it.
                    with contextlib.suppress(triton.CompilationError):
                        builds.append(launch.compile(form, PROCESSES.pool(), here.device))
        wait(builds)
    print(f"compiled {len(builds)} configs in {time.monotonic() - started:.1f} s", flush=True)
    return launches


@contextlib.contextmanager
def _reporting(stem: str) -> Iterator[None]:
    """One problem's failure must not cost the others their time on the GPU."""
    try:
        yield
    except Exception:
        print(f"{stem}: not recorded\n{traceback.format_exc(-3, chain=False)}", flush=True)


def _tell(stem: str, study: Study, seconds: float) -> None:
    failures = [f"{n} {t.status}, such as {t.config}: {t.reason}" for n, t in tally(study.trials)]
    unchecked = [f"unchecked {note}" for note in study.unchecked]
    head = f"{stem}: {len(study.trials)} configs in {seconds:.1f} s"
    print(head, *failures, *unchecked, sep="\n    ", flush=True)


def _launch(case: Case, shape: Shape, here: context.DeviceContext) -> Launch:
    if not interpreting():
        return capture(case, shape, Tensors(here.where, values=True))
    # The interpreter gets dots of bf16 wrong, and ignores warps and stages.
    launch = capture(case, shape, Tensors("cpu", values=True, half=torch.float16))
    distinct = {}
    for form, config in launch.configs.items():
        distinct.setdefault(tuple(config.kwargs.items()), (form, config))
    return dataclasses.replace(launch, configs=dict(distinct.values()))


def time_searches(baseline: Path, folder: Path) -> None:
    """Seconds for a search of 256 configs on empty caches, here and in another checkout."""

    def seconds(checkout: Path, problem: str) -> float:
        script = ROOT / "scripts" / "bench_decorator.py"
        with tempfile.TemporaryDirectory() as home:
            path = os.pathsep.join([str(checkout), os.environ.get("PYTHONPATH", "")])
            env = os.environ | {"PYTHONPATH": path, "TUNEKIT_HOME": home, "TRITON_CACHE_DIR": home}
            command = [sys.executable, script, "inside", problem, "tunekit"]
            by_key, *_ = json.loads(subprocess.check_output(command, env=env))
        return by_key[0]

    if not (baseline / "tunekit" / "__init__.py").exists():
        raise TunekitError(f"{baseline} is not a checkout of tunekit")
    times = {
        problem: {"baseline": seconds(baseline.resolve(), problem), "now": seconds(ROOT, problem)}
        for problem in ("gemm:256", "attention:256")
    }
    path = folder / context.current(False).name / SEARCH_TIMES
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(times, indent=2) + "\n")
    print(times)
