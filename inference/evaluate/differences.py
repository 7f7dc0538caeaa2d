"""Testing whether one model scores better than another by more than sampling noise."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from unite.tasks.evaluator import Evaluator, MetricStates
from unite.tasks.overall import OVERALL, is_larger_better

N_BLOCKS = 10  # a block holds neighbouring frames, because they often show the same scene


def differences(
    evaluator: Evaluator, first: Sequence[MetricStates], second: Sequence[MetricStates]
) -> dict[str, dict[str, Any]]:
    """Return `second` minus `first` for each headline metric, with a 95% confidence interval.

    The interval comes from a block jackknife, which leaves out one block of frames at a time.
    """
    from scipy.special import stdtrit

    tasks, n = evaluator.tasks.values(), len(first)
    keys = [task.headline for task in tasks]
    if len(tasks) > 1:
        keys.append(OVERALL)

    def scores(blocks: Sequence[MetricStates], without: int = -1) -> np.ndarray:
        evaluator.merge(block for place, block in enumerate(blocks) if place != without)
        metrics = evaluator.compute().metrics
        return np.array([metrics[key] for key in keys])

    gaps = scores(second) - scores(first)
    margins = np.full(len(keys), math.nan)
    if n > 1:
        partial = np.array([scores(second, i) - scores(first, i) for i in range(n)])
        margins = stdtrit(n - 1, 0.975) * np.sqrt((n - 1) * partial.var(0))
    by_metric = {}
    for key, gap, margin in zip(keys, gaps.tolist(), margins.tolist(), strict=True):
        verdict = "better" if (gap > 0) == is_larger_better(key, tasks) else "worse"
        by_metric[key] = {
            "difference": gap,
            "low": gap - margin,
            "high": gap + margin,
            "verdict": verdict if abs(gap) > margin else "no clear difference",
        }
    return by_metric
