"""How a launch's tiles fall into waves, and what every way of timing one gives.

Timing has two halves. Counting what a launch asks of the chip involves no constants. Pricing
those counts is arithmetic without branches, so that a fit can run it on whole arrays.
"""

from typing import NamedTuple

from tunekit.core.arithmetic import cdiv
from tunekit.core.device import Device
from tunekit.core.footprint import Footprint
from tunekit.model.resources import TENSOR_COLUMNS, Usage


class Wave(NamedTuple):
    repeats: float
    # Programs on the busiest SM, and on the whole chip.
    resident: int
    programs: int


class Cycles(NamedTuple):
    """A launch's time in two parts, and the time that each limit alone would take."""

    # Filling the pipeline and draining it, when nothing else overlaps.
    ramp: float
    steady: float
    dram: float
    cache: float
    compute: float
    waiting: float
    dispatch: float


def waves(footprint: Footprint, usage: Usage, device: Device) -> tuple[Wave, Wave]:
    """The waves before the last, and the last, which may be partly filled."""
    # An estimate may be over the limit where the lower bound is not.
    resident = min(max(usage.fit(device.arch)[0], 1), cdiv(footprint.programs, device.sms))
    if usage.tensor_columns:
        resident = min(resident, TENSOR_COLUMNS // usage.tensor_columns)
    slots = min(resident * device.sms, footprint.programs)
    full, last = divmod(footprint.tiles - 1, slots)
    # A long tile outlasts the others. It then has its SM to itself, and may have started early.
    overhang = (footprint.longest - 1) / resident**0.5 / (1 + bool(full))
    return Wave(full, resident, slots), Wave(1 + overhang, cdiv(last + 1, device.sms), last + 1)


def blend(sharpness: float, first: float, second: float, *others: float) -> float:
    """Limits that overlap, as a p-norm: the nearer they are, the more they interfere."""
    total = first**sharpness + second**sharpness
    for other in others:
        total = total + other**sharpness
    result: float = total ** (1 / sharpness)
    return result


def longer(first: float, second: float) -> float:
    """`max`, for arrays too."""
    return (first + second + abs(first - second)) / 2
