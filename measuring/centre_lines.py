"""The centre lines of thin things: their skeletons, without spurs, and drawn out to their ends."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.sparse import coo_matrix, csgraph

from unite.measuring.borders import Depths
from unite.measuring.runs import Runs, ranges

_CELLS_ACROSS = 6  # a wider thing is thinned in cells of several pixels, so that this many span it
_MOST_CELLS_ACROSS = 48  # at a thing's widest place, since thinning takes a pass for each
_TILE = 512  # cells. A long thing is thinned in tiles, since most of its box may be empty
_SPUR = 2.5  # radii: a branch that ends nearer than this to its junction is only a bump
_END = 2.0  # radii: so near to its end, a skeleton bends towards a corner
_PASSES = 6  # of smoothing


class CentreLines(NamedTuple):
    """These are points along the lines of some things. Each field has an entry for each point."""

    owners: np.ndarray  # in rising order
    places: np.ndarray  # as `Borders` has them
    lengths: np.ndarray  # the part of the line that the point stands for


class _Graph(NamedTuple):
    owners: np.ndarray
    places: np.ndarray
    radii: np.ndarray  # each node's distance from the border
    edges: np.ndarray  # 2×N nodes, with each edge in both directions

    @property
    def degrees(self) -> np.ndarray:
        return np.bincount(self.edges[0], minlength=len(self.owners))

    @property
    def edge_lengths(self) -> np.ndarray:
        return np.abs(self.places[self.edges[0]] - self.places[self.edges[1]])

    def without(self, is_gone: np.ndarray) -> "_Graph":
        edges = ((~is_gone).cumsum() - 1)[self.edges[:, ~is_gone[self.edges].any(0)]]
        return _Graph(self.owners[~is_gone], self.places[~is_gone], self.radii[~is_gone], edges)

    def end_branches(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the nodes between a tip and a junction, their tips, and how far those are."""
        degrees = self.degrees
        if not len(tips := np.flatnonzero(degrees == 1)):
            return tips, tips, np.empty(0)
        is_open = (degrees[self.edges] < 3).all(0)
        # A sparse graph takes a length of 0 for no edge.
        lengths = np.maximum(self.edge_lengths[is_open], 1e-300)
        graph = coo_matrix((lengths, self.edges[:, is_open].astype(np.int32)), (len(degrees),) * 2)
        distances, _, sources = csgraph.dijkstra(
            graph.tocsr(), indices=tips, return_predecessors=True, min_only=True
        )
        nodes = np.flatnonzero(sources >= 0)
        return nodes, sources[nodes], distances[nodes]


def centre_lines(
    runs: Runs, steps: np.ndarray, depths: Depths, widths: np.ndarray, max_widths: np.ndarray
) -> CentreLines:
    """Return the centre lines of the things that have `runs`.

    Args:
        runs: As for `Borders`, but only those of the thin things.
        steps: As for `Borders`.
        depths: The distances from those borders.
        widths: Roughly the mean width of each thing.
        max_widths: The greatest width of each.
    """
    sides = np.abs(steps)
    wanted = np.maximum(widths / _CELLS_ACROSS, max_widths / _MOST_CELLS_ACROSS)
    cells = (wanted[:, None] / sides).astype(np.int64).clip(min=1)
    cell_sides = (cells * sides).min(1)
    owners, rows, columns = _skeletons(runs, cells, widths / cell_sides, max_widths / cell_sides)
    if not len(owners):
        return CentreLines(owners, np.empty(0, complex), np.empty(0))
    places = ((np.stack([rows, columns], 1) + 0.5) * (cells * steps)[owners]).sum(1)
    graph = _Graph(owners, places, depths.at(owners, places), _edges(owners, rows, columns))
    graph = _centred(_trimmed(_pruned(_pruned(graph))), depths)

    lengths = np.bincount(graph.edges[0], graph.edge_lengths / 2, len(graph.owners)).astype(float)
    tips, extensions = _extensions(graph, depths, cell_sides)
    lengths[tips] += extensions
    return CentreLines(graph.owners, graph.places, lengths)


def _skeletons(
    runs: Runs, cells: np.ndarray, widths: np.ndarray, max_widths: np.ndarray
) -> np.ndarray:
    """Return the owner, the row and the column of each cell of the skeletons, in that order.

    A cell belongs to a thing if any of its pixels does, so that nothing falls apart. The widths
    are in cells.
    """
    from skimage.morphology import skeletonize

    down, across = cells[runs.values].T
    runs = Runs(runs.values, runs.rows // down, runs.starts // across, -(-runs.stops // across))
    owners, firsts = np.unique(runs.values, return_index=True)
    found = []
    for owner, first, stop in zip(owners, firsts, [*firsts[1:], None], strict=True):
        # Thinning looks no further than the thing is wide, so the tiles' skeletons meet.
        margin = 2 * int(max_widths[owner]) + 4
        for top, left, tile, inner in _tiles(runs.take(slice(first, stop)), margin):
            gaps, _ = ndimage.label(~tile)
            # The line goes through a hole that is small for the thing's width, and not round it.
            is_filled = np.bincount(gaps.ravel()) <= widths[owner] ** 2
            is_filled[:2] = True, False  # the thing itself, and the outside
            # With the default method, a few arcs came out 19% too long.
            rows, columns = np.nonzero(skeletonize(is_filled[gaps], method="lee"))
            rows, columns = rows + top, columns + left
            is_inner = (rows // _TILE == inner[0]) & (columns // _TILE == inner[1])
            found.append(np.stack([np.full(len(rows), owner), rows, columns])[:, is_inner])
    skeletons = np.concatenate(found, axis=1)
    return skeletons[:, np.lexsort(skeletons[::-1])]


def _tiles(runs: Runs, margin: int) -> Iterator[tuple[int, int, np.ndarray, tuple[int, int]]]:
    """Paint one thing's tiles, with a margin. Yield the top, the left, the mask and the tile."""
    for down in range(runs.rows[-1] // _TILE + 1):
        limits = down * _TILE - margin, (down + 1) * _TILE + margin
        band = runs.take(slice(*runs.rows.searchsorted(limits)))
        firsts, lasts = band.starts // _TILE, (band.stops - 1) // _TILE
        for across in np.unique(ranges(firsts, lasts - firsts + 1)):
            limits = across * _TILE - margin, (across + 1) * _TILE + margin
            part = Runs(*band[:2], band.starts.clip(*limits), band.stops.clip(*limits))
            part = part.take(part.lengths > 0)
            top, left = part.rows[0] - 1, part.starts.min() - 1
            tile = np.zeros((part.rows[-1] + 2 - top, part.stops.max() + 1 - left), bool)
            starts = (part.rows - top) * tile.shape[1] + part.starts - left
            tile.ravel()[ranges(starts, part.lengths)] = True
            yield top, left, tile, (down, across)


def _edges(owners: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Join cells by their sides, and by their corners where no third cell lies between them."""
    heights, width = np.zeros(owners[-1] + 1, np.int64), columns.max() + 2
    heights[owners] = rows + 2
    keys = ((heights.cumsum() - heights)[owners] + rows) * width + columns
    wanted = keys + np.array([[-1], [1], [width], [width - 1], [width + 1]])
    others = keys.searchsorted(wanted).clip(max=len(keys) - 1)
    is_joined = keys[others] == wanted
    is_joined[3:] &= ~is_joined[2] & ~is_joined[:2]
    edges = np.stack([np.nonzero(is_joined[1:])[1], others[1:][is_joined[1:]]])
    return np.concatenate([edges, edges[::-1]], axis=1)


def _pruned(graph: _Graph) -> _Graph:
    """Cut off the spurs, which lead to the corners and bumps of a border."""
    nodes, tips, distances = graph.end_branches()
    reach = np.full(len(graph.owners), np.inf)
    reach[nodes] = distances + graph.radii[tips]
    tip_of = np.full(len(graph.owners), -1)
    tip_of[nodes] = tips
    last, junctions = graph.edges
    is_spur = (graph.degrees[junctions] > 2) & (
        reach[last] + graph.edge_lengths < _SPUR * graph.radii[junctions]
    )
    return graph.without(np.isin(tip_of, tip_of[last[is_spur]]))


def _trimmed(graph: _Graph) -> _Graph:
    """Take each tip back to where the skeleton runs in the middle."""
    nodes, tips, distances = graph.end_branches()
    is_near = distances + graph.radii[tips] < _END * graph.radii[nodes]
    cuts, whole = np.zeros((2, len(graph.owners)))
    np.maximum.at(cuts, tips, distances * is_near)
    np.maximum.at(whole, tips, distances)
    is_gone = np.zeros(len(graph.owners), bool)
    is_gone[nodes] = distances < np.minimum(cuts, 0.6 * whole)[tips]
    return graph.without(is_gone)


def _centred(graph: _Graph, depths: Depths) -> _Graph:
    """Move the line to the middle, and take out the cells' staircase, which adds up to 8%."""
    (these, those), degrees = graph.edges, graph.degrees
    links = coo_matrix((np.ones(len(these)), (these, those)), (len(degrees),) * 2).tocsr()
    weights = (degrees > 1) / (2 * degrees.clip(min=1))

    def smoothed(places: np.ndarray) -> np.ndarray:
        for _ in range(_PASSES):
            places = places + weights * (links @ places - degrees * places)
        return places

    places, tangents = smoothed(graph.places), np.zeros(len(degrees), complex)
    np.add.at(tangents, these, (places[those] - places[these]) ** 2)  # a square has no sense
    probes = 0.5j * graph.radii * np.exp(0.5j * np.angle(tangents))
    places = np.where(degrees < 3, _middles(depths, graph.owners, places, probes), places)
    # Smoothing draws every bend inwards. What it took, smoothed too, puts the bends back.
    smooth = smoothed(places)
    return graph._replace(places=smooth + smoothed(places - smooth))


def _middles(
    depths: Depths, owners: np.ndarray, places: np.ndarray, probes: np.ndarray
) -> np.ndarray:
    """Move places across their things, until the border is equally far from `places ± probes`."""
    ahead, behind = depths.at(
        np.tile(owners, 2), np.append(places + probes, places - probes)
    ).reshape(2, -1)
    return places + (ahead - behind) / 2 * np.exp(1j * np.angle(probes))


def _extensions(
    graph: _Graph, depths: Depths, cell_sides: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the tips, and how far the line goes on from each until it meets the border."""
    nodes, tip_of, distances = graph.end_branches()
    is_near = distances < graph.radii[tip_of] + 2 * cell_sides[graph.owners[nodes]]
    directions = np.zeros(len(graph.owners), complex)
    np.add.at(directions, tip_of, (graph.places[tip_of] - graph.places[nodes]) * is_near)
    tips = np.unique(tip_of)
    owners, places, directions = graph.owners[tips], graph.places[tips], directions[tips]
    radii, extensions = depths.at(owners, places), np.zeros(len(tips))
    for _ in range(4):  # it follows a bend while the thing keeps its width
        stride = radii / 2 * np.exp(1j * np.angle(directions))
        ahead = _middles(depths, owners, places + stride, 1j * stride)
        goes_on = depths.at(owners, ahead) > 0.7 * radii
        extensions += np.abs(ahead - places) * goes_on
        directions = np.where(goes_on, ahead - places, directions)
        places = np.where(goes_on, ahead, places)
    directions, step = np.exp(1j * np.angle(directions)), radii
    for _ in range(4):  # no step is longer than the distance from the border, so none crosses it
        step = np.minimum(step, depths.at(owners, places))
        places, extensions = places + step * directions, extensions + step
    return tips, extensions
