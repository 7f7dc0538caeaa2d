"""Finding the exact share of each pixel that a polygon covers."""

from typing import Any

import numpy as np

from unite.data.sources import Size

_NOISE = 1e-9  # of the sums along a row


def edges_of(polygon: Any) -> np.ndarray:
    """Return the N×2×2 ends of a valid Shapely polygon's edges, with its inside on one hand."""
    import shapely

    parts = shapely.get_parts(shapely.orient_polygons(polygon, exterior_cw=True))
    points, rings = shapely.get_coordinates(shapely.get_rings(parts), return_index=True)
    return np.stack([points[:-1], points[1:]], 1)[rings[:-1] == rings[1:]]


def coverage(edges: np.ndarray, size: Size) -> np.ndarray:
    """Return the share of each pixel of a grid that lies inside `edges`, which may reach beyond it.

    The edges are cut at the grid's lines. Each piece covers the part of its pixel that is right of
    it and the rest of that row, or takes them away again if it runs upwards.
    """
    height, width = size
    heights = edges[..., 1].clip(0, height)
    edges = edges[heights[:, 0] != heights[:, 1]]
    starts, steps, numbers = edges[:, 0], edges[:, 1] - edges[:, 0], np.arange(len(edges))
    owners, cuts = [numbers, numbers], [np.zeros(len(edges)), np.ones(len(edges))]
    for axis, last_line in enumerate((width, height)):
        first = (np.floor(edges[..., axis].min(1)) + 1).clip(0, last_line + 1).astype(int)
        last = (np.ceil(edges[..., axis].max(1)) - 1).clip(-1, last_line).astype(int)
        counts = (last - first + 1).clip(0)
        owner = np.repeat(numbers, counts)
        lines = np.arange(len(owner)) + (first + counts - counts.cumsum())[owner]
        owners.append(owner)
        cuts.append((lines - starts[owner, axis]) / steps[owner, axis])
    owner, cut = np.concatenate(owners), np.concatenate(cuts)
    order = np.lexsort((cut, owner))
    owner, cut = owner[order], cut[order, None]
    points = (starts[owner] + cut * steps[owner]).clip(0, (width, height))
    is_piece = owner[:-1] == owner[1:]
    x, y = ((points[:-1] + points[1:])[is_piece] / 2).T
    drops = np.diff(points[:, 1])[is_piece]
    columns = x.astype(int)
    cells = y.astype(int).clip(max=height - 1) * (width + 2) + columns
    beyond = drops * (x - columns)
    changes = np.bincount(
        np.concatenate([cells, cells + 1]),
        np.concatenate([drops - beyond, beyond]),
        height * (width + 2),
    )
    shares = changes.reshape(height, width + 2)[:, :width].cumsum(1, dtype=float)
    shares[shares < _NOISE] = 0
    return shares
