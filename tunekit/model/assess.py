"""The model's whole verdict on a config, and on a space."""

from collections.abc import Mapping

from msgspec import Struct

from tunekit.core.config import Config
from tunekit.core.device import Architecture, Device
from tunekit.core.footprint import Footprint, Uncompilable, Unmodeled
from tunekit.core.kernel import Task
from tunekit.core.space import Space
from tunekit.core.trial import Resources, Trial
from tunekit.model.latency import Prediction
from tunekit.model.resources import (
    Usage,
    cannot_launch_reason,
    certain_launch_failure,
    certain_spill,
    estimate,
)


class Assessment(Struct, frozen=True):
    config: Config
    # None for a config that cannot be modeled.
    usage: Usage | None
    resources: Resources
    # None for that too, and for one that cannot launch.
    prediction: Prediction | None
    # Why it is not worth trying: it cannot launch, or it is certain to spill.
    objection: str | None
    # Why it cannot be modeled.
    unmodeled: str | None = None
    # Its IR suggests that it will not compile or not fit, which only compiling can settle.
    doubtful: bool = False

    @property
    def predicted_us(self) -> float | None:
        return round(self.prediction.time_us, 3) if self.prediction else None

    def as_trial(self) -> Trial:
        """A modeled trial, whose time is the prediction."""
        time_us = self.predicted_us
        if self.unmodeled:
            return Trial(self.config, "compile_error", self.unmodeled)
        if time_us is None:
            return Trial(self.config, "launch_error", self.objection, resources=self.resources)
        return Trial(self.config, "ok", None, time_us, None, time_us, self.resources)

    def as_pruned(self) -> Trial:
        return Trial(self.config, "pruned", self.objection, resources=self.resources)


def assess(task: Task, config: Config, compiled: Usage | None = None) -> Assessment:
    """Judge a config by estimates, or by the compiler's figures if they are given."""
    try:
        return judge(task.footprint(config), task.device, config, compiled)
    except Unmodeled as reason:
        return judge(reason, task.device, config)


def judge(
    footprint: Footprint | Unmodeled, device: Device, config: Config, compiled: Usage | None = None
) -> Assessment:
    if isinstance(footprint, Unmodeled):
        refused = isinstance(footprint, Uncompilable)
        return Assessment(config, None, Resources(), None, None, str(footprint), refused)
    arch = device.arch
    usage = compiled or estimate(footprint, arch)
    failure = (
        cannot_launch_reason(compiled, arch)
        if compiled
        else certain_launch_failure(footprint, arch)
    )
    spill = certain_spill(footprint, arch) if usage.spill_bytes or not compiled else None
    prediction = None if failure else Prediction(footprint, usage, device)
    used = resources(usage, arch)
    doubtful = footprint.reading is not None and used.blocks_per_sm == 0
    return Assessment(config, usage, used, prediction, failure or spill, doubtful=doubtful)


def resources(usage: Usage, arch: Architecture) -> Resources:
    blocks, limiters = usage.fit(arch)
    return Resources(
        # A compile that stopped for lack of shared memory has no registers.
        registers=usage.registers or None,
        spill_bytes=usage.spill_bytes if usage.registers else None,
        shared_bytes=usage.shared_bytes,
        blocks_per_sm=blocks,
        limiters=limiters,
        matrix_instruction=usage.matrix_instruction,
        compiled=usage.compiled,
    )


def ranking(task: Task, space: Space) -> list[Assessment]:
    """Every config, from the fastest predicted to those that the model objects to."""
    verdicts = (assess(task, config) for config in space.configs)
    return sorted(
        verdicts, key=lambda v: (bool(v.objection or v.unmodeled), v.doubtful, v.predicted_us or 0)
    )


def picks(task: Task) -> list[Config]:
    """The kernel's shortlist, best first. It takes a few milliseconds, and `ranking` hundreds."""
    shortlist, device = task.kernel.shortlist, task.device
    listed = shortlist(task.problem, device) if shortlist else ()
    return fastest_first({config: task.footprint(config) for config in listed}, device) or [
        v.config for v in ranking(task, task.space())[:32] if not v.objection
    ]


def fastest_first(footprints: Mapping[Config, Footprint], device: Device) -> list[Config]:
    """Those that are expected to launch, and are not certain to spill."""
    times_us, arch = {}, device.arch
    for config, footprint in footprints.items():
        usage = estimate(footprint, arch)
        if not (cannot_launch_reason(usage, arch) or certain_spill(footprint, arch)):
            times_us[config] = Prediction(footprint, usage, device).time_us
    return sorted(times_us, key=times_us.__getitem__)
