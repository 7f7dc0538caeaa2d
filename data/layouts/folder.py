"""Index the user's data: a folder with a main label format, and other labels beside it."""

import math
import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from unite.data.account import what_it_holds
from unite.data.formats import FORMATS
from unite.data.formats.base import Entry, Format
from unite.data.formats.class_names import listed_names
from unite.data.formats.label_format import LabelFormat
from unite.data.formats.masks import MaskFormat
from unite.data.formats.matching import UNLABELLED, match_labels, report_orphans
from unite.data.formats.object_masks import CellposeMasks, MaskForEachObject
from unite.data.formats.paths import joined, role_of, split_suffix
from unite.data.formats.photos import Photos
from unite.data.formats.plain import label_folders
from unite.data.frames import Frames, spread
from unite.data.geometry.camera import CAMERA_SUFFIXES, given_camera, read_camera
from unite.data.index import FileIndex
from unite.data.labels import OBJECTS, DepthMap
from unite.data.labels.depth_map import read_depth_values
from unite.data.labels.object_map import AS_OBJECTS, looks_like_objects, renumbered, stored_numbers
from unite.data.layouts.beside import in_own_folders, labels_beside, orphans_of, waiting_images
from unite.data.layouts.folder_frames import GEOMETRY, FolderFrames
from unite.data.layouts.further_label import lacking_class
from unite.data.layouts.mixture import Mixture
from unite.data.layouts.untouched import has_own_labels, report_untouched, without_untouched
from unite.data.points import table as points
from unite.data.points.masks import Footprint
from unite.data.scenes.choice import reader_of
from unite.data.scenes.frames import BlockFrames, SceneOptions, Scenes
from unite.data.sources import source_at, sources_in
from unite.data.sources.photos import needs_stretch
from unite.utils.errors import UserError
from unite.utils.files import (
    LABEL_SUFFIXES,
    TIFF_SUFFIXES,
    files_under,
    read_text,
)
from unite.utils.isolation import cached_for_the_call

_N_TRIED = 5
_LARGEST_TRIED = 2**24  # pixels of a mask that is read only for a hint
_USUAL = ("seg", OBJECTS, *GEOMETRY)

_mixture_of = cached_for_the_call(Mixture)  # a command opens a split many times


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
    joins: bool = True  # whether further formats and folders of labels join the main one
    to_label: bool = False  # whether to keep the images with no label, and to leave out points.csv

    @property
    def reader(self) -> Format:
        """Return the reader of the main format."""
        return reader_of(self.path, self.format, self.scenes, self.joins)

    @property
    def mixture(self) -> Mixture:
        reader = self.reader
        return _mixture_of(reader, self.path, self.joins and not isinstance(reader, Scenes))

    def splits_for(self, role: str) -> list[str]:
        """Return the splits with this role. Further labels may bring the only one."""
        return self.reader.splits_for(role) or [role] * (role in self.mixture.new_images.values())

    @property
    def points_file(self) -> Path:
        """Return the path of points.csv: in the reader's root if it is there, or else in `path`."""
        inner = self.reader.root / points.FILE
        return inner if inner.is_file() else self.path / points.FILE

    @property
    def point_rows(self) -> Sequence[points.Row]:
        return points.read_points(self.points_file).rows

    def reading_of(self, image: str, label: str) -> tuple[Format, str, Path]:
        """Return the reader of an image's label file, and its names for the image and the file."""
        if (further := self.mixture.labels.get(image)) and further.file == label:
            return further.reader, further.entry.image, further.path
        return self.reader, image, self.reader.root / label

    def is_only_points(self, image: str, label: str) -> bool:
        reader, _, path = self.reading_of(image, label)
        return bool(reader.points(path))

    def class_names(self, task: str) -> tuple[str, ...]:
        """Return a task's class names, or nothing if only the settings can name them."""
        if task == "seg":
            is_unlisted = not self.reader.class_names and (self.point_rows or self.mixture.in_use)
            return (
                () if is_unlisted and (self.classes or self.has_mask_files()) else self._classes()
            )
        return listed_names(self.reader.root / class_file(task))

    def classes_of_masks(self) -> tuple[str, ...]:
        """Return the classes by which masks and shapes are numbered, as far as the data says."""
        is_named = self.reader.class_names or not self.has_mask_files()
        return self._classes() if self.mixture.in_use and is_named else self.reader.class_names

    def _classes(self) -> tuple[str, ...]:
        names = points.with_classes_of(self.point_rows, self.reader.class_names)
        return self.mixture.classes_after(names)

    def has_labels(self, task: str) -> bool:
        if task == "seg" and isinstance(self.reader, Scenes):
            return self.reader.has_classes
        if task == "seg" and (self.reader.has_masks or any(r.point.name for r in self.point_rows)):
            return True
        if task == "seg" and self.mixture.in_use and not self.has_object_masks():
            return True
        if task == OBJECTS:
            return self.has_objects()
        return self._has_files(task) or (task == "normal" and self.derives_normals())

    def has_objects(self) -> bool:
        """Return whether any of the labels tell objects apart, as shapes do."""
        if self._has_files(OBJECTS) or self.reader.has_objects():
            return True
        # A few corrections must not add a task to a data set of masks or points.
        is_drawn = any(isinstance(a.reader, LabelFormat) for a in self.mixture.in_use.values())
        return is_drawn and not (self.reader.has_masks or self.has_mask_files() or self.point_rows)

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
        self.mixture.report(index, role)
        if "seg" in tasks and role == "train":
            self._note_further_classes(index)
        for split in self.splits_for(role):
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
        return FolderFrames(index, self, derived, clicked)

    def _entries(self, split: str, index: FileIndex) -> list[Entry]:
        """Return a split's entries. Unlabelled images have a folder, as most tools omit them."""
        reader, mixture = self.reader, self.mixture
        entries = list(reader.entries(split, index)) if split in reader.splits else []
        if split in self.splits_for(role := role_of(split) or "train")[:1]:
            entries += mixture.entries(role, entries)
        if split in self.splits_for("train")[:1] and (self.to_label or self.point_rows):
            more, known = waiting_images(index, self.path), {e.image for e in entries}
            entries += [Entry(image, key) for key, image in more.items() if image not in known]
        return [entry for entry in entries if entry.image not in mixture.copies]

    def _note_further_classes(self, index: FileIndex) -> None:
        """Warn of the classes that further labels add to a list, since one may be misspelt."""
        listed = self.reader.class_names or points.with_classes_of(self.point_rows, ())
        if self.classes and (new := self.mixture.classes_beyond(self.classes)):
            index.problems += [lacking_class(path, name) for name, path in new.items()]
        elif listed and (new := self.mixture.classes_beyond(listed)):
            added = ", ".join(f"{name} (in {path})" for name, path in new.items())
            index.warnings.append(
                f"Some labels add classes: {added}. Correct any that is misspelt."
            )

    def _labels(
        self, index: FileIndex, split: str, entries: Sequence[Entry], task: str
    ) -> dict[str, list[str]]:
        if task == "normal" and self.derives_normals():
            depths = self._with_cameras(index, split, entries)
            return {image: files for image, files in depths.items() if self.camera or files[1:]}
        if task == "depth":  # a camera's file may give the unit
            return self._with_cameras(index, split, entries)
        files = self._files(index, split, entries, task)
        return (
            self.mixture.joined(files, entries, task, index) if task in ("seg", OBJECTS) else files
        )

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
        extra_tasks = [task for task in GEOMETRY if task not in tasks and self.has_labels(task)]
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
        splits = [*self.splits_for("train"), *self.splits_for("val")] or reader.splits_in_use
        images = (entry.image for split in splits for entry in self._entries(split, unchecked))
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
        new = points.with_classes_of(self.point_rows, listed)[len(listed) :]
        if listed and role == "train" and new:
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
        new = [entry for entry in entries if entry.image in self.mixture.new_images]
        entries = [e for e in entries if e.image not in self.mixture.new_images] if new else entries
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
        if new and orphans:  # apart, since their names may not end as the others' do
            stems = {split_suffix(name.rpartition("/")[2])[0]: name for name in orphans}
            by_key = match_labels([entry.key for entry in new], stems)[0]
            labels |= {key: [name] for key, name in by_key.items()}
            entries, orphans = [*entries, *new], [n for n in orphans if n not in by_key.values()]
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
        has_only_further = self.mixture.in_use and not (partly or self.has_mask_files())
        if self.point_rows or self.to_label or has_only_further:
            partly = tasks and not (self.to_label or any(map(self.has_labels, GEOMETRY)))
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
