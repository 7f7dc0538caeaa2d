"""The images that a model has seen, as its checkpoint records them, and how two records differ."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from unite.data.frames import Frames, Subset
from unite.data.splits.inventory import Inventory

Record = Mapping[str, Any]

_PARTS = ("validation", "earlier", "training")  # a file that is in several counts as in the last


class Roles(NamedTuple):
    """What models have done with each of some images, as boolean arrays."""

    validated: np.ndarray
    trained: np.ndarray
    copy_of_trained: np.ndarray  # which includes the trained images themselves
    like_trained: np.ndarray  # which includes their copies, and images that might be


@dataclass(frozen=True)
class Seen:
    """The images that a model has trained on, and those that it was validated on."""

    training: Inventory = field(default_factory=Inventory)
    validation: Inventory = field(default_factory=Inventory)
    earlier: Inventory = field(default_factory=Inventory)  # trained on before, and no longer
    may_grow: bool = False  # whether new images may join the hold-out, as in a later run
    rivals: tuple["Seen", ...] = ()  # other models, whose training images are not scored either

    @staticmethod
    def from_record(record: Record, may_grow: bool = False) -> "Seen":
        """Read the entry `images` of a checkpoint's record, or of an exported file's metadata."""
        parts = {part: Inventory.from_record(record["images"][part]) for part in _PARTS}
        return Seen(**parts, may_grow=may_grow, rivals=())

    def as_record(self) -> dict[str, Any]:
        return {part: getattr(self, part).as_record() for part in _PARTS}

    @property
    def everything(self) -> Inventory:
        return Inventory(np.concatenate([getattr(self, part).rows for part in _PARTS]))

    def with_looks_of(self, images: Inventory) -> "Seen":
        return replace(self, **{part: getattr(self, part).with_looks_of(images) for part in _PARTS})

    def followed_by(self, training: Inventory, validation: Inventory) -> "Seen":
        """Return what the model has seen once it goes on with these images."""
        before = np.concatenate([self.earlier.rows, self.training.rows])
        earlier = Inventory(before[~np.isin(before["digest"], training.rows["digest"])])
        return Seen(training, validation, earlier)

    def roles(self, images: Inventory) -> Roles:
        match, first_trained = self.everything.find(images), len(self.validation)
        trained = np.stack(match) >= first_trained
        trained[2] |= match.alike != match.copy
        for rival in self.rivals:
            trained |= np.stack(rival.roles(images)[1:])
        return Roles((match.itself >= 0) & ~trained[1], *trained)

    def without_trained(self, frames: Frames) -> Frames:
        """Return the frames that are no copies of a training image."""
        if not (len(self.everything) or self.rivals):
            return frames
        return Subset(frames, np.flatnonzero(~self.roles(Inventory.of(frames)).copy_of_trained))


class Difference(NamedTuple):
    """How the second of two runs' training images differ from the first's. None is not known."""

    n_first: int
    n_second: int
    differs: bool
    common: int | None = None
    relabelled: int | None = None  # of the common images


def training_difference(first: Record, second: Record) -> Difference:
    """Compare the training data of two checkpoints. A photo that was saved again is the same."""
    n_first, n_second = (record["images"]["n_training"] for record in (first, second))
    a, b = (Seen.from_record(record).training for record in (first, second))
    if not (len(a) and len(b)):
        return Difference(n_first, n_second, n_first != n_second)
    rows = a.find(b).itself
    if len(a) == len(b):  # so that equal files with unlike labels stay in their places
        rows = np.where(a.rows["digest"] == b.rows["digest"], np.arange(len(a)), rows)
    is_common, names = rows >= 0, a.labels.keys() & b.labels.keys()
    changed = [a.labels[name][rows[is_common]] != b.labels[name][is_common] for name in names]
    relabelled = int(np.any(changed, 0).sum()) if names else None
    common = min(int(is_common.sum()), len(a))
    differs = n_first != n_second or common < len(b) or bool(relabelled)
    if (len(a), len(b)) != (n_first, n_second):  # of a public data set, only a sample is listed
        return Difference(n_first, n_second, differs)
    return Difference(n_first, n_second, differs, common, relabelled)


def scored_alike(first: Record, second: Record) -> bool:
    """Return whether two records' scores are of the same images, and the same label files."""
    a, b = first["validation_labels"], second["validation_labels"]
    same_labels = all(a[name] == b[name] for name in a.keys() & b.keys())
    return same_labels and first["validation_set"] == second["validation_set"]
