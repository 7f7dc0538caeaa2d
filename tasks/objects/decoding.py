"""Turn flows into objects. Each pixel steps along its flow, and those that end together are one.

The steps are the edges of a graph, whose connected components are *groups*. So the time is
linear in the pixels, whatever the objects' number and size. Every edge is short, and objects follow
from sums over the groups' pixels, so a raster can be decoded piece by piece.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unite.tasks.objects.groups import UNIT, merged, sums_of, touching

_STEP = 2  # pixels
_WEAK = 0.3  # a flow below this length takes a shorter step, or none
_SWERVES = (0, 0.8, -0.8, 1.4, -1.4)  # radians, by which a step turns to stay in the foreground
_BORDER = _STEP + 1
_NEAR = 1  # ends belong together if they touch when each has grown by so many pixels

LONGEST_EDGE = max(_STEP, 2 * _NEAR + 1)  # pixels, along each axis
# A pixel's edge depends on the field up to this far away. A round trip of 12 steps goes 6 steps
# out, and the last of those pixels looks one step further.
HALO = 7 * _STEP


class Objects(NamedTuple):
    """The objects of one image."""

    ids: np.ndarray  # H×W: 0 for the background, and the objects from 1, in the order of reading
    scores: np.ndarray  # of each object, from 0 to 1


def field_of(output: Tensor) -> Tensor:
    """Round B×3×H×W outputs to int8: the probability of an object, and the flow's x and y.

    All three are 0 in the background.
    """
    logits, values = output[:, :1].float(), output.float().clamp(-1, 1)
    values[:, :1] = logits.sigmoid()
    return values.mul_(UNIT).round_().nan_to_num_().to(torch.int8).mul_(logits > 0)


def decode(field: np.ndarray, stride: int = 1) -> Objects:
    """Return the objects of a 3×H×W field. Those with a low score are left out.

    The flows are followed at one pixel of each cell of `stride`×`stride`, since a network that saw
    the image shrunk has no finer ones. The outlines against the background keep the full size.
    """
    groups, n_groups = groups_of(cells := sampled(field, stride))
    leaders, scores = merged(sums_of(groups, n_groups, cells), touching(groups))
    is_kept = scores >= 0
    id_of_group = np.append(0, (is_kept.cumsum() * is_kept)[leaders]).astype(np.int32)
    ids = id_of_group[grown(groups) if stride > 1 else groups]
    return Objects(enlarged(ids, field[0], stride), scores[is_kept])


def sampled(field: np.ndarray, stride: int) -> np.ndarray:
    """Return the field at the middle of each cell, or as near to that as a last cell reaches."""
    if stride == 1:
        return field
    rows, columns = (
        (np.arange(0, side, stride) + stride // 2).clip(max=side - 1) for side in field.shape[1:]
    )
    return field[:, rows].take(columns, 2)


def grown(groups: np.ndarray) -> np.ndarray:
    """Give each background cell a neighbour's group, since some of its pixels may lie in that."""
    padded, groups = np.pad(groups, 1), groups.copy()
    height, width = groups.shape
    for top, left in ((1, 0), (0, 1), (1, 2), (2, 1), (0, 0), (0, 2), (2, 0), (2, 2)):
        groups += padded[top : top + height, left : left + width] * (groups == 0)
    return groups


def enlarged(ids: np.ndarray, probabilities: np.ndarray, stride: int) -> np.ndarray:
    """Give the id of each cell to its foreground pixels. `probabilities` is the field's first."""
    if stride == 1:
        return ids
    wide = ids.repeat(stride, 1)[:, : probabilities.shape[1]]
    pixels = np.empty(probabilities.shape, ids.dtype)
    for top in range(stride):
        inside = probabilities[top::stride] > 0
        np.multiply(wide[: len(inside)], inside, out=pixels[top::stride])
    return pixels


def groups_of(field: np.ndarray, halo: int = 0) -> tuple[np.ndarray, int]:
    """Return each pixel's group and the number of groups, which count from 1 in reading order.

    The outer `halo` pixels on each side only show where the others' steps lead. They are cut off.
    """
    from scipy import ndimage, sparse

    padded = np.pad(field, ((0, 0), (_BORDER, _BORDER), (_BORDER, _BORDER)))
    shape, inner = padded.shape[1:], (slice(_BORDER + halo, -_BORDER - halo),) * 2
    places = np.flatnonzero(padded[0] > 0)
    flows = padded[1:].reshape(2, -1).take(places, 1).astype(np.float32) / UNIT
    following, n = _following(places, flows, shape), len(places)
    pixels, is_inner = np.arange(n, dtype=np.int32), np.zeros(shape, bool)
    is_inner[inner] = True
    is_inner = is_inner.ravel()[places]

    # A pixel is an end if it is back after 12 steps. Its edge leads to its cluster of ends.
    later = following.take(following.take(following))
    later = later.take(later)
    ends = np.flatnonzero((later.take(later) == pixels) & is_inner)
    near_ends, around = np.zeros(shape, bool), np.arange(-_NEAR, _NEAR + 1)
    for offset in np.add.outer(around * shape[1], around).flat:
        near_ends.ravel()[places[ends] + offset] = True
    clusters, n_clusters = ndimage.label(near_ends, np.ones((3, 3)))
    following[ends] = n - 1 + clusters.ravel()[places[ends]]
    following = np.where(is_inner, following, pixels)

    starts = np.arange(n + n_clusters + 1, dtype=np.int32).clip(max=n)  # each pixel has one edge
    graph = sparse.csr_array((np.ones(n), following, starts), shape=(n + n_clusters,) * 2)
    n_groups, components = sparse.csgraph.connected_components(graph, directed=False)
    if halo:
        is_seen = np.bincount(components[:n][is_inner], minlength=n_groups) > 0
        n_groups, components = is_seen.sum(), (is_seen.cumsum() - 1)[components]
    groups = np.zeros(shape, np.int32)
    groups.ravel()[places] = components[:n] + 1
    return groups[inner], int(n_groups)


def _following(places: np.ndarray, flows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return to which of the foreground's `places` each one steps, by its index among them."""
    pixels = np.arange(len(places), dtype=np.int32)
    pixel_at = np.full(shape[0] * shape[1], -1, np.int32)
    pixel_at[places] = pixels

    def reached(start: np.ndarray, across: np.ndarray, down: np.ndarray) -> np.ndarray:
        moves = np.rint(down).astype(np.int32) * shape[1] + np.rint(across).astype(np.int32)
        return pixel_at.take(start + moves)

    lengths = np.sqrt(flows[0] * flows[0] + flows[1] * flows[1])
    following = reached(places, *(_STEP * flows / lengths.clip(min=_WEAK)))
    stuck = np.flatnonzero(following < 0)
    for swerve in _SWERVES:  # in a bent object, the straight way to the middle leads outside
        angles = np.arctan2(flows[1, stuck], flows[0, stuck]) + swerve
        following[stuck] = reached(places[stuck], 1.2 * np.cos(angles), 1.2 * np.sin(angles))
        stuck = stuck[following[stuck] < 0]
    following[stuck] = stuck
    return following
