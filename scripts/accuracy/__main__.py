"""Rebuild the tables and plots of docs/accuracy.md from the recordings. Needs matplotlib.

python -m scripts.accuracy [T4_FILE]

The table for the public A100 sweep is rebuilt only if that file is given.
"""

import re
import sys
from pathlib import Path
from statistics import fmean

from scripts.accuracy import plots, resources, scores, sweeps
from scripts.accuracy.scores import Spread
from scripts.accuracy.tables import markdown
from tunekit.replay import replay
from tunekit.store import sweep as sweep_files

DOCS = Path(__file__).parents[2] / "docs"
# Each has a table in the page, under a comment with its name.
CARDS = {"H100": "h100-sxm", "H200": "h200"}


def column(own: list[sweeps.Sweep]) -> dict[str, object]:
    def searched(sampler: str) -> Spread:
        return Spread.of(scores.searched(sweep, sampler)[0] for sweep in own)

    default = [scores.searched(sweep, "guided", None) for sweep in own]
    pruned, doomed = scores.doomed(own)
    return {
        "Problems": len(own),
        "Configs timed": sum(len(sweep.times_us) for sweep in own),
        "The model's first pick": Spread.of(map(scores.first_pick, own)),
        "… for its bucket": Spread.of(map(scores.ops_pick, own)),
        "Guided, 16 trials": searched("guided"),
        "Guided, until it stops": Spread.of(share for share, _ in default),
        "… its trials": f"{fmean(trials for _, trials in default):.0f}",
        "Random, 16 trials": searched("random"),
        "The best fixed config": scores.best_fixed(own),
        "Median error of predicted time": f"{fmean(map(scores.time_error, own)):.1%}",
        "Rank correlation": f"{fmean(map(scores.rank_correlation, own)):.3f}",
        "Cannot launch, and pruned": f"{pruned} of {doomed}" if doomed else "-",
        "The fastest pruned config": f"{best:.2f}" if (best := scores.best_pruned(own)) else "-",
    }


def card_table(card: str, listed: list[sweeps.Sweep]) -> str:
    return markdown(card, {f"`{k}`": column(own) for k, own in sweeps.by_kernel(listed).items()})


def public_table(path: Path) -> str:
    sweep = sweep_files.read(path)
    results = {name: replay(sweep, name, 100, 20) for name in ("guided", "tpe", "random")}
    cells = {
        f"`{name}`": {
            "Mean share of the best speed": f"{result.share_of_best:.3f}",
            "The worst seed's": f"{result.worst_share_of_best:.3f}",
        }
        for name, result in results.items()
    }
    return markdown("100 trials, 20 seeds", cells)


def main(public: list[str]) -> None:
    cards = {card: sweeps.read(device, "held-out") for card, device in CARDS.items()}
    tables = {card: card_table(card, listed) for card, listed in cards.items()}
    tables["resources"] = resources.table()
    if public:
        tables["public"] = public_table(Path(public[0]))

    page = DOCS / "accuracy.md"
    text = page.read_text()
    for name, table in tables.items():
        text, found = re.subn(rf"(<!-- {name} -->\n\n)(\|.*\n)*", rf"\g<1>{table}\n", text)
        assert found == 1, name
    page.write_text(text)
    plots.predictions(cards, DOCS / "accuracy-predictions.png")
    plots.progress(cards["H100"], DOCS / "accuracy-search.png")


if __name__ == "__main__":
    main(sys.argv[1:])
