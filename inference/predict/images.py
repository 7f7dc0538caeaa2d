"""Predicting for one image."""

import logging
import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from unite.data.sampling.samples import channels_first
from unite.data.sources.bands import BANDS, DEPTH, Bands, network_input
from unite.data.sources.photos import Raw, as_rgb, photo_doubts, read_raw
from unite.modules import Predictor
from unite.tasks import Task
from unite.utils.errors import RunError, UserError

log = logging.getLogger("unite")

_STRIP = 2**20  # pixels
_IN_MEMORY = 2**26  # bytes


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
                whole = _empty((*image.shape[1:], *band.shape[:-2]), band.dtype)
                predictions[name] = whole.movedim(-1, 0) if band.ndim == 3 else whole
            predictions[name][..., rows, :] = band
    return predictions


def read_input(
    image: str | os.PathLike[str] | Image.Image | np.ndarray,
    stretch: bool = False,
    bands: Bands | None = None,
    depth: str | os.PathLike[str] | np.ndarray | None = None,
) -> Tensor:
    """Convert a path, PIL image or array to an upright 3×H×W uint8 tensor.

    With `bands`, it holds floats, and those follow the RGB. `depth` is then a file or an array, in
    the training set's unit. For an image's path, it is by default looked for beside its folder.
    """
    raw: Raw
    if is_file := isinstance(image, str | os.PathLike):
        raw = read_raw(name := Path(image).expanduser())
    elif isinstance(image, Image.Image):
        raw, name = ImageOps.exif_transpose(image) or image, Path("The image")
    else:
        raw, name = np.asarray(image), Path("The array")
    if depth is not None and not (bands and DEPTH in bands.names):
        raise UserError("This model was not trained with depth in INPUT_BANDS. Leave out depth.")
    if not bands:
        return _rgb(raw, name, stretch)
    if depth is not None and not isinstance(depth, np.ndarray):
        depth = Path(depth).expanduser()
    is_multiband = isinstance(raw, np.ndarray) and raw.ndim == 3 and bands.reads_the_image
    rgb = _rgb(
        np.asarray(raw)[..., :3] if is_multiband else raw, name, stretch, bands.reads_the_image
    )
    if is_file:
        extra = bands.read(name, depth)
    else:
        extra = bands.stacked(raw, bands.metres(depth), name, rgb.shape[1:])
    return network_input({"image": rgb, BANDS: channels_first(extra)})


def _rgb(raw: Raw, name: Path, stretch: bool, reads_bands: bool = False) -> Tensor:
    picture = as_rgb(raw, name, stretch)
    for doubt in photo_doubts(raw, stretch, dark_too=False, reads_bands=reads_bands):
        log.warning("%s: %s.", name, doubt)
    pixels = _empty((3, picture.height, picture.width), torch.uint8)
    step = _STRIP // picture.width + 1
    for top in range(0, picture.height, step):  # strips avoid another copy of the whole image
        strip = picture.crop((0, top, picture.width, min(top + step, picture.height)))
        pixels[:, top : top + step] = channels_first(np.asarray(strip))
    return pixels


def _empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate a tensor. A large one maps a temporary file, so the system can page it out."""
    if (size := math.prod(shape) * dtype.itemsize) < _IN_MEMORY:
        return torch.empty(*shape, dtype=dtype)
    with tempfile.TemporaryFile() as file:
        try:
            for _ in range(0, size, _STRIP):  # a full disk under a mapped file kills the process
                file.write(bytes(_STRIP))
            file.flush()
        except OSError as error:
            raise RunError(
                f"Cannot write to {tempfile.gettempdir()}: {error.strerror}. A large image needs "
                "room there. Make some, or set TMPDIR."
            ) from None
        return (
            torch.from_numpy(np.memmap(file, np.uint8, "r+", shape=size)).view(dtype).view(*shape)
        )
