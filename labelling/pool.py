"""Select the frames of one labelling round, and the candidate points and labels in each."""

import os
from collections import Counter
from collections.abc import Container, Iterable
from hashlib import sha256
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unite.data.frames import Frames
from unite.data.points.masks import WORTH_A_FRAME, is_sparse, pieces
from unite.labelling.answers import Place

_LEAST_FRAMES, _MOST_MASKS = 1000, 300
_ON_BORDERS = 0.3  # the share of patches, least like their neighbours, that are never asked about


class Member(NamedTuple):
    """A member is one frame in a round's pool."""

    name: str
    frames: Frames
    number: int
    teaches: bool  # whether the probe learns from it; False for a validation frame

    @property
    def is_labelled(self) -> bool:
        return "seg" in self.frames.labelled(self.number)


def chosen(members: Iterable[Member], asked: Container[str], n_answers: int) -> list[Member]:
    """Return the pool's frames, chosen by name alone so that later rounds hit the feature cache.

    The images in `asked` come first. Those with and without a mask then take turns, since a round
    may have no time for all.
    """
    first, open_, masked = list[Member](), list[Member](), list[Member]()
    for member in sorted(members, key=_rank):
        if member.name in asked:
            first.append(member)
        elif not member.is_labelled:
            open_.append(member)
        elif member.teaches:
            masked.append(member)
    n_open = max(max(_LEAST_FRAMES, n_answers // 2) - len(first), 0)
    turns = zip_longest(open_[:n_open], masked[:_MOST_MASKS])
    return first + [member for pair in turns for member in pair if member]


def _rank(member: Member) -> bytes:
    """Return a sort key. It differs from the hold-out's, or every answer would be held out."""
    return sha256(b"pool " + os.fsencode(member.name)).digest()


def candidates(
    features: Tensor, taken: Tensor, gaps: np.ndarray | None, count: int, rng: torch.Generator
) -> Tensor:
    """Return up to `count` patch centres, as N×2 (y, x) shares of the image.

    None is at the image's edge, on a border between things, or in a patch with a `taken` place.
    Nor is any in the `gaps`, which mark the image's pixels that have no data.
    """
    unit, size = F.normalize(features, dim=2), torch.tensor(features.shape[:2])
    down, across = (unit[1:] * unit[:-1]).sum(2), (unit[:, 1:] * unit[:, :-1]).sum(2)
    alike = (down[1:] + down[:-1])[:, 1:-1] + (across[:, 1:] + across[:, :-1])[1:-1]
    free = torch.ones(features.shape[:2], dtype=torch.bool)
    if alike.numel():
        free = F.pad(alike >= alike.quantile(_ON_BORDERS), (1, 1, 1, 1))
    free[_cells(taken, size)] = False
    places = (free.nonzero() + 0.5) / size
    if gaps is not None:
        places = places[~torch.from_numpy(gaps)[_cells(places, torch.tensor(gaps.shape))]]
    return places[torch.randperm(len(places), generator=rng)[:count]]


def random_places(
    size: Tensor, gaps: np.ndarray | None, count: int, rng: torch.Generator
) -> Tensor:
    """Return `count` places as `candidates` does, but each pixel that has data is as likely."""
    height, width = size.tolist()
    pixels = torch.randint(
        height * width - (0 if gaps is None else gaps.sum()), [count], generator=rng
    )
    if gaps is not None:
        pixels = torch.from_numpy(np.flatnonzero(~gaps))[pixels]
    return (torch.stack([pixels // width, pixels % width], 1) + 0.5) / size


def in_turns(places: Iterable[Place], earlier: Counter[str]) -> list[Place]:
    """Order questions so that each is of the image that has had the fewest, with the `earlier`."""
    counts, turns = earlier.copy(), {}
    for place in places:
        turns[place] = counts[place.image]
        counts[place.image] += 1
    return sorted(turns, key=turns.__getitem__)


def labelled_places(mask: np.ndarray, void: np.ndarray, rng: torch.Generator) -> Tensor:
    """Return N×2 rows and columns: one in each piece of a sparse mask, or a few of a dense one."""
    if not is_sparse(mask, void):
        known = torch.from_numpy(np.argwhere(mask != void))
        return known[torch.randint(len(known), (WORTH_A_FRAME,), generator=rng)]
    middles = [
        (rows[len(rows) // 2], columns[len(rows) // 2]) for rows, columns in pieces(mask, void)
    ]
    return torch.from_numpy(np.array(middles, np.int64).reshape(-1, 2))


def features_at(features: Tensor, places: Tensor) -> Tensor:
    """Return the N×C features of the patches at `places`, which are (y, x) shares of the image."""
    return features[_cells(places, torch.tensor(features.shape[:2]))]


def _cells(places: Tensor, size: Tensor) -> tuple[Tensor, ...]:
    return (places * size).long().clamp(min=0).minimum(size - 1).unbind(1)
