"""Find the part of a scene that was labelled, from where its shapes lie."""

from typing import Any

import numpy as np

_GAP_BY_SIZE, _GAP_BY_DISTANCE = 10, 4
_MARGINS = (8, 32)  # the least and the most, in pixels


def labelled_area(polygons: np.ndarray, pixel_size: float) -> Any:
    """Return the convex hulls of the groups of nearby polygons, with a small margin.

    Polygons are nearby if their gap is under about ten times a typical one's size, or four times
    the typical distance to the nearest one. So two plots that were labelled far apart do not turn
    all that lies between them into background.
    """
    import shapely
    from scipy.sparse import coo_matrix, csgraph
    from scipy.spatial import KDTree

    size = max(float(np.sqrt(np.median(shapely.area(polygons)))), pixel_size)
    gap = _GAP_BY_SIZE * size
    if len(polygons) > 2:
        centres = shapely.get_coordinates(shapely.centroid(polygons))
        distances = KDTree(centres).query(centres, 2)[0][:, 1]
        gap = max(gap, _GAP_BY_DISTANCE * float(np.median(distances)))
    # Joining the cells of a grid takes far less than joining all the pairs of polygons.
    step = gap / 4
    points = shapely.get_coordinates(shapely.segmentize(polygons, step))
    cells, cell_of = np.unique(points // step, axis=0, return_inverse=True)
    pairs = KDTree(cells).query_pairs(4, output_type="ndarray")
    graph = coo_matrix((np.ones(len(pairs)), pairs.T), (len(cells),) * 2)
    groups = csgraph.connected_components(graph, directed=False)[1][cell_of.ravel()]
    order = groups.argsort(kind="stable")
    hulls = shapely.convex_hull(shapely.linestrings(points[order], indices=groups[order]))
    margin = np.clip(size / 2, *np.multiply(_MARGINS, pixel_size))
    return shapely.union_all(shapely.buffer(hulls, margin, quad_segs=2))
