"""Read COCO JSON, as COCO itself, CVAT, Roboflow and LabelMe's converter lay it out."""

import json
import marshal
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from unite.data.formats import painting
from unite.data.formats.class_names import name_of_class
from unite.data.formats.drawings import Drawing, Listing
from unite.data.formats.label_format import (
    AGAIN,
    LabelFormat,
    annotation_folders,
    files_in,
    split_named,
    start_of,
)
from unite.data.formats.paths import role_of
from unite.data.formats.shapes import Shape, box_outline, turned
from unite.data.index import FileIndex
from unite.data.marks.checksums import ACCEPTED_MARK, MARK, NO_CORNERS
from unite.data.marks.polygons import are_nudged
from unite.data.sources import Size
from unite.utils.errors import UserError
from unite.utils.files import read_text, reading
from unite.utils.parts import register

_MOST_FILES = 20  # a folder with more JSON files has one for each image
_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")
_NEEDED_KEYS = {
    "images": ("id", "file_name"),
    "annotations": ("image_id", "category_id"),
    "categories": ("id", "name"),
}


@dataclass
class _Annotation(Shape):
    """An annotation has polygons or run lengths as its segmentation, or else perhaps a box."""

    form: ClassVar[str] = "polygon"

    packed: bytes  # the segmentation and the box, since lists take ten times the memory

    @property
    def object_key(self) -> None:
        """Return None, since an annotation is a whole object, even if a tool repeats its id."""

    def outlines(self, size: Size) -> list[Any]:
        segmentation, box = marshal.loads(self.packed)
        if not self.form or isinstance(segmentation, dict):
            return []
        return _polygons(segmentation or box_outline(*box))

    def draw(self, size: Size) -> painting.Patch:
        segmentation, _ = marshal.loads(self.packed)
        if isinstance(segmentation, dict):
            return painting.from_run_lengths(segmentation, size)
        return painting.from_polygons(self.outlines(size), size)

    def place(self, position: int) -> str:
        return f"annotation {self.object_id}"

    def fingerprint(self) -> Any:
        return self.name, *marshal.loads(self.packed)


class _OnlyBox(_Annotation):
    form = "box"


class _WithoutArea(_Annotation):
    form = ""


class _Packed(NamedTuple):
    """This stands for an annotation while its file is parsed, until its class's name is known."""

    id: Any
    image_id: Any
    category_id: Any
    sort: type[_Annotation]
    content: bytes
    is_crowd: bool
    is_pose: bool


@register("coco")
class Coco(LabelFormat):
    """A split may have several files. An image that they share is one frame with all its shapes."""

    title = "COCO JSON"
    names_images_exactly = True

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._classes: dict[Path, list[str]] = {}  # by file
        self._files_with_poses: set[Path] = set()

    def find_files(self) -> Iterable[Path]:
        return [path for folder in annotation_folders(self.root) for path in _coco_files(folder)]

    def splits_of(self, file: str) -> list[str]:
        split = split_named(file)
        return [split if role_of(split) else _subject(file)]

    def image_folders(self, file: str, split: str) -> list[str]:
        named = [_subject(file), split]
        usual = [posixpath.dirname(file), *_places(named), "images", "data", ""]
        return [*usual, *_places(self.splits_for(role_of(split) or "train"))]

    def read(self, path: Path) -> Iterator[Drawing]:
        content = _parse(path)
        (split,) = self.splits_of(path.relative_to(self.root).as_posix())
        names = {str(c["id"]): name_of_class(c["name"], c["id"]) for c in content["categories"]}
        by_image: dict[str, list[_Packed]] = {str(i["id"]): [] for i in content["images"]}
        for position, entry in enumerate(content.pop("annotations")):
            entry = entry._replace(id=position) if entry.id is None else entry
            if (image_id := str(entry.image_id)) not in by_image:
                raise _lacking(path, entry.id, f"image_id {image_id}", "images")
            by_image[image_id].append(entry)
        used = set()
        for image in content["images"]:
            size = image.get("height"), image.get("width")
            drawing = Drawing(image_name(str(image["file_name"])), size=size, split=split)
            for entry in by_image.pop(str(image["id"])):
                used.add(category := str(entry.category_id))
                if category not in names:
                    raise _lacking(path, entry.id, f"category_id {category}", "categories")
                shape = entry.sort(
                    names[category], entry.content, object_id=entry.id, is_crowd=entry.is_crowd
                )
                drawing.shapes.append(shape)
                if not shape.form:
                    drawing.unused.append("key points, or have no outline or under three points")
                    if entry.is_pose:
                        self._files_with_poses.add(path)
            drawing.is_untouched = _is_untouched(drawing, image.get(MARK))
            drawing.is_prediction = MARK in image or ACCEPTED_MARK in image
            yield drawing
        # Roboflow adds a parent category, which may have a child's name.
        parents = [category.get("supercategory") for category in content["categories"]]
        self._classes[path] = [
            name
            for (number, name), parent in zip(names.items(), parents, strict=True)
            if number in used or not (parent == "none" and name in parents)
        ]

    def stated_classes(self) -> Iterator[str]:
        for split in self.splits_in_use:
            self.drawings_of(split)
            for file in self.files[split]:
                yield from self._classes[self.root / file]

    def listings_by_image(self, split: str, index: FileIndex) -> dict[str, list[Listing]]:
        """Give each image the listings of all files of its role, in the first split that has it."""
        by_image: dict[str, list[Listing]] = {}
        for peer in self.peers_of(split):
            for listing in self.listings(peer, index):
                earlier = by_image.setdefault(listing.image, [])
                if earlier and earlier[-1].label == listing.label:
                    path = self.root / listing.label
                    raise UserError(f"{path} lists the image {listing.image} twice. {AGAIN}.")
                earlier.append(listing)
        for path in (self.root / file for file in self.files[split]):
            if path in self._files_with_poses and not self.has_outlines(split):
                raise UserError(
                    f"{path} holds pose labels (key points), which cover no area. Export polygons "
                    "or masks."
                )
        taken: set[str] = set()
        for other in self.splits_before(split):
            with suppress(UserError):  # reported when that split is opened
                taken.update(listing.image for listing in self.listings(other, index))
        images = (listing.image for listing in self.listings(split, index))
        return {image: by_image[image] for image in images if image not in taken}


def _is_untouched(drawing: Drawing, mark: object) -> bool:
    """Return whether an image's annotations are as `predict` wrote them."""
    if not drawing.shapes:
        return mark == NO_CORNERS
    rings = []
    for shape in drawing.shapes:
        try:
            corners = [np.array(ring, float).reshape(-1, 2) for ring in shape.outlines((0, 0))]
        except (TypeError, ValueError, LookupError):  # reported when the shape is drawn
            return False
        if not corners:
            return False
        rings += [(shape.name, ring) for ring in corners]
    return are_nudged(rings)


def _parse(path: Path) -> dict[str, Any]:
    """Return a file's content with its annotations packed, and check each entry's keys."""
    content = json.loads(read_text(path), object_hook=_pack)
    for key, needed in _NEEDED_KEYS.items():
        if not isinstance(content.get(key), list):
            raise ValueError(f"it has no list of {key}")
        seen = set()
        for position, entry in enumerate(content[key], start=1):
            if isinstance(entry, _Packed) and key == "annotations":
                continue
            where = f"{path}: entry {position} of {key}"
            if lacking := [n for n in needed if not isinstance(entry, dict) or n not in entry]:
                raise UserError(f"{where} has no {lacking[0]}. {AGAIN}.")
            if str(entry["id"]) in seen:
                raise UserError(f"{where} repeats the id {entry['id']}. {AGAIN}.")
            seen.add(str(entry["id"]))
    return content


def _lacking(path: Path, number: Any, what: str, key: str) -> UserError:
    return UserError(
        f"{path}: annotation {number} has {what}, which is not among its {key}. {AGAIN}."
    )


def _pack(entry: dict[str, Any]) -> Any:
    """Return an annotation packed, and any other object of the file as it is."""
    if "image_id" not in entry or "category_id" not in entry:
        return entry
    outline, is_pose = entry.get("segmentation"), bool(entry.get("keypoints"))
    outline = outline if outline != [[]] else None
    box = None if outline or is_pose else entry.get("bbox")
    attributes = entry.get("attributes")
    if box and isinstance(attributes, dict) and attributes.get("rotation"):  # from CVAT
        corners = np.reshape(box_outline(*box), (4, 2))
        outline, box = [turned(corners, float(attributes["rotation"]), *corners.mean(0))], None
    has_area = outline and not _too_few_points(outline)
    sort = _OnlyBox if box else _Annotation if has_area else _WithoutArea
    ids = entry.get("id"), entry["image_id"], entry["category_id"]
    return _Packed(*ids, sort, marshal.dumps((outline, box)), bool(entry.get("iscrowd")), is_pose)


def _polygons(outline: list[Any]) -> list[Any]:
    return outline if isinstance(outline[0], list) else [outline]


def _too_few_points(outline: Any) -> bool:
    return isinstance(outline, list) and all(
        isinstance(polygon, list) and len(polygon) < 6 for polygon in _polygons(outline)
    )


def image_name(stated: str) -> str:
    """Return an image's path under its folder. Of a server's path, only the name counts."""
    parts = stated.replace("\\", "/").split("/")
    return parts[-1] if not parts[0] or ".." in parts else stated


def _places(splits: Iterable[str]) -> list[str]:
    return [place for split in splits for place in (f"images/{split}", split, f"{split}/images")]


def _subject(file: str) -> str:
    return posixpath.basename(file).removesuffix(".json").removeprefix("instances_")


def _coco_files(folder: Path) -> list[Path]:
    paths = files_in(folder, ".json")
    usual = [p for p in paths if p.name.startswith("instances_") or p.name.endswith(".coco.json")]
    if len(paths) - len(usual) > _MOST_FILES:
        return usual
    rest = [path for path in paths if path not in usual]
    if not usual:
        return [path for path in rest if is_coco(path)]
    return usual + [p for p in rest if not p.name.startswith(_OTHER_TASKS) and _has_outlines(p)]


def is_coco(path: Path) -> bool:
    start = start_of(path, 4096)
    keys = set(re.findall(rb'"(\w+)"\s*:', start))
    if path.name == "notes.json":  # Label Studio's list of categories, in its YOLO export
        keys.discard(b"categories")
    is_list = start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")
    return bool(keys & {b"images", b"annotations", b"categories", b"licenses"}) and not (
        is_list or keys & {b"shapes", b"completed_by"}
    )


def _has_outlines(path: Path) -> bool:
    """Return whether a file has every part of a COCO file of outlines, without parsing it."""
    if not is_coco(path):
        return False
    with reading(path, "JSON"):
        content = path.read_bytes()
    keys = (b'"images"', b'"categories"', b'"image_id"', b'"segmentation"')
    return all(key in content for key in keys)
