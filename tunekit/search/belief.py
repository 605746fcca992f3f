"""What a model and the results so far say of every config.

A config's log cost is taken for `trust * log prediction + error`, where the error is a Gaussian
process. The trust and the error's size are inferred from the results, so a model that proves
good is followed closely, and one that proves useless or upside down is dropped or reversed.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tunekit.search.lattice import Floats
from tunekit.search.process import Process

# The size of the error in log cost before any result, and the results that this guess is worth.
_ERROR, _ERROR_WEIGHT = 0.1, 3
# The trusts to weigh, and their log prior: a Cauchy distribution, so near 1 but maybe far off.
_TRUSTS = np.linspace(-3, 5, 161)
_TRUST_PRIOR = -np.log1p(((_TRUSTS - 1) / 0.35) ** 2)
# Errors this far above their median are cliffs, such as spills, and say little of other configs.
_CLIFF = 0.5


def belief(
    process: Process, prior: Floats, costs: Mapping[int, float | None]
) -> tuple[Floats, Floats]:
    """The mean and the standard deviation of each config's log cost.

    `prior` holds the log predictions, all 0 with no model. A cost of None is a failure.
    """
    slots = [slot for slot, position in enumerate(process.members) if position in costs]
    positions = [process.members[slot] for slot in slots]
    results = np.array([costs[position] for position in positions], dtype=np.float64)
    if not (worked := ~np.isnan(results)).any():
        return prior, _ERROR * np.sqrt(process.variance)
    logs, predicted, gram = _logarithms(results), prior[positions], process.gram(slots)

    if modeled := prior.any():
        # What counts as a cliff depends on the trust, so that is estimated twice.
        rough = _fit(gram[np.ix_(worked, worked)], logs[worked], predicted[worked])
        logs = _tamed(logs, rough.trust * predicted, _CLIFF)
    else:
        # Just how slow the slower half is does not help to find the best.
        logs = _tamed(logs, predicted, 0)
    fit = _fit(gram, logs, predicted)
    mean = fit.levels[0] + process.spread(slots, fit.weights[:, 0])
    variance = fit.error**2 * process.variance
    if not modeled:
        return mean, np.sqrt(variance)

    # What the model says of each config beyond what the results around it say.
    news = prior - fit.levels[1] - process.spread(slots, fit.weights[:, 1])
    mean += fit.trust * news
    doubt = fit.doubt**2
    if len(slots) < len(process.members):
        # Trials under way will lower the doubt about the trust too, whatever their results.
        slots, predicted = list(range(len(process.members))), prior[process.members]
        later = _fit(process.gram(slots), predicted, predicted)
        news = prior - later.levels[1] - process.spread(slots, later.weights[:, 1])
        doubt /= 1 + doubt * max(later.leverage - fit.leverage, 0) / fit.error**2
    # Bounded, or the configs that are predicted to be the slowest would seem the most promising.
    return mean, np.sqrt(variance + doubt * np.minimum(news**2, 1))


class _Fit(NamedTuple):
    # For the log costs and for the log predictions: the common level, and each result's weight.
    levels: Floats
    weights: Floats
    # The trust's mean and standard deviation, and the error's size.
    trust: float
    doubt: float
    error: float
    # How much the results can tell about the trust.
    leverage: float


def _fit(gram: Floats, logs: Floats, prior: Floats) -> _Fit:
    """Generalized least squares takes out the common level. Then each trust is weighed."""
    columns = np.column_stack([np.ones(len(logs)), logs, prior])
    solved = np.linalg.solve(gram, columns)
    levels = solved[:, 1:].sum(axis=0) / solved[:, 0].sum()
    weights = solved[:, 1:] - np.outer(solved[:, 0], levels)
    (yy, yp), (_, pp) = columns[:, 1:].T @ weights
    misfits = np.maximum(yy - 2 * _TRUSTS * yp + _TRUSTS**2 * pp, 0)
    freedom = _ERROR_WEIGHT + len(logs) - 1
    variances = (_ERROR_WEIGHT * _ERROR**2 + misfits) / freedom
    evidence = _TRUST_PRIOR - freedom / 2 * np.log(variances)
    odds = np.exp(evidence - evidence.max())
    odds /= odds.sum()
    trust = float(odds @ _TRUSTS)
    doubt = math.sqrt(odds @ (_TRUSTS - trust) ** 2)
    return _Fit(levels, weights, trust, doubt, math.sqrt(odds @ variances), pp)


def _tamed(logs: Floats, expected: Floats, cliff: float) -> Floats:
    """With cliffs cut down, and failures (NaN) taken for somewhat slow."""
    failed = np.isnan(logs)
    typical = expected + np.median((logs - expected)[~failed])
    # Nothing that is cut down, or failed, may pass for the best.
    edge = np.maximum(typical + cliff, np.nanmin(logs))
    excess = np.maximum(logs - edge, 0)
    tamed = logs - excess + _ERROR * np.log1p(excess / _ERROR)
    return np.where(failed, np.maximum(typical, np.nanmin(logs)) + _ERROR, tamed)


def _logarithms(costs: Floats) -> Floats:
    """Costs that are not all above zero have none, and are given a spread like that of timings."""
    low = np.nanmin(costs)
    if low <= 0:
        costs = 1 + (costs - low) / (np.nanmedian(costs) - low or np.nanmax(costs) - low or 1)
    return np.log(costs)
