"""The classes' colours, which follow from their names and so outlast a change of the list."""

from collections.abc import Sequence
from functools import cache
from hashlib import sha256
from itertools import product

import numpy as np

from unite.data.formats.class_names import BACKGROUND

Colour = tuple[int, int, int]

_GREY = (150, 150, 150)  # the background's
_RESERVED = (_GREY, (0, 0, 0), (255, 255, 255))  # black is for pixels that have no label
_TIER = 16  # classes take the first so many colours of the palette, and only then the next
_N_COLOURS = 32 * _TIER
_LEAST_LIGHTNESS = 30
_VIVID = 50  # the least chroma in the first tier, whose colours must show on a grey photo
_TO_XYZ = np.array([[0.4339, 0.3762, 0.1899], [0.2126, 0.7152, 0.0722], [0.0177, 0.1095, 0.8728]])


def class_colours(names: Sequence[str]) -> list[Colour]:
    """Return a colour for each name. If two names want the same one, the later takes another."""
    colours, free, n_tiers = list[Colour](), list[int](), 0
    for name in names:
        if name.casefold() == BACKGROUND and _GREY not in colours:
            colours.append(_GREY)
            continue
        if not free:
            free, n_tiers = list(range(n_tiers * _TIER, (n_tiers + 1) * _TIER)), n_tiers + 1
        key = name.casefold().encode(errors="replace")
        free.remove(chosen := min(free, key=lambda n: sha256(b"%d %b" % (n, key)).digest()))
        colours.append(_palette(min(n_tiers * _TIER, _N_COLOURS))[chosen % _N_COLOURS])
    return colours


@cache
def _palette(count: int) -> list[Colour]:
    """Return colours of which each is as far as it can be from all before it, as Glasbey's are."""
    candidates = np.array([*_RESERVED, *product(range(0, 256, 17), repeat=3)])
    lab = _cielab(candidates)
    # The eye tells strong colours apart far less well than CIELAB's distances say.
    chroma = np.hypot(lab[:, 1], lab[:, 2])[:, None]
    lab[:, 1:] *= np.log1p(0.035 * chroma) / (0.035 * chroma + 1e-9)
    distances = np.where(lab[:, 0] < _LEAST_LIGHTNESS, 0, np.inf)
    chosen = list(range(len(_RESERVED)))
    for place in range(len(_RESERVED) + count):
        if place == len(chosen):
            allowed = chroma[:, 0] >= (_VIVID if place < len(_RESERVED) + _TIER else 0)
            chosen.append(int((distances * allowed).round(6).argmax()))
        distances = np.minimum(distances, np.linalg.norm(lab - lab[chosen[place]], axis=1))
    return [(r, g, b) for r, g, b in candidates[chosen[len(_RESERVED) :]].tolist()]


def _cielab(levels: np.ndarray) -> np.ndarray:
    shares = levels / 255
    linear = np.where(shares > 0.04045, ((shares + 0.055) / 1.055) ** 2.4, shares / 12.92)
    relative = linear @ _TO_XYZ.T  # to the white point
    x, y, z = np.where(relative > 0.008856, np.cbrt(relative), 7.787 * relative + 4 / 29).T
    return np.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], 1)
