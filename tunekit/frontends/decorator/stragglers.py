"""When a search stops waiting for the compiler: ptxas can take many seconds over heavy spills."""

import math
import time
from collections.abc import Collection

from tunekit.compile.pool import Build
from tunekit.core.config import Config
from tunekit.core.device import Architecture

# They get this many times as long as the rest of the search took.
_PATIENCE = 2.0


class Stragglers:
    """With fewer warps each thread holds more, so a config spills more than its twin with more.

    That alone does not rule it out, since small tiles are repeated in every warp. Its compile time
    tells the two cases apart.
    """

    def __init__(self, arch: Architecture) -> None:
        self._max_registers = arch.max_registers
        self._started = self._last_result = time.monotonic()
        self._timed = 0
        # For a config's other knobs, the most warps with which it ran and spilled.
        self._spilling_warps: dict[Config, int] = {}

    def add(self, build: Build) -> None:
        """A config that has been checked and timed."""
        self._last_result = time.monotonic()
        self._timed += 1
        usage = build.usage
        if usage and usage.spill_bytes and usage.registers >= self._max_registers:
            twins = _without_warps(build.config)
            self._spilling_warps[twins] = max(self._spilling_warps.get(twins, 0), usage.num_warps)

    def patience_s(self, compiling: Collection[Config]) -> float:
        """How much longer to wait. Enough of them to outvote the rest are always waited for."""
        if len(compiling) > self._timed or not all(map(self._must_spill, compiling)):
            return math.inf
        deadline = self._started + _PATIENCE * (self._last_result - self._started)
        return max(deadline - time.monotonic(), 0)

    def _must_spill(self, config: Config) -> bool:
        twin_warps = self._spilling_warps.get(_without_warps(config), 0)
        return bool(config.get("num_warps")) and config.count("num_warps") < twin_warps


def _without_warps(config: Config) -> Config:
    return config.replace(num_warps=None)
