"""Predicting for one image."""

from collections.abc import Mapping

import torch
from torch import Tensor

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
) -> dict[str, Tensor]:
    """Return each task's prediction for a 3×H×W image, on the CPU.

    With `confidence`, each segmentation task NAME also gets the entry NAME_confidence.
    """
    predictions: dict[str, Tensor] = {}
    whole_outputs: dict[str, Tensor] = {}
    for rows, outputs in predictor.strips(image[None].to(device)):
        for name, task in tasks.items():
            if task.needs_whole_image:
                _put(whole_outputs, name, outputs[name][0], rows, image)
            else:
                _put(predictions, name, task.predict(outputs[name])[0], rows, image)
            if confidence and task.class_names:
                shares = confidence_of(outputs[name])[0]
                _put(predictions, f"{name}_confidence", shares, rows, image)
    for name, output in whole_outputs.items():
        predictions[name] = tasks[name].predict(output[None])[0]
    return predictions


def _put(wholes: dict[str, Tensor], name: str, strip: Tensor, rows: slice, image: Tensor) -> None:
    """Copy a strip into a tensor of the image's size, which lies on the disk if it is large."""
    if name not in wholes:
        # Channels come last in memory, as in the file that is written.
        whole = empty_tensor((*image.shape[1:], *strip.shape[:-2]), strip.dtype)
        wholes[name] = whole.movedim(-1, 0) if strip.ndim == 3 else whole
    wholes[name][..., rows, :] = strip
