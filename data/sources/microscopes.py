"""Read the size of a pixel from what a microscope, or ImageJ, has written into a TIFF file."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import tifffile

from unite.utils.files import reading
from unite.utils.lengths import METRES, PixelSize, unit_named

# Cameras, screens and scanners write these. ImageJ and Bio-Formats copy them as a calibration.
_USUAL_DPI = (72, 96, 100, 120, 144, 150, 180, 200, 240, 300, 350, 400, 600, 1200)
_FINEST_DPI = 5000  # a plain resolution above this is a microscope's
_ZEISS_WIDTH = 1024  # of the image whose pixel size a Zeiss SEM states


class Calibration(NamedTuple):
    """This is the size that a file states for its pixels, as they are stored."""

    size: PixelSize
    origin: str  # completes "by its ..."

    @property
    def is_a_default(self) -> bool:
        """Return whether programs write this size for an image that nobody has calibrated."""
        inches = self.size.converted("in")
        return self.size[:2] == (1, 1) or all(
            any(math.isclose(side * dpi, 1, rel_tol=5e-4) for dpi in _USUAL_DPI)
            for side in inches[:2]
        )


def calibration_of(file: Path, index: int) -> Calibration | None:
    """Return the calibration of the page `index` of a TIFF file, if it has one."""
    remedy = "Give its scale with --set PIXEL_SIZE"
    with reading(file, "a microscope's image", remedy), tifffile.TiffFile(file) as stack:
        in_ome = _ome_by_page(stack.ome_metadata) if stack.ome_metadata else {}
        if calibration := in_ome.get(max((n for n in in_ome if n <= index), default=0)):
            return calibration
        page, first = stack.pages[index].aspage(), stack.pages.first
        pages = [page, first] if page.shape == first.shape else [page]
        stated = (statement for one in pages for statement in _statements(stack, one))
        return next(filter(None, starmap(_checked, stated)), None)


@lru_cache(maxsize=4)  # since each page of a stack asks
def _ome_by_page(xml: str) -> dict[int, Calibration | None]:
    return dict(_ome_calibrations(xml))


def _ome_calibrations(xml: str) -> Iterator[tuple[int, Calibration | None]]:
    """Yield the first page and the calibration of each image that an OME-TIFF file holds."""
    root = ElementTree.fromstring(xml)
    for pixels in root.iterfind("{*}Image/{*}Pixels"):
        sides = [
            (pixels.get(f"PhysicalSize{axis}"), pixels.get(f"PhysicalSize{axis}Unit", "um"))
            for axis in "YX"
        ]
        for planes in pixels.findall("{*}TiffData"):
            # A set of files repeats the description of all its images in each file.
            if planes.findtext("{*}UUID") in (None, root.get("UUID")):
                yield int(planes.get("IFD", 0)), _checked("OME metadata", sides[0], sides[1])


def _statements(stack: Any, page: Any) -> Iterator[tuple[str, tuple[Any, Any], tuple[Any, Any]]]:
    """Yield each origin with a pixel's height and width, as numbers with their units."""
    tag = page.tags.valueof
    # A resolution should be a fraction, but some programs write one number.
    ratios = (np.append(tag(name, 0), 1)[:2] for name in ("YResolution", "XResolution"))
    height, width = (units / pixels if pixels else None for pixels, units in ratios)
    if imagej := stack.imagej_metadata:
        unit = imagej.get("unit")
        yield "ImageJ calibration", (height, imagej.get("yunit", unit)), (width, unit)
    if match := page.is_svs and re.search(r"\|\s*MPP\s*=\s*([\d.,]+)", page.description):
        side = match[1].replace(",", "."), "um"
        yield "Aperio metadata", side, side
    if scan := (tag("FEI_HELIOS") or tag("FEI_SFEG") or {}).get("Scan"):
        yield "FEI metadata", (scan.get("PixelHeight"), "m"), (scan.get("PixelWidth"), "m")
    if unnamed := tag("CZ_SEM", {}).get("", ())[3:]:
        side = unnamed[0] * _ZEISS_WIDTH / page.imagewidth, "m"
        yield "Zeiss SEM metadata", side, side
    if lsm := stack.lsm_metadata:
        yield "LSM metadata", (lsm.get("VoxelSizeY"), "m"), (lsm.get("VoxelSizeX"), "m")
    if isinstance(sis := tag("OlympusSIS"), dict):
        yield "Olympus metadata", (sis.get("pixelsizey"), "m"), (sis.get("pixelsizex"), "m")
    # Gatan's private tags. A diffraction pattern has 1/nm there, which is no length.
    yield "DigitalMicrograph metadata", (tag(65010), tag(65004)), (tag(65009), tag(65003))
    unit = {2: "in", 3: "cm"}.get(tag("ResolutionUnit"))
    if unit and width and width * METRES[unit] < METRES["in"] / _FINEST_DPI:
        yield "resolution", (height, unit), (width, unit)


def _checked(origin: str, height: tuple[Any, Any], width: tuple[Any, Any]) -> Calibration | None:
    """Return a calibration in the width's unit, or None unless both sides are lengths."""
    height_unit, unit = (unit_named(str(side[1])) or "" for side in (height, width))
    try:
        size = PixelSize(
            float(height[0]) * METRES[height_unit] / METRES[unit], float(width[0]), unit
        )
    except (KeyError, TypeError, ValueError):
        return None
    return Calibration(size, origin) if all(0 < side < math.inf for side in size[:2]) else None
