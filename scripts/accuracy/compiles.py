"""Recorded compiles: a file for each target in studies/compiles/, and the H100's sweeps."""

import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from scripts.accuracy import sweeps
from tunekit import registry
from tunekit.core.config import Config, Value
from tunekit.core.device import Architecture
from tunekit.core.footprint import Footprint
from tunekit.core.kernel import Task
from tunekit.core.trial import Resources
from tunekit.model import catalog
from tunekit.model.assess import resources
from tunekit.model.resources import Usage

FOLDER = Path(__file__).parents[2] / "studies" / "compiles"
# A device stands for each target, since a space depends on the number of SMs.
DEVICES = {
    "sm_80": "a100-80gb",
    "sm_89": "l4",
    "sm_90": "h100-sxm",
    "sm_100": "b200",
    "gfx942": "mi300x",
}


class Case(msgspec.Struct, frozen=True):
    """A problem. Those set aside judge the estimates, and are never fitted to."""

    kernel: str
    shape: tuple[int, ...]
    dtype: str
    options: dict[str, Value]
    set_aside: bool

    def task(self, target: str) -> Task:
        kernel = registry.find(self.kernel)
        problem = kernel.parse(self.shape, self.dtype, self.options)
        return Task(kernel, problem, catalog.find(DEVICES[target]))


class Compile(msgspec.Struct, frozen=True):
    case: Case
    config: dict[str, Value]
    status: str
    # None where the compiler failed or ran out of time.
    usage: Usage | None


class Recording(msgspec.Struct):
    triton: str
    rounds: int
    compiles: list[Compile]


def path(target: str) -> Path:
    return FOLDER / f"{target}.json.gz"


def read(target: str) -> Recording:
    return msgspec.json.decode(gzip.decompress(path(target).read_bytes()), type=Recording)


def write(target: str, recording: Recording) -> None:
    path(target).write_bytes(gzip.compress(msgspec.json.encode(recording), mtime=0))


class Observation(NamedTuple):
    """A config as the model is told of it, and what the compiler made of it."""

    kernel: str
    arch: Architecture
    footprint: Footprint
    launches: bool
    # Where a launch fails, these are of that launch, which may be a minor one.
    resources: Resources


def sampled(target: str, set_aside: bool) -> Iterator[Observation]:
    for each in read(target).compiles:
        if each.case.set_aside == set_aside and each.usage:
            task = each.case.task(target)
            arch, footprint = task.device.arch, task.footprint(task.complete(Config(each.config)))
            compiled = resources(each.usage, arch)
            yield Observation(each.case.kernel, arch, footprint, each.status == "ok", compiled)


def swept(set_aside: bool) -> Iterator[Observation]:
    for sweep in sweeps.read("h100-sxm", "held-out" if set_aside else "fit"):
        study, task = sweep.study, sweep.task
        for trial in study.trials:
            if trial.resources.compiled:
                footprint, launches = task.footprint(trial.config), trial.status != "launch_error"
                yield Observation(
                    study.kernel, task.device.arch, footprint, launches, trial.resources
                )
