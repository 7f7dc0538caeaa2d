"""COCO JSON, as COCO itself, CVAT, Roboflow and LabelMe's converter lay it out."""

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
    """Annotations are packed as they are parsed. As objects they would take ten times the room."""

    def __init__(self, path: Path) -> None:
        self.path, self._packed, self._ends = path, bytearray(), array("Q", [0])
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
        self.categories = {str(own["id"]): own for own in content["categories"]}
        self.images = [
            (str(own["file_name"]), own.get("height"), own.get("width"))
            for own in content["images"]
        ]
        rows = {str(own["id"]): row for row, own in enumerate(content["images"])}
        owners = np.fromiter((rows.get(own, -1) for own in self._owners), int, len(self._owners))
        for category in self.used.keys() - self.categories.keys():
            raise self._lacking(self.used[category], f"category_id {category}", "categories")
        for position in np.flatnonzero(owners < 0)[:1]:
            number = self._annotation(position)[0]
            raise self._lacking(number, f"image_id {self._owners[position]}", "images")
        self._order, self._owners = owners.argsort(kind="stable"), []
        self._firsts = owners[self._order].searchsorted(np.arange(len(self.images) + 1))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def annotations(self, row: int) -> Iterator[tuple[Any, str, Any, Any]]:
        """An image's: each one's id, category, segmentation and box."""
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
    title, packages = "COCO JSON", ("pycocotools",)

    def __init__(self, root: Path, splits: Mapping[str, str]) -> None:
        super().__init__(root, splits)
        self._files: dict[Path, _File] = {}
        self._rows: dict[Path, dict[str, int]] = {}  # by file and image

    @classmethod
    def find_splits(cls, root: Path) -> Mapping[str, str]:
        found: dict[str, str] = {}
        for folder in ("", *names_in(root, folders=True)):
            if role_of(folder) or folder in ("", "annotations", "default"):
                for name in _coco_files(root / folder):
                    words = [folder, *re.split(r"[\W_]+", name)]
                    last = name.removesuffix(".json").removeprefix("instances_")
                    split = next(filter(role_of, words), last)
                    found.setdefault(split, joined(folder, name))
        return found

    def _file(self, split: str) -> _File:
        if (path := self.root / self.splits[split]) not in self._files:
            self._files[path] = _File(path)
        return self._files[path]

    def own_classes(self) -> Iterable[str]:
        """Less the parent that Roboflow adds, which may be named as one of its children."""
        for file in map(self._file, self.splits_in_use):
            parents = [own.get("supercategory") for own in file.categories.values()]
            for number, own in file.categories.items():
                is_parent = own.get("supercategory") == "none" and own["name"] in parents
                if number in file.used or not is_parent:
                    yield own["name"]

    def entries(self, split: str, index: FileIndex) -> Iterable[Entry]:
        file = self._file(split)
        self.note_boxes(index, file.path, file.boxes, len(file) - file.boxes)
        names = [name.replace("\\", "/").removeprefix("./") for name, _, _ in file.images]
        folder, names = self._locate(split, names, index)
        paths = [joined(folder, name) for name in names]
        rows = self._rows[file.path] = {path: row for row, path in enumerate(paths)}
        for twice in (path for row, path in enumerate(paths) if rows[path] != row):
            raise UserError(f"{file.path} lists the image {twice} twice. {_AGAIN}.")
        entries = zip(paths, names, strict=True)
        return [Entry(path, split_suffix(name)[0], self.splits[split]) for path, name in entries]

    def _locate(self, split: str, names: list[str], index: FileIndex) -> tuple[str, list[str]]:
        """The images' folder, and their names in it. Some tools write the paths of a server."""
        beside = self.splits[split].rpartition("/")[0]
        folders = [beside, f"images/{split}", split, f"{split}/images", "images", "data", ""]
        inside = not any(name.startswith("/") or ".." in name.split("/") for name in names)
        for own in ([names] if inside else []) + [[name.rpartition("/")[2] for name in names]]:
            for folder in folders:
                some = own[:: len(own) // 20 + 1]
                if not own or any(index.exists(joined(folder, name)) for name in some):
                    return folder, own
        raise UserError(
            f"{self.root / self.splits[split]} lists images such as {names[0]}, which are not in "
            f"{self.root}. Put them in {self.root / 'images'}, or export with the images."
        )

    def part(self, image: str, path: Path) -> bytes | None:
        if not (file := self._files.get(path)):
            return None
        own = file.annotations(self._rows[path][image])
        return json.dumps([(file.categories[c]["name"], *shape) for _, c, *shape in own]).encode()

    def patches(self, image: str, path: Path, size: Size) -> Iterable[shapes.Patch]:
        file, row, found = self._files[path], self._rows[path][image], []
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
                    found.append(shapes.from_run_lengths(name, outline, size))
                else:
                    outline = outline or shapes.box_outline(*box)
                    polygons: Any = outline if isinstance(outline[0], list) else [outline]
                    found.append(shapes.from_polygons(name, polygons, size))
        return shapes.smallest_on_top(found)


def _coco_files(folder: Path) -> list[str]:
    names = [name for name in names_in(folder) if name.lower().endswith(".json")]
    if usual := [n for n in names if n.startswith("instances_") or n.endswith(".coco.json")]:
        return usual
    return [name for name in names if len(names) <= _MOST_FILES and _is_coco(folder / name)]


def _is_coco(path: Path) -> bool:
    with reading(path, "JSON"), path.open("rb") as file:
        keys = set(re.findall(rb'"(\w+)"\s*:', file.read(4096)))
    return bool(keys & {b"images", b"annotations", b"categories"}) and b"shapes" not in keys
