"""`tunekit bench`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tunekit import registry
from tunekit.api import NoWinnerError
from tunekit.bench import Result, race, suite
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
    no_peers: Annotated[
        bool, Option("--no-peers", help="Leave out torch.compile and Liger, which take minutes.")
    ] = False,
    json: Json = False,
) -> None:
    """Tune each kernel's suite of shapes, and time the winners beside torch and the limit."""
    from tunekit.search.tuner import versions

    found = [registry.find(name) for name in kernels or registry.names()]
    results = []
    with Machine(device, "measure") as machine:
        gpu = machine.device
        for kernel in found:
            tasks = suite(kernel, machine)
            rows = [
                race(machine, task, _winner(task, machine, studies), not no_peers) for task in tasks
            ]
            results += rows
            if not json:
                _show(
                    f"{kernel.name} on {gpu.product}: microseconds, and tunekit's speed",
                    tasks,
                    rows,
                )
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
        if study.best and task.complete(study.best.config) not in task.space().configs:
            raise InputError(f"{path}: its winner is not among the configs for {task.device.name}")
    if study.best is None:
        raise NoWinnerError(study)
    return study.best


def _show(title: str, tasks: Sequence[Task], results: Sequence[Result]) -> None:
    rivals = list(dict.fromkeys(n for r in results for n in r.timings if n != "tunekit"))

    def row(task: Task, result: Result) -> list[str]:
        ours = result.timings["tunekit"]
        cells = [
            naming.stem(task).partition("-")[2],
            f"{ours.time_us:.2f}",
            f"{ours.spread_us:.2f}",
        ]
        for name in rivals:
            theirs = result.timings.get(name)
            cells.append(f"{theirs.time_us:.2f} {result.speed(name):5.2f}x" if theirs else "-")
        return cells

    console.show_table(title, ["problem", "tunekit", "spread", *rivals], map(row, tasks, results))
    for task, result in zip(tasks, results, strict=True):
        for name, reason in result.failures.items():
            console.note(f"{name} failed on {naming.stem(task)}: {reason}")
