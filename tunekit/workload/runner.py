"""Tuning a workload into a folder, which is also all that resuming needs."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from tunekit import registry
from tunekit.api import Interrupted
from tunekit.core.errors import InputError
from tunekit.core.kernel import Task
from tunekit.evaluate.versions import versions
from tunekit.store import files, naming, winners
from tunekit.store.study import Study, load
from tunekit.workload.crew import Crew
from tunekit.workload.job import Job


class Result(NamedTuple):
    path: Path
    study: Study
    # Whether an earlier run had finished it.
    resumed: bool


def run(jobs: Sequence[Job], crew: Crew, folder: Path, exact: bool) -> Iterator[Result]:
    """Each study is saved before it is given. If `exact`, a smaller budget's is not enough."""
    paths = {job: folder / _name(job, crew) for job in jobs}
    files.prepare(paths[jobs[0]])
    waiting = []
    for job, path in paths.items():
        if study := _finished(path, job, crew, exact):
            if study.calls != job.calls:
                (study := replace(study, calls=job.calls)).save(path)
            remember(study, crew)
            yield Result(path, study, True)
        else:
            waiting.append(job)
    try:
        for job, study in crew.run(waiting):
            path = save(study, paths[job])
            remember(study, crew)
            yield Result(path, study, False)
    except Interrupted as stop:
        job = next(j for j in waiting if (j.kernel, j.problem) == _about(stop.study))
        save(stop.study, paths[job])
        raise


def remember(study: Study, crew: Crew) -> None:
    """Put a measured winner in this machine's store, which a worker may not have reached."""
    if crew.measured and study.best and study.complete:
        try:
            winners.remember(winners.Winner.of(study), _task(study, crew))
        except InputError as error:
            warnings.warn(f"the winner is not stored for the ops: {error}", stacklevel=2)


def _task(about: Job | Study, crew: Crew) -> Task:
    return Task(registry.find(about.kernel), about.problem, crew.device)


def _about(study: Study) -> tuple[str, object]:
    return study.kernel, study.problem


def _name(job: Job, crew: Crew) -> str:
    words = [crew.device.name, naming.stem(_task(job, crew))]
    words += [job.settings.objective] * job.settings.metered + ["modeled"] * (not crew.measured)
    return f"{'-'.join(words)}.json"


def save(study: Study, path: Path) -> Path:
    """Part of a study must not replace a whole one, and so goes beside it, out of the workload."""
    if not (study.complete and study.best) and (earlier := _load(path)) and _won(earlier):
        return replace(study, calls=None).save(naming.unused(path))
    return study.save(path)


def _load(path: Path) -> Study | None:
    with contextlib.suppress(InputError):
        return load(path)
    return None


def _won(study: Study) -> bool:
    return study.complete and study.best is not None


def _finished(path: Path, job: Job, crew: Crew, exact: bool) -> Study | None:
    """The saved study, if it answers the same question with the same software."""
    study, wanted = _load(path), job.settings
    if study is None or not _won(study) or (search := study.search) is None:
        return None
    same = (
        _about(study) == (job.kernel, job.problem)
        and (study.device.name, study.source == "measured") == (crew.device.name, crew.measured)
        and all(study.versions.get(name) == versions()[name] for name in ("tunekit", "triton"))
        and (search.sampler, search.seed, search.prune, search.objective)
        == (wanted.sampler, wanted.seed, wanted.prune, wanted.objective)
    )
    enough = not exact or (
        (search.trials or math.inf) >= (wanted.trials or math.inf)
        and (search.timeout_s or math.inf) >= (wanted.timeout_s or math.inf)
    )
    return study if same and enough else None
