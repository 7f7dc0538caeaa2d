"""Segmentations and objects as polygons in one COCO file, with the folder layout that CVAT uses."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unite.data.marks.checksums import MARK, NO_CORNERS
from unite.data.marks.polygons import IN_CORNERS, nudged
from unite.data.sources import Source
from unite.inference.trained import Trained
from unite.inference.writers.base import PredictedImage
from unite.inference.writers.outlines import polygons
from unite.inference.writers.polygons import PolygonWriter
from unite.utils.parts import register

_IDS = ("id", "image_id", "category_id")


class _Record(NamedTuple):
    image: dict[str, Any]  # its entry in the COCO file, without its id
    # Each annotation's class, and its fields but `_IDS` as JSON, which takes little memory.
    shapes: list[tuple[str, str]]


@register("coco")
class CocoWriter(PolygonWriter):
    """Writes annotations/instances_default.json, and the images under images/default."""

    format = "coco"

    def __init__(self, model: Trained, task: str) -> None:
        super().__init__(model, task)
        self.file_to_correct = f"{self.folder}/annotations/instances_default.json"
        self.summary_files = [self.file_to_correct, f"{self.folder}/class_names.txt"]

    def files(self, name: str, source: Source) -> Mapping[str, str]:
        return {"copy": f"{self.folder}/images/default/{self.copy_name(name, source)}"}

    def write(self, image: PredictedImage, paths: Mapping[str, Path]) -> _Record:
        self.write_copy(image, paths["copy"])
        mask, ids = self.regions(image.predictions), self.ids(image.predictions)
        shapes, pieces = [], defaultdict(list)
        outlines = polygons(mask, self.class_names, 0, True, ids)
        names = [
            self.class_and_score(image, one.number)[0]
            if one.is_object
            else self.class_names[one.number]
            for one in outlines
        ]
        rings = nudged([(name, one.points) for name, one in zip(names, outlines, strict=True)])
        for (area, number, _, is_object, region_id), points in zip(outlines, rings, strict=True):
            if is_object:
                pieces[number].append(points)
            else:
                further = {"region_id": region_id} if region_id else {}
                shapes.append((self.class_names[number], _shape([points], area, **further)))
        if ids is not None:
            for object_id, area in enumerate(np.bincount(ids[ids > 0])[1:].tolist(), start=1):
                name, score = self.class_and_score(image, object_id)
                shape = _shape(pieces[object_id], area, object_id=object_id, score=score)
                shapes.append((name, shape))
        file, (height, width) = image.name + paths["copy"].suffix, mask.shape
        entry = {"file_name": file, "height": height, "width": width}
        return _Record(entry | {MARK: IN_CORNERS if shapes else NO_CORNERS}, shapes)

    def summarise(self, records: Mapping[str, Any], folder: Path) -> Sequence[str]:
        """Join the images that the COCO file already holds with those that have records."""
        images = _read(folder / self.file_to_correct)
        images |= {name: _Record(*record) for name, record in records.items()}
        shapes = [(i, *s) for i, r in enumerate(images.values(), start=1) for s in r.shapes]
        classes = dict.fromkeys([*self.class_names, *(name for _, name, _ in shapes)])
        ids = {name: number for number, name in enumerate(classes, start=1)}
        head = {
            "info": {},
            "categories": [{"id": i, "name": name, "supercategory": ""} for name, i in ids.items()],
            "images": [{"id": i, **r.image} for i, r in enumerate(images.values(), start=1)],
        }
        annotations = ", ".join(
            f'{{"id": {number}, "image_id": {image}, "category_id": {ids[name]}, {shape[1:]}'
            for number, (image, name, shape) in enumerate(shapes, start=1)
        )
        class_list = "".join(f"{name}\n" for name in classes)
        return f'{json.dumps(head)[:-1]}, "annotations": [{annotations}]}}', class_list


def _shape(outlines: Sequence[np.ndarray], area: float, **further_fields: float) -> str:
    """Return an annotation without its `_IDS`, as JSON."""
    points = np.concatenate(outlines)
    box = [*points.min(0).tolist(), *np.ptp(points, axis=0).round(2).tolist()]
    segmentation = [outline.ravel().tolist() for outline in outlines]
    fields = {"iscrowd": 0, "segmentation": segmentation, "area": area, "bbox": box}
    return json.dumps(fields | further_fields)


def _read(path: Path) -> dict[str, _Record]:
    """Return the images of a COCO file that unite wrote, by name."""
    if not path.exists():
        return {}
    content = json.loads(path.read_bytes())
    classes = {category["id"]: category["name"] for category in content["categories"]}
    images = {entry.pop("id"): _Record(entry, []) for entry in content["images"]}
    for entry in content["annotations"]:
        shape = json.dumps({key: value for key, value in entry.items() if key not in _IDS})
        images[entry["image_id"]].shapes.append((classes[entry["category_id"]], shape))
    return {record.image["file_name"].rpartition(".")[0]: record for record in images.values()}
