"""python -m benchmarks.intervals RUN: how often the interval from a few images holds the score.

A run's validation images stand for all images of their kind, and each draw scores some of them.
"""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from unite.data.sampling.samples import collate, unpack
from unite.inference.evaluate.evaluation_set import find_evaluation_set
from unite.settings.layers import Layer
from unite.storage.selection import find_checkpoint
from unite.tasks import Task
from unite.tasks.evaluator import Evaluator, MetricStates
from unite.tasks.intervals import stored_intervals


def coverage(
    tasks: Mapping[str, Task], images: Sequence[MetricStates], count: int, n_draws: int
) -> tuple[float, float]:
    """Return the share of the first task's intervals that hold its score, and their mean width."""
    factors, key = dict.fromkeys(tasks, 1.0), next(iter(tasks.values())).headline
    score, intervals = Evaluator(tasks, factors).metrics(images)[key], []
    for drawn in np.random.default_rng(0).integers(len(images), size=(n_draws, count)):
        evaluator = Evaluator(tasks, factors, count)
        for place, index in enumerate(drawn):
            evaluator.add(images[index], place)
        intervals.append(list(stored_intervals(evaluator.compute().details)[key].values()))
    low, high = np.array([ends for ends in intervals if not np.isnan(ends[0])]).T
    return np.mean((low <= score) & (score <= high)), np.mean(high - low)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    place, device = find_checkpoint(parser.parse_args().run), torch.device("cpu")
    evaluation_set = find_evaluation_set({"run": place}, Layer({}, ""), None)
    (trained, samples), images = evaluation_set.load(place, device), []
    evaluator = Evaluator(trained.tasks, {}, len(samples))
    for index in range(len(samples)):
        (stack,) = unpack(collate([samples[0, index]]), device)
        images += evaluator.update_from(trained.predictor, stack)
    for count in (2, 3, 5, 10, 30):
        share, width = coverage(trained.tasks, images, count, 1000)
        print(f"{count} images: {share:.1%} hold the score, and are {width:.1f} wide", flush=True)


if __name__ == "__main__":
    main()
