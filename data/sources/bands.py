"""The inputs beyond RGB that INPUT_BANDS names: an image's further bands, and a sensor's depth.

A sample holds them as n×H×W floats under the key `BANDS`. The network takes them after the RGB.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from unite.data.labels import DepthMap, LabelKind
from unite.data.sources import FileSource, Source, source_at
from unite.data.sources.opening import tiff_page
from unite.data.sources.photos import spike_limits, valid_values, white_level
from unite.data.sources.source import Pixels, is_alpha
from unite.data.sources.tiff import TiffPage
from unite.utils.errors import UserError
from unite.utils.files import LABEL_SUFFIXES

BANDS = "input bands"
DEPTH = "depth"


@dataclass(frozen=True)
class Bands(LabelKind):
    """The extra inputs, as H×W×n floats. They are cropped, mirrored and turned as a label is.

    An image's band spans 0..255, as its RGB does. Depth is in metres, with 0 in its holes.
    """

    names: tuple[str, ...]  # each is DEPTH, or a band's number, where red is 1
    depth: DepthMap = DepthMap()  # noqa: RUF009

    @property
    def invalid(self) -> np.ndarray:  # type: ignore[override]
        return np.zeros(len(self.names), np.float32)

    def read(self, source: Source, metres: np.ndarray | None = None) -> np.ndarray:
        """Join the wanted bands of an image and its depth."""
        pixels = source.read() if reads_bands(self) else None
        ranges = self.ranges(pixels, source) if pixels else {}
        return self.joined(pixels, ranges, self.checked_depth(source, metres))

    def ranges(self, sample: Pixels, source: Source) -> dict[str, tuple[float, ...]]:
        """Return the white level, and the two limits for spikes, of each of an image's bands."""
        values, ranges = np.atleast_3d(valid_values(*sample)), dict[str, tuple[float, ...]]()
        white = 255 if values.dtype == np.uint8 else white_level(values[..., :3])
        for name in self.names:
            if name == DEPTH:
                continue
            if (n_bands := np.atleast_3d(sample.values).shape[2]) < int(name):
                raise UserError(
                    f"INPUT_BANDS takes band {name}, but {source} has {n_bands}. Give images "
                    "with the same bands throughout."
                )
            ranges[name] = (white, *spike_limits(_band(values, name), 100))
        return ranges

    def checked_depth(self, source: Source, metres: np.ndarray | None) -> np.ndarray | None:
        """Return an image's depth if it is an input, or raise a UserError if it does not fit."""
        if DEPTH not in self.names:
            return None
        if metres is None:
            raise UserError(
                f"{source} has no depth, which INPUT_BANDS takes. Put a file that is named as "
                "the image in the folder `depth`, or give `Model.predict` its `depth`."
            )
        if metres.shape != (size := source.size):
            raise UserError(
                f"{source} is {size[0]}×{size[1]}, but its depth has the shape {metres.shape}. "
                "Align the depth to the image, and save both at one size."
            )
        return metres

    def joined(
        self,
        pixels: Pixels | None,
        ranges: Mapping[str, tuple[float, ...]],
        metres: np.ndarray | None,
    ) -> np.ndarray:
        """Return the inputs for one window, from its pixels and its depth where they are wanted."""
        planes = {} if metres is None else {DEPTH: self.depth.decode(metres)}
        for name, (white, low, high) in ranges.items():
            assert pixels
            band = _band(np.atleast_3d(pixels.values), name).astype(np.float32)
            planes[name] = band.clip(low, high) * np.float32(255 / white) * pixels.valid
        return np.stack([planes[name] for name in self.names]).transpose(1, 2, 0)

    def zoomed(self, decoded: np.ndarray, scale: float) -> np.ndarray:
        return decoded / np.array([scale if band == DEPTH else 1 for band in self.names], "f")


def reads_bands(bands: Bands | None) -> bool:
    """Return whether a network takes more of an image's own bands than its RGB."""
    return bands is not None and any(band != DEPTH for band in bands.names)


def network_input(sample: Mapping[str, Tensor]) -> Tensor:
    """Return the image of a sample or a batch, followed by its extra bands if it has any."""
    image = sample["image"]
    return torch.cat([image.float(), sample[BANDS]], -3) if BANDS in sample else image


def extra_band_numbers(source: Source) -> set[int]:
    """Return the numbers of a TIFF's bands after the third, except for an alpha band."""
    if not (isinstance(source, TiffPage) and source.has_plain_values()):
        return set()
    if source.header.n_bands <= 3:
        return set()
    values = valid_values(*source.sample())
    extra = range(3, values.shape[2])  # an empty image cannot tell, and so rules out none
    return {n + 1 for n in extra if not (values.size and is_alpha(values[..., n]))}


def depth_beside(image: FileSource) -> FileSource:
    """Return depth/NAME for the image FOLDER/NAME. NAME may hold folders, and any ending."""
    file = image.file.absolute()
    if depth := next(files_beside(file, DEPTH, sorted(LABEL_SUFFIXES)), None):
        return page_like(depth, image)
    raise UserError(
        f"This model takes depth as an input, and {image} has none. Save it as "
        f"{file.parent.parent / DEPTH / file.stem}.png, or as .tif or .npy."
    )


def files_beside(image: Path, name: str, suffixes: Sequence[str]) -> Iterator[Path]:
    """Yield the image's namesakes in a folder `name` beside one of its folders, nearest first."""
    image = image.absolute()
    for folder in image.parents[:-1]:
        for suffix in suffixes:
            file = folder.with_name(name) / image.relative_to(folder).with_suffix(suffix)
            if file != image and file.is_file():
                yield file


def page_like(file: Path, image: FileSource) -> FileSource:
    """Open a file. If the image is a page of a stack, this is the page with the same number."""
    return source_at(file) if image.page is None else tiff_page(file, image.page)


def _band(values: np.ndarray, name: str) -> np.ndarray:
    return np.nan_to_num(values[..., int(name) - 1], posinf=0, neginf=0).clip(min=0)
