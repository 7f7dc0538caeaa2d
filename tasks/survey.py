"""Reading every file of a data set, for `unite check`."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from unite.data.frames import Frames
from unite.data.labels import ClassMap, LabelKind
from unite.data.preflight import skipped_as_incomplete
from unite.tasks import Task
from unite.utils.errors import UserError
from unite.utils.progress import Progress

_MAX_WORKERS = 16
_FEW_IMAGES, _FEW_PIXELS = 5, 0.05  # the latter in percent
_FREQUENT = 0.01
_LEAK = "the image is also in the validation set, which flatters the scores. Remove one copy"


@dataclass
class _Reading:
    """Of one frame."""

    problems: list[str] = field(default_factory=list)
    digest: bytes = b""
    pixels: int = 0
    counts: dict[str, np.ndarray] = field(default_factory=dict)
    overlooked: Counter[str] = field(default_factory=Counter)  # pixels that no value map names
    doubts: list[tuple[str, str]] = field(default_factory=list)  # with the file


class _Readings(Dataset[_Reading]):
    def __init__(self, frames: Frames, kinds: Mapping[str, LabelKind]) -> None:
        self._frames, self._kinds = frames, kinds

    def __len__(self) -> int:
        return len(self._frames)

    def __getitem__(self, index: int) -> _Reading:
        reading, size, names = _Reading(), None, self._frames.labelled(index)
        try:
            image, doubts = self._frames.examine(index)
            size, reading.pixels = (image.height, image.width), image.height * image.width
            reading.digest = sha256(image.tobytes()).digest()
            reading.doubts += [(doubt, self._frames.name(index)) for doubt in doubts]
        except UserError as error:
            reading.problems.append(str(error))
        for task, kind in self._kinds.items():
            if task not in names:
                continue
            try:
                label = self._frames.label(index, task, kind, size)
            except UserError as error:
                reading.problems.append(str(error))
                continue
            reading.pixels = label.shape[0] * label.shape[1]
            reading.counts[task] = kind.count(label)
            if isinstance(kind, ClassMap) and (other := kind.without_meant_voids()):
                label_too = self._frames.label(index, task, other, size)
                reading.overlooked[task] = int(np.count_nonzero(label_too == kind.invalid))
            if doubt := kind.doubt(label):
                reading.doubts.append((doubt, names[task]))
        return reading


class Survey:
    """Add the validation split first: only its images are remembered, to find them in training."""

    def __init__(self, tasks: Mapping[str, Task], skip_bad: bool = False) -> None:
        self._tasks, self._skip_bad, self.format = tasks, skip_bad, ""
        self._kinds = {name: task.label_kind for name, task in tasks.items()}
        self._validation_images: dict[bytes, str] = {}
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self.splits: dict[str, dict[str, Any]] = {}

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.problems = list(dict.fromkeys([*self.problems, str(error)]))

    def add_listing(self, split: str, frames: Frames) -> None:
        """What was found without reading a frame."""
        self.format, skipping = frames.format, self._skip_bad and len(frames)
        self.problems += [*frames.problems, *(() if skipping else frames.missing)]
        self.warnings += [
            *frames.warnings,
            *(skipped_as_incomplete(frames, split) if skipping else ()),
        ]

    def add(self, split: str, frames: Frames) -> None:
        pixels, labelled = 0, dict.fromkeys(self._tasks, 0)
        counts: dict[str, Any] = dict.fromkeys(self._tasks, 0)
        seen: dict[str, Any] = dict.fromkeys(self._tasks, 0)  # in how many images each class is
        doubts: dict[str, list[str]] = {}
        overlooked, bad = Counter[str](), list[list[str]]()
        for index, reading in enumerate(self._read(split, frames)):
            bad += [reading.problems] * bool(reading.problems)
            pixels, overlooked = pixels + reading.pixels, overlooked + reading.overlooked
            for task, count in reading.counts.items():
                labelled[task] += 1
                counts[task], seen[task] = counts[task] + count, seen[task] + (count > 0)
            for doubt, name in reading.doubts:
                doubts.setdefault(doubt, []).append(name)
            if split == "val" and reading.digest:
                self._validation_images[reading.digest] = frames.name(index)
            elif twin := self._validation_images.get(reading.digest):
                doubts.setdefault(_LEAK, []).append(f"{frames.name(index)} ({twin})")
        if self._skip_bad and 0 < len(bad) < len(frames):
            causes = " ".join(problems[0] for problems in bad[:3])
            self.warnings.append(
                f"{len(bad)} of {len(frames)} {split} frames are bad, and are skipped. {causes}"
            )
        else:
            self.problems += [problem for problems in bad for problem in problems]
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
        tasks = {
            name: {
                "labelled_images": labelled[name],
                "valid_pixel_percent": 100 * float(np.sum(counts[name])) / max(pixels, 1),
                **self._classes(split, task, counts[name], seen[name], labelled[name]),
            }
            for name, task in self._tasks.items()
        }
        self.splits = {split: {"images": len(frames), "tasks": tasks}, **self.splits}

    def _read(self, split: str, frames: Frames) -> Iterator[_Reading]:
        workers = min(os.cpu_count() or 1, _MAX_WORKERS, len(frames) // 8)
        readings = _Readings(frames, self._kinds)
        with closing(Progress(f"checking {split}", len(frames), "image")) as progress:
            for batch in DataLoader(readings, batch_size=8, num_workers=workers, collate_fn=list):
                yield from batch
                progress.advance(len(batch))

    def _classes(
        self, split: str, task: Task, counts: np.ndarray, seen: np.ndarray, n_images: int
    ) -> dict[str, Any]:
        if not task.class_names or not np.sum(counts):
            return {}
        names = task.class_names
        absent = [name for name, count in zip(names, counts, strict=True) if not count]
        if split == "train" and absent == [names[0]] and names[0].lower() != "background":
            self.warnings.append(
                f"Only the first class, {names[0]}, is absent from training. If the masks count "
                f"from 1, set LABELS.OFFSET to 1; if it is a heading, remove it."
            )
        elif lacking := [name for name in absent if name.lower() != "background"]:
            effect = "cannot be learned" if split == "train" else "are not scored"
            self.warnings.append(
                f"These classes of {task.name} are absent from {split}, so they {effect}: "
                f"{', '.join(lacking)}. Label some there, or drop them."
            )
        shares = (100 * counts / counts.sum()).tolist()
        rare = [
            f"{name} ({images} image{'s' * (images > 1)}, {share:.2g}% of pixels)"
            for name, images, share in zip(names, seen.tolist(), shares, strict=True)
            if images and (images < min(_FEW_IMAGES, n_images / 4) or share < _FEW_PIXELS)
        ]
        if rare and split == "train":
            self.warnings.append(
                f"These classes of {task.name} may be too rare to learn: {', '.join(rare)}. "
                "Label more of them, or merge them with others."
            )
        return {"class_percent": dict(zip(names, shares, strict=True)), "absent_classes": absent}
