"""Read COCO JSON, as COCO itself, CVAT, Roboflow and LabelMe's converter lay it out."""

import json
import marshal
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from unite.data.files import read_text, reading
from unite.data.formats import shapes
from unite.data.formats.base import Entry, joined, names_in, role_of, split_suffix
from unite.data.index import FileIndex
from unite.data.photos import Size
from unite.utils.errors import UserError

_MOST_FILES = 20  # a folder with more JSON files has one for each image
_AGAIN = "Correct the entry, or export again"


class _File:
    """Hold one COCO file. Annotations are packed into bytes: objects take ten times the memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._packed, self._ends = bytearray(), array("Q", [0])
        self._owners: list[Any] = []
        self.used: dict[Any, Any] = {}  # for each category, the id of an annotation that has it
        self.boxes = 0
        with reading(path, "COCO JSON", "Export it again"):
            content = json.loads(read_text(path), object_hook=self._pack)
            for key in ("images", "annotations", "categories"):
                if not isinstance(content.get(key), list):
                    raise ValueError(f"it has no list of {key}")
        for key, needs in (
            ("images", ("id", "file_name")),
            ("annotations", ("image_id", "category_id")),
            ("categories", ("id", "name")),
        ):
            self._check_entries(key, content[key], needs)
        self.categories = {str(category["id"]): category for category in content["categories"]}
        self.images = [
            (str(image["file_name"]), image.get("height"), image.get("width"))
            for image in content["images"]
        ]
        rows = {str(image["id"]): row for row, image in enumerate(content["images"])}
        owners = np.fromiter(
            (rows.get(owner, -1) for owner in self._owners), int, len(self._owners)
        )
        if unknown := self.used.keys() - self.categories.keys():
            category = next(iter(unknown))
            raise self._lacking(self.used[category], f"category_id {category}", "categories")
        if (orphans := np.flatnonzero(owners < 0)).size:
            position = orphans[0]
            number = self._annotation(position)[0]
            raise self._lacking(number, f"image_id {self._owners[position]}", "images")
        self._order = owners.argsort(kind="stable")
        self._owners = []
        self._firsts = owners[self._order].searchsorted(np.arange(len(self.images) + 1))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def annotations(self, row: int) -> Iterator[tuple[Any, str, Any, Any]]:
        """Return the id, category, segmentation and box of each annotation of one image."""
        return map(self._annotation, self._order[self._firsts[row] : self._firsts[row + 1]])

    def _annotation(self, position: int) -> Any:
        return marshal.loads(self._packed[self._ends[position] : self._ends[position + 1]])

    def _pack(self, entry: dict[str, Any]) -> Any:
        if "image_id" not in entry or "category_id" not in entry:
            return entry
        number, category = entry.get("id", len(self)), str(entry["category_id"])
        outline = entry.get("segmentation")
        outline = outline if outline != [[]] else None
        box = None if outline else entry.get("bbox")
        self._packed += marshal.dumps((number, category, outline, box))
        self._ends.append(len(self._packed))
        self._owners.append(str(entry["image_id"]))
        self.used.setdefault(category, number)
        self.boxes += not outline
        return None

    def _check_entries(self, key: str, entries: list[Any], needs: tuple[str, str]) -> None:
        seen = set()
        for position, entry in enumerate(entries):
            if entry is None and key == "annotations":  # packed
                continue
            where = f"{self.path}: entry {position + 1} of {key}"
            if lacking := [n for n in needs if not isinstance(entry, dict) or n not in entry]:
                raise UserError(f"{where} has no {lacking[0]}. {_AGAIN}.")
            if str(entry["id"]) in seen:
                raise UserError(f"{where} repeats the id {entry['id']}. {_AGAIN}.")
            seen.add(str(entry["id"]))

    def _lacking(self, number: Any, what: str, key: str) -> UserError:
        return UserError(
            f"{self.path}: annotation {number} has {what}, which is not among its {key}. {_AGAIN}."
        )


class Coco(shapes.Shapes):
    title = "COCO JSON"
    packages = ("pycocotools",)

    def __init__(self, root: Path, splits: Mapping[str, str]) -> None:
        super().__init__(root, splits)
        self._files: dict[Path, _File] = {}
        self._rows: dict[Path, dict[str, int]] = {}  # by file and image

    @classmethod
    def find_splits(cls, root: Path) -> Mapping[str, str]:
        splits: dict[str, str] = {}
        for folder in ("", *names_in(root, folders=True)):
            if role_of(folder) or folder in ("", "annotations", "default"):
                for name in _coco_files(root / folder):
                    words = [folder, *re.split(r"[\W_]+", name)]
                    last = name.removesuffix(".json").removeprefix("instances_")
                    split = next(filter(role_of, words), last)
                    splits.setdefault(split, joined(folder, name))
        return splits

    def _file(self, split: str) -> _File:
        if (path := self.root / self.splits[split]) not in self._files:
            self._files[path] = _File(path)
        return self._files[path]

    def own_classes(self) -> Iterable[str]:
        """Yield the categories, except Roboflow's added parent, which may have a child's name."""
        for file in map(self._file, self.splits_in_use):
            parents = [category.get("supercategory") for category in file.categories.values()]
            for number, category in file.categories.items():
                is_parent = category.get("supercategory") == "none" and category["name"] in parents
                if number in file.used or not is_parent:
                    yield category["name"]

    def entries(self, split: str, index: FileIndex) -> Iterable[Entry]:
        file = self._file(split)
        self.note_boxes(index, file.path, file.boxes, len(file) - file.boxes)
        names = [name.replace("\\", "/").removeprefix("./") for name, _, _ in file.images]
        folder, names = self._locate(split, names, index)
        paths = [joined(folder, name) for name in names]
        rows = self._rows[file.path] = {path: row for row, path in enumerate(paths)}
        for row, path in enumerate(paths):
            if rows[path] != row:
                raise UserError(f"{file.path} lists the image {path} twice. {_AGAIN}.")
        entries = zip(paths, names, strict=True)
        return [Entry(path, split_suffix(name)[0], self.splits[split]) for path, name in entries]

    def _locate(self, split: str, names: list[str], index: FileIndex) -> tuple[str, list[str]]:
        """Return the images' folder and their names in it. Some tools write a server's paths."""
        beside = self.splits[split].rpartition("/")[0]
        folders = [beside, f"images/{split}", split, f"{split}/images", "images", "data", ""]
        inside = not any(name.startswith("/") or ".." in name.split("/") for name in names)
        base_names = [name.rpartition("/")[2] for name in names]
        spellings = [names, base_names] if inside else [base_names]
        for candidates in spellings:
            for folder in folders:
                sample = candidates[:: len(candidates) // 20 + 1]
                if not candidates or any(index.exists(joined(folder, name)) for name in sample):
                    return folder, candidates
        raise UserError(
            f"{self.root / self.splits[split]} lists images such as {names[0]}, which are not in "
            f"{self.root}. Put them in {self.root / 'images'}, or export with the images."
        )

    def part(self, image: str, path: Path) -> bytes | None:
        if not (file := self._files.get(path)):
            return None
        annotations = file.annotations(self._rows[path][image])
        return json.dumps(
            [(file.categories[c]["name"], *shape) for _, c, *shape in annotations]
        ).encode()

    def patches(self, image: str, path: Path, size: Size) -> Iterable[shapes.Patch]:
        file, row = self._files[path], self._rows[path][image]
        patches = []
        if all(stated := file.images[row][1:]) and list(map(float, stated)) != list(size):
            raise UserError(
                f"{path} says that {image} is {stated[0]}×{stated[1]}, but it is {size[0]}×"
                f"{size[1]}. Use the images that were labelled. If the tool ignored their EXIF "
                "rotation, set LABELS.ORIENTATION to stored."
            )
        for number, category, outline, box in file.annotations(row):
            name = file.categories[category]["name"]
            with reading(path, f"COCO JSON at annotation {number}", _AGAIN):
                if isinstance(outline, dict):
                    patches.append(shapes.from_run_lengths(name, outline, size))
                else:
                    outline = outline or shapes.box_outline(*box)
                    polygons: Any = outline if isinstance(outline[0], list) else [outline]
                    patches.append(shapes.from_polygons(name, polygons, size))
        return shapes.smallest_on_top(patches)


def _coco_files(folder: Path) -> list[str]:
    names = [name for name in names_in(folder) if name.lower().endswith(".json")]
    if usual := [n for n in names if n.startswith("instances_") or n.endswith(".coco.json")]:
        return usual
    return [name for name in names if len(names) <= _MOST_FILES and _is_coco(folder / name)]


def _is_coco(path: Path) -> bool:
    with reading(path, "JSON"), path.open("rb") as file:
        keys = set(re.findall(rb'"(\w+)"\s*:', file.read(4096)))
    return bool(keys & {b"images", b"annotations", b"categories"}) and b"shapes" not in keys
