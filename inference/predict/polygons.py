"""Segmentations as polygons, in the files that annotation tools open."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unite.data.formats.base import BACKGROUND
from unite.inference.predict.outlines import polygons
from unite.inference.predict.written_files import Journal, Origin
from unite.utils.errors import UserError

log = logging.getLogger("unite")

_LABELME_INSET = 0.5  # pixels, since LabelMe counts an outline as part of its region
_SHAPE = ("iscrowd", "segmentation", "area", "bbox")  # the fields of a COCO annotation but its ids


class LabelMeFolder:
    """Writes polygons in LabelMe's format: STEM.json beside each image."""

    images = ""  # the subfolder that holds the images

    def __init__(self, folder: Path, names: Sequence[str], journal: Journal) -> None:
        self.folder, self.names, self._journal = folder, names, journal
        self._added: set[str] = set()

    def file(self, name: str) -> Path:
        """Return the file that holds an image's polygons. `name` has no suffix."""
        return self.folder / f"{name}.json"

    def is_corrected(self, name: str) -> bool:
        """Return whether the user has drawn or changed this image's polygons."""
        return self._journal.is_users(self.file(name))

    def has(self, name: str, origin: Origin) -> bool:
        """Return whether this image's polygons are there, from the same input and model."""
        earlier = self._journal.origin(self.file(name))
        return earlier is not None and earlier.key == origin.key

    def refuse_losses(self, name: str) -> None:
        """Raise a UserError if adding this image would change the user's work on others."""

    def add(self, name: str, image: Path, mask: np.ndarray, origin: Origin) -> None:
        shapes: list[dict[str, Any]] = [
            {"label": self._label(number), "points": points.tolist(), "shape_type": "polygon"}
            | {"group_id": None, "flags": {}}
            for _, number, points in polygons(mask, self.names, _LABELME_INSET)
        ]
        content: dict[str, Any] = {
            "version": "5.4.1",
            "flags": {},
            "shapes": shapes,
            "imagePath": image.name,
        }
        content |= {"imageData": None, "imageHeight": mask.shape[0], "imageWidth": mask.shape[1]}
        if not self._added:  # now, so that a kill leaves no polygons without their classes
            self._write_lists(keep_earlier=True)
        self._journal.write_text(self.file(name), json.dumps(content), origin)
        self._added.add(name)

    def close(self) -> None:
        """Write the lists of classes. They keep the classes of the images that were there."""
        if not self._added:
            return
        files = (path.relative_to(self.folder) for path in self.folder.rglob("*.json"))
        self._write_lists(any(path.with_suffix("").as_posix() not in self._added for path in files))

    def _write_lists(self, keep_earlier: bool) -> None:
        labels = ["__ignore__", *map(self._label, range(len(self.names)))]
        self._write_list("labels.txt", labels, keep_earlier)
        self._write_list("class_names.txt", self.names, keep_earlier)

    def _write_list(self, file_name: str, lines: Sequence[str], keep_earlier: bool) -> None:
        path, earlier = self.folder / file_name, []
        with suppress(OSError):
            earlier = path.read_text(encoding="utf-8", errors="replace").splitlines()
        lacking = [line for line in lines if line not in earlier]
        if self._journal.is_users(path):
            if lacking and self._added:
                log.warning("%s is yours, so it stays. Add %s to it.", path, ", ".join(lacking))
        elif (wanted := [*earlier, *lacking] if keep_earlier else list(lines)) != earlier:
            self._journal.write_text(path, "\n".join(wanted) + "\n", Origin())

    def _label(self, number: int) -> str:
        return "_background_" if self.names[number] == BACKGROUND else self.names[number]


class _CocoImage(NamedTuple):
    entry: dict[str, Any]
    key: str  # of its origin
    # Each annotation's class, and its other fields as JSON, which takes far less memory than dicts.
    annotations: list[tuple[str, str]]


class CocoFolder(LabelMeFolder):
    """Adds polygons to one COCO file, with the folder layout that CVAT uses."""

    images = "images/default"

    def __init__(self, folder: Path, names: Sequence[str], journal: Journal) -> None:
        super().__init__(folder, names, journal)
        self._path = folder / "annotations/instances_default.json"
        self._is_users = journal.is_users(self._path)
        self._keys = {name: image.key for name, image in self._read()[1].items()}
        self._new: dict[str, _CocoImage] = {}

    def _read(self) -> tuple[list[str], dict[str, _CocoImage]]:
        """Return the file's classes, and its images by name. The user's file may be unreadable."""
        images = {}
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            content = json.loads(self._path.read_bytes())
            classes = {category["id"]: category["name"] for category in content["categories"]}
            keys = {} if self._is_users else content["info"]["unite"]
            for entry in content["images"]:
                images[entry.pop("id")] = _CocoImage(entry, keys.get(entry["file_name"], ""), [])
            for entry in content["annotations"]:
                shape = json.dumps({key: entry.get(key) for key in _SHAPE})
                images[entry["image_id"]].annotations.append((classes[entry["category_id"]], shape))
            by_name = {i.entry["file_name"].rpartition(".")[0]: i for i in images.values()}
            return list(classes.values()), by_name
        return [], {}

    def file(self, name: str) -> Path:
        return self._path

    def is_corrected(self, name: str) -> bool:
        return self._is_users and name in self._keys

    def has(self, name: str, origin: Origin) -> bool:
        return self._keys.get(name) == origin.key

    def refuse_losses(self, name: str) -> None:
        if self._is_users and name not in self._keys:
            raise self._refusal()

    def _refusal(self) -> UserError:
        return UserError(
            f"{self._path} may hold your corrections, so no images are added to it. Give --out "
            "another folder, or move that file away."
        )

    def add(self, name: str, image: Path, mask: np.ndarray, origin: Origin) -> None:
        annotations = []
        for area, number, points in polygons(mask, self.names, holes=True):
            box = [*points.min(0).tolist(), *np.ptp(points, axis=0).round(1).tolist()]
            shape = dict(zip(_SHAPE, (0, [points.ravel().tolist()], area, box), strict=True))
            annotations.append((self.names[number], json.dumps(shape)))
        file_name = image.relative_to(self.folder / self.images).as_posix()
        entry = {"file_name": file_name, "height": mask.shape[0], "width": mask.shape[1]}
        self._new[name] = _CocoImage(entry, origin.key, annotations)
        self._added.add(name)

    def close(self) -> None:
        """Write the file, with the images that it held and the new ones."""
        if not self._new:
            return
        if Journal(self._journal.folder).is_users(self._path):  # it may have changed meanwhile
            raise self._refusal()
        classes, earlier = self._read()
        if not (has_earlier := bool(earlier.keys() - self._new.keys())):
            classes = []
        ids = {name: i for i, name in enumerate(dict.fromkeys([*classes, *self.names]), start=1)}
        images = dict(enumerate((earlier | self._new).values(), start=1))
        head = {
            "info": {"unite": {image.entry["file_name"]: image.key for image in images.values()}},
            "categories": [{"id": i, "name": name, "supercategory": ""} for name, i in ids.items()],
            "images": [{"id": i, **image.entry} for i, image in images.items()],
        }
        shapes = ((i, *shape) for i, image in images.items() for shape in image.annotations)
        annotations = ", ".join(
            f'{{"id": {number}, "image_id": {image}, "category_id": {ids[name]}, {shape[1:]}'
            for number, (image, name, shape) in enumerate(shapes, start=1)
        )
        self._write_list("class_names.txt", list(ids), has_earlier)
        text = f'{json.dumps(head)[:-1]}, "annotations": [{annotations}]}}'
        self._journal.write_text(self._path, text, Origin())


POLYGON_FORMATS = {"coco": CocoFolder, "labelme": LabelMeFolder}
