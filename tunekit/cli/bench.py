"""`tunekit bench`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tunekit import registry
from tunekit.api import NoWinnerError
from tunekit.bench import Result, race
from tunekit.cli import console, tune
from tunekit.cli.options import DeviceName, Json
from tunekit.core.errors import InputError
from tunekit.core.kernel import Task
from tunekit.core.settings import Settings
from tunekit.evaluate.machine import Machine
from tunekit.store import naming
from tunekit.store.study import Best, Study, load


def bench(
    kernels: Annotated[
        list[str] | None, Argument(metavar="[KERNEL]...", help="Default: all of them.")
    ] = None,
    device: DeviceName = None,
    studies: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Take the winners from these studies, and do not tune."),
    ] = None,
    json: Json = False,
) -> None:
    """Tune each kernel's suite of shapes, and time the winners beside torch and the limit."""
    from tunekit.search.tuner import versions

    found = [registry.find(name) for name in kernels or registry.names()]
    results = []
    with Machine(device, "measure") as machine:
        gpu = machine.device
        for kernel in found:
            tasks = [machine.task(kernel, shape, None, None) for shape in kernel.suite]
            rows = [race(machine, task, _winner(task, machine, studies)) for task in tasks]
            results += rows
            if not json:
                _show(f"{kernel.name} on {gpu.product}: microseconds, and tunekit's speed", rows)
    if json:
        card = {"name": gpu.name, "product": gpu.product}
        console.show_json({"device": card, "versions": versions(), "results": results})


def _winner(task: Task, machine: Machine, folder: Path | None) -> Best:
    if folder is None:
        studies: list[Study] = []
        tune.run(task, Settings(), machine, None, studies)
        [study] = studies
    else:
        path = folder / f"{naming.stem(task)}.json"
        study = load(path)
        if (study.kernel, study.problem, study.source) != (
            task.kernel.name,
            task.problem,
            "measured",
        ):
            raise InputError(f"{path}: not a measured study of {naming.stem(task)}")
        if study.best and study.best.config not in task.space().configs:
            raise InputError(f"{path}: its winner is not among the configs for {task.device.name}")
    if study.best is None:
        raise NoWinnerError(study)
    return study.best


def _show(title: str, results: Sequence[Result]) -> None:
    rivals = list(dict.fromkeys(n for r in results for n in r.timings if n != "tunekit"))

    def row(result: Result) -> list[str]:
        ours = result.timings["tunekit"]
        cells = [result.problem.shape_text, f"{ours.time_us:.2f}", f"{ours.spread_us:.2f}"]
        for name in rivals:
            theirs = result.timings.get(name)
            cells.append(f"{theirs.time_us:.2f} {result.speed(name):5.2f}x" if theirs else "-")
        return cells

    console.show_table(title, ["shape", "tunekit", "spread", *rivals], map(row, results))
