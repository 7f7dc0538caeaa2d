"""Keeping the images that a model trains on apart from those that score it, by their content."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from unite.data.contents import Contents, contents_of
from unite.data.frames import Frames, Subset
from unite.data.near_copies import copies_of, copy_groups, natural_order, scene_groups
from unite.utils.errors import UserError
from unite.utils.isolation import cached_for_the_call

_BLOCKS = 3  # a scene too large to hold out whole is cut into runs of a third of the hold-out


@dataclass(frozen=True)
class Seen:
    """The images that a model has trained on and that it held out, as digests of their files."""

    trained: frozenset[int] = frozenset()
    held_out: frozenset[int] = frozenset()
    may_grow: bool = False  # whether new images may join that hold-out, as in a later run

    @staticmethod
    def from_record(record: Mapping[str, Any], may_grow: bool = False) -> "Seen":
        """Read the entry `images` of a checkpoint's record, or of an exported file's metadata."""
        trained, held_out = (
            frozenset(np.frombuffer(bytes.fromhex(text), "<u8").tolist())
            for text in (record["images"]["trained"], record["images"]["held_out"])
        )
        return Seen(trained, held_out, may_grow)

    def as_record(self) -> dict[str, str]:
        sets = {"trained": self.trained, "held_out": self.held_out}
        return {name: np.array(sorted(d), "<u8").tobytes().hex() for name, d in sets.items()}


def digests_of(frames: Frames) -> frozenset[int]:
    """Return the digests of the frames' images."""
    return frozenset(_contents(frames).digests.tolist()) if len(frames) else frozenset()


def without_trained(frames: Frames, seen: Seen) -> Frames:
    """Return the frames whose images the model has not trained on."""
    if not seen.trained:
        return frames
    return Subset(frames, np.flatnonzero(~_among(_contents(frames).digests, seen.trained)))


def repeats(training: Frames, validation: Frames) -> dict[int, int]:
    """Return, for each training frame whose image is also in validation, its index there."""
    if not (len(training) and len(validation)):
        return {}
    parts = zip(_contents(validation), _contents(training), strict=True)
    joined = Contents(*map(np.concatenate, parts))
    copies = copies_of([*_paths(validation), *_paths(training)], joined, len(validation))
    return {index - len(validation): original for index, original in copies.items()}


def hold_out_scenes(frames: Frames, share: float, seen: Seen) -> tuple[Frames, Frames]:
    """Split the frames into the rest and about `share`, with all near-copies on one side.

    The choice goes by the images' digests, and so ignores seeds and folders. Whatever a model has
    held out stays held out, and nothing joins it that the model has trained on a near-copy of.
    """
    contents, wanted = _contents(frames), max(round(share * len(frames)), 1)
    names = tuple(frames.name(i) for i in range(len(frames)))
    if (key := (names, contents.digests.tobytes(), wanted)) not in (known := _known_groups()):
        known[key] = _groups(names, contents, wanted)
    groups = known[key]
    is_trained = _among(contents.digests, seen.trained)
    held = _among(contents.digests, seen.held_out) & ~is_trained
    if seen.may_grow or not held.any():
        is_closed = np.isin(groups, groups[is_trained])
        held |= np.isin(groups, groups[held]) & ~is_closed
        sizes, count = np.bincount(groups), int(held.sum())
        ranked = groups[[i for i in contents.digests.argsort() if not (is_closed[i] or held[i])]]
        candidates, chosen = list(dict.fromkeys(ranked.tolist())), []
        for group in candidates:
            if count < wanted and count + sizes[group] <= min(2 * wanted, len(frames) - 1):
                chosen.append(group)
                count += sizes[group]
        if not count:  # every group is large, so take the smallest
            chosen = [g for g in sorted(candidates, key=sizes.item)[:1] if sizes[g] < len(frames)]
        held |= np.isin(groups, chosen)
    if not held.any():
        raise UserError(_nothing_to_hold_out(bool(is_trained.any())))
    return Subset(frames, np.flatnonzero(~held)), Subset(frames, np.flatnonzero(held))


@cached_for_the_call
def _known_groups() -> dict[Any, np.ndarray]:
    """Return the results of `_groups` so far. A run asks for its hold-out more than once."""
    return {}


def _groups(names: Sequence[str], contents: Contents, wanted: int) -> np.ndarray:
    """Number the images by scene, but cut a scene that would leave too little to choose from.

    Such a scene is one long video, or a fixed camera's. Its neighbours still stay together.
    """
    copies = copy_groups(names, contents)
    scenes = scene_groups(names, contents, copies)
    sizes, order = np.bincount(scenes), natural_order(names)
    limit = max(len(names) // 2, 1)
    if np.bincount(copies).max() > limit:  # so thumbnails cannot tell these images apart
        copies = copy_groups(names, contents._replace(readable=np.zeros(len(names), bool)))
        _, first, same_file = np.unique(contents.digests, return_index=True, return_inverse=True)
        copies = copies[first][same_file]
    run, block_of = max(wanted // _BLOCKS, 1), dict[int, int]()
    large = order[sizes[scenes[order]] > limit]
    for place, index in enumerate(large.tolist()):
        scenes[index] = block_of.setdefault(int(copies[index]), len(names) + place // run)
    return scenes


def _nothing_to_hold_out(is_trained: bool) -> str:
    if is_trained:
        return (
            "The model has trained on all of these images, or on near-copies of them. Add a "
            "validation split of new ones, or to score these all the same, give --split all."
        )
    return (
        "Holding out a share (TRAIN.HOLDOUT) needs at least two training images that are not "
        "copies of each other. Add some, or give a validation split."
    )


def _among(digests: np.ndarray, known: Iterable[int]) -> np.ndarray:
    return np.isin(digests, np.fromiter(known, np.uint64))


def _paths(frames: Frames) -> list[Path]:
    return [frames.root / frames.name(index) for index in range(len(frames))]


def _contents(frames: Frames) -> Contents:
    return contents_of(_paths(frames))
