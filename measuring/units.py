"""Finding how large an image's pixels truly are, and in which unit it is measured.

PIXEL_SIZE goes first, then a map's CRS, and then a microscope's metadata. With none, it is pixels.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import ndimage

from unite.data.sources import Size, Source
from unite.data.sources.georeference import Georeference
from unite.data.sources.tiff import TiffPage
from unite.utils import lengths
from unite.utils.errors import UserError
from unite.utils.lengths import METRES, PixelSize
from unite.utils.logs import log

_KNOTS = (129, 33)  # rows and columns at which the pixels of a large map are measured
_CONSTANT = 1e-4  # the share by which a map's pixels may vary and count as equal
_NEARLY_TRUE = 0.002  # a projection that is off by less, as UTM is, keeps its round numbers
_MOST_OFF = 0.03  # the share by which a pixel's area between the knots may be wrong
_SAME = 0.01  # the share by which PIXEL_SIZE may differ from a file's size and agree with it


@dataclass(frozen=True, eq=False)
class Scale:
    """A scale gives the true size of each pixel of an upright image.

    Places are rows and columns from the image's top left corner, so a pixel's centre ends in .5.

    Args:
        unit: The unit of lengths. Areas are in its square.
        knots: 3×R×C: a pixel's height, its width and the cosine between its sides, for pixels that
            are evenly spaced from the first to the last.
        size: The image's height and width.
        georeference: The image's place on a map.
    """

    unit: str = lengths.PIXELS
    knots: np.ndarray = field(default_factory=lambda: np.array([1.0, 1.0, 0.0]).reshape(3, 1, 1))
    size: Size = (1, 1)
    georeference: Georeference | None = None

    @classmethod
    def of(cls, pixel: PixelSize) -> "Scale":
        """Return the scale of an image whose pixels are all rectangles of one size."""
        return cls(pixel.unit, np.reshape([pixel.height, pixel.width, 0.0], (3, 1, 1)))

    @property
    def is_uniform(self) -> bool:
        return self.knots[0].size == 1

    @property
    def varies_across(self) -> bool:
        """Return whether the pixels of one row differ, as on a continent in a polar projection."""
        return self.knots.shape[2] > 1

    def at(self, row: float, column: float) -> np.ndarray:
        """Return the 2×2 matrix that turns a step in rows and columns there into a true one."""
        height, width, cosine = (float(self._between(k, row, column)) for k in self.knots)
        return np.array([[height, width * cosine], [0, width * math.sqrt(1 - cosine**2)]])

    def spacing(self, row: float, column: float) -> tuple[float, float]:
        """Return the height and the width of the pixel there."""
        height, width = (float(self._between(k, row, column)) for k in self.knots[:2])
        return height, width

    def areas(self, rows: Any, columns: Any) -> np.ndarray:
        """Return the areas of the pixels at these places, which are broadcast together."""
        heights, widths, cosines = self.knots
        areas = self._between(heights * widths * np.sqrt(1 - cosines**2), rows, columns)
        return np.broadcast_to(areas, np.broadcast_shapes(np.shape(rows), np.shape(columns)))

    def place(self, rows: Sequence[dict[str, Any]]) -> None:
        """Move the `x` and `y` of objects' rows from pixels onto the image's map, if it has one."""
        if not (self.georeference and rows):
            return
        centres = np.array([(row["y"], row["x"]) for row in rows]).T
        columns = dict(zip("xy", self.georeference.place(*centres), strict=True))
        if self.georeference.crs:
            longitudes, latitudes = self.georeference.degrees(*centres)
            columns |= {"longitude": longitudes, "latitude": latitudes}
        for key, values in columns.items():
            for row, value in zip(rows, np.asarray(values).tolist(), strict=True):
                row[key] = None if math.isnan(value) else value

    def _between(self, knots: np.ndarray, rows: Any, columns: Any) -> np.ndarray:
        """Interpolate R×C values linearly."""
        if knots.size == 1:
            return knots[0, 0]
        if knots.shape[1] == 1:
            return np.interp(rows, np.linspace(0.5, self.size[0] - 0.5, len(knots)), knots[:, 0])
        places = np.stack(np.broadcast_arrays(rows, columns))
        spacing = np.subtract(self.size, 1).clip(1) / np.subtract(knots.shape, 1)
        indices = (places.reshape(2, -1).T - 0.5) / spacing
        values = ndimage.map_coordinates(knots, indices.T, order=1, mode="nearest")
        return values.reshape(places.shape[1:])


PIXELS = Scale()


class Units:
    """This finds the scale of each image of one command, and says once where each sort is from.

    Args:
        pixel_size: The PIXEL_SIZE that the command was given, or "".
        trained_with: The PIXEL_SIZE that the model has stored. It is mentioned, and never used.
    """

    def __init__(self, pixel_size: str = "", trained_with: str = "") -> None:
        self._given = lengths.parse_pixel_size(pixel_size) if pixel_size else None
        self._trained_with = trained_with
        self._told: set[str] = set()

    def scale_of(self, source: Source, with_advice: bool = False) -> Scale:
        """Return an image's scale. The advice is how an image with no scale can get one."""
        try:
            stated, origin = _stated_scale(source)
        except UserError:
            if not self._given:
                raise
            stated, origin = None, ""
        if self._given:
            scale = self._given_scale(self._given, source, stated, origin)
        elif stated:
            scale, how = stated, f"by its {origin}: a pixel is {_middle(stated)}"
            self._tell(logging.INFO, origin, f"{source} is measured in {scale.unit}, {how}.")
        else:
            scale = PIXELS
            if origin or with_advice:
                self._tell_of_pixels(source, origin)
        return replace(scale, georeference=source.georeference)

    def _given_scale(
        self, given: PixelSize, source: Source, stated: Scale | None, origin: str
    ) -> Scale:
        if given.height != given.width and source.header.orientation > 4:
            given = given.turned()
            how = f"is turned upright as its EXIF data says, so its pixels are {given}"
            self._tell(logging.INFO, "turned", f"{source} {how}.")
        if stated and given.unit != lengths.PIXELS:
            in_file = _middle(stated).converted(given.unit)
            if not np.allclose(in_file[:2], given[:2], rtol=_SAME, atol=0):
                self._tell(
                    logging.WARNING,
                    f"overruled {origin}",
                    f"{source} has pixels of {in_file} by its {origin}, but is measured with "
                    f"PIXEL_SIZE={given}. Leave that out to use each file's own size.",
                )
        return Scale.of(given)

    def _tell_of_pixels(self, source: Source, reason: str) -> None:
        text = f"{source} is measured in pixels, since {reason or 'it states no scale'}. "
        if self._trained_with:
            text += (
                "A scale from training is never used for other images. If this one has it too, add "
                f"--set PIXEL_SIZE={self._trained_with}."
            )
        else:
            text += "For true sizes, give a pixel's size, as in --set PIXEL_SIZE=0.5mm."
        level = logging.WARNING if reason or self._trained_with else logging.INFO
        self._tell(level, reason, text)

    def _tell(self, level: int, sort: str, text: str) -> None:
        """Log a decision for the first image of its sort, since a folder may hold thousands."""
        if sort not in self._told:
            self._told.add(sort)
            log.log(level, "%s Other images of its sort are not named.", text)


def _stated_scale(source: Source) -> tuple[Scale | None, str]:
    """Return the scale that a file states with its origin, or else None with any special reason."""
    if (place := source.georeference) and (scale := _ground_scale(place, source.size)):
        if not _follows(scale, place):
            raise UserError(
                f"The pixels of {source} change their size on the ground too quickly to be "
                "measured, as at the Earth's rim in a satellite's view. Reproject it with "
                "gdalwarp, or measure it in pixels with --set PIXEL_SIZE=1px."
            )
        return scale, "CRS"
    if not (isinstance(source, TiffPage) and (calibration := source.calibration())):
        lacking = "not all of it lies on the Earth" if place and place.crs else "it has no CRS"
        return None, lacking if place else ""
    pixel, origin = calibration
    if calibration.is_a_default:
        return None, f"the {pixel} in its {origin} is what programs write when they know no scale"
    # Files with different magnifications share one unit, so that their sizes can be added.
    if origin not in ("ImageJ calibration", "OME metadata") or METRES[pixel.unit] < 1e-3:
        pixel = pixel.converted("um")
    return Scale.of(pixel.turned() if source.header.orientation > 4 else pixel), origin


def _ground_scale(place: Georeference, size: Size) -> Scale | None:
    """Return a map's scale in true metres, or None if it has none."""
    knots = _knots(place, size, (3, 3))
    if (steps := place.stated_steps()) is not None:
        stated = _sides(steps[:, None]).reshape(3, 1, 1)
        is_local = np.isnan(place.degrees(size[0] / 2, size[1] / 2)).any()  # as a site's grid is
        if is_local or _agree(knots, stated, _NEARLY_TRUE):
            return Scale("m", stated, size)
    if _agree(knots, middle := knots[:, 1:2, 1:2], _CONSTANT):
        return Scale("m", middle, size)
    knots = _knots(place, size, _KNOTS)
    if (is_unknown := np.isnan(knots).any(0)).all():
        return None
    # A map's corners may lie beyond a pole, or in space.
    rows, columns = ndimage.distance_transform_edt(is_unknown, None, False, True)
    knots = knots[:, rows, columns]
    middle = knots[:, :, _KNOTS[1] // 2, None]
    return Scale("m", middle if _agree(knots, middle, _CONSTANT) else knots, size)


def _follows(scale: Scale, place: Georeference) -> bool:
    """Return whether a map's scale gives the true areas of the pixels halfway between its knots."""
    if _agree(scale.knots, scale.knots[:, :1, :1], _MOST_OFF):
        return True
    halfway = _evenly_spaced(scale.size, (2 * _KNOTS[0] - 1, 2 * _KNOTS[1] - 1))
    heights, widths, cosines = _knots(place, scale.size, halfway[0].shape)
    true = heights * widths * np.sqrt(1 - cosines**2)
    limits = _MOST_OFF * true.clip(min=np.nanmedian(true))  # at a pole, pixels shrink to nothing
    return not (np.abs(scale.areas(*halfway) - true) > limits).any()


def _evenly_spaced(size: Size, counts: Size) -> Sequence[np.ndarray]:
    """Return the rows and the columns of a grid of places, from the first pixel to the last."""
    axes = (np.linspace(0.5, side - 0.5, count) for side, count in zip(size, counts, strict=True))
    return np.meshgrid(*axes, indexing="ij")


def _knots(place: Georeference, size: Size, counts: Size) -> np.ndarray:
    """Measure evenly spaced pixels, for `Scale.knots`."""
    rows, columns = _evenly_spaced(size, counts)
    return _sides(place.ground_steps(rows.ravel(), columns.ravel())).reshape(3, *counts)


def _sides(steps: np.ndarray) -> np.ndarray:
    """Return the heights, widths and cosines of N pixels, given their 2×N×3 sides."""
    heights, widths = np.linalg.norm(steps, axis=2)
    with np.errstate(invalid="ignore"):
        cosines = (steps[0] * steps[1]).sum(1) / (heights * widths)
    return np.stack([heights, widths, cosines.clip(-1, 1)])


def _agree(knots: np.ndarray, others: np.ndarray, share: float) -> bool:
    sides_agree = np.allclose(knots[:2], others[:2], rtol=share, atol=0)
    return sides_agree and np.allclose(knots[2], others[2], rtol=0, atol=share)


def _middle(scale: Scale) -> PixelSize:
    """Return the size of the pixel in an image's middle."""
    return PixelSize(*scale.spacing(scale.size[0] / 2, scale.size[1] / 2), scale.unit)
