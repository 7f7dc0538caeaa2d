"""Pictures of objects, in which neighbours differ in colour and each has an outline."""

from colorsys import hsv_to_rgb

import numpy as np
from PIL import Image

_GOLDEN = (5**0.5 - 1) / 2  # a step between hues that keeps those of near ids far apart
_PALETTE = np.array(
    [hsv_to_rgb(n * _GOLDEN % 1, 0.9 - 0.2 * (n % 3), 255) for n in range(233)], np.uint8
)
_BACKGROUND = 60  # a level of grey, since black stands for void
_TINT, _VOID_SHADE = 70, 150  # opacities, of 255
# An outline is one pixel wider for each so many pixels of the objects' radius and the image's side.
_RADIUS_A_PIXEL, _SIDE_A_PIXEL = 12, 150


def object_picture(ids: np.ndarray) -> np.ndarray:
    """Draw H×W ids as H×W×3 bytes, with a grey background and black where they are void."""
    colours = _colours(ids)
    colours[outlines(ids)] //= 2
    colours[ids == 0] = _BACKGROUND
    return colours


def outlined(photo: Image.Image, ids: np.ndarray, colours: np.ndarray | None = None) -> Image.Image:
    """Draw each object's outline and a light tint over a photo of their size. Void is dark.

    `colours` are N×3 bytes for the objects from 1. By default, they follow from the ids.
    """
    opacity = np.array([_VOID_SHADE, 0, _TINT], np.uint8)[ids.clip(-1, 1) + 1]
    opacity[outlines(ids)] = 255
    layer = _colours(ids) if colours is None else np.insert(colours, 0, 0, 0)[ids.clip(min=0)]
    return Image.composite(Image.fromarray(layer), photo, Image.fromarray(opacity))


def _colours(ids: np.ndarray) -> np.ndarray:
    colours = _PALETTE.take(ids % len(_PALETTE), axis=0)
    colours[ids < 0] = 0
    return colours


def outlines(ids: np.ndarray) -> np.ndarray:
    """Return H×W booleans along the inside of each object's edge. Large objects get wider lines."""
    thin = _edges(ids, 1)
    radius = 2 * int(np.count_nonzero(ids > 0)) // max(int(np.count_nonzero(thin)), 1)
    width = 1 + min(radius // _RADIUS_A_PIXEL, min(ids.shape) // _SIDE_A_PIXEL)
    return thin | _edges(ids, width) if width > 1 else thin


def _edges(ids: np.ndarray, width: int) -> np.ndarray:
    is_edge = np.zeros(ids.shape, bool)
    for edges, values in ((is_edge, ids), (is_edge.T, ids.T)):
        differs = values[width:] != values[:-width]
        edges[width:] |= differs
        edges[:-width] |= differs
    return is_edge & (ids > 0)
