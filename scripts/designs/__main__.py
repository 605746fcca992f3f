"""Time each design's best config in turns with the tuned built-in kernel and the limit.

    python -m scripts.designs [--compile DEVICE] [DESIGN]...

`--compile` needs no GPU, and shows each config's resources.
"""

import argparse
import itertools

from scripts.designs import (
    flat_rows,
    pieces,
    realigned,
    shared_rows,
    specialized,
    split_wave,
    wide_rows,
)
from tunekit import registry
from tunekit.core.settings import Settings
from tunekit.measure.machine import Machine
from tunekit.measure.target import TaskTarget
from tunekit.search.tuner import Tuner

DESIGNS = [
    d
    for module in (flat_rows, realigned, wide_rows, pieces, shared_rows, split_wave, specialized)
    for d in module.DESIGNS
]


def compile_all(machine, design, problem):
    task = design.task(problem, machine.device)
    # The validator tells configs apart by their knobs alone.
    configs = [c.replace(design=design.name) for c in design.configs(task.problem, task.device)]
    return [machine.full_pool().submit(task, config) for config in configs]


def show_resources(futures):
    for build in (future.result() for future in itertools.chain(*futures.values())):
        used = build.resources
        summary = f"{used.registers} registers, {used.spill_bytes} B spilled, {used.shared_bytes} B"
        print(f"  {build.config}: {build.reason or f'{summary} shared'}", flush=True)


def race(machine, task, futures):
    tuner = Tuner(task, Settings(trials=16), machine)
    tuner.run()
    target = TaskTarget(task, machine.pool, machine.gpu)
    best = tuner.study().best
    finalists = {"built-in": target.compile(best.config).result()}
    for name, compiling in futures.items():
        timed = []
        for build in (future.result() for future in compiling):
            outcome = target.evaluate(build, best.time_us)
            result = outcome.timing.time_us if outcome.timing else (outcome.status, outcome.reason)
            print(f"    {build.config}: {result}", flush=True)
            timed += [(result, build)] if outcome.timing else []
            if outcome.status in ("timeout", "crashed"):
                # Its other configs would most likely cost a worker each, too.
                break
        if timed:
            finalists[name] = min(timed, key=lambda pair: pair[0])[1]
    outcomes = target.confirm(finalists)
    limit_us = outcomes[next(iter(task.kernel.limits), "torch")].timing.time_us
    for name, build in finalists.items():
        timing = outcomes[name].timing
        share = f"{limit_us / timing.time_us:.3f} of the limit" if timing else outcomes[name].reason
        print(f"  {name}: {share}, with {build.config}", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("designs", nargs="*", default=[design.name for design in DESIGNS])
    parser.add_argument("--compile", metavar="DEVICE")
    arguments = parser.parse_args()
    if unknown := set(arguments.designs) - {design.name for design in DESIGNS}:
        parser.error(f"no design is called {', '.join(sorted(unknown))}")
    rivals = {}
    for design in (design for design in DESIGNS if design.name in arguments.designs):
        for problem in design.problems:
            rivals.setdefault((design.kernel, problem), []).append(design)
    with Machine(arguments.compile, "model" if arguments.compile else "measure") as machine:
        for (kernel, problem), designs in rivals.items():
            print(kernel, problem.shape_text, problem.options, flush=True)
            futures = {design.name: compile_all(machine, design, problem) for design in designs}
            if arguments.compile:
                show_resources(futures)
            else:
                spec = registry.find(kernel)
                task = machine.task(spec, problem.shape, problem.dtype, problem.options)
                race(machine, task, futures)


if __name__ == "__main__":
    main()
