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

# A polygon may leave its outline by this share of area over length, within these pixels.
_TOLERANCE, _FINEST, _COARSEST = 0.04, 0.4, 1.5
_LEAST_AREA = 6  # pixels


class Polygon(NamedTuple):
    area: float
    number: int  # of its class
    points: np.ndarray  # N×2: x and y, with the first pixel's corner at 0


def polygons(mask: np.ndarray, names: Sequence[str], level: float) -> list[Polygon]:
    """Each region's outer outline, largest first. Drawn so, a hole is covered by what fills it.

    So the background has polygons only where it is a hole. At a `level` of 0.5 an outline runs
    between the pixels, and near 1 through the centres of the region's own.
    """
    found = []
    for number in np.unique(mask).tolist():
        regions, _ = ndimage.label(mask == number)
        for region, (rows, columns) in enumerate(ndimage.find_objects(regions), start=1):
            outermost = 0 in (rows.start, columns.start) or rows.stop == mask.shape[0]
            outermost = outermost or columns.stop == mask.shape[1]
            own = regions[rows, columns] == region
            if own.sum() < _LEAST_AREA or (outermost and names[number].lower() == BACKGROUND):
                continue
            filled = np.pad(ndimage.binary_fill_holes(own, np.ones((3, 3))), 1).astype(float)
            lines: Any = contour_generator(z=filled, corner_mask=False).lines(level)
            ring = max(lines, key=len) + np.array([columns.start, rows.start]) - 0.5
            tolerance = np.clip(_TOLERANCE * own.sum() / len(ring), _FINEST, _COARSEST)
            points = _simplified(ring, tolerance)
            found.append(Polygon(float(filled.sum()), number, points.round(1)))
    return sorted(found, key=lambda polygon: -polygon.area)


def _simplified(ring: np.ndarray, tolerance: float) -> np.ndarray:
    """Douglas and Peucker's method, on a ring whose last point is its first."""
    quarters = np.linspace(0, len(ring) - 1, 5).astype(int).tolist()
    kept, spans = set(quarters[:-1]), list(zip(quarters, quarters[1:], strict=False))  # noqa: RUF007
    while spans:
        start, end = spans.pop()
        offsets, (x, y) = ring[start:end] - ring[start], ring[end] - ring[start]
        distances = np.abs(offsets @ [y, -x]) / max(np.hypot(x, y), 1e-9)
        if distances.max(initial=0) > tolerance:
            kept.add(middle := start + int(distances.argmax()))
            spans += [(start, middle), (middle, end)]
    return ring[sorted(kept)]


class LabelMeFolder:
    """STEM.json beside each image."""

    images = ""  # the folder for them

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self.folder, self.names = folder, names

    def files(self, name: str) -> list[Path]:
        """That an image of this name, without its suffix, would write to."""
        return [self.folder / f"{name}.json"]

    def listings(self) -> list[Path]:
        """That it writes once."""
        return [self.folder / "class_names.txt", self.folder / "labels.txt"]

    def add(self, name: str, image: Path, mask: np.ndarray) -> None:
        shapes: list[dict[str, Any]] = [
            {"label": self._label(number), "points": points.tolist(), "shape_type": "polygon"}
            | {"group_id": None, "flags": {}}
            for _, number, points in polygons(
                mask, self.names, 0.9
            )  # LabelMe draws the outline too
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
    """As CVAT lays it out."""

    images = "images/default"

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        super().__init__(folder, names)
        self._images: list[dict[str, Any]] = []
        self._annotations: list[str] = []  # as text, which takes far less room

    def files(self, name: str) -> list[Path]:
        return []

    def listings(self) -> list[Path]:
        return [self.folder / "class_names.txt", self.folder / "annotations/instances_default.json"]

    def add(self, name: str, image: Path, mask: np.ndarray) -> None:
        own = {"file_name": image.relative_to(self.folder / self.images).as_posix()}
        number, (height, width) = len(self._images) + 1, mask.shape
        self._images.append({"id": number, **own, "height": height, "width": width})
        self._annotations += map(json.dumps, self._annotated(number, mask))

    def _annotated(self, image: int, mask: np.ndarray) -> Iterator[dict[str, Any]]:
        found = polygons(mask, self.names, 0.5)
        for number, (area, category, points) in enumerate(found, len(self._annotations) + 1):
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
