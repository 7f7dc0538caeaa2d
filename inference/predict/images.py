"""Predicting for one image."""

from collections.abc import Mapping

import torch
from torch import Tensor

from unite.inference.objects import ObjectTable, object_tasks
from unite.modules import Predictor
from unite.tasks import Task
from unite.tasks.objects.decoding import decode, field_of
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
    whole_outputs: dict[str, Tensor] = {}
    fields: dict[str, Tensor] = {}
    with_objects = object_tasks(tasks)
    for rows, outputs in predictor.strips(image[None].to(device)):
        for name, task in tasks.items():
            if name in with_objects:
                _put(fields, name, field_of(outputs[name])[0], rows, image)
            elif task.needs_whole_image:
                _put(whole_outputs, name, outputs[name][0], rows, image)
            else:
                _put(predictions, name, task.predict(outputs[name])[0], rows, image)
            if confidence and task.class_names:
                shares = confidence_of(outputs[name])[0]
                _put(predictions, f"{name}_confidence", shares, rows, image)
    for name, output in whole_outputs.items():
        predictions[name] = tasks[name].predict(output[None])[0]
    scores = {}
    for name, field in fields.items():
        if valid is not None:
            field *= valid
        objects = decode(field.numpy(), predictor.stride(image.shape[1:]))
        predictions[name] = torch.from_numpy(objects.ids)
        scores[f"{name}_scores"] = torch.from_numpy(objects.scores)
    if valid is not None:
        mark_no_data(predictions, tasks, valid)
    return predictions | scores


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
    """Return what `predict_image` does, from one image's whole 1×C×H×W outputs."""
    predictions = {name: task.predict(outputs[name])[0] for name, task in tasks.items()}
    for name, task in tasks.items():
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
