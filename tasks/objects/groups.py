"""Score the groups of pixels whose flows end together, and make objects of them.

All of this needs only some sums over each group's pixels, and which groups touch.
"""

import numpy as np

UNIT = 100  # what a probability or a flow of 1 is in a field
_LEAST_SCORE = 0.35  # of a large object
# A network blurs its flows, so small objects score lower. They need only a share of that score.
_HALVING_AREA, _LEAST_SHARE = 50, 0.4


def sums_of(
    groups: np.ndarray, n_groups: int, field: np.ndarray, corner: tuple[int, int] = (0, 0)
) -> np.ndarray:
    """Return the 8×N sums over each group's pixels, from which its score follows.

    `corner` is the row and the column of the first pixel. The sums are whole numbers, so those of
    an object's pieces add up exactly.
    """
    places = np.flatnonzero(field[0] > 0)
    rows, columns = np.divmod(places, groups.shape[1])
    x, y = columns + float(corner[1]), rows + float(corner[0])
    members, values = groups.take(places).astype(np.intp), field.reshape(3, -1).take(places, 1)
    terms = (None, *values, x, y, x * x + y * y, values[1] * x + values[2] * y)
    return np.array([np.bincount(members, term, n_groups + 1)[1:] for term in terms], float)


def touching(groups: np.ndarray) -> np.ndarray:
    """Return the 2×P indices, from 0, of the groups that lie side by side in an H×W map."""
    keys = []
    for first, second in ((groups[1:], groups[:-1]), (groups[:, 1:], groups[:, :-1])):
        meet = (first != second) & (first > 0) & (second > 0)
        keys.append(np.stack([first[meet], second[meet]]) - 1)
    return distinct(np.concatenate(keys, axis=1))


def distinct(pairs: np.ndarray) -> np.ndarray:
    """Return each pair of two different groups once, with the lower index first."""
    low, high = np.sort(pairs[:, pairs[0] != pairs[1]], axis=0)
    return np.array(np.divmod(np.unique(low.astype(np.int64) << 32 | high), 2**32), np.int32)


def merged(sums: np.ndarray, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merge the groups that are pieces of one object. Return each one's leader, and its score.

    The flows of a large object may end at several points, which cut it into wedges. So a group
    joins a neighbour with a higher score if their union scores higher still. It joins only the one
    that gains most, or else a scrap between two objects would merge them. This is repeated with the
    pairs that gained at first. A union's leader is its first group. The others get the score -1,
    and so does a union that is no object.

    Args:
        sums: What `sums_of` gives.
        pairs: What `touching` gives.
    """
    from scipy import sparse

    n_groups = sums.shape[1]
    unions, pairs = np.arange(n_groups), gaining(sums, pairs)
    while (best := gaining(sums, pairs)).size:
        scores = scores_of(sums)
        weaker = np.where(scores[best[0]] < scores[best[1]], *best)
        chosen = best[:, np.unique(weaker, return_index=True)[1]]
        graph = sparse.csr_array((np.ones(chosen.shape[1]), tuple(chosen)), (len(scores),) * 2)
        joined = sparse.csgraph.connected_components(graph, directed=False)[1]
        sums = np.array([np.bincount(joined, terms) for terms in sums])
        unions, pairs = joined[unions], distinct(joined[pairs])
    leaders, scores = np.unique(unions, return_index=True)[1], np.full(n_groups, -1.0)
    scores[leaders] = object_scores(sums)
    return leaders[unions], scores


def gaining(sums: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the pairs whose union scores higher than each of the two, by falling gain."""
    first, second = sums[:, pairs[0]], sums[:, pairs[1]]
    gains = scores_of(first + second) - np.maximum(scores_of(first), scores_of(second))
    return pairs[:, np.argsort(-gains, kind="stable")[: (gains > 0).sum()]]


def object_scores(sums: np.ndarray) -> np.ndarray:
    """Return each group's score, or -1 if that is too low for an object of its area."""
    scores, shares = scores_of(sums), sums[0] / (sums[0] + _HALVING_AREA)
    return np.where(scores >= _LEAST_SCORE * shares.clip(min=_LEAST_SHARE), scores, -1)


def scores_of(sums: np.ndarray) -> np.ndarray:
    """Return each group's score, from 0 to 1. It is the product of three measures.

    The first is the mean probability of an object. The second is how well the flows point at the
    group's centroid. The third is how well they cancel, which they do not in a piece of an object.
    A group that is no thicker than a line gets half of that, since such a one forms on the seam
    between two objects, where their flows cancel.
    """
    units = np.array([UNIT, UNIT, UNIT, 1, 1, 1, UNIT])[:, None]
    probability, flow_x, flow_y, x, y, squares, products = sums[1:] / (sums[0] * units)
    spread = np.sqrt((squares - x * x - y * y).clip(min=1e-3))
    inward = (flow_x * x + flow_y * y - products) / spread
    scores = probability * inward.clip(0, 1) * (1 - np.hypot(flow_x, flow_y)).clip(min=0)
    is_line = 12 * spread**2 > sums[0] ** 2 - 1.5  # for a straight line, that is exactly n² − 1
    return np.where(is_line, scores / 2, scores)
