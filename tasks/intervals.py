"""How far a score depends on which images were scored: 95% intervals from a block jackknife."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from unite.modules import Predictor
from unite.tasks.evaluator import Evaluator, MetricStates, Scores
from unite.tasks.overall import OVERALL
from unite.tasks.task import Task

_N_BLOCKS = 10  # a block holds neighbouring images, because they often show the same scene


class BlockEvaluator:
    """An evaluator that counts each block of images apart, so that its scores have intervals.

    An image's index decides its block, so the batch size and the slot count do not matter.
    """

    def __init__(
        self, tasks: Mapping[str, Task], loss_factors: Mapping[str, float], n_images: int
    ) -> None:
        self.tasks, self._loss_factors, self._n_images = tasks, loss_factors, n_images
        self._blocks = [Evaluator(tasks, loss_factors) for _ in range(min(n_images, _N_BLOCKS))]

    def block_of(self, index: int) -> Evaluator:
        """Return the evaluator that counts the image at `index`."""
        return self._blocks[index * len(self._blocks) // self._n_images]

    def update_from(self, predictor: Predictor, stack: Mapping[str, Tensor]) -> None:
        """Predict and count a batch."""
        rows: dict[Evaluator, list[int]] = {}
        for row, index in enumerate(stack["index"].tolist()):
            rows.setdefault(self.block_of(index), []).append(row)
        for block, chosen in rows.items():
            block.update_from(predictor, {key: values[chosen] for key, values in stack.items()})

    def reset(self) -> None:
        for block in self._blocks:
            block.reset()

    def state(self) -> list[MetricStates]:
        """Return each block's counts and sums so far, on the CPU."""
        return [block.state() for block in self._blocks]

    def merge(self, states: Iterable[Sequence[MetricStates]]) -> None:
        """Replace the state with the sum of every slot's."""
        for block, *of_slots in zip(self._blocks, *states, strict=True):
            block.merge(of_slots)

    def whole(self) -> Evaluator:
        """Return an evaluator that has counted every block."""
        (whole := Evaluator(self.tasks, self._loss_factors)).merge(self.state())
        return whole

    def compute(self) -> Scores:
        """Return the scores. Each task's details hold the `intervals` of the headlines it is in."""
        scores = (whole := self.whole()).compute()
        for key, values in left_out_scores(whole, self.state()).items():
            interval = _interval(scores.metrics[key], list(values.values()), self._most(key))
            for name, task in self.tasks.items():
                if key in (task.headline, OVERALL):
                    scores.details[name].setdefault("intervals", {})[key] = interval
        return scores

    def _most(self, key: str) -> float:
        """Return the highest value that a headline can have."""
        tasks = (task for task in self.tasks.values() if key in task.larger_is_better)
        return 100.0 if any(task.unit_of(key).startswith("%") for task in tasks) else math.inf


def metrics_of(evaluator: Evaluator, blocks: Iterable[MetricStates]) -> dict[str, float]:
    """Return the metrics of some blocks together. This replaces the evaluator's state."""
    evaluator.merge(blocks)
    return evaluator.metrics()


def left_out_scores(
    evaluator: Evaluator, blocks: Sequence[MetricStates]
) -> dict[str, dict[int, float]]:
    """Return each headline metric as it is without one block, by that block's number.

    A block that has no label for a metric says nothing about it, and so has no entry.
    """
    keys = [task.headline for task in evaluator.tasks.values()]
    scores: dict[str, dict[int, float]] = {key: {} for key in keys + [OVERALL] * (len(keys) > 1)}
    counted = {number: block for number, block in enumerate(blocks) if block}
    if len(counted) < 2:
        return scores
    for number, block in counted.items():
        alone = metrics_of(evaluator, [block])
        without = metrics_of(evaluator, (b for n, b in counted.items() if n != number))
        for key, values in scores.items():
            if math.isfinite(alone[key]):
                values[number] = without[key]
    return scores


def margin(left_out: Sequence[float]) -> float:
    """Return half the width of a 95% interval, from a figure's values with one block left out."""
    if (n := len(left_out)) < 2:
        return math.nan
    return _students_t(n) * math.sqrt((n - 1) * np.var(left_out))


def _students_t(n_blocks: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(n_blocks - 1, 0.975))


def _interval(score: float, left_out: Sequence[float], most: float) -> dict[str, float]:
    """Return a score's `low` and `high`, which are NaN if the blocks show no spread.

    The plain interval misses too often on few images. So it is stretched by two shifts, each on
    its own side: the jackknife's estimate of the bias, which a mean over rare classes has, and
    the second-order term of Student's t for skewed values, which a few hard images cause.
    """
    if len(set(left_out)) < 2 or not (half := margin(left_out)) > 0:
        return {"low": math.nan, "high": math.nan}
    n, t = len(left_out), _students_t(len(left_out))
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
