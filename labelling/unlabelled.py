"""Sort a data set's photos into those that may be picked for outlining, and the others."""

from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from yacs.config import CfgNode

from unite.building.datasets import own_folder
from unite.building.splits import seen_by
from unite.data.formats.corrections import CORRECTIONS
from unite.data.frames import FileFrames, Frames, Subset
from unite.data.index import FileIndex
from unite.data.labels import OBJECTS
from unite.data.preflight import refuse_problems
from unite.data.scenes.frames import Scenes
from unite.data.sources import FileSource, source_at
from unite.data.splits.hold_out import copies_among
from unite.data.splits.inventory import Inventory
from unite.data.splits.near_copies import repeats
from unite.data.splits.seen import Record
from unite.settings.layers import flatten
from unite.utils.errors import UserError
from unite.utils.files import IMAGE_SUFFIXES, files_under


class SortedPhotos(NamedTuple):
    """These are the photos of the data set at `root`, apart from validation and test images.

    Attributes:
        outlined: The training images that have a mask or shapes.
        picked: The copies of the photos that were picked before, which may wait for a correction.
        unlabelled: The rest, which may have points, less any copy of another of the images.
    """

    root: Path
    outlined: list[FileSource]
    picked: list[FileSource]
    unlabelled: list[FileSource]


def sort_photos(cfg: CfgNode, record: Record) -> SortedPhotos:
    """Sort the photos of the data set that `cfg` names, for the model with this `record`."""
    if cfg.DATASET_NAME != "folder":
        raise UserError(
            f"--images picks among your own photos, and this run's DATASET_NAME is "
            f"{cfg.DATASET_NAME}. Give a run of `unite train DATA`."
        )
    if isinstance((folder := own_folder(flatten(cfg) | {"LABELS.JOIN": True})).reader, Scenes):
        raise UserError(
            f"{folder.path} is read as {folder.reader.title}, and has no photos to pick. Correct "
            "the shapes of `predict --format gpkg` in QGIS."
        )
    root = folder.reader.root
    every = replace(folder, to_label=True)
    training = every.open("train", ["seg", OBJECTS] if folder.has_objects() else ["seg"])
    outlined = {training.name(n) for n in range(len(training)) if training.labelled(n)}
    scored = {
        name
        for role in ("val", "test")
        if folder.splits_for(role)
        for name in _names(every.open(role, []))
    }
    copies = {f"{CORRECTIONS}/{n}" for n in files_under(root / CORRECTIONS, IMAGE_SUFFIXES)}
    others = outlined | scored | copies
    new = _new(root, sorted({*_names(training)} - others), sorted(others), record)
    groups = outlined, copies - outlined, new
    return SortedPhotos(root, *([source_at(root / name) for name in sorted(g)] for g in groups))


def _names(frames: Frames) -> list[str]:
    return [frames.name(number) for number in range(len(frames))]


def _new(root: Path, free: list[str], others: list[str], record: Record) -> list[str]:
    """Return those of `free` that repeat no other image, nor one that the run was validated on."""
    if not free:
        return []
    index, n_others = FileIndex(root), len(others)
    for name in (*others, *free):
        index.add(name, name, {})
    refuse_problems(frames := FileFrames(index), False)
    before, asked = Subset(frames, range(n_others)), Subset(frames, range(n_others, len(frames)))
    is_new = np.zeros(len(frames), bool)
    is_new[np.unique(copies_among(frames), return_index=True)[1]] = True
    is_new = is_new[n_others:] & (seen_by(record).validation.find(Inventory.of(asked)).copy < 0)
    is_new[list(repeats(asked, before))] = False
    return list(compress(free, is_new))
