"""Whether one model scores better than another, beyond the luck of the frames."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from unite.tasks.evaluator import Evaluator, MetricStates
from unite.tasks.overall import OVERALL, is_larger_better

N_BLOCKS = 10  # of neighbouring frames, which often show one scene


def differences(
    evaluator: Evaluator, first: Sequence[MetricStates], other: Sequence[MetricStates]
) -> dict[str, dict[str, Any]]:
    """By headline metric, `other` less `first`, with the 95% interval of a block jackknife."""
    from scipy.special import stdtrit

    tasks, n = evaluator.tasks.values(), len(first)
    keys = [*(task.headline for task in tasks), *[OVERALL] * (len(tasks) > 1)]

    def scores(blocks: Sequence[MetricStates], without: int = -1) -> np.ndarray:
        evaluator.merge(block for place, block in enumerate(blocks) if place != without)
        metrics = evaluator.compute().metrics
        return np.array([metrics[key] for key in keys])

    gaps, reaches = scores(other) - scores(first), np.full(len(keys), math.nan)
    if n > 1:
        partial = np.array([scores(other, i) - scores(first, i) for i in range(n)])
        reaches = stdtrit(n - 1, 0.975) * np.sqrt((n - 1) * partial.var(0))
    found = {}
    for key, gap, reach in zip(keys, gaps.tolist(), reaches.tolist(), strict=True):
        verdict = "better" if (gap > 0) == is_larger_better(key, tasks) else "worse"
        found[key] = {
            "difference": gap,
            "low": gap - reach,
            "high": gap + reach,
            "verdict": verdict if abs(gap) > reach else "no clear difference",
        }
    return found
