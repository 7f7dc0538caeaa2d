"""How far a score depends on which images were scored: 95% intervals from a block jackknife."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

N_BLOCKS = 10  # a block holds neighbouring images, because they often show the same scene


def margin(left_out: Sequence[float]) -> float:
    """Return half the width of a 95% interval, from a figure's values with one block left out."""
    if (n := len(left_out)) < 2:
        return math.nan
    return students_t(n) * math.sqrt((n - 1) * np.var(left_out))


def students_t(n_blocks: float) -> float:
    """Return how many standard errors half a 95% interval spans, if so many values give them."""
    from scipy.special import stdtrit

    return float(stdtrit(n_blocks - 1, 0.975))


def interval(score: float, left_out: Sequence[float], most: float) -> dict[str, float]:
    """Return a score's `low` and `high`, which are NaN if the blocks show no spread.

    The plain interval misses too often on few images. So it is stretched by two shifts, each on
    its own side: the jackknife's estimate of the bias, which a mean over rare classes has, and
    the second-order term of Student's t for skewed values, which a few hard images cause.
    """
    if len(set(left_out)) < 2 or not (half := margin(left_out)) > 0:
        return {"low": math.nan, "high": math.nan}
    n, t = len(left_out), students_t(len(left_out))
    influences = fmean(left_out) - np.array(left_out)
    skewness = float(np.mean(influences**3) / influences.std() ** 3)
    shifts = (
        (n - 1) * (score - fmean(left_out)),
        skewness * (2 * t**2 + 1) / (6 * math.sqrt(n)) * half / t,
    )
    low = score - half + sum(min(shift, 0) for shift in shifts)
    high = score + half + sum(max(shift, 0) for shift in shifts)
    least = 0.0 if min(score, *left_out) >= 0 else -math.inf
    return {"low": max(low, least), "high": min(high, most)}


def stored_intervals(details: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """Return the `low` and `high` of each headline metric, from all tasks' details."""
    return {key: ends for of in details.values() for key, ends in of.get("intervals", {}).items()}
