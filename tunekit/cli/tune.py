"""`tunekit tune`."""

import math
import os
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tunekit.api import NoWinnerError
from tunekit.cli import console, summary
from tunekit.cli.options import (
    SHAPE_HELP,
    DeviceName,
    Dtype,
    Json,
    KernelName,
    Options,
    Sampler,
    Trials,
)
from tunekit.core.config import parse_pairs
from tunekit.core.kernel import Task
from tunekit.core.settings import MODES, Settings
from tunekit.core.trial import Trial
from tunekit.custom.loading import resolve
from tunekit.evaluate.machine import Machine
from tunekit.store import files, naming
from tunekit.store.study import Study

if TYPE_CHECKING:
    from tunekit.search.storage import Storage


def tune(
    kernel: KernelName,
    shape: Annotated[
        list[str] | None, Option(metavar="S", help=f"{SHAPE_HELP} Repeat it to tune several.")
    ] = None,
    dtype: Dtype = None,
    options: Options = None,
    device: DeviceName = None,
    mode: Annotated[
        str, Option(metavar="|".join(MODES), help="auto measures if the device is present.")
    ] = "auto",
    trials: Trials = None,
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="Time for each shape's search.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="The sampler's seed.")] = 0,
    sampler: Sampler = "guided",
    no_prune: Annotated[
        bool, Option("--no-prune", help="Try even the configs that the model rules out.")
    ] = False,
    out: Annotated[
        str | None, Option(metavar="PATH", help="The study's file or folder. Default: studies/")
    ] = None,
    storage: Annotated[
        str | None,
        Option(
            metavar="URL",
            help="Keep and resume the search: sqlite:///FILE, postgresql://... or FILE.log",
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Find a kernel's fastest config, and save the study."""
    found, stdout = resolve(kernel), sys.stdout
    settings = Settings.parse(sampler, trials, timeout, seed, not no_prune)
    given = parse_pairs(options or ())
    shapes: list[str | None] = [*shape] if shape else [None]
    for each in shapes:
        # Typing errors are reported before any process starts.
        found.parse(each, dtype or "fp16", given)

    studies: list[Study] = []
    with (
        # What a Kernel's callbacks print must not end up in the JSON.
        redirect_stdout(sys.stderr if json else stdout),
        nullcontext() if storage is None else _open(storage) as kept,
        Machine(device, mode) as machine,
    ):
        asked = (machine.task(found, each, dtype, given) for each in shapes)
        tasks = list({task.problem: task for task in asked}.values())
        paths = [_destination(task, out, len(tasks), machine) for task in tasks]
        for path in paths:
            files.prepare(path)
        if machine.note:
            console.note(machine.note)
        try:
            for task, path in zip(tasks, paths, strict=True):
                run(task, settings, machine, path, studies, kept)
                if not json and studies[-1].best:
                    summary.show(studies[-1], path)
                else:
                    console.note(f"The {studies[-1].source} study is saved in {path}")
        finally:
            if json and studies:
                documents = ",".join(study.to_json() for study in studies)
                stdout.write(documents if len(shapes) == 1 else f"[{documents}]\n")
    failures = [NoWinnerError(study) for study in studies if study.best is None]
    for failure in failures[:-1]:
        console.note(f"error: {failure}")
    if failures:
        raise failures[-1]


def _open(location: str) -> "Storage":
    from tunekit.search.storage import Storage

    return Storage(location)


def run(
    task: Task,
    settings: Settings,
    machine: Machine,
    path: Path | None,
    studies: list[Study],
    storage: "Storage | None" = None,
) -> None:
    """Tune behind a progress bar. However it ends, the study joins `studies` and is saved."""
    from tunekit.search.tuner import Tuner

    tuner = Tuner(task, settings, machine, storage)
    if storage and tuner.history:
        verb = f"Resuming after {tuner.spent} trials:" if tuner.spent else "Starting"
        console.note(f"{verb} the study {tuner.history.name} in {storage.label}")
    best_us = best.time_us if (best := tuner.study().best) else math.inf
    try:
        with console.progress() as progress:
            name = f"{task.kernel.name} {task.problem.shape_text}"
            bar = progress.add_task(name, total=tuner.budget, completed=tuner.spent, status="")

            def advance(trial: Trial) -> None:
                nonlocal best_us
                best_us = min(best_us, trial.time_us or math.inf)
                status = f"best {summary.duration(best_us)}{'' if machine.gpu else ' predicted'}"
                progress.update(bar, advance=1, status=status if best_us < math.inf else "")

            tuner.run(advance)
    finally:
        study = tuner.study()
        studies.append(study)
        if path and study.complete:
            study.save(path)
        elif path:
            # Part of a study must not replace a whole one.
            partial = study.save(naming.unused(path))
            done = sum(trial.status != "pruned" for trial in study.trials)
            console.note(f"Stopped early. {done} trials are saved, marked incomplete, in {partial}")


def _destination(task: Task, out: str | None, count: int, machine: Machine) -> Path:
    name = naming.stem(task) + ("" if machine.gpu else "-modeled")
    if out is None:
        return naming.unused(Path("studies", f"{task.device.name}-{name}.json"))
    path = Path(os.path.expanduser(out))  # noqa: PTH111 (pathlib raises for an unknown user)
    is_file = path.name.endswith((".json", ".json.gz"))
    if out.endswith(os.sep) or os.path.isdir(path) or (count > 1 and not is_file):  # noqa: PTH112
        return path / f"{name}.json"
    if count > 1:
        return naming.tagged(path, task.problem.shape_text)
    return path
