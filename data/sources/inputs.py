"""Turn a source into the network's input."""

import math
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unite.data.sources.bands import BANDS, DEPTH, Bands, depth_beside, network_input, reads_bands
from unite.data.sources.opening import source_at
from unite.data.sources.photos import (
    Levels,
    colour_values,
    doubts_about,
    examined,
    neutralised,
    valid_values,
)
from unite.data.sources.source import (
    ArraySource,
    FileSource,
    Size,
    Source,
    Window,
    opaque,
    without_nan,
)
from unite.utils.errors import UserError
from unite.utils.logs import log
from unite.utils.paging import empty_tensor

Depth = str | os.PathLike[str] | np.ndarray | None

_STRIP = 2**20  # pixels
_RESAMPLED_AT_ONCE = 2**22  # of the source's pixels


class Input(NamedTuple):
    """This is what the network sees of one window."""

    image: Image.Image  # 8-bit RGB, with invalid pixels in the neutral colour
    bands: np.ndarray | None  # H×W×n floats for INPUT_BANDS
    valid: np.ndarray  # H×W booleans

    def tensor(self) -> Tensor:
        """Return 3×H×W bytes, or floats with the bands after the RGB."""
        width, height = self.image.size
        rgb, step = empty_tensor((3, height, width), torch.uint8), _STRIP // width + 1
        for top in range(0, height, step):  # strips avoid another copy of the whole image
            strip = Window(top, 0, min(step, height - top), width).cut(self.image)
            rgb.numpy()[:, top : top + step] = strip.transpose(2, 0, 1)
        if self.bands is None:
            return rgb
        return network_input({"image": rgb, BANDS: torch.from_numpy(self.bands).permute(2, 0, 1)})


class InputReader:
    """Reads the network's input for any window of one source, with one stretch for all of them.

    A source that cannot read windows is decoded at the first read, and then held in memory. Of any
    other, no pixels are held. A reader can be pickled, and threads may share it.

    Args:
        source: The image.
        stretch: Whether its valid pixels fill the range of a byte, as with INPUT_STRETCH.
        bands: The inputs beyond RGB.
        depth: The image's depth, if `bands` has it. See `read_input`.
    """

    def __init__(
        self, source: Source, stretch: bool = False, bands: Bands | None = None, depth: Depth = None
    ) -> None:
        self.source, self.size = source, source.size
        self._stretch, self._bands, self._depth = stretch, bands, depth

    def read(self, window: Window | None = None, size: Size | None = None) -> Input:
        """Read a window that lies inside the source, or all of it, and resample it to `size`.

        Raises:
            UserError: If the source cannot be read, or its values do not suit the model.
        """
        top, left, height, width = window = window or Window(0, 0, *self.size)
        if size is None or tuple(size) == (height, width):
            return self._read(window)
        return self._resampled((top, left), (height / size[0], width / size[1]), size)

    def read_on_grid(self, window: Window, grid: Size) -> Input:
        """Read a window of the image that resampling the whole source to the size `grid` gives."""
        if tuple(grid) == self.size:
            return self._read(window)
        down, across = self.size[0] / grid[0], self.size[1] / grid[1]
        corner = (window.top * down, window.left * across)
        return self._resampled(corner, (down, across), (window.height, window.width))

    def valid(self, window: Window) -> np.ndarray:
        """Return which of a window's pixels are valid. For most files, nothing is decoded."""
        if not self.source.reads_windows:
            return window.cut(self._whole[0].valid)
        if self.source.header.masked:
            return self.source.read(window).valid
        return np.broadcast_to(True, (window.height, window.width))

    def is_empty(self, window: Window) -> bool:
        """Return whether a window has no valid pixel."""
        step = _RESAMPLED_AT_ONCE // window.width + 1
        return not any(
            self.valid(
                window._replace(top=window.top + row, height=min(step, window.height - row))
            ).any()
            for row in range(0, window.height, step)
        )

    def doubts(self) -> list[str]:
        """Return the likely mistakes in the image, with their remedies."""
        if not self.source.reads_windows:
            return self._whole[1]
        values, valid = self.source.sample()
        raw = self.source.picture(values)
        return doubts_about(raw, valid, self._stretch, reads_bands(self._bands))

    def __getstate__(self) -> Mapping[str, object]:
        return {key: value for key, value in vars(self).items() if key not in ("_whole", "_metres")}

    @cached_property
    def _metres(self) -> np.ndarray | None:
        return _metres(self.source, self._bands, self._depth)

    @cached_property
    def _whole(self) -> tuple[Input, list[str]]:
        return _read_whole(self.source, self._stretch, self._bands, self._metres, is_mosaic=True)

    @cached_property
    def _levels(self) -> tuple[Levels, Mapping[str, tuple[float, ...]]]:
        """The levels of the RGB and the ranges of the further bands, for the whole source."""
        source, bands = self.source, self._bands if reads_bands(self._bands) else None
        if not (self._stretch or source.header.deep or bands):
            return Levels(), {}
        sample = source.sample()
        colours = valid_values(colour_values(source.picture(sample.values), source), sample.valid)
        ranges = bands.ranges(sample, source) if bands else {}
        return Levels.of(colours, source, self._stretch), ranges

    def _read(self, window: Window) -> Input:
        top, left, height, width = window
        if min(top, left) < 0 or top + height > self.size[0] or left + width > self.size[1]:
            raise ValueError(f"{window} does not lie inside {self.source}, of size {self.size}.")
        if not self.source.reads_windows:
            image, bands, valid = self._whole[0]
            image = image.crop((left, top, left + width, top + height))
            return Input(image, None if bands is None else window.cut(bands), window.cut(valid))
        pixels, (levels, ranges) = self.source.read(window), self._levels
        colours = colour_values(self.source.picture(pixels.values), self.source)
        bands = None
        if self._bands:
            metres = self._bands.checked_depth(self.source, self._metres)
            bands = self._bands.joined(
                pixels, ranges, None if metres is None else window.cut(metres)
            )
        return Input(levels.rgb(colours, pixels.valid), bands, pixels.valid)

    def _resampled(
        self, corner: tuple[float, float], steps: tuple[float, float], size: Size
    ) -> Input:
        """Read `size` pixels from `corner` on, of which each is `steps` of the source's pixels.

        RGB is filtered, with the pixels around the window. Bands and validity take the nearest.
        """
        image, bands, valid = Image.new("RGB", size[::-1]), [], []
        n_rows = max(int(_RESAMPLED_AT_ONCE / (size[1] * steps[0] * steps[1])), 1)
        columns, left, right, xs = _reach(corner[1], steps[1], size[1], self.size[1])
        for row in range(0, size[0], n_rows):
            height = min(n_rows, size[0] - row)
            rows, top, bottom, ys = _reach(
                corner[0] + row * steps[0], steps[0], height, self.size[0]
            )
            part = self._read(Window(rows.start, columns.start, len(rows), len(columns)))
            box = (left, top, right, bottom)
            image.paste(
                part.image.resize((size[1], height), Image.Resampling.BILINEAR, box), (0, row)
            )
            valid.append(part.valid[ys][:, xs])
            if part.bands is not None:
                bands.append(part.bands[ys][:, xs])
        is_valid = np.concatenate(valid)
        return Input(
            neutralised(image, is_valid), np.concatenate(bands) if bands else None, is_valid
        )


def _reach(
    start: float, step: float, count: int, side: int
) -> tuple[range, float, float, np.ndarray]:
    """Return the source's pixels along one axis that `count` resampled pixels depend on.

    The new pixels' start, their end and the nearest pixel to each follow, within that range.
    """
    stop, margin = min(start + count * step, side), max(step, 1)
    needed = range(max(math.floor(start - margin), 0), min(math.ceil(stop + margin), side))
    nearest = (start + (np.arange(count) + 0.5) * step + 1e-6).astype(int).clip(max=side - 1)
    return needed, start - needed.start, stop - needed.start, nearest - needed.start


def read_input(
    source: Source, stretch: bool = False, bands: Bands | None = None, depth: Depth = None
) -> Tensor:
    """Read a whole image as a 3×H×W uint8 tensor, and log its likely mistakes.

    With `bands`, it holds floats, and those follow the RGB. `depth` is then a file or an array, in
    the training set's unit. For an image's file, it is by default looked for beside its folder.
    """
    return read_photo(source, stretch, bands, depth).tensor()


def read_photo(
    source: Source,
    stretch: bool = False,
    bands: Bands | None = None,
    depth: Depth = None,
    is_mosaic: bool = False,
) -> Input:
    """Read an image as `read_input` does, with its valid pixels. A photo's alpha marks none."""
    whole, doubts = _read_whole(source, stretch, bands, _metres(source, bands, depth), is_mosaic)
    for doubt in doubts:
        log.warning("%s: %s.", source, doubt)
    return whole


def _read_whole(
    source: Source,
    stretch: bool,
    bands: Bands | None,
    metres: np.ndarray | None,
    is_mosaic: bool,
) -> tuple[Input, list[str]]:
    """Return an image's input and its likely mistakes. In a mosaic, transparency is invalid."""
    raw, valid = source.decode_masked()
    if is_mosaic and valid is None:
        valid = opaque(raw)
    if isinstance(raw, np.ndarray) or raw.mode == "F":
        valid = without_nan(np.asarray(raw), valid).valid
    image, doubts = examined(raw, valid, source, stretch, reads_bands(bands), dark_too=False)
    valid = np.broadcast_to(True, image.size[::-1]) if valid is None else valid
    return Input(image, bands.read(source, metres) if bands else None, valid), doubts


def _metres(source: Source, bands: Bands | None, depth: Depth) -> np.ndarray | None:
    """Read an image's depth, if the network takes it as an input and it can be found."""
    if not (bands and DEPTH in bands.names):
        if depth is not None:
            raise UserError(
                "This model was not trained with depth in INPUT_BANDS. Leave out depth."
            )
        return None
    if isinstance(depth, np.ndarray):
        return bands.depth.in_metres(depth, ArraySource(depth, "The depth"))
    if depth is not None:
        return bands.depth.read(source_at(Path(depth).expanduser()))
    return bands.depth.read(depth_beside(source)) if isinstance(source, FileSource) else None
