"""Select the frames of one labelling round, and the candidate points and labels in each."""

import os
from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unite.data import points
from unite.data.formats.base import Point
from unite.data.frames import Frames
from unite.data.point_masks import WORTH_A_FRAME, is_sparse, pieces

_LEAST_FRAMES, _MOST_MASKS = 1000, 300
_ON_BORDERS = 0.3  # the share of patches, least like their neighbours, that are never asked about


class Member(NamedTuple):
    """A member is one frame in a round's pool."""

    frames: Frames
    number: int
    teaches: bool  # whether the probe learns from it; False for a validation frame


def members(training: Frames, validation: Frames | None, n_answers: int) -> list[Member]:
    """Return the pool's frames, chosen by name alone so that later rounds hit the feature cache."""
    open_, masked = list[Member](), list[Member]()
    for frames in filter(None, (training, validation)):
        for number in range(len(frames)):
            label = frames.labelled(number).get("seg", points.FILE)
            has_file = os.path.basename(label) != points.FILE
            if frames is training or not has_file:
                (masked if has_file else open_).append(Member(frames, number, frames is training))
    open_.sort(
        key=lambda member: ("seg" not in member.frames.labelled(member.number), _rank(member))
    )
    return open_[: max(_LEAST_FRAMES, n_answers // 2)] + sorted(masked, key=_rank)[:_MOST_MASKS]


def _rank(member: Member) -> bytes:
    """Return a sort key. It differs from the hold-out's, or every answer would be held out."""
    return sha256(b"pool " + os.fsencode(member.frames.name(member.number))).digest()


def candidates(
    features: Tensor, taken: Iterable[Sequence[float]], count: int, rng: torch.Generator
) -> Tensor:
    """Return up to `count` patch centres, as N×2 (y, x) shares of the image.

    None is at the image's edge, on a border between things, or in a patch with a `taken` place.
    """
    unit, size = F.normalize(features, dim=2), torch.tensor(features.shape[:2])
    down, across = (unit[1:] * unit[:-1]).sum(2), (unit[:, 1:] * unit[:, :-1]).sum(2)
    alike = (down[1:] + down[:-1])[:, 1:-1] + (across[:, 1:] + across[:, :-1])[1:-1]
    free = torch.ones(features.shape[:2], dtype=torch.bool)
    if alike.numel():
        free = F.pad(alike >= alike.quantile(_ON_BORDERS), (1, 1, 1, 1))
    free[_cells(torch.tensor(list(taken)).reshape(-1, 2), size)] = False
    cells = free.nonzero()
    return (cells[torch.randperm(len(cells), generator=rng)[:count]] + 0.5) / size


def labelled_places(mask: np.ndarray, void: np.ndarray, rng: torch.Generator) -> Tensor:
    """Return N×2 rows and columns: one in each piece of a sparse mask, or a few of a dense one."""
    if not is_sparse(mask, void):
        known = torch.from_numpy(np.argwhere(mask != void))
        return known[torch.randint(len(known), (WORTH_A_FRAME,), generator=rng)]
    middles = [
        (rows[len(rows) // 2], columns[len(rows) // 2]) for rows, columns in pieces(mask, void)
    ]
    return torch.from_numpy(np.array(middles, np.int64).reshape(-1, 2))


def places_of(asked: Iterable[Point], height: int, width: int) -> list[tuple[float, float]]:
    """Convert points from pixels to (y, x) shares of the image."""
    return [((point.y + 0.5) / height, (point.x + 0.5) / width) for point in asked]


def features_at(features: Tensor, places: Tensor) -> Tensor:
    """Return the N×C features of the patches at `places`, which are (y, x) shares of the image."""
    return features[_cells(places, torch.tensor(features.shape[:2]))]


def _cells(places: Tensor, size: Tensor) -> tuple[Tensor, ...]:
    return (places * size).long().clamp(min=0).minimum(size - 1).unbind(1)
