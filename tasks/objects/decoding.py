"""Turn flows into objects. Each pixel steps along its flow, and those that end together are one.

The steps are the edges of a graph, whose connected components are the objects. So the time is
linear in the pixels, whatever the objects' number and size. Every edge is short, and an object's
score follows from sums over its pixels, so a raster can be decoded piece by piece.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_UNIT = 100  # what a probability or a flow of 1 is in a field
_STEP = 2  # pixels
_WEAK = 0.3  # a flow below this length takes a shorter step, or none
_SWERVES = (0, 0.8, -0.8, 1.4, -1.4)  # radians, by which a step turns to stay in the foreground
_BORDER = _STEP + 1
_LEAST_SCORE = 0.2


class Objects(NamedTuple):
    """The objects of one image."""

    ids: np.ndarray  # H×W: 0 for the background, and the objects from 1, in the order of reading
    scores: np.ndarray  # of each object, from 0 to 1


def field_of(output: Tensor) -> Tensor:
    """Round B×3×H×W outputs to int8: the probability of an object, and the flow's x and y.

    All three are 0 in the background.
    """
    logits, flows = output[:, :1].float(), output[:, 1:].float()
    values = torch.cat([logits.sigmoid(), flows.clamp(-1, 1)], 1).nan_to_num_()
    return values.mul_(_UNIT * (logits > 0)).round_().to(torch.int8)


def decode(field: np.ndarray) -> Objects:
    """Return the objects of a 3×H×W field. Those with a low score are left out."""
    ids = np.zeros(field.shape[1:], np.int32)
    rows, columns = np.nonzero(field[0])
    values = field[:, rows, columns].astype(np.float32) / _UNIT
    groups = _groups(rows, columns, values[1:], ids.shape)
    scores = scores_of(sums_of(groups, rows, columns, values))
    is_kept = scores >= _LEAST_SCORE
    ids[rows, columns] = (is_kept.cumsum() * is_kept)[groups]
    return Objects(ids, scores[is_kept])


def _groups(
    rows: np.ndarray, columns: np.ndarray, flows: np.ndarray, size: tuple[int, ...]
) -> np.ndarray:
    """Return the group of each foreground pixel. Groups are numbered from 0."""
    from scipy import ndimage, sparse

    n, shape = len(rows), (size[0] + 2 * _BORDER, size[1] + 2 * _BORDER)
    places, pixels = (rows + _BORDER) * shape[1] + columns + _BORDER, np.arange(n, dtype=np.int32)
    pixel_at = np.full(shape[0] * shape[1], -1, np.int32)
    pixel_at[places] = pixels

    def reached(start: np.ndarray, across: np.ndarray, down: np.ndarray) -> np.ndarray:
        return pixel_at[start + np.rint(down).astype(int) * shape[1] + np.rint(across).astype(int)]

    following = reached(places, *(_STEP * flows / np.hypot(*flows).clip(min=_WEAK)))
    for swerve in _SWERVES:  # in a bent object, the straight way to the middle leads outside
        stuck = np.flatnonzero(following < 0)
        angles = np.arctan2(flows[1, stuck], flows[0, stuck]) + swerve
        following[stuck] = reached(places[stuck], 1.2 * np.cos(angles), 1.2 * np.sin(angles))
    following = np.where(following < 0, pixels, following)

    # A pixel is an end if it is back after 12 steps. Ends up to 3 pixels apart belong together.
    later = following[following[following]]
    later = later[later]
    ends = np.flatnonzero(later[later] == pixels)
    near_ends = np.zeros(shape, bool)
    for offset in np.add.outer(np.arange(-1, 2) * shape[1], np.arange(-1, 2)).flat:
        near_ends.ravel()[places[ends] + offset] = True
    clusters, n_clusters = ndimage.label(near_ends, np.ones((3, 3)))
    edges = np.r_[pixels, ends], np.r_[following, n - 1 + clusters.ravel()[places[ends]]]
    graph = sparse.csr_array((np.ones(len(edges[0])), edges), shape=(n + n_clusters,) * 2)
    return sparse.csgraph.connected_components(graph, directed=False)[1][:n]


def sums_of(
    groups: np.ndarray, rows: np.ndarray, columns: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Return the 8×N sums over each group's pixels, from which its score follows."""
    x, y = columns.astype(float), rows.astype(float)
    terms = (None, *values, x, y, x * x + y * y, values[1] * x + values[2] * y)
    return np.stack([np.bincount(groups, term) for term in terms]).astype(float)


def scores_of(sums: np.ndarray) -> np.ndarray:
    """Return each group's score, from 0 to 1. It is the product of three measures.

    The first is the mean probability of an object. The second is how well the flows point at the
    group's centroid. The third is how well they cancel, which they do not in a piece of an object.
    """
    probability, flow_x, flow_y, x, y, squares, products = sums[1:] / sums[0]
    spread = np.sqrt((squares - x * x - y * y).clip(min=1e-3))
    inward = (flow_x * x + flow_y * y - products) / spread
    return probability * inward.clip(0, 1) * (1 - np.hypot(flow_x, flow_y)).clip(min=0)
