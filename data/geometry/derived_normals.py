"""Derive surface normals from depth. docs/sensors.md gives the method and its errors.

On a plane, inverse depth is linear in the ray's coordinates. So a least-squares plane over a
window needs only a few sums, and integral images give those for any window at one cost.
"""

import itertools
import math

import numpy as np

_REACHES = (0.0025, 0.006, 0.015)  # window radii, in image diagonals: 2, 5, 12 pixels at 480×640
_JUMP = 0.03  # the least step between neighbours that is a depth edge, as a share of the depth
_STEPPED_REACHES = (0.015, 0.03, 0.06)  # the radii that are tried where depth has coarse steps
_ENOUGH_STEPS = 3  # a window across this many steps of depth shows their slope
_FINE_SLOPE = 0.1  # a window is also wide enough if one step across it is a slope below this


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
    windows = _Windows(inverse, unsound, right, up, max(reaches))
    fits = [windows.fit(reach) for reach in reaches]

    # Use the widest window that is still as flat as most: it averages noise but keeps creases.
    (planes, _, valid), (_, usual, sound) = fits[:2]
    noise = np.median(usual[::3, ::3][sound[::3, ::3]]) if sound[::3, ::3].any() else 0
    used = np.full(depth.shape, reaches[0])
    for reach, (_, narrower, _), (wider, misfit, sound) in zip(
        reaches[1:], fits, fits[1:], strict=False
    ):
        flat = sound & (misfit <= 2 * np.maximum(noise, narrower))
        planes, used[flat] = np.where(flat, wider, planes), reach

    # A window within one step of coarse depth is perfectly flat, and faces the camera.
    steps = depth_steps(inverse)
    pixel = abs(right[1] - right[0]), abs(up[1, 0] - up[0, 0])

    def too_narrow(slope: float) -> np.ndarray:
        side = 2 * used + 1
        rise = side * np.hypot(planes[0] * pixel[0], planes[2] * pixel[1])
        return valid & (rise < _ENOUGH_STEPS * steps) & (steps > slope * side * pixel[0] * inverse)

    if too_narrow(_FINE_SLOPE).any():
        reaches = [max(round(share * math.hypot(*depth.shape)), 2) for share in _STEPPED_REACHES]
        windows = _Windows(inverse, unsound, right, up, max(reaches))
        for reach in reaches:
            if not (pending := too_narrow(_FINE_SLOPE) & (used < reach)).any():
                continue
            wider, misfit, sound = windows.fit(reach)
            flat = sound & (misfit <= np.maximum(2 * noise, steps**2 / 9))  # rounding adds 1/12
            pixels, centres = _covering(pending, flat, reach)
            planes[:, pixels[0], pixels[1]] = wider[:, centres[0], centres[1]]
            used[pixels[0], pixels[1]] = reach
        valid = valid & ~too_narrow(10 * _FINE_SLOPE)
    planes *= -1 * valid / np.linalg.norm(planes, axis=0).clip(min=1e-20)
    return planes.transpose(1, 2, 0)


class _Windows:
    """Fits planes to inverse depth in square windows, of any radius up to `margin`."""

    def __init__(
        self,
        inverse: np.ndarray,
        unsound: np.ndarray,
        right: np.ndarray,
        up: np.ndarray,
        margin: int,
    ) -> None:
        terms = (inverse, inverse * right, inverse * up, inverse**2)
        self._sums = [_integral(term, margin) for term in terms]
        self._faults = _integral(unsound, margin, outside=1)
        self._right, self._up, self._margin = right, up, margin

    def fit(self, reach: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each window's plane (3×H×W), its mean squared error, and whether it is sound."""
        right, up, margin = self._right, self._up, self._margin
        mean, by_right, by_up, squares = (
            _window_means(integral, reach, margin) for integral in self._sums
        )
        spread = reach * (reach + 1) / 3  # the variance of a window's rows, and of its columns
        along, above = by_right - mean * right, by_up - mean * up
        x = along / (spread * (right[1] - right[0]) ** 2)
        z = above / (spread * (up[1] - up[0]) ** 2)
        misfit = (squares - mean**2 - x * along - z * above).clip(min=0)
        sound = _window_means(self._faults, reach, margin) == 0
        return np.array([x, mean - x * right - z * up, z], np.float32), misfit, sound


def depth_steps(inverse: np.ndarray) -> np.ndarray:
    """Return the step that each pixel's inverse depth is rounded to, or 0 if there seems none.

    It is the usual gap between the values near the pixel's, so it may vary with the distance.
    """
    levels = np.unique(inverse[::2, ::2])
    levels = levels[levels > 0]
    if not 4 <= len(levels) <= inverse.size / 16:
        return np.zeros_like(inverse)
    nearby = np.lib.stride_tricks.sliding_window_view(np.pad(np.diff(levels), (4, 5), "reflect"), 9)
    gaps = np.median(nearby, axis=1)
    gaps[gaps > _JUMP * levels] = 0  # those are edges
    return gaps[levels.searchsorted(inverse).clip(max=len(levels) - 1)]


def _covering(pending: np.ndarray, flat: np.ndarray, reach: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the pending pixels that lie in a flat window, and those windows' centres, as 2×N.

    A window may be off centre, so that pixels beside a crease or the border have one too.
    """
    pixels, padded = np.array(np.nonzero(pending)), np.pad(flat, reach)
    covered, centres = [], []
    for shift in sorted(itertools.product((0, -reach, reach), repeat=2), key=np.count_nonzero):
        moved = pixels + np.array(shift)[:, None]
        fits = padded[moved[0] + reach, moved[1] + reach]
        covered.append(pixels[:, fits])
        centres.append(moved[:, fits])
        pixels = pixels[:, ~fits]
    return np.hstack(covered), np.hstack(centres)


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
