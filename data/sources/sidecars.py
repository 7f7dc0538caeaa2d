"""Find the files beside an image from which GDAL takes its place or its invalid pixels."""

import os
from pathlib import Path

_NOTES = ".aux.xml"
_DESCRIPTIONS = (b"<GeoTransform", b"<NoDataValue", b"<ColorInterp")  # in the notes


def sidecar_names(image: str) -> list[str]:
    """Return the names that an image's notes, its mask and its world file may have."""
    stem, suffix = os.path.splitext(image)
    endings = (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld")  # as in .tfw and .tifw
    worlds = (stem + case(ending) for ending in endings for case in (str.lower, str.upper))
    return [image + _NOTES, f"{image}.msk", *worlds]


def is_sidecar(name: str) -> bool:
    """Return whether a name ends as one of the `sidecar_names` may."""
    return name.lower().endswith((_NOTES, ".msk", "w", ".wld"))


def sidecar_of(image: Path) -> str:
    """Return the name of one file that describes an image, or "" if there is none."""
    for path in filter(os.path.isfile, sidecar_names(str(image))):
        # QGIS also leaves notes beside any image that it has shown, with only statistics in them.
        if not path.endswith(_NOTES) or any(map(Path(path).read_bytes().count, _DESCRIPTIONS)):
            return os.path.basename(path)
    return ""
