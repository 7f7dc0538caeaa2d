"""Decode a field of any size piece by piece, into the objects that `decode` gives for the whole.

Neighbouring pieces overlap by a *seam*, which is wide enough for each of the graph's edges to lie
in one piece. Groups that share a pixel of a seam are one group. A group is *open* if it reaches a
seam or may yet be merged. The others are scored at once, so a few numbers for each object are all
that is kept.
"""

from collections.abc import Callable

import numpy as np
import torch

from unite.tasks.objects import decoding
from unite.tasks.objects.decoding import HALO, LONGEST_EDGE, Objects
from unite.tasks.objects.groups import distinct, gaining, merged, object_scores, sums_of, touching
from unite.utils.paging import empty_tensor

_MARGIN = (LONGEST_EDGE + 1) // 2  # cells, by which a piece reaches into each neighbour
_SEAM = 2 * _MARGIN
_TALLEST, _WIDEST = 512, 1024  # cells, of a piece
_NOWHERE = np.iinfo(np.int64).max  # the first cell of a group that lies only in a piece's margin


class Pieces:
    """Finds the groups of a field's pieces, and then joins them into objects.

    All places are in cells, of which `decoding.sampled` keeps one pixel each.

    Args:
        size: The field's height and width.
        read: A function that returns the sampled field at some rows and columns.
        stride: The side of a cell, in pixels.
    """

    def __init__(
        self, size: tuple[int, int], read: Callable[[range, range], np.ndarray], stride: int
    ) -> None:
        self._size, self._read, self._stride = size, read, stride
        self._n_groups = 0
        # These have an array for each piece. The first two have an entry for each group.
        self._firsts: list[np.ndarray] = []
        self._scores: list[np.ndarray] = []
        self._open: list[np.ndarray] = []
        self._sums: list[np.ndarray] = []  # of the open groups that are not only in a margin
        self._pairs: list[np.ndarray] = []  # of open groups that touch
        self._links = [np.empty((2, 0), np.int32)]
        self._above, self._below = np.zeros((2, _SEAM, size[1] + _SEAM), np.int32)
        self._beside: np.ndarray = np.empty(0, np.int32)

    def add(self, rows: range, columns: range) -> np.ndarray:
        """Return the groups of a rectangle. Give the rectangles row by row, from left to right."""
        pieces = (columns[left : left + _WIDEST] for left in range(0, len(columns), _WIDEST))
        return np.concatenate([self._add_piece(rows, piece) for piece in pieces], axis=1)

    def _add_piece(self, rows: range, columns: range) -> np.ndarray:
        field = self._read_around(rows, columns, _MARGIN + HALO)
        groups, n_groups = decoding.groups_of(field, HALO)
        own, own_field = _trimmed(groups, _MARGIN), _trimmed(field, _MARGIN + HALO)
        sums = sums_of(own, n_groups, own_field, (rows.start, columns.start))

        is_open = np.zeros(n_groups + 1, bool)
        for seam in (groups[:_SEAM], groups[-_SEAM:], groups[:, :_SEAM], groups[:, -_SEAM:]):
            is_open[seam] = True
        is_open, pairs, scores = is_open[1:], touching(groups), np.full(n_groups, -1.0)
        is_at_seam = is_open[pairs].any(0)
        pairs = np.hstack([pairs[:, is_at_seam], gaining(sums, pairs[:, ~is_at_seam])])
        is_open[pairs] = True
        scores[~is_open] = object_scores(sums[:, ~is_open])
        is_kept = is_open | (scores >= 0)
        numbers = np.append(0, (self._n_groups + is_kept.cumsum()) * is_kept).astype(np.int32)
        self._n_groups += int(is_kept.sum())
        self._firsts.append(self._first_cells(own, n_groups, rows, columns)[is_kept])
        self._scores.append(scores[is_kept])
        self._open.append(numbers[1:][is_open])
        self._sums.append(sums[:, is_open & (sums[0] > 0)])
        self._pairs.append(numbers[1:][pairs])

        self._link(numbers, groups, rows, columns)
        return numbers[_trimmed(decoding.grown(groups), _MARGIN) if self._stride > 1 else own]

    def _read_around(self, rows: range, columns: range, margin: int) -> np.ndarray:
        """Read a piece with a margin, which is background beyond the field's sides."""
        spans, lacking = [], [(0, 0)]
        for span, side in zip((rows, columns), self._size, strict=True):
            start, stop = span.start - margin, span.stop + margin
            spans.append(range(max(start, 0), min(stop, side)))
            lacking.append((max(-start, 0), max(stop - side, 0)))
        return np.pad(self._read(*spans), lacking)

    def _first_cells(
        self, groups: np.ndarray, n_groups: int, rows: range, columns: range
    ) -> np.ndarray:
        """Return the place of each group's first cell, in the whole field's order of reading."""
        down, across = np.nonzero(np.diff(groups, prepend=0) * (groups > 0))  # where runs start
        places = (rows.start + down) * self._size[1] + columns.start + across
        firsts = np.full(n_groups + 1, _NOWHERE)
        np.minimum.at(firsts, groups[down, across], places)
        return firsts[1:]

    def _link(self, numbers: np.ndarray, groups: np.ndarray, rows: range, columns: range) -> None:
        """Note the groups that a piece shares with those above it and with the one to its left."""
        across, seams = slice(columns.start, columns.stop + _SEAM), []
        if columns.start:
            seams.append((self._beside, groups[:, :_SEAM]))
        else:
            self._above, self._below = self._below, self._above
        if rows.start:
            seams.append((self._above[:, across], groups[:_SEAM]))
        for theirs, ours in seams:
            pairs = np.unique((theirs.astype(np.int64) << 32 | numbers[ours])[ours > 0])
            self._links.append(np.stack(np.divmod(pairs, 2**32)).astype(np.int32))
        self._beside, self._below[:, across] = numbers[groups[:, -_SEAM:]], numbers[groups[-_SEAM:]]

    def finish(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the id of each group's object, or 0 if it has none, and each object's score."""
        from scipy import sparse

        firsts, scores, opened, sums, pairs, links = map(
            _drained, (self._firsts, self._scores, self._open, self._sums, self._pairs, self._links)
        )
        edges = np.ones(links.shape[1]), tuple(opened.searchsorted(links).astype(np.int32))
        graph = sparse.csr_array(edges, shape=(len(opened),) * 2)
        wholes = sparse.csgraph.connected_components(graph, directed=False)[1]
        # Each whole is represented by its first group in the order of reading, as in `decode`.
        order = firsts[opened - 1].argsort()
        heads = order[np.sort(np.unique(wholes[order], return_index=True)[1])]
        wholes = wholes[heads].argsort()[wholes]
        heads = opened[heads] - 1
        summed = wholes[firsts[opened - 1] != _NOWHERE]
        leaders, scores[heads] = merged(
            np.array([np.bincount(summed, terms) for terms in sums]),
            distinct(wholes[opened.searchsorted(pairs)]),
        )
        kept = np.flatnonzero(scores >= 0)
        kept = kept[firsts[kept].argsort()]
        id_of_group = np.zeros(self._n_groups + 1, np.int32)
        id_of_group[kept + 1] = np.arange(1, len(kept) + 1)
        id_of_group[opened] = id_of_group[heads[leaders[wholes]] + 1]
        return id_of_group, scores[kept]


def decode_in_pieces(field: np.ndarray, stride: int = 1) -> Objects:
    """Return what `decode` does, with little memory. Large ids lie in a temporary file."""
    height, width = (cells := decoding.sampled(field, stride)).shape[1:]
    if height * width <= 2 * _TALLEST * _WIDEST:
        return decoding.decode(field, stride)
    pieces = Pieces(
        (height, width), lambda r, c: cells[:, r.start : r.stop, c.start : c.stop], stride
    )
    ids = empty_tensor(field.shape[1:], torch.int32).numpy()
    strips = []
    for top in range(0, height, _TALLEST):
        rows = slice(top * stride, (top + _TALLEST) * stride)
        groups = pieces.add(range(height)[top : top + _TALLEST], range(width))
        ids[rows] = decoding.enlarged(groups, field[0, rows], stride)
        strips.append(ids[rows])
    id_of_group, scores = pieces.finish()
    for strip in strips:
        strip[:] = id_of_group[strip]
    return Objects(ids, scores)


def _trimmed(values: np.ndarray, margin: int) -> np.ndarray:
    return values[..., margin:-margin, margin:-margin]


def _drained(arrays: list[np.ndarray]) -> np.ndarray:
    """Join arrays along their last axis, and empty their list, which frees them."""
    joined = np.concatenate(arrays, axis=-1)
    arrays.clear()
    return joined
