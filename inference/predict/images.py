"""Predicting for one image."""

from collections.abc import Mapping

import torch
from torch import Tensor

from unite.modules import Predictor
from unite.tasks import Task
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
    for rows, outputs in predictor.strips(image[None].to(device)):
        bands = {}
        for name, task in tasks.items():
            bands[name] = task.predict(outputs[name])[0]
            if confidence and task.class_names:
                bands[f"{name}_confidence"] = task.confidence(outputs[name])[0]
        for name, band in bands.items():
            if name not in predictions:
                # Channels come last in memory, as in the file that is written.
                whole = empty_tensor((*image.shape[1:], *band.shape[:-2]), band.dtype)
                predictions[name] = whole.movedim(-1, 0) if band.ndim == 3 else whole
            predictions[name][..., rows, :] = band
    return predictions
