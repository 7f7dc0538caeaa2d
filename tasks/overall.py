"""One score for all tasks."""

import math
from collections.abc import Iterable, Mapping
from statistics import geometric_mean
from typing import Any

from unite.tasks.task import Task

OVERALL = "overall"
UNIT = "% of the baselines, for all tasks together"

# The smallest ratio to a baseline. Determined's master ends a search on a score that is not finite.
_LEAST = 1e-6


def overall(tasks: Iterable[Task], metrics: Mapping[str, Any]) -> float:
    """Return the geometric mean of how many times each task beats its baseline, in percent.

    So models rank alike whatever the baselines and units are. A task with no score is left out.
    """
    ratios = [
        max(value / task.baseline, _LEAST) ** (1 if task.headline in task.larger_is_better else -1)
        for task in tasks
        if math.isfinite(value := metrics[task.headline])
    ]
    return 100 * geometric_mean(ratios) if ratios else math.nan


def is_larger_better(metric: str, tasks: Iterable[Task]) -> bool:
    return metric == OVERALL or any(metric in task.larger_is_better for task in tasks)
