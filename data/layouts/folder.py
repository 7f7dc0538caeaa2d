"""Read the user's data: a folder in one of the label formats, with other labels beside."""

import json
import math
import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from unite.data.account import what_it_holds
from unite.data.formats import FORMATS, overhang
from unite.data.formats.base import Entry, Format
from unite.data.formats.class_names import listed_names
from unite.data.formats.label_format import LabelFormat
from unite.data.formats.masks import MaskFormat
from unite.data.formats.matching import UNLABELLED, report_orphans
from unite.data.formats.object_masks import CellposeMasks, MaskForEachObject, joined_masks
from unite.data.formats.paths import joined, names_in, role_of, stems_under
from unite.data.formats.photos import Photos
from unite.data.formats.plain import label_folders
from unite.data.frames import FileFrames, Frames, spread
from unite.data.geometry.camera import CAMERA_SUFFIXES, Camera, given_camera, read_camera
from unite.data.geometry.derived_normals import normals_from_depth
from unite.data.index import FileIndex
from unite.data.labels import OBJECTS, ClassMap, DepthMap, LabelKind, NormalMap, ObjectMap
from unite.data.labels.depth_map import read_depth_values
from unite.data.labels.object_map import AS_OBJECTS, looks_like_objects, renumbered, stored_numbers
from unite.data.layouts.beside import in_own_folders, labels_beside, orphans_of
from unite.data.layouts.untouched import has_own_labels, report_untouched, without_untouched
from unite.data.points import table as points
from unite.data.points.masks import Cell, Footprint, cells_of, paint
from unite.data.points.masks import spread as spread_points
from unite.data.scenes.choice import reader_of
from unite.data.scenes.frames import BlockFrames, SceneOptions, Scenes
from unite.data.sources import FileSource, Size, source_at, sources_in
from unite.data.sources.arrays import upright
from unite.data.sources.photos import needs_stretch
from unite.utils.errors import UserError
from unite.utils.files import (
    IMAGE_SUFFIXES,
    LABEL_SUFFIXES,
    TIFF_SUFFIXES,
    files_under,
    read_text,
)
from unite.utils.isolation import cached_for_the_call

_N_TRIED = 5
_LARGEST_TRIED = 2**24  # pixels of a mask that is read only for a hint
_GEOMETRY = ("normal", "depth")
_USUAL = ("seg", OBJECTS, *_GEOMETRY)

_cached_extent = cached_for_the_call(overhang.extent_of)  # a command opens a split many times


@dataclass(frozen=True)
class Folder:
    """A folder holds the path of the user's data set, and the settings for reading it."""

    path: Path
    format: str = "auto"
    void_uncovered: bool = False
    orientation: str = "auto"
    camera: str | Sequence[float] = ""
    depth: DepthMap = DepthMap()  # noqa: RUF009  # for normals that are derived
    classes: tuple[str, ...] = ()  # of `seg`, where the settings give them
    footprint: Footprint = Footprint()  # noqa: RUF009
    spreads_points: bool = False
    scenes: SceneOptions = SceneOptions()  # noqa: RUF009
    to_label: bool = False  # whether to keep the images with no label, and to leave out points.csv

    @property
    def reader(self) -> Format:
        return reader_of(self.path, self.format, self.scenes)

    @property
    def points_file(self) -> Path:
        """Return the path of points.csv: in the reader's root if it is there, or else in `path`."""
        inner = self.reader.root / points.FILE
        return inner if inner.is_file() else self.path / points.FILE

    @property
    def point_rows(self) -> Sequence[points.Row]:
        return points.read_points(self.points_file).rows

    def class_names(self, task: str) -> tuple[str, ...]:
        """Return a task's class names, or nothing if only the settings can name them."""
        if task == "seg":
            names = self.reader.class_names
            if not names and self.point_rows and (self.classes or self.has_mask_files()):
                return ()
            return points.with_classes_of(self.point_rows, names)
        return listed_names(self.reader.root / class_file(task))

    def has_labels(self, task: str) -> bool:
        if task == "seg" and isinstance(self.reader, Scenes):
            return self.reader.has_classes
        if task == "seg" and (self.reader.has_masks or any(r.point.name for r in self.point_rows)):
            return True
        if task == OBJECTS:
            return self.has_objects()
        return self._has_files(task) or (task == "normal" and self.derives_normals())

    def has_objects(self) -> bool:
        """Return whether any of the labels tell objects apart, as shapes do."""
        return self._has_files(OBJECTS) or self.reader.has_objects()

    def has_object_masks(self) -> bool:
        """Return whether there are masks that serve only to tell objects apart."""
        if isinstance(reader := self.reader, Scenes):
            return reader.has_object_masks()
        return self._has_files(OBJECTS) or isinstance(reader, CellposeMasks | MaskForEachObject)

    def reader_gives_objects(self) -> bool:
        """Return whether the objects are in the format's files. A folder instances/ goes first."""
        return self.reader.has_objects() and not self._has_files(OBJECTS)

    def has_mask_files(self) -> bool:
        return not self.reader.has_masks and self._has_files("seg")

    def objects_among_masks(self, task: str) -> str:
        """Return a message if a few of a task's masks of classes look like objects, or else ""."""
        with suppress(UserError):  # raised later, when a run opens the folder
            frames = self.open("train", [task])
            names = (frames.labelled(index).get(task) for index in spread(frames, _N_TRIED))
            sources = [source_at(frames.root / name) for name in names if name]
            masks = {s: stored_numbers(s) for s in sources if math.prod(s.size) <= _LARGEST_TRIED}
            several = [source for source, numbers in masks.items() if renumbered(numbers).max() > 1]
            alike = [source for source in several if looks_like_objects(masks[source])]
            if 2 * len(alike) > len(several):
                return f"{alike[0]} {AS_OBJECTS}"
        return ""

    def has_narrow_images(self) -> bool:
        """Return whether most sampled training images have over 8 bits but a narrow range."""
        with suppress(UserError):  # raised later, when a run opens the folder
            frames = self.open("train", [])
            tried = spread(frames, min(_N_TRIED, len(frames)))
            narrow = [needs_stretch(frames.source(index)) for index in tried]
            return 2 * sum(narrow) > len(narrow)
        return False

    def cameras_depth_unit(self) -> float:
        """Return the metres in a step of the first depth file, if its camera states them, or 0."""
        with suppress(UserError):  # raised later, when a run opens the folder
            frames = self.open("train", ["depth"])
            first = next(filter(frames.labelled, range(len(frames))), None)
            if first is not None:
                _, depth, *cameras = frames.files(first)
                camera = read_camera(cameras[0]) if cameras else given_camera(self.camera)
                if camera and read_depth_values(source_at(depth)).dtype.kind != "f":
                    return camera.depth_unit
        return 0.0

    def open(self, role: str, tasks: Sequence[str]) -> Frames:
        reader, index = self.reader, FileIndex(self.reader.root)
        if isinstance(reader, Scenes):
            if self.to_label or self.point_rows:
                raise UserError(
                    f"{self.path} is read as {reader.title}, which take no {points.FILE}. Draw "
                    "more shapes in QGIS, or correct those of `predict --format gpkg`."
                )
            return BlockFrames(reader, role, tasks, self.void_uncovered)
        if isinstance(reader, Photos) and not (self.to_label or any(map(self.has_labels, _USUAL))):
            raise UserError(self._nothing(role))
        has_points = "seg" in tasks and not self.to_label and self.point_rows
        clicked = self._clicked(index, role) if has_points else {}
        derived = "normal" in tasks and self.derives_normals()
        for split in reader.splits_for(role):
            entries = self._entries(split, index)
            labels = {task: self._labels(index, split, entries, task) for task in tasks}
            for image in (entry.image for entry in entries if entry.image in clicked):
                labels["seg"].setdefault(image, [os.path.relpath(self.points_file, reader.root)])
            if self.spreads_points and "seg" in tasks:
                labels |= self._surfaces(index, split, entries, tasks, clicked)
            self._add(index, role, split, entries, labels, tasks)
        report_untouched(index, role)
        if not (len(index) or index.problems or index.missing):
            raise UserError(self._nothing(role))
        if not (len(index) or index.problems):
            index.problems.append(
                f"No {role} label of {self.path}, read as {reader.title}, has its image. "
                f"{index.missing[0]} The folder holds {what_it_holds(self.path)}. Restore the "
                "images, or export with the images."
            )
        return _Frames(index, self, derived, clicked)

    def _entries(self, split: str, index: FileIndex) -> list[Entry]:
        """Return a split's entries. Unlabelled images have a folder, as most tools omit them."""
        entries = list(self.reader.entries(split, index))
        if split in self.reader.splits_for("train")[:1] and (self.to_label or self.point_rows):
            more, known = stems_under(index, UNLABELLED, IMAGE_SUFFIXES), {e.image for e in entries}
            entries += [Entry(image, key) for key, image in more.items() if image not in known]
        return entries

    def _labels(
        self, index: FileIndex, split: str, entries: Sequence[Entry], task: str
    ) -> dict[str, list[str]]:
        if task == "normal" and self.derives_normals():
            depths = self._with_cameras(index, split, entries)
            return {image: files for image, files in depths.items() if self.camera or files[1:]}
        if task == "depth":  # a camera's file may give the unit
            return self._with_cameras(index, split, entries)
        return self._files(index, split, entries, task)

    def _surfaces(
        self,
        index: FileIndex,
        split: str,
        entries: Sequence[Entry],
        tasks: Sequence[str],
        clicked: Collection[str],
    ) -> dict[str, dict[str, list[str]]]:
        """Return the normal and depth files of the images with points, if those are not tasks."""
        if not (clicked or self.reader.may_hold_points):
            return {}
        extra_tasks = [task for task in _GEOMETRY if task not in tasks and self.has_labels(task)]
        if not extra_tasks:
            return {}
        wanted = set(clicked)
        for image, _, label in entries:
            with suppress(UserError):  # reported later, when the frame is read
                if label and self.reader.points(index.root / label):
                    wanted.add(image)
        labels = {task: self._labels(index, split, entries, task) for task in extra_tasks if wanted}
        return {
            task: {i: files[i] for i in wanted & files.keys()} for task, files in labels.items()
        }

    def _clicked(self, index: FileIndex, role: str) -> dict[str, list[points.Row]]:
        """Return the rows that have a class, by image."""
        reader, path = self.reader, self.points_file
        unchecked = FileIndex(reader.root)
        images = (e.image for s in reader.splits_in_use for e in self._entries(s, unchecked))
        clicked, lost = points.by_image([r for r in self.point_rows if r.point.name], images, path)
        if lost and role == "train":
            index.n_incomplete += len({row.image for row in lost})
            index.missing.append(
                f"{path}, line {lost[0].line}: {lost[0].image} is no training or validation image "
                f"of {self.path}. Correct the name, or put the image in {reader.root / UNLABELLED}."
                f" Rows like it: {len(lost)}."
            )
        names = self.classes or self.class_names("seg")
        if new := points.with_classes_of(self.point_rows, names)[len(names) :]:
            index.problems.append(
                f"{path} has the class {new[0]!r}, which CLASS_NAMES lacks. Correct the name, add "
                "it there, or if a run was trained without it, train a new one."
            )
        listed = self.reader.class_names
        if listed and role == "train" and (new := self.class_names("seg")[len(listed) :]):
            index.warnings.append(f"{path} adds these classes: {', '.join(new)}.")
        return clicked

    def _nothing(self, role: str) -> str:
        if self.reader.has_masks:
            return f"{self.path}, read as {self.reader.title}, has no {role} images. Export some."
        holds = what_it_holds(self.path)
        for table in files_under(self.path, {".csv"}, depth=2):
            if re.search("rle|encodedpixels", read_text(self.path / table, 200), re.I):
                return (
                    f"{self.path / table} holds run lengths, and does not tell whether they run "
                    "along rows or columns. Decode them, and save them as PNG masks."
                )
        xml = next(files_under(self.path, {".xml"}, depth=3), None)
        if xml and re.search(r"<annotation\b", read_text(self.path / xml, 200)):
            return (
                f"{self.path / xml} is Pascal VOC's XML, which holds boxes and no masks. Export "
                "polygons as COCO JSON, or masks."
            )
        titles = ", ".join(form.title for form in FORMATS.values() if form.has_masks)
        if isinstance(self.reader, Photos) and self.reader.splits_for(role):
            return (
                f"{self.path} has no labels that unite reads. It holds {holds}. To label its "
                f"photos, run `unite label {shlex.quote(str(self.path))}`. Or put images in "
                f"images/ and masks in seg/, or give an unzipped export: {titles}. For another "
                "format, name a plug-in that reads it in PLUGINS."
            )
        return (
            f"{self.path / role / 'images'} is missing or holds no image, and {self.path} is no "
            f"export that unite reads. It holds {holds}. Put the images in that folder, or give "
            f"DATASET_DIR an unzipped export: {titles}. For another format, name a plug-in that "
            "reads it in PLUGINS."
        )

    def _has_files(self, task: str) -> bool:
        if isinstance(self.reader, Scenes):
            return False
        if isinstance(self.reader, Photos):
            return self.reader.has_files(task)
        splits, root = self.reader.splits_in_use, self.reader.root
        folders = (name for split in ("", *splits) for name in label_folders(root, split, task))
        return any(task == "seg" or has_own_labels(root / name) for name in folders)

    def derives_normals(self) -> bool:
        places = [self.reader.root / split for split in ("", *self.reader.splits_in_use)]
        names = ["camera", *(f"camera{suffix}" for suffix in CAMERA_SUFFIXES)]
        known = self.camera or any((place / name).exists() for place in places for name in names)
        return bool(known) and self._has_files("depth") and not self._has_files("normal")

    def _files(
        self, index: FileIndex, split: str, entries: Sequence[Entry], task: str
    ) -> dict[str, list[str]]:
        """Return a task's label files, by image."""
        self.reader.note_role(index, split)
        if task == "seg" and isinstance(self.reader, MaskFormat):
            self.reader.note_palettes(index)
        if task == "seg" and self.reader.has_masks:
            return without_untouched(index, {e.image: [e.label] for e in entries if e.label})
        if task == OBJECTS and self.reader_gives_objects():
            if isinstance(self.reader, LabelFormat):
                self.reader.note_crowds(index, split)
            files = ((entry.image, self.reader.object_files(entry, index)) for entry in entries)
            return {image: names for image, names in files if names}
        keys = [entry.key for entry in entries]
        by_key, orphans = labels_beside(index, split, task, keys, LABEL_SUFFIXES)
        labels = {key: [name] for key, name in by_key.items()}
        if task == OBJECTS and orphans:
            unmatched = [key for key in keys if key not in labels]
            folder = label_folders(index.root, split, task)[0]
            by_folder, orphans = in_own_folders(folder, unmatched, orphans)
            labels |= by_folder
        if orphans:
            orphans = orphans_of(self.reader, index, split, task, entries, orphans)
        if orphans and not labels and role_of(split) != "val":
            index.problems.append(
                f"{(index.root / orphans[0]).parent} holds no {task} label with an image's stem "
                f"({orphans[0]} matches none). Name each label as its image."
            )
        else:
            report_orphans(index, orphans)
        return without_untouched(
            index, {e.image: labels[e.key] for e in entries if e.key in labels}
        )

    def _with_cameras(
        self, index: FileIndex, split: str, entries: Sequence[Entry]
    ) -> dict[str, list[str]]:
        """Return each image's depth file, and any camera file unless the settings give a camera."""
        depths = self._files(index, split, entries, "depth")
        if self.camera:
            return depths
        by_key, _ = labels_beside(index, split, "camera", [e.key for e in entries], CAMERA_SUFFIXES)
        names = [joined(at, f"camera{suffix}") for at in (split, "") for suffix in CAMERA_SUFFIXES]
        shared = next(filter(index.exists, names), "")
        cameras = {entry.image: by_key.get(entry.key, shared) for entry in entries}
        return {
            image: [*files, cameras[image]] if cameras[image] else files
            for image, files in depths.items()
        }

    def _add(
        self,
        index: FileIndex,
        role: str,
        split: str,
        entries: Sequence[Entry],
        labels: Mapping[str, Mapping[str, list[str]]],
        tasks: Sequence[str],
    ) -> None:
        """Add the entries to `index`. Leave out images with no label, except in plain folders.

        With points, images that have normals or depth stay, so that all tasks hold out the same
        images.
        """
        partly = tasks and self.reader.has_masks
        if self.point_rows or self.to_label:
            partly = tasks and not (self.to_label or any(map(self.has_labels, _GEOMETRY)))
        predicted = {image for image, _ in index.untouched} if tasks and not self.to_label else ()
        for image, key, _ in entries:
            image_labels = {task: files[image] for task, files in labels.items() if image in files}
            if image_labels.keys() & tasks or not (partly or image in predicted):
                _add_pages(index, key, image, image_labels)
            else:
                index.left_out[image] = "images that have no label"
        if self.to_label:
            return
        dropped = index.left_out.keys() & predicted  # which have a warning of their own
        entries = [entry for entry in entries if entry.image not in dropped]
        for task in tasks:
            if task in ("seg", OBJECTS) and self.reader.has_masks and index.missing and not index:
                continue  # `open` says that no label has its image
            if entries and not labels[task] and (role == "train" or not any(labels.values())):
                hint = ", give depth and a camera.json" if task == "normal" else ""
                hint += ", correct or accept the predictions" if predicted else ""
                index.problems.append(
                    f"{index.root / split / task} holds no {task} label with an image's stem. "
                    f"Put them there, named as their images{hint}, or drop {task} from MTL.TASKS."
                )
            elif unlabelled := len(entries) - len(labels[task]):
                index.warnings.append(
                    f"{unlabelled} of {len(entries)} {role} images are unlabelled for {task}."
                )


def _add_pages(index: FileIndex, key: str, image: str, labels: Mapping[str, list[str]]) -> None:
    """Add one frame, or one for each page of a TIFF stack, whose labels must be stacks as long."""
    if not image.lower().endswith(TIFF_SUFFIXES):
        return index.add(key, image, labels)

    def pages(name: str) -> list[str]:
        path = index.root / name
        return [name + page.name.removeprefix(str(path)) for page in sources_in(path)]

    try:
        if len(images := pages(image)) == 1:
            return index.add(key, image, labels)
        stacks = {task: pages(files[0]) for task, files in labels.items()}
    except UserError:  # a damaged file, which is reported or skipped when its frame is read
        return index.add(key, image, labels)
    for task, stack in stacks.items():
        if len(stack) != len(images):
            return index.problems.append(
                f"{index.root / image} has {len(images)} pages, but {labels[task][0]} has "
                f"{len(stack)}. Save the labels as a stack with a page for each, or each page as a "
                "file."
            )
    for number, page in enumerate(images):
        index.add(key, page, {t: [stacks[t][number], *files[1:]] for t, files in labels.items()})


def class_file(task: str) -> str:
    """Return the name of the file that lists a task's classes."""
    return "class_names.txt" if task == "seg" else f"{task}_class_names.txt"


class _Frames(FileFrames):
    def __init__(
        self,
        index: FileIndex,
        folder: Folder,
        derived: bool,
        clicked: Mapping[str, list[points.Row]],
    ) -> None:
        super().__init__(index)
        self._clicked, self._points_file = clicked, folder.points_file
        self.may_hold_points = bool(clicked) or folder.reader.may_hold_points
        self._classes = folder.classes or (
            folder.class_names("seg") if self.may_hold_points else ()
        )
        self._folder, self._reader, self._derived = folder, folder.reader, derived
        self._derived |= self.may_hold_points and folder.spreads_points and folder.derives_normals()
        self._camera = given_camera(folder.camera) if self._derived else None
        places = (*self._reader.splits_for("train"), "")
        names = (joined(at, f"camera{suffix}") for at in places for suffix in CAMERA_SUFFIXES)
        self._cameras = [name for name in names if (index.root / name).is_file()]
        lists = (name for name in names_in(index.root) if name.endswith("_class_names.txt"))
        self.description_files = [*self._reader.description_files(), *lists, *self._cameras]
        self._reader_gives_objects = folder.reader_gives_objects()
        self.format = self._reader.title
        if clicked:
            has_others = self._reader.has_masks or folder.has_mask_files()
            self.format = f"{self.format}, and {points.FILE}" if has_others else points.FILE
        if derived:
            self.format += ", with normals derived from depth"
        extents = self._sampled_extents() if isinstance(self._reader, LabelFormat) else []
        self._has_uncut_shapes = overhang.are_uncut(extents)
        self.problems = [*self.problems, *overhang.problems_of_split(extents)]

    def _sampled_extents(self) -> list[overhang.Extent]:
        extents = []
        for index in spread(self, min(overhang.N_TRIED, len(self))):
            labels = self.labelled(index)
            label = labels.get("seg") or (self._reader_gives_objects and labels.get(OBJECTS))
            with suppress(UserError):  # reported when the frame is read
                if label and not label.endswith(points.FILE):
                    size, orientation, *_ = self.source(index).header
                    if self._folder.orientation == "stored" and orientation > 4:
                        size = size[::-1]
                    name = self.name(index)
                    extents.append(_cached_extent(self._reader, name, self.root / label, size))
        return [extent for extent in extents if extent]

    def files(self, index: int) -> list[Path]:
        files = super().files(index)
        return [*files, self._points_file] if self.name(index) in self._clicked else files

    def parts(self, index: int) -> dict[Path, bytes]:
        image, paths = self.name(index), super().files(index)[1:]
        parts = {path: part for path in paths if (part := self._reader.part(image, path))}
        if image in self._clicked:
            parts[self._points_file] = json.dumps([r.point for r in self._clicked[image]]).encode()
        return parts

    def grouping(self, index: int) -> bytes:
        return self._reader.grouping(self.name(index), self.root / self.labelled(index)[OBJECTS])

    def point_rows(self, index: int) -> Sequence[points.Row]:
        return points.standing(self._clicked.get(self.name(index), ()))

    def camera(self, index: int) -> Camera | None:
        names = self.index.labels(index).get("normal", [])[1:] or self._cameras
        return self._camera or (read_camera(self.index.root / names[0]) if names else None)

    def doubts(self, index: int) -> list[str]:
        unsure = self._folder.orientation == "auto" and not self._reader.surely_upright
        drawn = any(not name.endswith(points.FILE) for name in self.labelled(index).values())
        if unsure and drawn and self.source(index).header.orientation != 1:
            return [
                "the photo has an EXIF rotation, and its labels are taken as upright. Set "
                "LABELS.ORIENTATION to upright, or to stored if they were drawn without it"
            ]
        return []

    def read_label(
        self, index: int, task: str, kind: LabelKind, source: FileSource, size: Size | None
    ) -> np.ndarray:
        turn = self.source(index).header.orientation if self._folder.orientation == "stored" else 1
        if task == "normal" and self._derived and isinstance(kind, NormalMap):
            return self._normals(source, self.companions(index, task), turn, kind)
        if isinstance(kind, NormalMap) and turn != 1:
            raise UserError(
                f"{source} holds directions, which LABELS.ORIENTATION cannot turn. Save the "
                "photo and all its labels upright, or derive normals from depth."
            )
        if task == "seg" and isinstance(kind, ClassMap):
            return self._mask(index, source, kind, size or self.source(index).size, turn)
        if task == OBJECTS and isinstance(kind, ObjectMap):
            return self._objects(index, size, turn)
        if task == "depth" and isinstance(kind, DepthMap) and not kind.unit:
            cameras = self.companions(index, task)
            camera = read_camera(cameras[0]) if cameras else given_camera(self._folder.camera)
            kind = replace(kind, camera_unit=camera.depth_unit) if camera else kind
        label = kind.read(source)
        return label if turn == 1 else upright(label, turn)

    def _objects(self, index: int, size: Size | None, turn: int) -> np.ndarray:
        sources = [source_at(self.root / name) for name in self.index.labels(index)[OBJECTS]]
        first = sources[0].file
        if self._reader_gives_objects:
            image, size = self.name(index), size or self.source(index).size
            stored = size[::-1] if turn > 4 else size
            ids = self._reader.objects(image, sources, stored, self._folder.void_uncovered)
            if not self._has_uncut_shapes:
                overhang.refuse_far(overhang.extent_of(self._reader, image, first, stored))
        elif sources[1:] or first.parent.name == Path(self.name(index)).stem != first.stem:
            ids = joined_masks(sources)  # from instances/STEM/
        else:
            ids = ObjectMap().read(sources[0])
        return ids if turn == 1 else upright(ids, turn)

    def _mask(
        self, index: int, label: FileSource, kind: ClassMap, size: Size, turn: int
    ) -> np.ndarray:
        image, path, folder = self.name(index), label.file, self._folder
        mask = np.full(size, kind.invalid)
        source = f"{self._points_file}, for {image},"
        clicked = [row.point for row in self._clicked.get(image, ())]
        cells = cells_of(clicked, self._classes, size, source)
        if path.name != points.FILE:
            stored = size[::-1] if turn > 4 else size
            mask = self._reader.mask(image, label, kind, stored, folder.void_uncovered)
            if not self._has_uncut_shapes:
                overhang.refuse_far(overhang.extent_of(self._reader, image, path, stored))
            mask = mask if turn == 1 else upright(mask, turn)
            drawn = cells_of(self._reader.points(path), self._classes, stored, str(path))
            if drawn and turn != 1:
                turned = upright(paint(np.full(stored, kind.invalid), drawn, 1), turn)
                drawn = [Cell(r, c, turned[r, c]) for r, c in np.argwhere(turned != kind.invalid)]
            cells[:0] = drawn
        if not cells or mask.shape != size:  # the caller refuses a mask of the wrong size
            return mask
        if folder.spreads_points:
            try:
                normals, depth = (
                    self.label(index, task, reader, size) if task in self.labelled(index) else None
                    for task, reader in zip(_GEOMETRY, (NormalMap(), folder.depth), strict=True)
                )
            except UserError as error:
                off = "Points spread by it, unless LABELS.SPREAD_POINTS is false."
                raise UserError(f"{error} {off}") from None
            mask = spread_points(mask, kind.invalid, cells, normals, depth)
        return paint(mask, cells, folder.footprint.side(size))

    def _normals(
        self, source: FileSource, cameras: list[Path], turn: int, kind: NormalMap
    ) -> np.ndarray:
        camera: Camera = self._camera or read_camera(cameras[0])
        reader = replace(self._folder.depth, camera_unit=camera.depth_unit)
        depth = reader.decode(reader.read(source))
        right, up = camera.rays((depth.shape[0], depth.shape[1]), source)
        if turn != 1:  # the rays turn with the pixels, and then the axes do
            x, z = (upright(np.broadcast_to(rays, depth.shape), turn) for rays in (right, up))
            right, up = (z[0], x[:, :1]) if turn > 4 else (x[0], z[:, :1])
            right, up = right * np.sign(right[-1] - right[0]), up * np.sign(up[0] - up[-1])
        normals = normals_from_depth(upright(depth, turn), right, up)
        return np.roll(normals, kind.x_channel, 2) if kind.x_channel else normals
