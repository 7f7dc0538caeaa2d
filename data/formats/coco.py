"""Read COCO JSON, as COCO itself, CVAT, Roboflow and LabelMe's converter lay it out."""

import json
import marshal
import math
import mmap
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from unite.data.files import read_text, reading
from unite.data.formats import shapes
from unite.data.formats.base import Entry, joined, name_of_class, names_in, role_of, split_suffix
from unite.data.formats.matching import as_on_disk, is_set_aside, report_undrawn
from unite.data.index import FileIndex
from unite.data.sources.photos import Size
from unite.utils.errors import UserError

_MOST_FILES = 20  # a folder with more JSON files has one for each image
_AGAIN = "Correct the entry, or export again"
_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")


class _File:
    """Hold one COCO file. Annotations are packed into bytes: objects take ten times the memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._packed, self._ends = bytearray(), array("Q", [0])
        self._owners: list[Any] = []
        self.used: dict[Any, Any] = {}  # for each category, the id of an annotation that has it
        self.boxes = self.poses = 0
        self.unusable: list[Any] = []  # the ids of the annotations that cover no area
        self._drawn = bytearray()  # for each annotation, whether it covers an area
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
        for number, category in self.categories.items():
            category["name"] = name_of_class(category["name"], number)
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
        self.drawn_rows = np.zeros(len(self.images), bool)
        self.drawn_rows[owners[np.array(self._drawn, bool)]] = True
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
        is_pose = not outline and bool(entry.get("keypoints"))
        box = None if outline or is_pose else entry.get("bbox")
        attributes = entry.get("attributes")
        if box and isinstance(attributes, dict) and attributes.get("rotation"):
            outline, box = [_turned(box, float(attributes["rotation"]))], None
        drawn = bool(box or (outline and not _too_few_points(outline)))
        self._drawn.append(drawn)
        if not drawn:
            self.unusable.append(number)
        self._packed += marshal.dumps((number, category, outline, box))
        self._ends.append(len(self._packed))
        self._owners.append(str(entry["image_id"]))
        self.used.setdefault(category, number)
        self.boxes += bool(box)
        self.poses += is_pose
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
    """A split may have several files. An image that they share is one frame with all its shapes."""

    title = "COCO JSON"
    packages = ("pycocotools",)

    def __init__(self, root: Path, splits: Mapping[str, str]) -> None:
        super().__init__(root, splits)
        self._files: dict[str, _File] = {}
        self._located: dict[str, tuple[str, dict[str, int]]] = {}
        self._peers: dict[Path, list[str]] = {}  # for each file, all the files of its role

    @classmethod
    def find_splits(cls, root: Path) -> Mapping[str, str]:
        return {split: names[0] for split, names in _files_by_split(root).items()}

    @cached_property
    def _names(self) -> dict[str, list[str]]:
        return _files_by_split(self.root)

    def description_files(self) -> Iterable[str]:
        splits = (*self.splits_in_use, *self.splits_for("test"))
        return [*(name for split in splits for name in self._names[split]), "class_names.txt"]

    def _file(self, name: str) -> _File:
        if name not in self._files:
            self._files[name] = _File(self.root / name)
        return self._files[name]

    def own_classes(self) -> Iterable[str]:
        """Yield the categories, except Roboflow's added parent, which may have a child's name."""
        for file in (self._file(n) for split in self.splits_in_use for n in self._names[split]):
            parents = [category.get("supercategory") for category in file.categories.values()]
            for number, category in file.categories.items():
                is_parent = category.get("supercategory") == "none" and category["name"] in parents
                if number in file.used or not is_parent:
                    yield category["name"]

    def entries(self, split: str, index: FileIndex) -> Iterable[Entry]:
        """Return the entries. An image belongs to the first file of its role that lists it."""
        splits = self.splits_for(role_of(split) or "train")
        peers = {
            name: s for s in (splits if split in splits else [split]) for name in self._names[s]
        }
        rows = {name: self._rows(name, peer, index)[1] for name, peer in peers.items()}
        drawn = {
            image
            for name in peers
            for image, row in rows[name].items()
            if self._file(name).drawn_rows[row]
        }
        taken = set() if role_of(split) else self._held_out(index)
        entries = []
        for name, peer in peers.items():
            if peer == split:
                self._peers[self.root / name] = list(peers)
                self._note_annotations(index, name, list(peers))
                folder = self._rows(name, split, index)[0]
                images = [i for i in rows[name] if i not in taken and not is_set_aside(index, i)]
                undrawn = [image for image in images if image not in drawn]
                report_undrawn(index, self.root / name, undrawn, len(images))
                for image in images:
                    entries.append(
                        Entry(image, split_suffix(image.removeprefix(f"{folder}/"))[0], name)
                    )
            taken.update(rows[name])
        return entries

    def _held_out(self, index: FileIndex) -> set[str]:
        """Return the validation and test images, which a file of all images would list too."""
        images: set[str] = set()
        for split in (*self.splits_for("val"), *self.splits_for("test")):
            for name in self._names[split]:
                with suppress(UserError):  # reported when that split is opened
                    images.update(self._rows(name, split, index)[1])
        return images

    def _note_annotations(self, index: FileIndex, name: str, peers: list[str]) -> None:
        """Refuse files that hold only poses or boxes, and count what is not drawn as an outline."""
        file = self._file(name)
        outlines = {n: len(f := self._file(n)) - f.boxes - len(f.unusable) for n in peers}
        if file.poses and not any(outlines.values()):
            raise UserError(
                f"{file.path} holds pose labels (key points), which cover no area. Export "
                "polygons or masks."
            )
        if file.boxes and not outlines[name] and any(outlines.values()):
            index.warnings.append(
                f"All {file.boxes} shapes in {file.path} are only boxes, and are filled."
            )
        else:
            self.note_boxes(index, file.path, file.boxes, outlines[name])
        if file.unusable:
            index.warnings.append(
                f"{len(file.unusable)} of {len(file)} annotations in {file.path} are not used: "
                "they are key points, have no outline, or have under three points. The first has "
                f"the id {file.unusable[0]}. Draw them as polygons if they should count."
            )

    def _rows(self, name: str, split: str, index: FileIndex) -> tuple[str, dict[str, int]]:
        """Return the folder of a file's images, and each image's row in the file by its path."""
        if name not in self._located:
            folder, paths = self._locate(name, split, index)
            rows = {path: row for row, path in enumerate(paths)}
            for row, path in enumerate(paths):
                if rows[path] != row:
                    raise UserError(f"{self.root / name} lists the image {path} twice. {_AGAIN}.")
            self._located[name] = folder, rows
        return self._located[name]

    def _locate(self, name: str, split: str, index: FileIndex) -> tuple[str, list[str]]:
        """Return the images' folder and their paths. Some tools write a server's paths."""
        names = [n.replace("\\", "/").removeprefix("./") for n, _, _ in self._file(name).images]
        beside, _, file_name = name.rpartition("/")
        folders = [beside, *_places(_subject(file_name)), *_places(split), "images", "data", ""]
        folders += [
            place for s in self.splits_for(role_of(split) or "train") for place in _places(s)
        ]
        inside = not any(n.startswith("/") or ".." in n.split("/") for n in names)
        base_names = [n.rpartition("/")[2] for n in names]
        spellings = [names, base_names] if inside else [base_names]
        for respell in (False, True):
            for candidates in spellings:
                for folder in folders:
                    sample = [joined(folder, n) for n in candidates[:: len(candidates) // 20 + 1]]
                    sample = as_on_disk(index, sample) if respell else sample
                    if not candidates or any(map(index.exists, sample)):
                        return folder, as_on_disk(index, [joined(folder, n) for n in candidates])
        raise UserError(
            f"{self.root / name} lists images such as {names[0]}, which are not in "
            f"{self.root}. Put them in {self.root / 'images'}, or export with the images."
        )

    def _listings(self, image: str, path: Path) -> Iterator[tuple[_File, int]]:
        """Yield each file that lists an image for the role of its label file, with its row."""
        for name in self._peers[path]:
            if (row := self._located[name][1].get(image)) is not None:
                yield self._files[name], row

    def part(self, image: str, path: Path) -> bytes | None:
        if path not in self._peers:
            return None
        return json.dumps(
            [
                (file.categories[category]["name"], *shape)
                for file, row in self._listings(image, path)
                for _, category, *shape in file.annotations(row)
            ]
        ).encode()

    def outlines(self, image: str, path: Path, size: Size) -> Iterable[Any]:
        for file, row in self._listings(image, path):
            if _is_stated_size(file, row, size):  # else `patches` has the better message
                for _, _, outline, box in file.annotations(row):
                    if (outline or box) and not isinstance(outline, dict):
                        yield from _polygons(outline, box)

    def patches(self, image: str, path: Path, size: Size) -> Iterable[shapes.Patch]:
        listings = self._listings(image, path)
        return shapes.smallest_on_top(
            patch for file, row in listings for patch in _patches(file, row, image, size)
        )


def _is_stated_size(file: _File, row: int, size: Size) -> bool:
    name, *stated = file.images[row]
    with reading(file.path, f"COCO JSON at the size of {name}", _AGAIN):
        return not all(stated) or list(map(float, stated)) == list(size)


def _polygons(outline: Any, box: Any) -> Any:
    outline = outline or shapes.box_outline(*box)
    return outline if isinstance(outline[0], list) else [outline]


def _patches(file: _File, row: int, image: str, size: Size) -> Iterator[shapes.Patch]:
    if not _is_stated_size(file, row, size):
        stated = file.images[row][1:]
        raise UserError(
            f"{file.path} says that {image} is {stated[0]}×{stated[1]}, but it is {size[0]}×"
            f"{size[1]}. Use the images that were labelled. If the tool ignored their EXIF "
            "rotation, set LABELS.ORIENTATION to stored."
        )
    for number, category, outline, box in file.annotations(row):
        if not (outline or box):
            continue
        name = file.categories[category]["name"]
        with reading(file.path, f"COCO JSON at annotation {number}", _AGAIN):
            if isinstance(outline, dict):
                patch = shapes.from_run_lengths(name, outline, size)
            else:
                patch = shapes.from_polygons(name, _polygons(outline, box), size)
        yield patch


def _too_few_points(outline: Any) -> bool:
    if not isinstance(outline, list):
        return False
    polygons = outline if isinstance(outline[0], list) else [outline]
    return all(isinstance(polygon, list) and len(polygon) < 6 for polygon in polygons)


def _turned(box: list[float], degrees: float) -> list[float]:
    """Return the corners of a box that is turned clockwise about its centre, as CVAT turns it."""
    corners = np.reshape(shapes.box_outline(*box), (4, 2))
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    centre = corners.mean(0)
    return ((corners - centre) @ [[cos, sin], [-sin, cos]] + centre).ravel().tolist()


def _places(split: str) -> list[str]:
    return [f"images/{split}", split, f"{split}/images"]


def _subject(name: str) -> str:
    return name.removesuffix(".json").removeprefix("instances_")


def _files_by_split(root: Path) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for folder in ("", *names_in(root, folders=True)):
        if role_of(folder) or folder in ("", "annotations", "default"):
            for name in _coco_files(root / folder):
                words = [folder, *re.split(r"[\W_]+", name)]
                split = next(filter(role_of, words), _subject(name))
                splits.setdefault(split, []).append(joined(folder, name))
    return splits


def _coco_files(folder: Path) -> list[str]:
    names = [name for name in names_in(folder) if name.lower().endswith(".json")]
    usual = [n for n in names if n.startswith("instances_") or n.endswith(".coco.json")]
    if len(names) - len(usual) > _MOST_FILES:
        return usual
    rest = [name for name in names if name not in usual]
    if not usual:
        return [name for name in rest if _is_coco(folder / name)]
    return usual + [n for n in rest if not n.startswith(_OTHER_TASKS) and _has_outlines(folder / n)]


def _is_coco(path: Path) -> bool:
    with reading(path, "JSON"), path.open("rb") as file:
        start = file.read(4096)
    keys = set(re.findall(rb'"(\w+)"\s*:', start))
    if path.name == "notes.json":  # Label Studio's list of categories, in its YOLO export
        keys.discard(b"categories")
    is_list = start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")
    return bool(keys & {b"images", b"annotations", b"categories", b"licenses"}) and not (
        is_list or keys & {b"shapes", b"completed_by"}
    )


def _has_outlines(path: Path) -> bool:
    """Return whether a file has every part of a COCO file of outlines, without parsing it."""
    if not _is_coco(path):
        return False
    keys = (b'"images"', b'"categories"', b'"image_id"', b'"segmentation"')
    with (
        reading(path, "JSON"),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return all(content.find(key) >= 0 for key in keys)
