"""Read lengths that are written with their unit, such as `0.5mm`."""

import math
import re
import unicodedata
from typing import NamedTuple

PIXELS = "px"
METRES = {"pm": 1e-12, "nm": 1e-9, "um": 1e-6, "mm": 1e-3, "cm": 1e-2, "dm": 0.1, "m": 1.0}
METRES |= {"km": 1e3, "in": 0.0254, "ft": 0.3048, "yd": 0.9144, "angstrom": 1e-10}

_SPELLINGS = {
    "um": r"\u03bcm|\\u00b5m|microns?",  # ImageJ writes the second
    "in": r'inch(es)?|"',
    "ft": "foot|feet",
    "yd": "yards?",
    "angstrom": r"å|\\u00c5|[aå]ngstr[oö]ms?",
    PIXELS: "pixels?",
}
_PREFIXES = {"pm": "pico", "nm": "nano", "um": "micro", "mm": "milli", "cm": "centi", "dm": "deci"}
_PREFIXES |= {"m": "", "km": "kilo"}
_NUMBER = r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)"
_SIZE = re.compile(rf"{_NUMBER}(?:(\D*)[x×]{_NUMBER})?(\D+?)(?:/px|/pixel)?")


class PixelSize(NamedTuple):
    """This is a pixel's size in `unit`, which is a key of `METRES`, or else `PIXELS`."""

    height: float
    width: float
    unit: str

    def __str__(self) -> str:
        oblong = "" if math.isclose(self.height, self.width, rel_tol=1e-4) else f"x{self.height:g}"
        return f"{self.width:g}{oblong}{self.unit}"

    def converted(self, unit: str) -> "PixelSize":
        """Return the same size in another unit."""
        factor = METRES[self.unit] / METRES[unit]
        return PixelSize(self.height * factor, self.width * factor, unit)

    def turned(self) -> "PixelSize":
        """Return the size after a quarter turn of the image."""
        return PixelSize(self.width, self.height, self.unit)


def unit_named(name: str) -> str | None:
    """Return the short name of a unit of length, however it is spelled, or None for other text."""
    name = unicodedata.normalize("NFKC", name).strip().lower()
    spellings = [(unit, f"{prefix}met(er|re)s?") for unit, prefix in _PREFIXES.items()]
    spellings += _SPELLINGS.items()
    return next((unit for unit, other in spellings if re.fullmatch(f"{unit}|{other}", name)), None)


def parse_pixel_size(text: str) -> PixelSize:
    """Parse a size such as `0.5mm`, a width and a height as in `0.5x0.25mm`, or `600dpi`.

    Raises:
        ValueError: If the text is none of those.
    """
    if match := _SIZE.fullmatch("".join(text.lower().split())):
        width, height = float(match[1]), float(match[3] or match[1])
        has_one_unit = match[2] in (None, "", match[4])
        if has_one_unit and all(1e-15 < side < 1e15 for side in (width, height)):
            if match[4] in ("dpi", "ppi"):
                return PixelSize(25.4 / height, 25.4 / width, "mm")
            if (unit := unit_named(match[4])) and (unit != PIXELS or width == height == 1):
                return PixelSize(height, width, unit)
    raise ValueError(f"{text!r} is no size of a pixel")
