"""Statistics over seeds: means, paired intervals, and the number of seeds that a test needs."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from scipy.special import nctdtr, stdtrit

POWER = 0.8
_MOST_SEEDS = 10**6
_ROUNDING = 1e-9  # a spread below this share of the mean is only the error of floating point


def spread(values: Sequence[float]) -> dict[str, float]:
    """Return the `mean` and the sample `sd`. One value that is not finite makes both NaN."""
    if not (values and all(map(math.isfinite, values))):
        return {"mean": math.nan, "sd": math.nan}
    return {"mean": fmean(values), "sd": stdev(values) if len(values) > 1 else math.nan}


def paired(differences: Sequence[float]) -> dict[str, Any]:
    """Return the `spread` of paired differences, with Student's 95% interval for their mean.

    Differences that are all equal say nothing about the noise, so they are never `significant`.
    """
    figures, n = spread(differences), len(differences)
    mean, sd = figures["mean"], figures["sd"]
    margin = _critical_t(n) * sd / math.sqrt(n) if n > 1 else math.nan
    varies = sd > _ROUNDING * abs(mean)
    return figures | {
        "low": mean - margin,
        "high": mean + margin,
        "significant": varies and abs(mean) > margin,
        "seeds_needed": seeds_needed(abs(mean) / sd) if varies else math.nan,
    }


def seeds_needed(effect: float) -> float:
    """Return the fewest pairs with which the interval excludes zero in POWER of all studies.

    `effect` is the true mean difference over its standard deviation. Beyond a million pairs, the
    result is infinity.
    """

    def is_enough(n: int) -> bool:
        # SciPy gives NaN where the chance of a miss is too small to compute.
        return not nctdtr(n - 1, effect * math.sqrt(n), _critical_t(n)) > 1 - POWER

    n = bisect_left(range(_MOST_SEEDS), True, lo=2, key=is_enough)
    return n if n < _MOST_SEEDS else math.inf


def _critical_t(n: int) -> float:
    return float(stdtrit(n - 1, 0.975))
