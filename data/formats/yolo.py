"""Read YOLO segmentation: a data.yaml, and a text file of polygons for each image."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
from ruamel.yaml import YAML

from unite.data.files import IMAGE_SUFFIXES, files_under, read_lines, read_text, reading
from unite.data.formats import shapes
from unite.data.formats.base import Entry, by_stem, names_in
from unite.data.formats.plain import image_folders
from unite.data.index import FileIndex
from unite.data.photos import Size
from unite.utils.errors import UserError

_N_TRIED = 200  # label files that are read to detect an export of boxes


class Yolo(shapes.Shapes):
    """Splits are found from the folders, since data.yaml often has another machine's paths."""

    title = "YOLO segmentation"
    packages = ("pycocotools",)

    @classmethod
    def find_splits(cls, root: Path) -> Mapping[str, str]:
        folders = image_folders(root) if _description(root) else {}
        labelled = any(
            (root / folder.replace("images", "labels")).is_dir() for folder in folders.values()
        )
        return folders if labelled else {}

    @cached_property
    def _names(self) -> dict[int, str]:
        path = self.root / _description(self.root)
        with reading(path, "YAML with the classes' names", "Give them as names: [cat, dog]"):
            names = YAML(typ="safe", pure=True).load(read_text(path))["names"]
            pairs = enumerate(names) if isinstance(names, list) else names.items()
            return dict(sorted((int(number), str(name)) for number, name in pairs))

    def own_classes(self) -> Iterable[str]:
        return self._names.values()

    def entries(self, split: str, index: FileIndex) -> Iterable[Entry]:
        """Return the entries. An image with no text file has no shapes; its label is the YAML."""
        folder, description = self.splits[split], _description(self.root)
        images = by_stem(index, folder, files_under(self.root / folder, IMAGE_SUFFIXES))
        folder = folder.replace("images", "labels")
        labels = by_stem(index, folder, files_under(self.root / folder, {".txt"}))
        if not (used := [labels[key] for key in images if key in labels]):
            raise UserError(
                f"{self.root / folder} holds no text file with an image's stem. Export it again."
            )
        tried = used[:: len(used) // _N_TRIED + 1]
        lines = [line for name in tried for line in read_lines(self.root / name).values()]
        boxes = sum(len(line.split()) == 5 for line in lines)
        self.note_boxes(index, self.root / folder, boxes, len(lines) - boxes)
        return [Entry(path, key, labels.get(key, description)) for key, path in images.items()]

    def patches(self, image: str, path: Path, size: Size) -> Iterable[shapes.Patch]:
        if path.suffix.lower() != ".txt":
            return []
        patches = []
        for number, line in read_lines(path).items():
            remedy = "A line is CLASS x y x y ..., in fractions of the image's size"
            with reading(path, f"YOLO at line {number}", remedy):
                first, *numbers = map(float, line.split())
                if first not in self._names:
                    raise ValueError(f"the YAML file names no class {first:g}")
                if len(numbers) < 4 or len(numbers) % 2 or not max(map(abs, numbers)) < 2:
                    raise ValueError(
                        f"it has {len(numbers)} numbers, up to {max(numbers or [0]):g}"
                    )
                if len(numbers) == 4:
                    x, y, width, height = numbers
                    numbers = shapes.box_outline(x - width / 2, y - height / 2, width, height)
                polygon = (np.reshape(numbers, (-1, 2)) * size[::-1]).ravel().tolist()
                patches.append(shapes.from_polygons(self._names[int(first)], [polygon], size))
        return shapes.smallest_on_top(patches)


def _description(root: Path) -> str:
    names = [name for name in names_in(root) if name.endswith((".yaml", ".yml"))]
    usual = [name for name in names if name.startswith("data")]
    return next(iter(usual or [n for n in names if "names:" in read_text(root / n, 2**16)]), "")
