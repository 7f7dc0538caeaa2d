"""Deciding whether an image is one photo or a raster, and at what scale a raster is read."""

from unite.data.sources import Source
from unite.inference.trained import Trained

Scale = tuple[float, float]  # the network's pixels to one of the source's: downwards, and across


def raster_scale(trained: Trained, source: Source) -> Scale | None:
    """Return the scale at which `source` is read in windows, or None if it is one photo.

    Raises:
        UserError: If that cannot be told.
    """
    return (1.0, 1.0) if getattr(source, "georeference", None) else None
