"""Segmentations and objects as polygons in LabelMe's format."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from unite.data.formats.class_names import BACKGROUND
from unite.data.marks.checksums import MARK
from unite.data.marks.polygons import ACCEPTED, labelme_checksum
from unite.data.sources import Source
from unite.inference.trained import Trained
from unite.inference.writers.base import PredictedImage
from unite.inference.writers.outlines import polygons
from unite.inference.writers.polygons import PolygonWriter
from unite.utils.errors import UserError
from unite.utils.files import read_lines
from unite.utils.parts import register

_INSET = 0.5  # pixels, since LabelMe counts an outline as part of its region


@register("labelme")
class LabelMeWriter(PolygonWriter):
    """Writes NAME.json beside each image, and the lists of classes for LabelMe and for unite."""

    format = "labelme"

    def __init__(self, model: Trained, task: str) -> None:
        super().__init__(model, task)
        self.summary_files = [f"{self.folder}/labels.txt", f"{self.folder}/class_names.txt"]
        self.file_to_correct = f"{self.folder}/{{name}}.json"

    def files(self, name: str, source: Source) -> Mapping[str, str]:
        copy = f"{self.folder}/{self.copy_name(name, source)}"
        return {"copy": copy, "polygons": self.file_to_correct.format(name=name)}

    def write(self, image: PredictedImage, paths: Mapping[str, Path]) -> list[str]:
        self.write_copy(image, paths["copy"])
        mask, ids = self.regions(image.predictions), self.ids(image.predictions)
        shapes, names = list[dict[str, Any]](), dict.fromkeys(self.class_names)
        outlines = polygons(mask, self.class_names, _INSET, ids=ids)
        for _, number, points, is_object, region_id in outlines:
            shape = {"points": points.tolist(), "shape_type": "polygon", "group_id": None}
            if is_object:
                name, score = self.class_and_score(image, number)
                shape |= {"group_id": number, "score": score}
            else:
                name = self.class_names[number]
            if region_id:
                shape["region_id"] = region_id
            names[name] = None
            shapes.append({"label": _label(name), **shape, "flags": {}})
        content: dict[str, Any] = {
            "version": "5.4.1",
            "flags": {ACCEPTED: False},
            MARK: labelme_checksum(shapes),
            "shapes": shapes,
            "imagePath": paths["copy"].name,
            "imageData": None,
            "imageHeight": mask.shape[0],
            "imageWidth": mask.shape[1],
        }
        paths["polygons"].write_text(json.dumps(content), encoding="ascii")
        return list(names)

    def summarise(self, records: Mapping[str, Any], folder: Path) -> Sequence[str]:
        """List the classes of all images, which several models may have predicted."""
        lists, own = list(records.values()), folder / self.folder
        files = (path.relative_to(own).as_posix() for path in own.rglob("*.json"))
        if any(file.removesuffix(".json") not in records for file in files):
            with suppress(UserError):  # the classes of those files are only in the earlier list
                lists.insert(0, read_lines(own / "class_names.txt").values())
        names = dict.fromkeys(name for class_names in lists for name in class_names)
        return ["\n".join(lines) + "\n" for lines in (["__ignore__", *map(_label, names)], names)]


def _label(class_name: str) -> str:
    return "_background_" if class_name == BACKGROUND else class_name
