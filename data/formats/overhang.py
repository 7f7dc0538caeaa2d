"""Notice shapes that were drawn on a larger image than the one that is there now.

Those pass only the right and the lower edge. Shapes that were never cut at the image's border, as
those of tiles or of hidden parts, pass the left and the upper edge too, and are accepted.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unite.data.formats.base import Format
from unite.data.sources import Size
from unite.utils.errors import UserError

N_TRIED = 100  # images of a split that are judged together

_SLIP = 2  # pixels beyond the edge, which never count
_NEAR, _FAR = 0.04, 0.25  # of the image's side: too far for many images, and too far for one
_MANY = 0.1  # of the images


class Extent(NamedTuple):
    """An extent is the box around all the shapes of one image."""

    image: str
    label: Path
    size: Size
    first: np.ndarray  # the least x and y
    last: np.ndarray  # the greatest

    @property
    def before(self) -> float:
        """Return how far the shapes pass the left or the upper edge, as a share of the side."""
        return float(((-self.first - _SLIP) / self.size[::-1]).max())

    @property
    def beyond(self) -> float:
        """Return how far the shapes pass the right or the lower edge, as a share of the side."""
        return float(((self.last - _SLIP) / self.size[::-1]).max() - 1)

    def message(self) -> str:
        return (
            f"{self.label} has shapes far outside {self.image}: they reach x={self.last[0]:.0f} "
            f"and y={self.last[1]:.0f}, but it is {self.size[1]} wide and {self.size[0]} high. If "
            "the images were resized after labelling, use the originals, or resize the shapes too. "
            "If the tool ignored their EXIF rotation, set LABELS.ORIENTATION to stored. Otherwise "
            "cut the shapes at the image's edge."
        )


def extent_of(reader: Format, image: str, label: Path, size: Size) -> Extent | None:
    """Return the extent of an image's shapes, or None if it has none."""
    with suppress(UserError, ValueError, TypeError, LookupError):  # reported when they are drawn
        outlines = reader.outlines(image, label, size)
        points = np.concatenate([np.array(outline, float).reshape(-1, 2) for outline in outlines])
        return Extent(image, label, size, points.min(0), points.max(0))
    return None


def are_uncut(extents: Sequence[Extent]) -> bool:
    """Return whether a split's shapes pass the left and the upper edge too, and not just rarely."""
    n_before = sum(extent.before > _NEAR for extent in extents)
    return 4 * n_before > sum(extent.beyond > _NEAR for extent in extents)


def problems_of_split(extents: Sequence[Extent]) -> list[str]:
    """Return a problem if many of a split's images are too small for their shapes."""
    beyond = [extent for extent in extents if extent.beyond > _NEAR]
    if len(beyond) < max(_MANY * len(extents), 2) or are_uncut(extents):
        return []
    worst = max(beyond, key=lambda extent: extent.beyond)
    return [f"{worst.message()} Images like it: {len(beyond)} of the {len(extents)} tried."]


def refuse_far(extent: Extent | None) -> None:
    """Raise a UserError if one image is far too small for its shapes."""
    if extent and extent.beyond > _FAR and extent.before <= _NEAR:
        raise UserError(extent.message())
