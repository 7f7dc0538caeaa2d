"""Predicting for image files."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from data.files import read_rgb
from data.samples import channels_first
from modules import Predictor
from utils.errors import UserError
from utils.outputs import replacing
from utils.predictions import PREVIEWS, name_predictions, prediction_files
from utils.progress import track
from utils.sheet import draw_sheet
from utils.tasks import Task

log = logging.getLogger("unite")

_LARGE = 4_000_000  # pixels


@torch.no_grad()
def predict_image(
    predictor: Predictor, tasks: Mapping[str, Task], image: Tensor, device: torch.device
) -> dict[str, Tensor]:
    """One 3×H×W image's predictions, on the CPU."""
    predictions: dict[str, Tensor] = {}
    for rows, outputs in predictor.bands(image[None].to(device)):
        for name, task in tasks.items():
            band = task.predict(outputs[name])[0]
            if name not in predictions:
                predictions[name] = torch.empty(
                    *band.shape[:-2], *image.shape[1:], dtype=band.dtype
                )
            predictions[name][..., rows, :] = band
    return predictions


def predict_files(
    predictor: Predictor,
    tasks: Mapping[str, Task],
    images: Sequence[Path],
    out: Path,
    device: torch.device,
    overwrite: bool = False,
) -> list[Path]:
    """Returns the images that could not be read, which are logged."""
    suffixes = {name: task.suffix for name, task in tasks.items()}
    targets = [prediction_files(out, name, suffixes) for name in name_predictions(images)]
    # A data set's own labels are named just as predictions are.
    taken = next((path for files in targets for path in files.values() if path.exists()), None)
    if taken and not overwrite:
        raise UserError(f"{taken} exists. Give --out a new folder, or add --overwrite.")
    unreadable, advise = [], not predictor.short_side
    for source, files in track(list(zip(images, targets, strict=True)), "predicting", "image"):
        try:
            image = channels_first(np.asarray(read_rgb(source)))
        except UserError as error:
            log.error("Skipped: %s", error)
            unreadable.append(source)
            continue
        if advise and image[0].numel() > _LARGE:
            advise = False
            log.warning(
                "%s is predicted at its full size. If the training images were smaller, it is "
                "faster and better to add --set INPUT_SHORT_SIDE=N, with their shorter side.",
                source.name,
            )
        _write(tasks, image, predict_image(predictor, tasks, image, device), files)
    return unreadable


def _write(
    tasks: Mapping[str, Task],
    image: Tensor,
    predictions: Mapping[str, Tensor],
    files: Mapping[str, Path],
) -> None:
    for name, task in tasks.items():
        with replacing(files[name]) as path:
            task.write(predictions[name], path)
    with replacing(files[PREVIEWS]) as path:
        draw_sheet(tasks, [image], [predictions], height=360).save(path)
