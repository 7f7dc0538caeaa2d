"""Read the size of a pixel from what a microscope, or ImageJ, has written into a TIFF file."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import tifffile

from unite.data.sources.source import file_version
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
    with reading(file, "a microscope's image", "Give its scale with --set PIXEL_SIZE"):
        by_page = _calibrations(file.absolute(), file_version(file))
    return by_page[max(first for first in by_page if first <= index)]


@lru_cache(maxsize=16)  # since each page of a stack asks
def _calibrations(file: Path, version: bytes) -> dict[int, Calibration | None]:
    """Return a file's calibrations, each under the first page that it holds for."""
    with tifffile.TiffFile(file) as stack:
        stated = (_checked(*statement) for statement in _statements(stack))
        by_page = {0: next(filter(None, stated), None)}
        in_ome = dict(_ome_calibrations(stack.ome_metadata)) if stack.ome_metadata else {}
        return by_page | in_ome if any(in_ome.values()) else by_page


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


def _statements(stack: Any) -> Iterator[tuple[str, tuple[Any, Any], tuple[Any, Any]]]:
    """Yield each origin with a pixel's height and width, as numbers with their units."""
    page = stack.pages.first
    tag = page.tags.valueof
    ratios = (tag(name, (0, 1)) for name in ("YResolution", "XResolution"))
    height, width = (units / pixels if pixels else None for pixels, units in ratios)
    if imagej := stack.imagej_metadata:
        unit = imagej.get("unit")
        yield "ImageJ calibration", (height, imagej.get("yunit", unit)), (width, unit)
    if match := stack.is_svs and re.search(r"\|\s*MPP\s*=\s*([\d.,]+)", page.description):
        side = match[1].replace(",", "."), "um"
        yield "Aperio metadata", side, side
    if scan := (stack.fei_metadata or {}).get("Scan"):
        yield "FEI metadata", (scan.get("PixelHeight"), "m"), (scan.get("PixelWidth"), "m")
    if unnamed := (stack.sem_metadata or {}).get("", ())[3:]:
        side = unnamed[0] * _ZEISS_WIDTH / page.imagewidth, "m"
        yield "Zeiss SEM metadata", side, side
    if lsm := stack.lsm_metadata:
        yield "LSM metadata", (lsm.get("VoxelSizeY"), "m"), (lsm.get("VoxelSizeX"), "m")
    if sis := page.is_sis and stack.sis_metadata:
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
