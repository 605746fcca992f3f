"""`tunekit replay`."""

import os
from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Option

from tunekit import replay as replaying
from tunekit.cli import console, summary
from tunekit.cli.options import Json, Sampler, Trials
from tunekit.store import sweep as sweeps


def replay(
    sweep: Annotated[
        str, Argument(metavar="SWEEP", help="A study or a T4 results file, gzipped or not.")
    ],
    sampler: Sampler = "guided",
    trials: Trials = None,
    seeds: Annotated[
        int, Option(metavar="N", help="Searches to run, with seeds from 0 up.")
    ] = replaying.DEFAULT_SEEDS,
    json: Json = False,
) -> None:
    """Run a sampler against a recorded sweep, with no GPU."""
    recorded = sweeps.read(os.path.expanduser(sweep))  # noqa: PTH111 (pathlib may raise)
    result = replaying.replay(recorded, sampler, trials, seeds)
    if result.source == "modeled":
        console.note(
            "This study is modeled: its times are predictions, "
            "so the result says nothing about a GPU."
        )
    if json:
        console.show_json(result)
    else:
        console.show_facts(f"{result.sampler} on {sweep}, {result.source}", _facts(result))


def _facts(result: replaying.Replay) -> Iterator[tuple[str, str]]:
    mark = "" if result.source == "measured" else " predicted"
    seeds = f"the mean of {result.seeds} seeds" if result.seeds > 1 else "with one seed"
    yield "found", f"{result.share_of_best:.3f} of the best{mark} speed, {seeds}"
    yield "worst", f"{result.worst_share_of_best:.3f}, with seed {result.worst_seed}"
    yield "trials", f"{result.trials_used:g} used of {result.trials}"
    yield "prior", "the model" if result.model_prior else "none"
    best = f"the best takes {summary.duration(result.best_us)}{mark}"
    yield "sweep", f"{result.configs} configs, {result.pruned} of them pruned; {best}"
