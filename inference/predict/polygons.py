"""Segmentations as polygons, in the files that annotation tools open."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from contourpy import contour_generator
from scipy import ndimage

from unite.data.formats.base import BACKGROUND
from unite.utils.atomic import write_text

# A polygon may deviate from its region's outline by _TOLERANCE × area / outline length, clipped to
# between _FINEST and _COARSEST pixels.
_TOLERANCE, _FINEST, _COARSEST = 0.04, 0.4, 1.5
_LEAST_AREA = 6  # pixels


class Polygon(NamedTuple):
    area: float
    number: int  # the class id
    points: np.ndarray  # N×2: x and y, with the first pixel's corner at 0


def polygons(mask: np.ndarray, names: Sequence[str], level: float) -> list[Polygon]:
    """Return each region's outer outline, largest first.

    Drawn in that order, a hole is covered by the region that fills it. So the background has
    polygons only where it is a hole. At a `level` of 0.5 an outline runs between the pixels, and
    near 1 through the centres of the region's border pixels.
    """
    outlines = []
    for number in np.unique(mask).tolist():
        regions, _ = ndimage.label(mask == number)
        for region, (rows, columns) in enumerate(ndimage.find_objects(regions), start=1):
            outermost = 0 in (rows.start, columns.start) or rows.stop == mask.shape[0]
            outermost = outermost or columns.stop == mask.shape[1]
            inside = regions[rows, columns] == region
            if inside.sum() < _LEAST_AREA or (outermost and names[number].lower() == BACKGROUND):
                continue
            filled = np.pad(ndimage.binary_fill_holes(inside, np.ones((3, 3))), 1).astype(float)
            lines: Any = contour_generator(z=filled, corner_mask=False).lines(level)
            ring = max(lines, key=len) + np.array([columns.start, rows.start]) - 0.5
            tolerance = np.clip(_TOLERANCE * inside.sum() / len(ring), _FINEST, _COARSEST)
            points = _simplified(ring, tolerance)
            outlines.append(Polygon(float(filled.sum()), number, points.round(1)))
    return sorted(outlines, key=lambda polygon: -polygon.area)


def _simplified(ring: np.ndarray, tolerance: float) -> np.ndarray:
    """Simplify a ring, whose last point is its first, by the Douglas-Peucker algorithm."""
    quarters = np.linspace(0, len(ring) - 1, 5).astype(int).tolist()
    kept = set(quarters[:-1])
    spans = list(zip(quarters, quarters[1:], strict=False))  # noqa: RUF007
    while spans:
        start, end = spans.pop()
        offsets, (x, y) = ring[start:end] - ring[start], ring[end] - ring[start]
        distances = np.abs(offsets @ [y, -x]) / max(np.hypot(x, y), 1e-9)
        if distances.max(initial=0) > tolerance:
            kept.add(middle := start + int(distances.argmax()))
            spans += [(start, middle), (middle, end)]
    return ring[sorted(kept)]


class LabelMeFolder:
    """Writes polygons in LabelMe's format: STEM.json beside each image."""

    images = ""  # the subfolder that holds the images

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self.folder, self.names = folder, names

    def files(self, name: str) -> list[Path]:
        """Return the files written for one image. `name` has no suffix."""
        return [self.folder / f"{name}.json"]

    def listings(self) -> list[Path]:
        """Return the files that are written once for the whole folder."""
        return [self.folder / "class_names.txt", self.folder / "labels.txt"]

    def add(self, name: str, image: Path, mask: np.ndarray) -> None:
        shapes: list[dict[str, Any]] = [
            {"label": self._label(number), "points": points.tolist(), "shape_type": "polygon"}
            | {"group_id": None, "flags": {}}
            # LabelMe counts the outline as part of the region, so the level is near 1.
            for _, number, points in polygons(mask, self.names, 0.9)
        ]
        content: dict[str, Any] = {
            "version": "5.4.1",
            "flags": {},
            "shapes": shapes,
            "imagePath": image.name,
        }
        content |= {"imageData": None, "imageHeight": mask.shape[0], "imageWidth": mask.shape[1]}
        write_text(self.files(name)[0], json.dumps(content))

    def close(self) -> None:
        labels = ["__ignore__", *map(self._label, range(len(self.names)))]
        write_text(self.folder / "labels.txt", "\n".join(labels) + "\n")
        write_text(self.folder / "class_names.txt", "\n".join(self.names) + "\n")

    def _label(self, number: int) -> str:
        return "_background_" if self.names[number] == BACKGROUND else self.names[number]


class CocoFolder(LabelMeFolder):
    """Writes polygons in COCO's format, with the folder layout that CVAT uses."""

    images = "images/default"

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        super().__init__(folder, names)
        self._images: list[dict[str, Any]] = []
        self._annotations: list[str] = []  # JSON text, which takes far less memory than dicts

    def files(self, name: str) -> list[Path]:
        return []

    def listings(self) -> list[Path]:
        return [self.folder / "class_names.txt", self.folder / "annotations/instances_default.json"]

    def add(self, name: str, image: Path, mask: np.ndarray) -> None:
        entry = {"file_name": image.relative_to(self.folder / self.images).as_posix()}
        number, (height, width) = len(self._images) + 1, mask.shape
        self._images.append({"id": number, **entry, "height": height, "width": width})
        self._annotations += map(json.dumps, self._annotated(number, mask))

    def _annotated(self, image: int, mask: np.ndarray) -> Iterator[dict[str, Any]]:
        outlines = polygons(mask, self.names, 0.5)
        for number, (area, category, points) in enumerate(outlines, len(self._annotations) + 1):
            box = [*points.min(0).tolist(), *np.ptp(points, axis=0).round(1).tolist()]
            entry = {"id": number, "image_id": image, "category_id": category + 1, "iscrowd": 0}
            yield entry | {"segmentation": [points.ravel().tolist()], "area": area, "bbox": box}

    def close(self) -> None:
        categories = [
            {"id": i, "name": n, "supercategory": ""} for i, n in enumerate(self.names, 1)
        ]
        start = json.dumps({"info": {}, "categories": categories, "images": self._images})[:-1]
        write_text(
            self.listings()[1], f'{start}, "annotations": [{", ".join(self._annotations)}]}}'
        )
        write_text(self.folder / "class_names.txt", "\n".join(self.names) + "\n")


POLYGON_FORMATS = {"coco": CocoFolder, "labelme": LabelMeFolder}
