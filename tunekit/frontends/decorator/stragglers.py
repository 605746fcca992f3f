"""When a search stops waiting for the compiler: ptxas can take a minute over heavy spills."""

import math
import time
from collections.abc import Collection

from tunekit.compile.pool import Build
from tunekit.core.config import Config
from tunekit.core.device import Architecture

REASON = "registers: it spills even with more warps, and was still compiling long after the rest"
# A search waits this many times as long as its other configs took.
_PATIENCE = 2.0
# No compile is stopped before it has run this long. Most take about a second.
LEAST_COMPILE_S = 3.0


class Stragglers:
    """Finds the configs that are likely to spill heavily, and says how long to wait for them.

    With fewer warps each thread holds more, so a config tends to spill more than its twin with
    more warps. It may not, since small tiles are repeated in every warp. A long compile shows that
    it does.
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
        """How much longer to wait. If they are enough to tie a vote, there is no limit."""
        if len(compiling) >= self._timed or not all(map(self._twin_spills, compiling)):
            return math.inf
        deadline = self._started + _PATIENCE * (self._last_result - self._started)
        return max(deadline - time.monotonic(), 0)

    def _twin_spills(self, config: Config) -> bool:
        twin_warps = self._spilling_warps.get(_without_warps(config), 0)
        return bool(config.get("num_warps")) and config.count("num_warps") < twin_warps


def _without_warps(config: Config) -> Config:
    return config.replace(num_warps=None)
