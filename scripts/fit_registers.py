"""Fit tunekit/model/registers.toml to the recorded compiles that are not set aside. Needs scipy.

python -m scripts.fit_registers
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from scripts.accuracy import compiles
from tunekit.model import registers
from tunekit.model.occupancy import register_budget
from tunekit.model.resources import bytes_ahead, certain_spill, matrix_instruction

# Where a fit starts, and what holds a weight that few compiles bear on.
PRIOR = {"base": 24.0, "value": 1.0, "carried": 1.0, "accumulator": 1.0, "access": 1.0}
PRIOR |= {"async_load": 2.0, "direct_load": 2.0, "uniform_load": 1.0, "held": 1.0}
PRIOR |= {"squeeze": 0.85, "spill_bytes": 4.0, "capped": 1.0}
PRIOR_PULL = 0.03
# Relative errors past this count by their size and not by their square.
ERROR_SCALE = 0.05
# A sweep's many configs share few problems and one target, so each counts for less.
SWEEP_WEIGHT = 0.3


class Sample(NamedTuple):
    counts: tuple[float, ...]
    budget: int
    capped: bool
    registers: int
    spill_bytes: int
    weight: float


def observed() -> Iterator[tuple[compiles.Observation, float]]:
    for target in compiles.DEVICES:
        yield from ((each, 1.0) for each in compiles.sampled(target, set_aside=False))
    for each in compiles.swept(set_aside=False):
        if not certain_spill(each.footprint, each.arch):
            yield each, SWEEP_WEIGHT


def samples() -> dict[tuple[str, str], list[Sample]]:
    found = defaultdict(list)
    for (_, arch, footprint, launches, compiled), weight in observed():
        if launches or not footprint.minor:
            code = matrix_instruction(footprint, arch), bytes_ahead(footprint, arch)
            kind, counts = registers.holdings(footprint, arch, *code)
            caps = footprint.maxnreg, footprint.waves_per_eu
            budget = register_budget(arch, footprint.num_warps, *caps)
            outcome = compiled.registers, compiled.spill_bytes
            found[arch.vendor, kind].append(Sample(counts, budget, bool(caps[0]), *outcome, weight))
    return found


def fit(kind: str, sample: list[Sample]) -> dict[str, float]:
    counts, budget, capped, true, spilled, weight = map(np.array, zip(*sample, strict=True))
    terms = registers.ROW_TERMS if kind in registers.ROW_KINDS else registers.DOT_TERMS
    names = [*terms, "squeeze", "spill_bytes", "capped"]
    prior = np.array([PRIOR.get(name, 0.0) for name in names])
    if kind == "pass":
        prior[names.index("carried")] = 0
    # A weight's unit is the change that moves a typical estimate by 30 registers.
    typical = [np.mean(column[column > 0]) if column.any() else 1.0 for column in counts.T]
    unit = np.array([*(30 / np.array(typical)), 0.2, 4.0, 0.2])

    def residuals(x: np.ndarray) -> np.ndarray:
        wanted, (squeeze, spill_bytes, boost) = counts @ x[:-3], x[-3:]
        taken = np.minimum(wanted * np.where(capped, boost, 1), budget)
        # A kernel that spills shows what it needed. One that does not shows only a bound.
        excess = np.log(squeeze * wanted / budget)
        amount = excess - np.log1p(spilled / spill_bytes / budget)
        # The margins keep the verdict of "spills or not" clear of the edge.
        side = np.where(spilled > 0, np.minimum(excess - 0.03, 0), np.maximum(excess + 0.03, 0))
        errors = np.array([np.log(taken / true), 0.5 * amount * (spilled > 0), side])
        robust = errors / (1 + (errors / ERROR_SCALE) ** 2) ** 0.25
        return np.concatenate(
            [(robust * np.sqrt(weight)).ravel(), PRIOR_PULL**0.5 * (x - prior) / unit]
        )

    low = [8.0, *[0.0] * (len(terms) - 1), 0.4, 1.0, 1.0]
    high = [*[np.inf] * len(terms), 1.0, 16.0, 1.5]
    best = least_squares(residuals, prior + 0.01, bounds=(low, high), x_scale=unit).x
    return {name: round(float(value), 2) for name, value in zip(names, best, strict=True)}


def main() -> None:
    lines = ["# Written by scripts/fit_registers.py. registers.py says what the weights mean."]
    for (vendor, kind), sample in sorted(samples().items()):
        weights = fit(kind, sample).items()
        lines += ["", f"[{vendor}.{kind}]", *(f"{name} = {w}" for name, w in weights if w)]
    registers.WEIGHTS_PATH.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
