"""python -m benchmarks.measures RUN: the errors of a model's measures, and of its intervals.

The first table sets each validation image's predicted measures against those of its labels. For
the second, each draw holds out some of those images, and asks for the total of some others.
"""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor

from benchmarks.simulated_errors import coverage
from unite.data.formats.class_names import BACKGROUND
from unite.data.sources.bands import network_input
from unite.inference.evaluate.evaluation_set import find_evaluation_set
from unite.inference.evaluate.scoring import predictor_of_sample
from unite.inference.objects import object_tasks
from unite.inference.predict.images import predict_image
from unite.inference.trained import Trained
from unite.measuring.rows import Measurement, Objects, Strip
from unite.settings.layers import Layer
from unite.storage.selection import find_checkpoint
from unite.tasks.evaluator import Evaluator
from unite.tasks.measures import Pairs, held_out_by_task
from unite.tasks.totals import LEAST_IMAGES, Amounts, fit_errors

N_DRAWS = 1000


def sizes_of(trained: Trained, masks: Mapping[str, Tensor]) -> dict[tuple[str, str], float]:
    """Return each class's total length, mean width along it, and median diameter, in pixels."""
    names, ids, objects = trained.class_names or [BACKGROUND], None, None
    seg = masks["seg"].numpy() if "seg" in trained.tasks else None
    for name, task in object_tasks(trained.tasks).items():
        ids = masks[name].numpy()
        objects = Objects(task.object_classes.names, task.object_classes.of(ids, seg), [ids])
    strip = Strip(np.zeros_like(ids) if seg is None else seg, ids)
    rows, sizes = [row for row, _ in Measurement([strip], names, objects).objects()], {}
    for name in {row["class"] for row in rows}:
        length, width, area = (
            np.array([row[key] for row in rows if row["class"] == name])
            for key in ("length", "width", "area")
        )
        sizes[name, "length"] = length.sum()
        sizes[name, "width"] = np.average(width, weights=length)
        sizes[name, "diameter"] = np.median(2 * np.sqrt(area / np.pi))
    return sizes


def error_row(true: np.ndarray, predicted: np.ndarray) -> list[float]:
    """Return the true mean, and in percent the error, the bias and the median image's error."""
    gaps, has_any = predicted - true, true > 0
    median = np.median(abs(gaps[has_any]) / true[has_any])
    return [
        true.mean(),
        100 * abs(gaps).sum() / true.sum(),
        100 * gaps.sum() / true.sum(),
        100 * median,
    ]


def trials(pairs: Pairs, n_held_out: int, n_new: int) -> Iterator[tuple[float, float, float]]:
    """Yield the ends and the true total of each draw that gives an interval."""
    rng, (true, predicted, pixels) = np.random.default_rng(0), pairs
    for _ in range(N_DRAWS):
        order = rng.permutation(len(true))
        held, new = np.sort(order[:n_held_out]), order[n_held_out:][:n_new]
        if model := fit_errors(
            true[held], predicted[held], None if pixels is None else pixels[held]
        ):
            weights = np.ones(n_new) if pixels is None else pixels[new]
            amounts = Amounts(predicted[new], weights, np.ones(n_new))
            yield *model.interval(amounts, pixels is not None), weights @ true[new]


def interval_rows(pairs: Pairs) -> Iterator[list[object]]:
    """Yield for a small and a large hold-out the cells of one, five and all other images."""
    for n_held_out in (LEAST_IMAGES, len(pairs.true) * 2 // 3):
        row: list[object] = [n_held_out, n_others := len(pairs.true) - n_held_out]
        for n_new in (1, min(5, n_others), n_others):
            drawn = list(trials(pairs, n_held_out, n_new))
            row.append("{:.1%} ±{:.0%}".format(*coverage(drawn)) if drawn else "")
        yield [*row, f"{len(drawn) / N_DRAWS:.0%}"]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    place, device = find_checkpoint(parser.parse_args().run), torch.device("cpu")
    trained, samples = find_evaluation_set({"run": place}, Layer({}, ""), None).load(place, device)
    evaluator, sizes = Evaluator(trained.tasks, {}, len(samples)), []
    for index in range(len(samples)):
        predictor = predictor_of_sample(trained, samples, index, labels := samples.load(index))
        masks = predict_image(predictor, trained.tasks, network_input(labels), device)
        predicted, true = (
            {name: of[name][None] for name in trained.tasks} for of in (masks, labels)
        )
        evaluator.update_predictions(predicted, true, index)
        sizes.append((sizes_of(trained, labels), sizes_of(trained, masks)))

    errors, intervals = [], list[list[object]]()
    for held_out in held_out_by_task(trained.tasks, evaluator.state(), samples.frames).values():
        for name, by_measure in held_out.by_class():
            for measure, pairs in by_measure.items():
                if pairs.true.any():
                    errors.append([name, measure, *error_row(pairs.true, pairs.predicted)])
                    intervals += ([name, measure, *row] for row in interval_rows(pairs))
    for key in sorted({key for of_labels, _ in sizes for key in of_labels}):
        both = [[of.get(key, 0) for of in of_image] for of_image in sizes]
        both = [pair for pair in both if all(pair) or key[1] == "length"]  # nothing has no width
        errors.append([*key, *error_row(*np.transpose(both))])
    titles = ["", "", "true mean", "error %", "bias %", "median error %"]
    print(tabulate(errors, titles, floatfmt=".3g"), end="\n\n")
    titles = [
        "",
        "",
        "held out",
        "others",
        "of one",
        "of five",
        "of all others",
        "with an interval",
    ]
    print(tabulate(intervals, titles))


if __name__ == "__main__":
    main()
