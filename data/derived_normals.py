"""Derive surface normals from depth. docs/sensors.md gives the method and its errors.

On a plane, inverse depth is linear in the ray's coordinates. So a least-squares plane over a
window needs only a few sums, and integral images give those for any window at one cost.
"""

import math

import numpy as np

_REACHES = (0.0025, 0.006, 0.015)  # window radii, in image diagonals: 2, 5, 12 pixels at 480×640
_JUMP = 0.03  # the least step between neighbours that is a depth edge, as a share of the depth


def normals_from_depth(depth: np.ndarray, right: np.ndarray, up: np.ndarray) -> np.ndarray:
    """Return H×W×3 unit normals, with x right, y away and z up.

    They are zero near edges, holes and the border. `depth` is in metres, with 0 for holes. `right`
    and `up` come from `Camera.rays`.
    """
    if min(depth.shape) < 5:
        return np.zeros((*depth.shape, 3), np.float32)
    inverse = np.divide(1, depth, out=np.zeros(depth.shape), where=depth > 0)
    unsound = (depth <= 0) | depth_edges(inverse)
    least = 2 if min(depth.shape) > 120 else 1  # three pixels do not average out millimetre steps
    reaches = [max(round(share * math.hypot(*depth.shape)), least) for share in _REACHES]
    margin = max(reaches)
    sums = [_integral(x, margin) for x in (inverse, inverse * right, inverse * up, inverse**2)]
    faults = _integral(unsound, margin, outside=1)

    fits = []
    for reach in reaches:
        mean, by_right, by_up, squares = (
            _window_means(integral, reach, margin) for integral in sums
        )
        spread = reach * (reach + 1) / 3  # the variance of a window's rows, and of its columns
        along, above = by_right - mean * right, by_up - mean * up
        x = along / (spread * (right[1] - right[0]) ** 2)
        z = above / (spread * (up[1] - up[0]) ** 2)
        misfit = (squares - mean**2 - x * along - z * above).clip(min=0)
        sound = _window_means(faults, reach, margin) == 0
        fits.append((np.array([x, mean - x * right - z * up, z], np.float32), misfit, sound))

    # Use the widest window that is still as flat as most: it averages noise but keeps creases.
    (planes, _, valid), (_, usual, sound) = fits[:2]
    noise = np.median(usual[::3, ::3][sound[::3, ::3]]) if sound[::3, ::3].any() else 0
    for (_, narrower, _), (wider, misfit, sound) in zip(fits, fits[1:], strict=False):  # noqa: RUF007
        planes = np.where(sound & (misfit <= 2 * np.maximum(noise, narrower)), wider, planes)
    planes *= -1 * valid / np.linalg.norm(planes, axis=0).clip(min=1e-20)
    return planes.transpose(1, 2, 0)


def depth_edges(inverse: np.ndarray) -> np.ndarray:
    """Mark the edges in inverse depth by second differences, which are zero on any plane."""
    bends = np.zeros_like(inverse)
    bends[1:-1] = np.abs(np.diff(inverse, 2, axis=0))
    bends[:, 1:-1] = np.maximum(bends[:, 1:-1], np.abs(np.diff(inverse, 2, axis=1)))
    known = bends[::3, ::3][inverse[::3, ::3] > 0]
    return bends > np.maximum(_JUMP * inverse, 6 * np.median(known) if known.size else 0)


def _integral(values: np.ndarray, margin: int, outside: int = 0) -> np.ndarray:
    return np.pad(values, (margin + 1, margin), constant_values=outside).cumsum(0).cumsum(1)


def _window_means(integral: np.ndarray, reach: int, margin: int) -> np.ndarray:
    side, (height, width) = 2 * reach + 1, np.subtract(integral.shape, 2 * margin + 1)
    part = integral[margin - reach :, margin - reach :][: height + side, : width + side]
    rows = part[side:] - part[:-side]
    return (rows[:, side:] - rows[:, :-side]) / side**2
