"""Choosing the images that are held out of training, by what they show and by their classes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from unite.data.frames import Frames, Subset
from unite.data.splits.clips import continues, is_in_order
from unite.data.splits.contents import Contents, contents_of
from unite.data.splits.inventory import Inventory
from unite.data.splits.near_copies import (
    copy_groups,
    natural_order,
    piece_sources,
    same_ground,
    scene_groups,
)
from unite.data.splits.seen import Seen
from unite.utils.errors import UserError
from unite.utils.isolation import memo
from unite.utils.logs import log

_BLOCKS = 3  # a scene too large to hold out whole is cut into runs of a third of the hold-out
_SHORTEST_CLIP, _WIDEST_GAP = 5, 10  # frames
_NO_CLIP, _BY_LOOK, _BY_NAME = range(3)
_SAME_GROUND = 0.9  # of a block. With less in common, another is only kept out of training
_ENOUGH_TO_CUT = 3  # images of a class, if one scene has them all


class _Relations(NamedTuple):
    """What belongs together. Each array has an entry for each image."""

    copies: np.ndarray  # a number that an image shares with its copies
    scenes: np.ndarray  # and with all that shows the same scene
    order: np.ndarray  # the images in the order of their names
    clips: np.ndarray  # _NO_CLIP, or how its clip is known


def hold_out_scenes(
    frames: Frames, share: float, seen: Seen, classes: Callable[[], np.ndarray] | None
) -> tuple[Frames, Frames]:
    """Return the frames to train on, and about `share` to hold out, with no near-copy in both.

    The choice ignores seeds and folders. Whatever a model has held out stays held out, and nothing
    joins it that the model has trained on a near-copy of. A block that overlaps a held-out one on
    the map is in neither part.

    Args:
        frames: All labelled frames.
        share: The share to hold out.
        seen: What the model has seen before.
        classes: Returns whether each frame has each class, as N×C. Every class then keeps training
            images, and is held out too where it can be. A clip's frames that are next to a held-out
            one are in neither part. None asks for none of this.
    """
    contents, names = contents_of(frames), [frames.name(index) for index in range(len(frames))]
    overlapping, shares = same_ground(frames)
    # A run asks for its hold-out more than once.
    if (key := (*names, contents.digests.tobytes(), bool(classes))) not in (
        known := memo("relations")
    ):
        twins = overlapping[shares > _SAME_GROUND].tolist()
        with_clips = bool(classes) and not frames.has_blocks
        known[key] = _find_relations(names, contents, with_clips, twins)
    roles, wanted = seen.roles(Inventory.of(frames)), max(round(share * len(frames)), 1)
    split = _Split(known[key], wanted, roles.trained)
    split.hold(np.flatnonzero(roles.validated))
    # A model that only gets scored must not be scored on what may be its training images.
    closed = roles.copy_of_trained if seen.may_grow else roles.like_trained
    if seen.may_grow or not split.held.any():
        has_class = classes() if classes else np.zeros((len(frames), 0), bool)
        limit = max(2 * len(frames) // 5 if classes else len(frames) // 2, 1)
        split.grow(_groups(known[key], contents, wanted, limit, has_class), closed, has_class)
    if not split.held.any():
        raise UserError(_nothing_to_hold_out(bool(closed.any())))
    split.gap[overlapping[split.held[overlapping[:, 1]], 0]] = True
    rest = np.flatnonzero(~(split.held | split.gap))
    return Subset(frames, rest), Subset(frames, np.flatnonzero(split.held))


def copies_among(frames: Frames) -> np.ndarray:
    """Return a number for each image, which it shares with what a hold-out takes for its copies."""
    names = [frames.name(index) for index in range(len(frames))]
    return _find_relations(names, contents_of(frames), False, ()).copies


def _find_relations(
    names: Sequence[str], contents: Contents, with_clips: bool, twins: Sequence[tuple[int, int]]
) -> _Relations:
    order, copies = natural_order(names), copy_groups(names, contents, twins)
    follows = moves = np.zeros(max(len(names) - 1, 0), bool)
    if with_clips := with_clips and len(names) >= _SHORTEST_CLIP:
        follows, moves = continues(contents.thumbnails[order])
    scenes, clips = scene_groups(names, contents, copies, follows), np.full(len(names), _NO_CLIP)
    if np.bincount(copies).max() > max(len(names) // 2, 1):  # so thumbnails cannot tell them apart
        copies = copy_groups(names, contents._replace(looks=np.zeros_like(contents.looks)))
        _, first, same_file = np.unique(contents.digests, return_index=True, return_inverse=True)
        copies = copies[first][same_file]
    sources = piece_sources(names)
    for places in _members(scenes[order]) if with_clips else []:
        clip = order[places]
        if len(clip) >= _SHORTEST_CLIP and len(set(copies[clip])) >= _SHORTEST_CLIP:
            pans = moves[places[:-1]].mean() > 0.5
            if all(sources[index] for index in clip):
                clips[clip] = _BY_NAME
            elif pans or is_in_order(contents.thumbnails[clip], len(names)):
                clips[clip] = _BY_LOOK
    return _Relations(copies, scenes, order, clips)


def _groups(
    relations: _Relations, contents: Contents, wanted: int, limit: int, has_class: np.ndarray
) -> list[np.ndarray]:
    """Return the groups of images that stay on one side, in the order in which they are held out.

    A group is a scene. But a scene of over `limit` images, such as one long video, is cut into runs
    of neighbours. So is the only scene that has some class, and its runs come last.
    """
    copies, scenes, order, _ = relations
    groups, is_large = scenes.copy(), np.bincount(scenes)[scenes] > limit
    is_only = np.zeros(len(groups), bool)
    for column in has_class.T:
        if len(with_class := scenes[column]) >= _ENOUGH_TO_CUT and not np.ptp(with_class):
            is_only |= (scenes == with_class[0]) & ~is_large
    run, block_of = max(wanted // _BLOCKS, 1), dict[int, int]()
    for place, index in enumerate(order[(is_large | is_only)[order]].tolist()):
        groups[index] = block_of.setdefault(int(copies[index]), len(groups) + place // run)
    return sorted(_members(groups), key=lambda g: (is_only[g[0]], contents.digests[g].min()))


def _members(numbers: np.ndarray) -> list[np.ndarray]:
    """Return the indices that share each number."""
    order = numbers.argsort(kind="stable")
    return np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)


class _Split:
    """A hold-out as it grows, with the gap between its frames and their clips' other frames."""

    def __init__(self, relations: _Relations, wanted: int, trained: np.ndarray) -> None:
        self._relations, self._wanted, self._trained = relations, wanted, trained
        self._place = relations.order.argsort()
        width = min(max(wanted // _BLOCKS**2, 1), _WIDEST_GAP)
        self._steps = np.delete(np.arange(-width, width + 1), width)
        self.held, self.gap = np.zeros((2, len(trained)), bool)
        self._n_held = 0

    def hold(self, images: np.ndarray) -> None:
        self._n_held += int((~self.held[images]).sum())
        self.held[images] = True
        near = self._near(images)
        self.gap[near] = ~self._trained[near]

    def grow(self, groups: Sequence[np.ndarray], closed: np.ndarray, has_class: np.ndarray) -> None:
        """Hold out more of the groups that have no `closed` image, until there are enough."""
        groups = [group for group in groups if not closed[group].any()]
        for group in [group for group in groups if self.held[group].any()]:
            self.hold(group)
        if closed.any():
            groups = [group for group in groups if not self._trained[self._near(group)].any()]
        n_images, totals = len(closed), has_class.sum(0)
        left = has_class[~(self.held | self.gap)].sum(0)  # each class's training images
        kept = np.ceil(totals * (1 - self._wanted / n_images) / 2)

        def cost(group: np.ndarray) -> np.ndarray:
            """Return how many training images of each class go if a group is held out."""
            lost = np.union1d(group, self._near(group))
            return has_class[lost[~(self.held[lost] | self.gap[lost])]].sum(0)

        def take(group: np.ndarray, most: int) -> bool:
            """Hold out a group, unless that is too many, or leaves a class too few."""
            if self.held[group[0]] or self._n_held + len(group) > min(most, n_images - 1):
                return False
            counts = cost(group)
            if ((counts > 0) & (left - counts < kept)).any():
                return False
            left[:] -= counts
            self.hold(group)
            return True

        # The rarest classes come first, since their images have the common ones too.
        rank = np.full(n_images, len(groups))
        for number, group in enumerate(groups):
            rank[group] = number
        for column in has_class.T[totals.argsort(kind="stable")]:
            if not (column & self.held).any():
                for number in np.setdiff1d(rank[column], len(groups)):
                    if take(groups[number], max(2 * self._wanted, n_images // 3)):
                        break
        for group in groups:
            if self._n_held < self._wanted:
                take(group, 2 * self._wanted)
        groups = [group for group in groups if len(group) < n_images]
        if groups and not self._n_held:  # every group is large, or has a class to itself
            n_lost = [int(((cost(group) == left) & (left > 0)).sum()) for group in groups]
            self.hold(groups[np.lexsort((list(map(len, groups)), n_lost))[0]])
            if min(n_lost):
                log.warning(
                    "Every image has a class that no other has, so the hold-out takes %d from "
                    "training. `unite check` names them. Label a second image of each.",
                    min(n_lost),
                )

    def _near(self, images: np.ndarray) -> np.ndarray:
        """Return the frames of the images' clips that are too near them to be trained on."""
        _, scenes, order, clips = self._relations
        images = images[:, None]
        near = order[(self._place[images] + self._steps).clip(0, len(order) - 1)]
        in_clip = (scenes[near] == scenes[images]) & (clips[images] != _NO_CLIP)
        # A blurred frame looks like a clip's end, so the image beyond an end may be of that clip.
        at_its_end = (abs(self._steps) == 1) & (np.maximum(clips[near], clips[images]) == _BY_LOOK)
        return near[in_clip | at_its_end]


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
