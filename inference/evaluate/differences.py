"""Testing whether one model scores better than another by more than sampling noise."""

from collections.abc import Sequence
from typing import Any

from unite.tasks.evaluator import Evaluator, MetricStates
from unite.tasks.intervals import left_out_scores, margin, metrics_of
from unite.tasks.overall import is_larger_better


def differences(
    evaluator: Evaluator, first: Sequence[MetricStates], second: Sequence[MetricStates]
) -> dict[str, dict[str, Any]]:
    """Return `second` minus `first` for each headline metric, with a 95% confidence interval.

    The interval comes from a block jackknife, which leaves out one block of frames at a time.
    """
    old, new = (metrics_of(evaluator, blocks) for blocks in (first, second))
    old_parts, new_parts = (left_out_scores(evaluator, blocks) for blocks in (first, second))
    by_metric = {}
    for key, parts in new_parts.items():
        gap = new[key] - old[key]
        half = margin([parts[n] - old_parts[key][n] for n in parts if n in old_parts[key]])
        is_better = (gap > 0) == is_larger_better(key, evaluator.tasks.values())
        verdict = "better" if is_better else "worse"
        by_metric[key] = {
            "difference": gap,
            "low": gap - half,
            "high": gap + half,
            "verdict": verdict if abs(gap) > half else "no clear difference",
        }
    return by_metric
