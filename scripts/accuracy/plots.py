"""The plots of docs/accuracy.md."""

from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from scripts.accuracy import scores
from scripts.accuracy.sweeps import Sweep, by_kernel

BUDGETS = (1, 2, 4, 8, 16, 32)


def predictions(cards: dict[str, list[Sweep]], path: Path) -> None:
    figure = Figure(figsize=(4.6 * len(cards), 4.4), layout="constrained")
    panels = figure.subplots(1, len(cards), squeeze=False)[0]
    for axes, (card, sweeps) in zip(panels, cards.items(), strict=True):
        for kernel, own in by_kernel(sweeps).items():
            pairs = [(us, s.verdicts[c].predicted_us) for s in own for c, us in s.times_us.items()]
            axes.scatter(*zip(*pairs, strict=True), s=3, alpha=0.4, linewidths=0, label=kernel)
        axes.axline((1, 1), (10, 10), color="black", linewidth=0.6)
        axes.set(title=card, xlabel="measured, us", ylabel="predicted, us", aspect="equal")
        axes.set(xscale="log", yscale="log", xlim=(1, 3000), ylim=(1, 3000))
    panels[0].legend(markerscale=4, frameon=False)
    _save(figure, path)


def progress(sweeps: list[Sweep], path: Path) -> None:
    kernels = by_kernel(sweeps)
    groups = {"gemm": kernels.pop("gemm"), "row kernels": [s for k in kernels.values() for s in k]}
    figure = Figure(figsize=(9.2, 3.6), layout="constrained")
    for axes, (name, own) in zip(figure.subplots(1, 2, sharey=True), groups.items(), strict=True):
        for sampler in ("guided", "random"):
            shares = [fmean(scores.searched(s, sampler, n)[0] for s in own) for n in BUDGETS]
            axes.plot(BUDGETS, shares, marker="o", label=sampler)
        axes.set(title=name, xlabel="trials", xscale="log", ylim=(0.3, 1.01))
        axes.set_xticks(BUDGETS, map(str, BUDGETS))
        axes.minorticks_off()
        axes.grid(axis="y", linewidth=0.3)
    figure.axes[0].set(ylabel="share of the best speed")
    figure.axes[0].legend(frameon=False, loc="lower right")
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    figure.savefig(path, dpi=100, metadata={"Software": None})
