"""Predicting for one image."""

from collections.abc import Mapping

import torch
from torch import Tensor

from unite.inference.objects import ObjectTable, object_tasks
from unite.modules import Predictor
from unite.tasks import Task
from unite.tasks.seg import confidence_of
from unite.utils.paging import empty_tensor


@torch.no_grad()
def predict_image(
    predictor: Predictor,
    tasks: Mapping[str, Task],
    image: Tensor,
    device: torch.device,
    confidence: bool = False,
    valid: Tensor | None = None,
) -> dict[str, Tensor]:
    """Return each task's prediction for a 3×H×W image, on the CPU.

    With `confidence`, each segmentation task NAME also gets the entry NAME_confidence. Pixels that
    are not `valid` are marked as having no data. A task with objects also gets NAME_scores, which
    has an entry for each object, and is for `take_objects`.
    """
    predictions: dict[str, Tensor] = {}
    kept: dict[str, Tensor] = {}
    for rows, outputs in predictor.strips(image[None].to(device)):
        for name, task in tasks.items():
            if task.needs_whole_image:
                strip = task.kept_of(outputs[name])[0]
                if name not in kept:
                    kept[name] = empty_tensor((len(strip), *image.shape[1:]), strip.dtype)
                kept[name][:, rows] = strip
            else:
                _put(predictions, name, task.predict(outputs[name])[0], rows, image)
            if confidence and task.class_names:
                shares = confidence_of(outputs[name])[0]
                _put(predictions, f"{name}_confidence", shares, rows, image)
    if valid is not None:
        mark_no_data(predictions, tasks, valid)
    return predictions | predictions_from_kept(
        kept, tasks, predictor.stride(image.shape[1:]), valid
    )


def predictions_from_kept(
    kept: Mapping[str, Tensor], tasks: Mapping[str, Task], stride: int, valid: Tensor | None
) -> dict[str, Tensor]:
    """Predict for the tasks that need the whole image, from what they kept of its outputs."""
    predictions: dict[str, Tensor] = {}
    for name, values in kept.items():
        if valid is not None and name in object_tasks(tasks):
            values *= valid  # so that no object lies where the image has no data
        batches = tasks[name].predict_from_kept(values[None], stride)
        predictions |= {key: batch[0] for key, batch in batches.items()}
        if valid is not None:
            mark_no_data({name: predictions[name]}, tasks, valid)
    return predictions


def take_objects(
    predictions: dict[str, Tensor], tasks: Mapping[str, Task]
) -> dict[str, ObjectTable]:
    """Take the scores out of what `predict_image` gave, and return each task's table of objects."""
    tables = {}
    for name, task in object_tasks(tasks).items():
        seg = predictions[task.classes_from].numpy() if task.classes_from else None
        classes = task.object_classes.of(predictions[name].numpy(), seg)
        tables[name] = ObjectTable(classes, predictions.pop(f"{name}_scores").numpy())
    return tables


def predictions_from(
    outputs: Mapping[str, Tensor], tasks: Mapping[str, Task], confidence: bool
) -> dict[str, Tensor]:
    """Return what `predict_image` does, from the 1×C×H×W outputs for a piece of a raster.

    A task with objects gets its field, since they may go on in other pieces.
    """
    predictions, with_objects = {}, object_tasks(tasks)
    for name, task in tasks.items():
        predict = task.kept_of if name in with_objects else task.predict
        predictions[name] = predict(outputs[name])[0]
        if confidence and task.class_names:
            predictions[f"{name}_confidence"] = confidence_of(outputs[name])[0]
    return predictions


def mark_no_data(
    predictions: Mapping[str, Tensor], tasks: Mapping[str, Task], valid: Tensor
) -> None:
    """Give the pixels that are not `valid` each task's `no_data`, and a confidence of 0."""
    for name, values in predictions.items():
        no_data = torch.tensor(tasks[name].no_data if name in tasks else 0).to(values.dtype)
        torch.where(valid, values, no_data[..., None, None], out=values)


def _put(wholes: dict[str, Tensor], name: str, strip: Tensor, rows: slice, image: Tensor) -> None:
    """Copy a strip into a tensor of the image's size, which lies on the disk if it is large."""
    if name not in wholes:
        # Channels come last in memory, as in the file that is written.
        whole = empty_tensor((*image.shape[1:], *strip.shape[:-2]), strip.dtype)
        wholes[name] = whole.movedim(-1, 0) if strip.ndim == 3 else whole
    wholes[name][..., rows, :] = strip
