"""Pictures of a model's best and worst images, and of those that changed most between two."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from unite.data.sources.bands import network_input
from unite.inference.evaluate.scoring import Scored, predictor_of_sample
from unite.inference.predict.images import predict_image
from unite.reports.fusion import Fusion
from unite.reports.pictures import FramePictures
from unite.tasks import Instances
from unite.tasks.measures import HeldOut

_N_EACH_WAY = 2  # frames of each task that became better, and that became worse

Rows = Mapping[str, Sequence[Mapping[str, Any]]]  # by task, each frame's name, errors and pictures


@dataclass(frozen=True)
class Examples:
    """What a report shows of one run, besides its scores."""

    fusion: Fusion = field(default_factory=Fusion)
    extremes: Rows = field(default_factory=dict)  # see `best_and_worst`
    amounts: Mapping[str, HeldOut] = field(default_factory=dict)  # by task
    # How a later run differs from the first. The verdicts are by metric, as `evaluate` gives them.
    verdicts: Mapping[str, Mapping[str, Any]] | None = None
    changed: Rows = field(default_factory=dict)  # see `most_changed`


def best_and_worst(scored: Scored, name: str) -> list[dict[str, Any]]:
    """Return the pictures of the images with the least and the most error in a task."""
    task, details, rows = scored.trained.tasks[name], scored.scores.details[name], []
    for index in dict.fromkeys([*details["best"], *details["worst"]]):
        frame, prediction = _predicted(scored, name, index)
        row: dict[str, Any] = {"name": scored.samples.frames.name(index)}
        row["error"] = scored.errors[name][index]
        row["pictures"] = frame.side_by_side({"prediction": prediction})
        errors = (
            frame.mistakes(prediction)
            if isinstance(task, Instances)
            else frame.error("error", prediction)
        )
        row["pictures"].append(errors)
        if "class_iou" in details:  # count each class's pixels that were missed or falsely marked
            wrong = frame.valid & (prediction != frame.label)
            classes = torch.cat([frame.label[wrong], prediction[wrong]]).long()
            row["confused"] = classes.bincount(minlength=task.n_outputs).tolist()
        rows.append(row)
    return _ranked(rows, task.error_scale[0])


def _ranked(rows: list[dict[str, Any]], top: float) -> list[dict[str, Any]]:
    """Sort the rows, and call the better half best, unless their errors are at the scale's top."""
    rows = sorted(rows, key=lambda row: row["error"])
    for place, row in enumerate(rows):
        is_best = place < len(rows) // 2 and row["error"] < min(top, rows[-1]["error"])
        is_worst = place >= len(rows) // 2 and row["error"] > rows[0]["error"]
        row["rank"] = "Best" if is_best else "Worst" if is_worst else "Image"
    return rows


def most_changed(pair: Mapping[str, Scored], name: str) -> list[dict[str, Any]]:
    """Return the pictures of the images whose error in a task changed most between two runs."""
    first, later = pair.values()
    before, after = first.errors[name], later.errors[name]
    rises = {index: after[index] - before[index] for index in before.keys() & after.keys()}
    order = sorted(rises, key=lambda index: (rises[index], index))
    better = [index for index in order if rises[index] < 0][:_N_EACH_WAY]
    worse = [index for index in order[::-1] if rises[index] > 0][:_N_EACH_WAY]
    rows = []
    for index in better + worse:
        (_, old), (frame, new) = (_predicted(scored, name, index) for scored in (first, later))
        pictures = frame.side_by_side(dict(zip(pair, (old, new), strict=True)))
        row = {"name": later.samples.frames.name(index), "errors": [before[index], after[index]]}
        rows.append(row | {"pictures": [*pictures, frame.change(old, new)]})
    return rows


def _predicted(scored: Scored, name: str, index: int) -> tuple[FramePictures, Tensor]:
    """Return a scored frame to draw on, and the model's prediction of a task for it."""
    trained, sample = scored.trained, scored.samples.load(index)
    task, image = trained.tasks[name], network_input(sample)
    predictor = predictor_of_sample(trained, scored.samples, index, sample)
    prediction = predict_image(predictor, {name: task}, image, trained.device)[name]
    return FramePictures(task, sample["image"], sample[name]), prediction
