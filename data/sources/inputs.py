"""Turn a source into the network's input."""

import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from unite.data.sources.bands import BANDS, DEPTH, Bands, depth_beside, network_input, reads_bands
from unite.data.sources.opening import source_at
from unite.data.sources.photos import examine_rgb
from unite.data.sources.source import ArraySource, FileSource, Source, Window
from unite.utils.errors import UserError
from unite.utils.logs import log
from unite.utils.paging import empty_tensor

_STRIP = 2**20  # pixels


def read_input(
    source: Source,
    stretch: bool = False,
    bands: Bands | None = None,
    depth: str | os.PathLike[str] | np.ndarray | None = None,
) -> Tensor:
    """Read an image as a 3×H×W uint8 tensor, and log its likely mistakes.

    With `bands`, it holds floats, and those follow the RGB. `depth` is then a file or an array, in
    the training set's unit. For an image's file, it is by default looked for beside its folder.
    """
    if depth is not None and not (bands and DEPTH in bands.names):
        raise UserError("This model was not trained with depth in INPUT_BANDS. Leave out depth.")
    rgb = _rgb_tensor(source, stretch, bands)
    if not bands:
        return rgb
    metres = None
    if isinstance(depth, np.ndarray):
        metres = bands.depth.in_metres(depth, ArraySource(depth, "The depth"))
    elif depth is not None:
        metres = bands.depth.read(source_at(Path(depth).expanduser()))
    elif DEPTH in bands.names and isinstance(source, FileSource):
        metres = bands.depth.read(depth_beside(source))
    extra = torch.from_numpy(bands.read(source, metres)).permute(2, 0, 1)
    return network_input({"image": rgb, BANDS: extra})


def _rgb_tensor(source: Source, stretch: bool, bands: Bands | None) -> Tensor:
    picture, doubts = examine_rgb(source, stretch, reads_bands(bands), dark_too=False)
    for doubt in doubts:
        log.warning("%s: %s.", source, doubt)
    width, height = picture.size
    pixels, step = empty_tensor((3, height, width), torch.uint8), _STRIP // width + 1
    for top in range(0, height, step):  # strips avoid another copy of the whole image
        strip = Window(top, 0, min(step, height - top), width).cut(picture)
        pixels.numpy()[:, top : top + step] = strip.transpose(2, 0, 1)
    return pixels
