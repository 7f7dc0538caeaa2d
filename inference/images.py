"""Predicting for one image, and for files of them."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from unite.data.files import as_rgb, read_rgb
from unite.data.samples import channels_first
from unite.inference.output_folder import PREVIEWS, find_images, name_predictions, prediction_files
from unite.inference.trained import Trained
from unite.modules import Predictor
from unite.tasks import Task
from unite.tasks.sheet import draw_sheet
from unite.utils.errors import UserError
from unite.utils.progress import track
from unite.utils.whole_files import replacing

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


def read_input(image: str | os.PathLike[str] | Image.Image | np.ndarray) -> Tensor:
    """As 3×H×W bytes, upright."""
    if isinstance(image, Image.Image):
        picture = as_rgb(ImageOps.exif_transpose(image) or image, Path("The image"))
    elif isinstance(image, str | os.PathLike):
        picture = read_rgb(Path(image).expanduser())
    else:
        picture = as_rgb(np.asarray(image), Path("The array"))
    return channels_first(np.asarray(picture))


def predict_files(
    trained: Trained, inputs: Sequence[Path], out: Path, overwrite: bool = False
) -> list[Path]:
    """Returns the images. Those that cannot be read are logged, and raise an error at the end."""
    predictor, tasks, device = trained.predictor, trained.tasks, trained.device
    if not inputs or out.is_file():
        raise UserError(f"Give images, and a folder for --out. It is {out}.")
    images = find_images(inputs, out, tasks)
    if trained.cfg.NORMAL_PROTOCOL != "geometric":
        log.warning("This model's normals follow the nddr protocol: they are not true directions.")
    suffixes = {name: task.suffix for name, task in tasks.items()}
    targets = [prediction_files(out, name, suffixes) for name in name_predictions(images)]
    # A data set's own labels are named just as predictions are.
    taken = next((path for files in targets for path in files.values() if path.exists()), None)
    if taken and not overwrite:
        raise UserError(f"{taken} exists. Give --out a new folder, or add --overwrite.")
    unreadable, advise = [], not predictor.short_side
    for source, files in track(list(zip(images, targets, strict=True)), "predicting", "image"):
        try:
            image = read_input(source)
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
    if unreadable:
        raise UserError(
            f"{len(unreadable)} of {len(images)} images could not be read, such as "
            f"{unreadable[0]}. Mend them, and predict them alone.",
            [image for image in images if image not in unreadable],
        )
    return images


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
