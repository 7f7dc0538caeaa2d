"""Measure how large a data set's images are, in pixels and on the ground."""

import math
from contextlib import suppress
from statistics import median_low
from typing import NamedTuple

from unite.data.frames import Frames, spread
from unite.data.sources import Source
from unite.utils.errors import UserError

_N_MEASURED = 200


class ImageSizes(NamedTuple):
    """These are the sizes of the images that a model was trained on, before any resizing."""

    typical_side: int  # the median of their shorter sides
    largest_side: int  # the largest of those
    pixel_size: float | None  # on the ground in metres, of an image of the typical side

    def scale(self, short_side: int) -> float:
        """Return the factor by which INPUT_SHORT_SIDE resizes a typical image."""
        return short_side / self.typical_side if short_side else 1.0


def measure_sizes(frames: Frames, short_side: int) -> ImageSizes | None:
    """Read the headers of evenly spaced frames. Return None if none of them can be read."""
    sides, placed = [], []
    for index in spread(frames, _N_MEASURED):
        with suppress(UserError):  # which is reported when the frame is read
            sides.append(side := min((source := frames.source(index)).size))
            if metres := ground_size(source):
                placed.append((side, math.sqrt(math.prod(metres))))
    if not sides:
        return None
    typical, pixel_size = median_low(sides), None
    if 2 * len(placed) > len(sides):
        # Resizing to one shorter side makes the pixels of a larger image coarser.
        pixel_size = median_low(m * (side / typical if short_side else 1) for side, m in placed)
    return ImageSizes(typical, max(sides), pixel_size)


def ground_size(source: Source) -> tuple[float, float] | None:
    """Return the height and width of an image's pixels on the ground in metres, if it has them."""
    return source.georeference.pixel_metres(source.size) if source.georeference else None
