"""The user's own data: {train,val}/{images,TASK}/STEM.EXT, matched by stem."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from unite.data.files import IMAGE_SUFFIXES, files_under, read_lines
from unite.data.frames import FileFrames, Frames
from unite.data.index import FileIndex
from unite.utils.errors import UserError

_SUFFIXES = IMAGE_SUFFIXES | {".npy", ".npz"}


def class_file(task: str) -> str:
    return "class_names.txt" if task == "seg" else f"{task}_class_names.txt"


def class_names(root: Path | None, task: str) -> tuple[str, ...]:
    if root is None or not (path := root / class_file(task)).exists():
        return ()
    if not (names := tuple(read_lines(path).values())):
        raise UserError(f"{path} is empty. It needs one class name a line.")
    return tuple(unicodedata.normalize("NFC", name) for name in names)


def open_folder(root: Path, split: str, tasks: Sequence[str]) -> Frames:
    index = FileIndex(root)
    if not (images := _by_stem(index, f"{split}/images")):
        remedy = "Put the images there"
        remedy += ", or set TRAIN.HOLDOUT to validate on part of train" if split == "val" else ""
        raise UserError(f"{root / split / 'images'} is missing or holds no image. {remedy}.")
    labels = {task: _by_stem(index, f"{split}/{task}") for task in tasks}
    for stem, image in images.items():
        index.add(stem, image, {t: [files[stem]] for t, files in labels.items() if stem in files})

    unlabelled = {task: len(images.keys() - files.keys()) for task, files in labels.items()}
    scores_nothing = min(unlabelled.values()) == len(images)
    for task, files in labels.items():
        if orphans := [name for stem, name in files.items() if stem not in images]:
            index.warnings.append(
                f"{len(orphans)} files of {split}/{task} have no image of the same stem, and are "
                f"not used. The first is {root / orphans[0]}."
            )
        if unlabelled[task] == len(images) and (split == "train" or scores_nothing):
            found = f" ({orphans[0]} matches none)" if orphans else ""
            index.problems.append(
                f"{root / split / task} holds no {task} label with an image's stem{found}. "
                f"Name each label as its image, or drop {task} from MTL.TASKS."
            )
        elif unlabelled[task]:
            index.warnings.append(
                f"{unlabelled[task]} of {len(images)} {split} images are unlabelled for {task}."
            )
    return FileFrames(index)


def _by_stem(index: FileIndex, folder: str) -> dict[str, str]:
    files: dict[str, str] = {}
    for name in files_under(index.root / folder, _SUFFIXES):
        stem = unicodedata.normalize("NFC", os.path.splitext(name)[0])  # macOS decomposes accents
        if files.setdefault(stem, f"{folder}/{name}") != f"{folder}/{name}":
            index.problems.append(
                f"{index.root / files[stem]} and {name} have one stem. Rename or remove one."
            )
    return files
