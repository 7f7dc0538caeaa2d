"""Reading every file of a data set, for `unite check`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from unite.data.account import Account
from unite.data.frames import Frames
from unite.data.labels import ClassMap, LabelKind, ObjectMap
from unite.data.points import table as points
from unite.data.points.masks import FEW_ANSWERS
from unite.data.preflight import skipped_as_incomplete
from unite.data.workers import read_each
from unite.tasks import Task
from unite.utils.errors import UserError

_FEW_IMAGES = 5
_FEW_PIXELS = 0.05  # in percent
_FREQUENT = 0.01
_UNLABELLED_IN_MIOU = "the mIoU leaves each out, or counts it as 0 if a model predicts it there"


@dataclass
class _Reading:
    """The problems and pixel counts that reading one frame gave."""

    problems: list[str] = field(default_factory=list)
    pixels: int = 0
    counts: dict[str, np.ndarray] = field(default_factory=dict)
    object_areas: dict[str, np.ndarray] = field(default_factory=dict)  # in pixels
    overlooked: Counter[str] = field(default_factory=Counter)  # pixels that no value map names
    doubts: list[tuple[str, str]] = field(default_factory=list)  # a warning, and its file's name


def _read(frames: Frames, kinds: Mapping[str, LabelKind], index: int) -> _Reading:
    reading = _Reading()
    size = None
    names = frames.labelled(index)
    try:
        image, doubts = frames.examine(index)
        size, reading.pixels = (image.height, image.width), image.height * image.width
        reading.doubts += [(doubt, frames.name(index)) for doubt in doubts]
    except UserError as error:
        reading.problems.append(str(error))
    for task, kind in kinds.items():
        if task not in names:
            continue
        try:
            label = frames.label(index, task, kind, size)
        except UserError as error:
            reading.problems.append(str(error))
            continue
        reading.pixels = label.shape[0] * label.shape[1]
        reading.counts[task] = kind.count(label)
        if isinstance(kind, ClassMap) and (variant := kind.without_meant_voids()):
            variant_label = frames.label(index, task, variant, size)
            reading.overlooked[task] = int(np.count_nonzero(variant_label == kind.invalid))
        if isinstance(kind, ObjectMap):
            reading.object_areas[task] = np.bincount(label[label > 0])[1:]
        if doubt := kind.doubt(label):
            reading.doubts.append((doubt, names[task]))
    return reading


def _objects(areas: list[np.ndarray]) -> dict[str, Any]:
    """Summarise the areas of each image's objects. A diameter is that of a disc of equal area."""
    diameters = 2 * np.sqrt(np.concatenate(areas) / np.pi)
    return {
        "objects": len(diameters),
        "most_objects": max(map(len, areas)),
        "median_diameter": float(np.median(diameters)) if len(diameters) else 0.0,
    }


def _answers(frames: Frames, task: Task) -> dict[str, Any]:
    """Count each class's rows of points.csv, and tell whether the task has no other labels."""
    rows = [row for index in range(len(frames)) for row in frames.point_rows(index)]
    if task.name != "seg" or not rows:
        return {}
    counts = Counter(row.point.name.casefold() for row in rows)
    files = filter(None, (frames.labelled(index).get(task.name) for index in range(len(frames))))
    return {
        "answers": {name: counts[name.casefold()] for name in task.class_names},
        "has_only_points": all(file.endswith(points.FILE) for file in files),
    }


class Survey:
    """Reads a data set's splits, and collects their problems, warnings and statistics."""

    def __init__(self, tasks: Mapping[str, Task], skip_bad: bool = False) -> None:
        self._tasks, self._skip_bad = tasks, skip_bad
        self.format = ""
        self.account: Account | None = None
        self.skipped_points = 0
        self._kinds = {name: task.label_kind for name, task in tasks.items()}
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self.splits: dict[str, dict[str, Any]] = {}

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """Record a `UserError` from the `with` block in `problems`, instead of raising it."""
        try:
            yield
        except UserError as error:
            self.problems = list(dict.fromkeys([*self.problems, str(error)]))

    def add_listing(self, split: str, frames: Frames) -> None:
        """Record the problems and warnings that listing the files gave, without reading a frame."""
        self.format = frames.format
        self.problems += frames.problems
        self.warnings += frames.warnings
        if self._skip_bad and len(frames):
            self.warnings += skipped_as_incomplete(frames, split)
        else:
            self.problems += frames.missing

    def add(self, split: str, frames: Frames) -> None:
        """Read every frame of a split, and record its problems, warnings and statistics."""
        pixels = 0
        labelled = dict.fromkeys(self._tasks, 0)
        counts: dict[str, Any] = dict.fromkeys(self._tasks, 0)
        seen: dict[str, Any] = dict.fromkeys(self._tasks, 0)  # in how many images each class is
        doubts: dict[str, list[str]] = {}
        overlooked = Counter[str]()
        areas: dict[str, list[np.ndarray]] = {}  # of each image's objects
        bad_frames: list[list[str]] = []  # the problems of each
        read = partial(_read, frames, self._kinds)
        for reading in read_each(read, range(len(frames)), f"checking {split}", chunk=8):
            if reading.problems:
                bad_frames.append(reading.problems)
            pixels += reading.pixels
            overlooked = overlooked + reading.overlooked
            for task, count in reading.counts.items():
                labelled[task] += 1
                counts[task], seen[task] = counts[task] + count, seen[task] + (count > 0)
            for task, of_image in reading.object_areas.items():
                areas.setdefault(task, []).append(of_image)
            for doubt, name in reading.doubts:
                doubts.setdefault(doubt, []).append(name)
        if self._skip_bad and 0 < len(bad_frames) < len(frames):
            causes = " ".join(problems[0] for problems in bad_frames[:3])
            self.warnings.append(
                f"{len(bad_frames)} of {len(frames)} {split} frames are bad, and are skipped. "
                f"{causes}"
            )
        else:
            self.problems += [problem for problems in bad_frames for problem in problems]
        for task, ignored in overlooked.items():
            if ignored > _FREQUENT * pixels and isinstance(kind := self._kinds[task], ClassMap):
                self.warnings.append(
                    f"The value {kind.ignore_label} is {100 * ignored / pixels:.0f}% of the "
                    f"{split} pixels of {task}, and is ignored, since the value map leaves it out. "
                    "In LABELS.VALUE_MAP, give it a class, or -1 if it is meant to be void."
                )
        for doubt, names in doubts.items():
            self.warnings.append(
                f"In {len(names)} of {len(frames)} {split} frames {doubt}. "
                f"See {', '.join(names[:3])}."
            )
        self.problems = list(dict.fromkeys(self.problems))
        answers = {name: _answers(frames, task) for name, task in self._tasks.items()}
        tasks = {
            name: {
                "labelled_images": labelled[name],
                "valid_pixel_percent": 100 * float(np.sum(counts[name])) / max(pixels, 1),
                **self._classes(
                    split, task, counts[name], seen[name], labelled[name], answers[name]
                ),
                **answers[name],
                **(_objects(areas[name]) if name in areas else {}),
            }
            for name, task in self._tasks.items()
        }
        self.splits = {split: {"images": len(frames), "tasks": tasks}, **self.splits}

    def _classes(
        self,
        split: str,
        task: Task,
        counts: np.ndarray,
        seen: np.ndarray,
        n_images: int,
        of_points: Mapping[str, Any],
    ) -> dict[str, Any]:
        if not task.class_names or not np.sum(counts):
            return {}
        names = task.class_names
        absent = [name for name, count in zip(names, counts, strict=True) if not count]
        only_points = of_points.get("has_only_points")
        lacks_first = absent == [names[0]] and names[0].lower() != "background"
        if split == "train" and lacks_first and not only_points:
            self.warnings.append(
                f"Only the first class, {names[0]}, is absent from training. If the masks count "
                f"from 1, set LABELS.OFFSET to 1; if it is a heading, remove it."
            )
        elif missing := [name for name in absent if name.lower() != "background"]:
            effect = "they cannot be learned" if split == "train" else _UNLABELLED_IN_MIOU
            self.warnings.append(
                f"These classes of {task.name} are absent from {split}, so {effect}: "
                f"{', '.join(missing)}. Label some there, or drop them."
            )
        shares = (100 * counts / counts.sum()).tolist()
        rare = [
            f"{name} ({images} image{'s' if images > 1 else ''}, {share:.2g}% of pixels)"
            for name, images, share in zip(names, seen.tolist(), shares, strict=True)
            if images and (images < min(_FEW_IMAGES, n_images / 4) or share < _FEW_PIXELS)
        ]
        if only_points:
            rare = [
                f"{name} ({count} answer{'s' if count > 1 else ''})"
                for name, count in of_points["answers"].items()
                if 0 < count < FEW_ANSWERS
            ]
        if rare and split == "train":
            self.warnings.append(
                f"These classes of {task.name} may be too rare to learn: {', '.join(rare)}. "
                "Label more of them, or merge them with others."
            )
        return {"class_percent": dict(zip(names, shares, strict=True)), "absent_classes": absent}
