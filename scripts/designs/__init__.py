"""Other designs for the built-in kernels' slow shapes. None has been timed, and no op uses one.

A design replaces a built-in kernel's launches, so the engine checks and times it as it does that
kernel. One that wins moves into kernels/ as a knob, and one that loses is deleted.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from tunekit import registry
from tunekit.core.config import Config
from tunekit.core.device import Device
from tunekit.core.kernel import Task
from tunekit.core.launch import Launch
from tunekit.core.problem import Problem
from tunekit.measure.machine import make_task


@dataclass(frozen=True)
class Design:
    name: str
    kernel: str
    problems: Sequence[Problem]
    configs: Callable[[Problem, Device], Iterable[Config]]
    launches: Callable[..., list[Launch]]

    def task(self, problem: Problem, device: Device) -> Task:
        kernel = replace(registry.find(self.kernel), launches=self.launches, footprint=None)
        return make_task(kernel, problem.shape, problem.dtype, problem.options, device, True)
