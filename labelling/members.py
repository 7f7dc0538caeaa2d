"""Open a data set for labelling: list its images, and notice those that are added."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from unite.building import build
from unite.building.datasets import own_folder
from unite.building.experiment import Overrides, load_experiment
from unite.data.frames import ForTasks
from unite.data.layouts.folder import Folder
from unite.data.preflight import refuse_problems
from unite.labelling.answers import fits_a_cell
from unite.labelling.pool import Member
from unite.settings.layers import flatten
from unite.settings.schema import PER_TASK, has
from unite.utils.errors import UserError
from unite.utils.files import IMAGE_SUFFIXES, files_under
from unite.utils.isolation import forget_cached

_LEAST_PAUSE = 1.5  # seconds between two listings
_PAUSE_FACTOR = 20  # times as long as a listing took, so that a large folder costs little


class Members:
    """Keeps the training and validation images.

    Attributes:
        by_name: Every image so far. `refresh` adds to this dict, and never replaces it.
        n_labelled: The number of images that have labels other than points.csv.
    """

    def __init__(self, folder: Folder, cfg: CfgNode) -> None:
        self._folder, self._cfg, self._root = folder, cfg, folder.reader.root
        self._due = 0.0
        self._file_sizes = self._listing()
        self.by_name: dict[str, Member] = {}
        self.n_labelled = 0
        self._open()

    def refresh(self) -> set[str]:
        """Return the images that were added or rewritten since the last call, if a look is due."""
        if (start := time.monotonic()) < self._due:
            return set()
        sizes, now = self._listing(), time.monotonic()
        changed = {name for name, size in sizes.items() if self._file_sizes.get(name) != size}
        if changed:
            forget_cached()
            changed = self._open() | (changed & self.by_name.keys())
        self._file_sizes, self._due = sizes, now + max(_LEAST_PAUSE, _PAUSE_FACTOR * (now - start))
        return changed

    def _listing(self) -> dict[str, int]:
        """Return each image file's size, which tells when a file that was half copied is whole."""
        sizes = {}
        for name in files_under(self._root, IMAGE_SUFFIXES):
            with suppress(OSError):  # a broken link is reported when it is read
                sizes[name] = (self._root / name).stat().st_size
        return sizes

    def _open(self) -> set[str]:
        """Open the splits, and return the names of the images that are new."""
        folder, added = self._folder, {}
        for role in ("train", "val") if folder.splits_for("val") else ("train",):
            frames = ForTasks(folder.open(role, ["seg"]), {"seg": "seg"}, self._cfg.INPUT_STRETCH)
            refuse_problems(frames, self._cfg.SKIP_BAD_FRAMES)
            for number in range(len(frames)):
                if not fits_a_cell(name := frames.name(number)):
                    raise UserError(
                        f"{folder.points_file} cannot hold the name {name!r}. Rename it."
                    )
                if name not in self.by_name:
                    added[name] = Member(name, frames, number, role == "train")
        self.n_labelled += sum(member.is_labelled for member in added.values())
        self.by_name.update(added)
        return set(added)


def stated_classes(stated: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(stated.get("TASKS.seg.CLASS_NAMES") or stated.get("CLASS_NAMES", ()))


def open_for_labelling(
    experiment: Path, start: Path, settings: dict[str, Any]
) -> tuple[CfgNode, Folder, dict[str, Any]]:
    """Load the settings and the data folder, even if they lack the two classes that a run needs.

    Also return the settings that the experiment or the user states.
    """
    seg = {k: v[:1] if has(k, PER_TASK) else v for k, v in settings.items()}
    seg |= {"MTL.TASKS": ["seg"], "MTL.N_OUTPUT_PER_TASK": [], "MODEL.INIT_WEIGHTS": [1, 0]}
    any_two = {"TASKS.seg.CLASS_NAMES": ["first", "second"]}
    loaded = load_experiment(experiment, start, Overrides(seg | any_two))
    if loaded.cfg.DATASET_NAME != "folder":
        raise UserError(
            f"Points label your own images, and DATASET_NAME is {loaded.cfg.DATASET_NAME}. Give "
            "your data set's folder in place of the experiment."
        )
    stated = {k: v for layer in loaded.layers[:-1] for k, v in layer.parsed().items()} | settings
    folder = own_folder(flatten(loaded.cfg))
    names = stated_classes(stated) or folder.classes_of_masks()
    counted = {"MTL.N_OUTPUT_PER_TASK": stated.get("MTL.N_OUTPUT_PER_TASK", [])[:1]}
    if len(names) > 1 or folder.has_mask_files():
        loaded = load_experiment(experiment, start, Overrides(seg if names else seg | counted))
        names = names or tuple(build.tasks(loaded.cfg)["seg"].class_names)
    folder = replace(folder, classes=names, spreads_points=False, to_label=True)
    return loaded.cfg, folder, stated
