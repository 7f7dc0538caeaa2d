"""Read YOLO segmentation: a data.yaml or classes.txt, and a text file of polygons per image."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from unite.data.formats import yolo_yaml
from unite.data.formats.base import Entry
from unite.data.formats.class_names import listed_classes, tidy_name
from unite.data.formats.coco import Coco
from unite.data.formats.drawings import Drawing, report_boxes
from unite.data.formats.label_format import LabelFormat
from unite.data.formats.labelme import LabelMe
from unite.data.formats.matching import report_undrawn
from unite.data.formats.shapes import Polygon, box_outline
from unite.data.index import FileIndex
from unite.data.sources import Size
from unite.utils.errors import UserError
from unite.utils.files import LABEL_SUFFIXES, files_under, read_lines, read_text, reading
from unite.utils.parts import register

_N_TRIED = 200  # label files that are read to detect boxes or poses
_SHORTEST_LINE = len("0 0 0 1 1")
_CLASSES, _NOTES = "classes.txt", "notes.json"  # as Label Studio writes them


class _Line(Polygon):
    """This is the polygon of one line, whose points are fractions of the image's size."""

    least_points = 0  # `read` has checked them

    def outlines(self, size: Size) -> Iterable[Any]:
        return [(np.reshape(self.points, (-1, 2)) * size[::-1]).ravel()]

    def place(self, position: int) -> str:
        return f"line {self.object_id}"


@register("yolo")
class Yolo(LabelFormat):
    """An oriented box (OBB) is a polygon of four corners, and is drawn as one."""

    title = "YOLO segmentation"
    one_file_per_image = True

    def find_splits(self) -> Mapping[str, str]:
        root, described = self.root, self._description != _CLASSES
        if not (described or (root / _CLASSES).is_file()):
            return {}
        splits = yolo_yaml.find_splits(root)
        if any(self.find_files()):
            # Beside COCO's or LabelMe's files, text files with no data.yaml are only by-products.
            return splits if described or not self._are_by_products() else {}
        # An empty folder of labels gets this format's error, unless there are masks to read.
        empty = any(f.is_dir() and not any(files_under(f, LABEL_SUFFIXES)) for f in self._folders)
        return splits if described and empty and not yolo_yaml.masks_name(root, splits) else {}

    def _are_by_products(self) -> bool:
        """Return whether COCO's or LabelMe's files may have all that the text files have."""
        drawn = {path.stem for path in LabelMe(self.root).find_files()}
        texts = {path.stem for path in self.find_files()} - {Path(_CLASSES).stem}
        return bool(Coco(self.root).splits or (drawn and texts <= drawn))

    def find_files(self) -> Iterator[Path]:
        return (folder / name for folder in self._folders for name in files_under(folder, {".txt"}))

    @cached_property
    def _folders(self) -> list[Path]:
        folders = yolo_yaml.label_folders(self.root, yolo_yaml.find_splits(self.root), "labels")
        return [self.root / folder for folder in folders]

    @cached_property
    def _description(self) -> str:
        return yolo_yaml.description(self.root) or _CLASSES

    @cached_property
    def _names(self) -> dict[int, str]:
        path = self.root / self._description
        if self._description != _CLASSES:
            return yolo_yaml.class_names(path)
        listed = listed_classes(path)
        with suppress(UserError), reading(path, "JSON"):  # only the notes have ids with gaps
            categories = json.loads(read_text(self.root / _NOTES))["categories"]
            noted = {int(category["id"]): tidy_name(category["name"]) for category in categories}
            if list(noted.values()) == list(listed.values()):
                return dict(sorted(noted.items()))
        return listed

    def stated_classes(self) -> Iterable[str]:
        return self._names.values()

    def drawn_classes(self) -> list[str]:
        return []  # a line has only its class's number

    def description_files(self) -> Iterable[str]:
        lists = [source for source in self.splits.values() if yolo_yaml.is_list(source)]
        notes = [_NOTES] if self._description == _CLASSES else []
        return [self._description, *notes, *lists, "class_names.txt"]

    def entries(self, split: str, index: FileIndex) -> Iterable[Entry]:
        """Return the entries. An image with no text file has the list of classes as its label."""
        entries = yolo_yaml.entries(self, split, index, "labels", {".txt"})
        source = self.root / self.splits[split]
        used = [entry.label for entry in entries if entry.label]
        if entries and not used:
            folder = yolo_yaml.label_folders(self.root, {split: self.splits[split]}, "labels")[0]
            raise UserError(
                f"{self.root / folder} holds no text file with an image's stem. Export it again."
            )
        tried = used[:: len(used) // _N_TRIED + 1]
        lines = [line.split() for name in tried for line in read_lines(self.root / name).values()]
        if "kpt_shape" in yolo_yaml.content(self.root) or _are_poses(lines):
            raise UserError(
                f"{self.root / self._description} describes pose labels (key points), which cover "
                "no area. Export polygons, as YOLO segmentation."
            )
        boxes = sum(len(line) == 5 for line in lines)
        if used:
            report_boxes(index, (self.root / used[0]).parent, boxes, len(lines), boxes < len(lines))
        undrawn = [e.image for e in entries if not e.label or self.is_empty(e.label)]
        report_undrawn(index, source, undrawn, len(entries))
        return [Entry(image, key, label or self._description) for image, key, label in entries]

    def is_empty(self, file: str) -> bool:
        with suppress(OSError):  # reported when the frame is read
            return os.path.getsize(f"{self.root}/{file}") < _SHORTEST_LINE
        return False

    def read(self, path: Path) -> Iterable[Drawing]:
        drawing = Drawing(path.stem)
        if path == self.root / self._description:
            return [drawing]
        for number, line in read_lines(path).items():
            remedy = "A line is CLASS x y x y ..., in fractions of the image's size"
            with reading(path, f"YOLO at line {number}", remedy):
                first, *numbers = map(float, line.split())
                if first not in self._names:
                    raise ValueError(f"{self._description} names no class {first:g}")
                if len(numbers) < 4 or len(numbers) % 2 or not max(map(abs, numbers)) < 2:
                    raise ValueError(
                        f"it has {len(numbers)} numbers, up to {max(numbers or [0]):g}"
                    )
                if len(numbers) == 4:
                    x, y, width, height = numbers
                    numbers = box_outline(x - width / 2, y - height / 2, width, height)
            drawing.shapes.append(_Line(self._names[int(first)], numbers, object_id=number))
        return [drawing]


def _are_poses(lines: Sequence[Sequence[str]]) -> bool:
    """Return whether each line is a box and then key points, each as x, y and a visibility."""
    if any(len(line) < 8 or (len(line) - 5) % 3 for line in lines):
        return False
    flags = {word.rstrip("0").rstrip(".") or "0" for line in lines for word in line[7::3]}
    return "2" in flags and flags <= {"0", "1", "2"}
