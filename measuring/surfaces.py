"""Measure true surfaces and places from depth and a camera. docs/sensors.md gives the method.

Each pixel sees a small piece of a plane. A region's surface is the sum of those pieces, so a jump
in depth adds nothing to it.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.spatial import cKDTree
from skimage.measure import label

from unite.data.geometry.planes import Indices, pixel_width, planes_from_depth, planes_from_normals

Links = Sequence[np.ndarray]  # whether each pixel is linked to the one below, and to its right

LEAST_SHARE = 0.5  # of a region's pixels that must have depth, for it to get true sizes
SURFACE, PLACE = "surface_m2", ("right_m", "ahead_m", "up_m")

_COUNTS = _WITH_DEPTH, _WITH_SURFACE, _PIXELS = "pixels with depth", "with a surface", "pixels"
_MOST_LACKING = 0.1  # of a class's pixels, that may lie in regions with no depth at all
_MOST_PIXELS = 2_200_000  # a larger image is sampled on a grid. Full HD is not
_RIM = 0.005  # of the diagonal: how far a mask may spill over a thing's edge. 4 pixels at 480×640
_JUMP = 0.05  # the least step between neighbours that separates two things, as a share of the depth
_CREASE = 1.5  # the least such ratio between the surfaces that neighbours see
_REACH = 1.25  # the factor by which depth may change along a plane that is continued into a hole


class DepthView:
    """This is one image's depth, with the rays of its camera.

    Args:
        depth: H×W metres along the view, with 0 for holes.
        rays: What `Camera.rays` gives for that size.
        normals: A model's H×W×3 normals, whose slants are better than those of its depth.
    """

    def __init__(
        self, depth: np.ndarray, rays: Sequence[np.ndarray], normals: np.ndarray | None = None
    ) -> None:
        self._step = step = math.ceil(math.sqrt(depth.size / _MOST_PIXELS))
        self._depth, self._rays = depth[::step, ::step], (rays[0][::step], rays[1][::step])
        if normals is None:
            self._planes = planes_from_depth(self._depth, *self._rays)
        else:
            self._planes = planes_from_normals(self._depth, normals[::step, ::step], *self._rays)

    def sums(self, classes: np.ndarray, ids: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Return the H×W layers whose sums `true_sizes` reads, for a mask and its objects."""
        things = classes.astype(np.int64)
        if ids is not None:
            things = np.where(ids > 0, -ids.astype(np.int64), things)
        step, (height, width) = self._step, things.shape
        sampled = things[::step, ::step]
        surface, ahead, with_depth = self._pieces(label(sampled - sampled.min() + 1))
        right, up = (rays.astype(np.float32) for rays in self._rays)
        surface /= step**2
        moment = surface * ahead
        layers = {SURFACE: surface, _WITH_DEPTH: with_depth, _WITH_SURFACE: surface > 0}
        layers |= zip(PLACE, (moment * right, moment, moment * up), strict=True)
        if step > 1:
            samples = _samples_alike(things, step)
            layers = {
                key: np.append(layer, 0 * layer[0, 0])[samples] for key, layer in layers.items()
            }
        return layers | {_PIXELS: np.ones((height, width), bool)}

    def _pieces(self, regions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each pixel's surface and depth, and whether that depth agrees with its own.

        A pixel with no plane of its own continues the nearest plane in its region.
        """
        planes, pixel = self._planes, pixel_width(*self._rays)
        right, up = (rays.astype(np.float32) for rays in self._rays)
        inverse = planes[0] * right + planes[1] + planes[2] * up
        length = np.sqrt((planes**2).sum(0))  # 1 over the plane's distance from the camera
        same = _links(regions, np.equal)
        jump = 1 + max(_JUMP, 10 * pixel)  # a coarse image has large steps on any slope
        joined = _alike(self._depth, jump, _alike(length, _CREASE, same))
        known = (inverse > 0) & ~_spilled(same, joined)

        holes, nearest = _nearest_in_region(known, regions, same)
        x, y, z = planes[:, nearest[0], nearest[1]]
        continued, start = x * right[holes[1]] + y + z * up[holes[0], 0], inverse[nearest]
        inverse[~known] = 0
        inverse[holes] = continued.clip(start / _REACH, start * _REACH)
        length[holes] = length[nearest]
        ahead = np.divide(1, inverse, out=np.zeros_like(inverse), where=inverse > 0)
        return pixel**2 * length * ahead**3, ahead, np.abs(self._depth * inverse - 1) < _JUMP


def true_sizes(row: dict[str, Any], source: str, with_place: bool) -> dict[str, Any]:
    """Return a row in which true sizes replace the sums of the layers from `DepthView.sums`.

    The place is the centre of the surface that is seen, and the distance is that from the camera
    to the place. Sizes are None where too few pixels have depth, or the row has no such sums.
    `source` says which depth it was.
    """
    row = dict(row)
    n_with_depth, n_with_surface, n_pixels = (row.pop(key, None) for key in _COUNTS)
    surface, *moments = (row.pop(key, None) for key in (SURFACE, *PLACE))
    share = n_with_depth / n_pixels if n_pixels else None
    row[SURFACE] = surface
    if share is not None:
        is_known = share >= LEAST_SHARE and n_with_surface >= (1 - _MOST_LACKING) * n_pixels
        row[SURFACE] = surface * n_pixels / n_with_surface if is_known else None
    if with_place:
        place = [round(moment / surface, 4) for moment in moments] if row[SURFACE] else []
        row["distance_m"] = round(math.hypot(*place), 4) if place else None
        row |= zip(PLACE, place or [None] * 3, strict=True)
    return row | {"depth_share": share, "depth": source}


def total_surface(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the sum of one class's surfaces, and which depth they are from.

    The sum is None if an image shows the class and has no surface for it.
    """
    if not (sources := sorted({row["depth"] for row in rows if "depth" in row})):
        return {}
    surfaces = [row.get(SURFACE) for row in rows if row["area"]]
    total = None if None in surfaces else math.fsum(filter(None, surfaces))
    return {SURFACE: total, "depth": ", ".join(sources)}


def _links(values: np.ndarray, test: Any) -> Links:
    return test(values[1:], values[:-1]), test(values[:, 1:], values[:, :-1])


def _alike(values: np.ndarray, factor: float, links: Links) -> Links:
    """Return those of the links whose two pixels have values within a factor of each other."""
    close = _links(values, lambda a, b: (a < factor * b) & (b < factor * a))
    return links[0] & close[0], links[1] & close[1]


def _spilled(same: Links, joined: Links) -> np.ndarray:
    """Mark the pixels at a region's rim that a jump or a crease separates from its inside.

    They show another thing. One that is three times as far away would add nine times its share.
    A part that is too thin to have an inside has no such pixels.
    """
    size = same[1].shape[0], same[0].shape[1]
    rim = max(round(_RIM * math.hypot(*size)), 1)
    border = _beside(np.ones(size, bool), [~links for links in same])
    inside = ~_grown(border, same, rim - 1)
    return _grown(inside, same, 2 * rim) & ~_grown(inside, joined, 3 * rim)


def _beside(mask: np.ndarray, links: Links) -> np.ndarray:
    """Mark the pixels that are linked to one in the mask."""
    beside, (down, across) = np.zeros_like(mask), links
    beside[1:] = mask[:-1] & down
    beside[:-1] |= mask[1:] & down
    beside[:, 1:] |= mask[:, :-1] & across
    beside[:, :-1] |= mask[:, 1:] & across
    return beside


def _grown(mask: np.ndarray, links: Links, n_steps: int) -> np.ndarray:
    for _ in range(n_steps):
        mask = mask | _beside(mask, links)
    return mask


def _nearest_in_region(
    known: np.ndarray, regions: np.ndarray, same: Links
) -> tuple[Indices, Indices]:
    """Return the pixels that are not known, in regions with some that are, and the nearest such."""
    rows, columns = np.nonzero(known & _beside(~known, same))
    holes = np.nonzero(~known & np.isin(regions, np.unique(regions[rows, columns])))
    apart = 2 * math.hypot(*known.shape)  # as a third coordinate, this keeps the regions apart
    shore = np.column_stack([rows, columns, apart * regions[rows, columns]])
    tree = cKDTree(shore, balanced_tree=False)
    _, found = tree.query(np.column_stack([*holes, apart * regions[holes]]))
    return (holes[0], holes[1]), (rows[found], columns[found])


def _samples_alike(things: np.ndarray, step: int) -> np.ndarray:
    """Return the flat index of a sample next to each pixel that shows the same thing, or -1."""
    sampled = things[::step, ::step]
    numbers = np.arange(sampled.size, dtype=np.int32).reshape(sampled.shape)
    samples = np.full(things.shape, -1, np.int32)
    for down, across in ((1, 1), (1, 0), (0, 1), (0, 0)):
        rows = (np.arange(things.shape[0]) // step + down).clip(max=sampled.shape[0] - 1)
        columns = (np.arange(things.shape[1]) // step + across).clip(max=sampled.shape[1] - 1)
        np.copyto(samples, numbers[rows][:, columns], where=sampled[rows][:, columns] == things)
    return samples
