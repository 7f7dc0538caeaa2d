"""Check the marks of predictions on a map.

Polygons are written one by one, so the last feature holds the checksum of all, as an attribute.
With no feature, the file itself holds it.
"""

import mmap
from contextlib import suppress
from pathlib import Path

from unite.data import marks
from unite.data.marks.checksums import MARK, NO_CORNERS, Corners, stated_in
from unite.data.scenes.shapes import as_text, read_layers
from unite.utils.errors import UserError
from unite.utils.files import IMAGE_SUFFIXES, optional, reading


def is_untouched(path: Path) -> bool:
    """Return whether a file of shapes, or a mask, is as `predict` wrote it."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return bool(marks.fits_its_mark(path))
    with suppress(UserError), reading(path, "shapes"):  # reported when the shapes are read
        return _has_key(file_of_attributes(path)) and _fits_its_mark(path)
    return False


def file_of_attributes(path: Path) -> Path:
    return path.with_suffix(".dbf") if path.suffix.lower() == ".shp" else path


def _has_key(path: Path) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(MARK.encode()) >= 0


def _fits_its_mark(path: Path) -> bool:
    shapely, corners, stated = optional("shapely", path), Corners(), set[str]()
    layers = [layer for layer in read_layers(path.parent, path.name) if len(layer.geometries)]
    if not layers:
        return stated_in(path.read_bytes()) == NO_CORNERS
    for layer in layers:
        stated.update(layer.columns.get(MARK, ()))
        # A layer that the user has added, such as an area of interest, may have no classes.
        names = layer.columns.get("class", [""] * len(layer.geometries))
        for name, geometry in zip(names, layer.geometries, strict=True):
            for part in shapely.get_parts(geometry):
                for ring in shapely.get_rings(part).tolist() or [part]:
                    corners.add(as_text(name), shapely.get_coordinates(ring)[:-1])
    return corners.checksum in stated
