"""The analytic latency model. docs/model.md walks through it."""

from typing import Any, NamedTuple

from tunekit.core.device import Device
from tunekit.core.diagnosis import Bound
from tunekit.core.footprint import Footprint
from tunekit.model import dots, streams
from tunekit.model.constants import Card, Constants, card, constants
from tunekit.model.resources import Usage, estimate
from tunekit.model.schedule import Cycles, Wave, waves

# What a pair of events adds to a launch. Between them, an empty kernel takes an H100 3.1 us.
_EVENTS_US = 2.5


class Demand(NamedTuple):
    """What one launch asks of the chip."""

    counts: dots.DotCounts | streams.StreamCounts
    waves: tuple[Wave, Wave]

    @classmethod
    def of(cls, footprint: Footprint, usage: Usage, device: Device) -> "Demand":
        both = waves(footprint, usage, device)
        count = dots.count if footprint.dot else streams.count
        return cls(count(footprint, usage, device, both[0]), both)

    @property
    def _rules(self) -> Any:
        return dots if isinstance(self.counts, dots.DotCounts) else streams

    def price(self, rates: Card, habits: Constants) -> Cycles:
        cycles: Cycles = self._rules.price(self.counts, self.waves, rates, habits)
        return cycles

    def dram_bytes(self, rates: Card, habits: Constants) -> float:
        moved: float = self._rules.dram_bytes(self.counts, rates, habits)
        return moved


def demands(footprint: Footprint, usage: Usage, device: Device) -> list[Demand]:
    """Those of a config's launches. `usage` is that of the main one, which comes first."""
    minor = (Demand.of(each, estimate(each, device.arch), device) for each in footprint.minor)
    return [Demand.of(footprint, usage, device), *minor]


def timer_us(footprint: Footprint, device: Device) -> float:
    """What timing a launch by itself on flushed caches adds to its time in a CUDA graph."""
    if not footprint.flushed:
        return 0.0
    # The flush leaves L2 dirty. Reads force those lines out, and writes leave as many behind.
    rates, written_bytes = card(device), footprint.tiles * footprint.tile_store_bytes
    net_bytes, dirty_bytes = max(footprint.dram_bytes - 2 * written_bytes, 0), rates.cache_bytes / 2
    evicted_bytes = dirty_bytes * net_bytes / (dirty_bytes + net_bytes)
    return _EVENTS_US + evicted_bytes / rates.dram_bytes / device.clock_mhz


class Prediction:
    """The time of a config that can launch, and where it goes."""

    __slots__ = ("_cycles", "_demands", "_device", "_timer_us", "time_us")

    def __init__(self, footprint: Footprint, usage: Usage, device: Device) -> None:
        rates, habits = card(device), constants(device.arch.name)
        self._device, self._demands = device, demands(footprint, usage, device)
        self._cycles = [demand.price(rates, habits) for demand in self._demands]
        total = sum(rates.launch_cycles + each.ramp + each.steady for each in self._cycles)
        self._timer_us = timer_us(footprint, device)
        self.time_us = total / device.clock_mhz + self._timer_us

    @property
    def parts_us(self) -> dict[str, float]:
        """They add up to `time_us`."""
        main, clock = self._cycles[0], self._device.clock_mhz
        parts = {"launch": card(self._device).launch_cycles, "ramp": main.ramp, "body": main.steady}
        parts_us = {name: cycles / clock for name, cycles in parts.items()}
        parts_us |= {"timer": self._timer_us} if self._timer_us else {}
        others_us = self.time_us - sum(parts_us.values())
        return parts_us | ({"other launches": others_us} if self._cycles[1:] else {})

    @property
    def limits_us(self) -> dict[Bound, float]:
        """The time that each limit alone would take."""
        launch = card(self._device).launch_cycles
        cycles: dict[Bound, float] = {
            "memory": sum(max(each.dram, each.cache) for each in self._cycles),
            "compute": sum(each.compute for each in self._cycles),
            "latency": sum(each.waiting for each in self._cycles),
            "launch": sum(launch + each.dispatch for each in self._cycles),
        }
        return {name: value / self._device.clock_mhz for name, value in cycles.items()}

    @property
    def bound(self) -> Bound:
        limits_us = self.limits_us
        return max(limits_us, key=limits_us.__getitem__)

    @property
    def dram_bytes(self) -> float:
        rates, habits = card(self._device), constants(self._device.arch.name)
        return sum(demand.dram_bytes(rates, habits) for demand in self._demands)

    @property
    def waves(self) -> float:
        """The rounds of resident blocks; a fraction is a partly filled last wave."""
        full, last = self._demands[0].waves
        return full.repeats + last.programs / (full.resident * self._device.sms)
