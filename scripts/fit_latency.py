"""Fit tunekit/model/constants.toml to the H100's sweeps that are not set aside. Needs scipy.

python -m scripts.fit_latency [--corpus]

It starts from the file's values. The fit is given the compiler's registers, spills and shared
memory, so that the constants describe the chip and do not make up for the estimates' errors.
--corpus adds the fit half of scripts/corpus, with footprints that are read from the IR.
"""

import argparse

import numpy as np
from msgspec.structs import asdict, replace
from scipy.optimize import least_squares

from scripts.accuracy import sweeps
from tunekit.core.footprint import Footprint
from tunekit.model import catalog, constants, latency
from tunekit.model.resources import estimate
from tunekit.model.schedule import Wave

# The clock over the one that the datasheet's rate is for, and the widths of an SM's data paths.
KNOWN = {"matrix_boost": 1.08, "load_bytes_per_cycle": 64.0, "shared_bytes_per_cycle": 128.0}
# In no sweep does a row kernel take under 1.21 ns for each program, on 132 SMs at 1980 MHz.
KNOWN |= {"dependent_dispatch_cycles": 315.0}
# An error that all of a problem's configs share changes no ranking, so most of it is forgiven.
FORGIVEN = 0.8
# Errors in log time past this count by their size and not by their square.
ERROR_SCALE = 0.12
# What holds a constant that few configs bear on near its start.
PULL = 0.012

DEVICE = catalog.find(constants.REFERENCE)


def built_in():
    """For each problem: its trials that ran, and the function that gives a config's footprint."""
    for sweep in sweeps.read(DEVICE.name, "fit"):
        yield [trial for trial in sweep.study.trials if trial.time_us], sweep.task.footprint


def corpus(folder=None):
    from scripts.corpus import cases, score
    from tunekit.ir.analysis import Analysis

    analysis = Analysis(DEVICE)
    for case, shape in cases.select("fit"):
        path = cases.sweep_path((folder or cases.FOLDER) / DEVICE.name, case, shape)
        if not path.exists():
            print(f"{case.stem(shape)} is not recorded")
            continue
        study, launch = score.recorded(path, case, shape)
        read = {
            form: analysis.of_call(launch.kernel, launch.grid, (), launch.keywords(config))
            for form, config in launch.configs.items()
        }
        if ran := [t for t in study.trials if t.time_us and isinstance(read[t.config], Footprint)]:
            yield ran, read.get


def observe(problems):
    """Each config's problem, time, timer's part and ratio to the best; and launches, by kind."""
    configs, launches = [], {}
    for problem, (trials, footprint_of) in enumerate(problems):
        best_us = min(trial.time_us for trial in trials)
        for trial in trials:
            footprint, used = footprint_of(trial.config), trial.resources
            usage = replace(
                estimate(footprint, DEVICE.arch),
                registers=used.registers,
                spill_bytes=used.spill_bytes,
                shared_bytes=used.shared_bytes,
            )
            for counts, (full, last) in latency.demands(footprint, usage, DEVICE):
                launches.setdefault(type(counts), []).append((len(configs), *full, *last, *counts))
            timer_us = latency.timer_us(footprint, DEVICE)
            configs.append((problem, trial.time_us, timer_us, trial.time_us / best_us))
    stacks = []
    for kind, rows in launches.items():
        owners, *columns = np.array(rows, dtype=np.float64).T.copy()
        waves = Wave(*columns[:3]), Wave(*columns[3:6])
        stacks.append((owners.astype(int), latency.Demand(kind(*columns[6:]), waves)))
    return *map(np.array, zip(*configs, strict=True)), stacks


def fit(observed):
    problems, times_us, timers_us, ratios, stacks = observed
    card, start = constants.card(DEVICE), replace(constants.constants(DEVICE.arch.name), **KNOWN)
    names = [name for name in asdict(start) if name not in KNOWN]
    origin = np.log([getattr(start, name) for name in names])
    # Fast configs matter most, and every problem counts alike.
    weights = np.maximum(ratios**-4, 0.04 * np.minimum(1, 3 / ratios))
    weights /= np.bincount(problems, weights)[problems]

    def values(logs):
        return replace(start, **dict(zip(names, np.exp(logs), strict=True)))

    def residuals(logs):
        total = 0
        for owners, demand in stacks:
            cycles = demand.price(card, values(logs))
            whole = card.launch_cycles + cycles.ramp + cycles.steady
            total = total + np.bincount(owners, whole, len(times_us))
        errors = np.log((total / DEVICE.clock_mhz + timers_us) / times_us)
        errors -= FORGIVEN * np.bincount(problems, weights * errors)[problems]
        errors /= (1 + (errors / ERROR_SCALE) ** 2) ** 0.25
        return np.concatenate([np.sqrt(weights) * errors, PULL * (logs - origin)])

    return values(least_squares(residuals, origin, ftol=1e-5).x)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", action="store_true")
    others = corpus() if parser.parse_args().corpus else ()
    fitted = fit(observe([*built_in(), *others]))
    table = f"[{DEVICE.arch.name}]\n"
    lines = [f"{name} = {float(f'{value:.3g}')}\n" for name, value in asdict(fitted).items()]
    constants.FILE.write_text(
        constants.FILE.read_text().partition(table)[0] + table + "".join(lines)
    )
