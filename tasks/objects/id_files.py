"""Saving predicted ids as a PNG, and reading them again."""

from pathlib import Path

import numpy as np
from PIL import Image

from unite.data.labels.kind import stored_values
from unite.data.sources import source_at
from unite.utils.logs import log

_MOST_GREY = 2**16 - 1


def write_ids(ids: np.ndarray, path: Path) -> None:
    """Save H×W ids in 16 bits, with 0 for no data. If that is too few, they are saved as RGB."""
    if (count := ids.max()) <= _MOST_GREY:
        return Image.fromarray(np.where(ids > 0, ids.astype(np.uint16), np.uint16(0))).save(path)
    log.warning(
        "An image has %d objects, which 16 bits cannot number. Its PNG is in colour, and an id is "
        "R + 256 G + 65536 B.",
        count,
    )
    levels = ids.clip(min=0).astype("<u4", "C")[..., None].view(np.uint8)
    Image.fromarray(levels[..., :3]).save(path)


def read_ids(path: Path) -> np.ndarray:
    """Read a picture of numbers or colours. The objects keep their order, but any gaps close."""
    values = stored_values(source_at(path), palette_mode="P")
    if values.ndim == 3:
        colours = values[..., : 3 if values.shape[2] > 2 else 1]  # without the alpha channel
        values = colours @ 256 ** np.arange(colours.shape[2])
    inside, ids = values > 0, np.zeros(values.shape, np.int32)
    ids[inside] = np.unique(values[inside], return_inverse=True)[1] + 1
    return ids
