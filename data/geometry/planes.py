"""Fit the plane that each pixel of a depth map lies on. docs/sensors.md gives the method.

On a plane, inverse depth is linear in the column and the row. So a least-squares fit needs ten
sums, which are taken once for small blocks, and then added up for windows of any size. Unlike the
windows for derived normals, these may hold holes, and they reach the very edge of a surface.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from unite.data.geometry.derived_normals import depth_edges, depth_steps

Indices = tuple[np.ndarray, np.ndarray]  # of rows and of columns

_N_BLOCKS = 270  # along the image's diagonal. At 480×640, a block is 3 pixels wide
_REACHES = (0, 1, 2, 4, 8, 16)  # the windows' radii in blocks. Blocks of one pixel start at 1
_APART = 15  # pixels, beyond which a sensor's noise is taken to be independent
_N_SAMPLED = 4000  # of the windows, for their medians
_BEND = 0.1  # a window is flat if it departs from its plane by this share of a pixel's width
_NOISE = 2  # or if its squared error is up to this many times the median one
# A slope's standard errors: below the first no wider window is tried, and above the second the
# slope is not used. Noise inflates a surface by about half of the error's square.
_SURE, _UNSURE = 0.1, 1.2
_STEEPEST = math.cos(math.radians(87))  # a steeper surface cannot be told from a jump


class _Fits(NamedTuple):
    """These are the fits in the windows of one size, with a window around each block."""

    planes: np.ndarray
    misfit: np.ndarray  # the mean squared error of the inverse depth
    leverage: np.ndarray  # the slope's variance for a noise of 1, or 0 if there is no fit
    mean: np.ndarray  # of the inverse depth


def planes_from_depth(depth: np.ndarray, right: np.ndarray, up: np.ndarray) -> np.ndarray:
    """Return 3×H×W planes, each as the vector n for which n · point = 1.

    The axes are x right, y away and z up. A plane is zero where the pixel has no depth, or lies
    on no surface, as at a jump. `depth` is in metres, with 0 for holes. `right` and `up` come from
    `Camera.rays`.
    """
    depth = depth.astype(np.float32, copy=False)
    inverse = np.divide(1, depth, out=np.zeros_like(depth), where=depth > 0)
    side = max(round(math.hypot(*depth.shape) / _N_BLOCKS), 1)
    pixel = pixel_width(right, up)
    sums = _block_sums(inverse, (depth > 0) & ~depth_edges(inverse), right, up[:, 0], side)
    steps = ndimage.maximum_filter(depth_steps(inverse)[::side, ::side], 3)  # a hole has none

    # A block takes the narrowest flat window whose slope is sure, or else the widest flat one.
    chosen = np.zeros((4, *steps.shape), np.float32)  # a plane, and how far a pixel may be from it
    pending, unsure = np.ones((2, *steps.shape), bool)
    by_depth, growth = None, 0.0
    for reach in _REACHES[:-1] if side > 1 else _REACHES[1:]:
        fits, width = _fit(sums, reach, pixel), 2 * reach + 1
        if not (fitted := fits.leverage > 0).any():
            continue
        # The narrowest windows show how noise varies with depth, since nearly all of them are flat.
        by_depth = by_depth or _usual_misfits(fits.misfit[fitted], fits.mean[fitted])
        bend = (_BEND * pixel * fits.mean) ** 2
        noise = np.interp(fits.mean, *by_depth) + steps**2 / 12 + bend / 10 + 1e-30
        if unsure[fitted].mean() > 0.1:  # smooth noise shows more in wider windows
            growth = _quantile(fits.misfit[fitted] / noise[fitted])
        limit = _NOISE * growth * noise + steps**2 / 8 + bend
        # A window within one step of coarse depth looks flat, whatever its true slope.
        variance = (steps / (width * side * pixel)) ** 2 / 10
        variance = variance + _slope_variance(fits, noise, max(width, _APART // side))
        flat = fitted & (fits.misfit <= limit) & (variance <= (_UNSURE * fits.mean) ** 2)
        blocks, windows = _covering(pending, np.where(flat, fits.misfit, np.inf), reach)
        chosen[:3, blocks[0], blocks[1]] = fits.planes[:, windows[0], windows[1]]
        chosen[3][blocks] = 3 * np.sqrt(limit[windows])
        unsure = variance > (_SURE * fits.mean) ** 2
        pending[blocks] = unsure[windows]
        if not pending.any():
            break

    chosen = chosen.repeat(side, 1).repeat(side, 2)[:, : depth.shape[0], : depth.shape[1]]
    planes, right, up = chosen[:3], right.astype(np.float32), up.astype(np.float32)
    on_plane = planes[0] * right + planes[1] + planes[2] * up
    facing = on_plane**2 > _STEEPEST**2 * (planes**2).sum(0) * (right**2 + 1 + up**2)
    return planes * (facing & (depth > 0) & (np.abs(on_plane - inverse) <= chosen[3]))


def planes_from_normals(
    depth: np.ndarray, normals: np.ndarray, right: np.ndarray, up: np.ndarray
) -> np.ndarray:
    """Return what `planes_from_depth` does, with the slants of H×W×3 unit normals in its axes."""
    normals, right, up = normals.transpose(2, 0, 1), right.astype(np.float32), up.astype(np.float32)
    along = normals[0] * right + normals[1] + normals[2] * up
    facing = (depth > 0) & (along**2 > _STEEPEST**2 * (right**2 + 1 + up**2))
    return normals * np.divide(1, along * depth, out=np.zeros_like(along), where=facing)


def pixel_width(right: np.ndarray, up: np.ndarray) -> float:
    """Return the side of a square with a pixel's area at depth 1, from `Camera.rays`."""
    return math.sqrt(abs((right[1] - right[0]) * (up[1, 0] - up[0, 0])))


def _block_sums(
    inverse: np.ndarray, sound: np.ndarray, right: np.ndarray, up: np.ndarray, side: int
) -> np.ndarray:
    """Return each block's sums of 1, x, z, xx, xz, zz, w, wx, wz and ww over its sound pixels.

    Here x and z are the ray's coordinates, and w is the inverse depth.
    """
    below, beside = (-length % side for length in inverse.shape)
    x = np.pad(right, (0, beside)).reshape(-1, side)
    z = np.pad(up, (0, below)).reshape(-1, side)
    ones = np.pad(sound, ((0, below), (0, beside))).astype(np.float64)
    w = ones * np.pad(inverse, ((0, below), (0, beside)))

    def sums_of(values: np.ndarray, powers: list[tuple[int, int]]) -> list[np.ndarray]:
        rows = values.reshape(len(z), side, -1)
        heights = {of_z for _, of_z in powers}
        down = {k: (z[:, None] ** k @ rows).reshape(len(z), -1, side) for k in heights}
        return [np.einsum("ijk,jk->ij", down[of_z], x**of_x) for of_x, of_z in powers]

    linear, square = [(0, 0), (1, 0), (0, 1)], [(2, 0), (1, 1), (0, 2)]
    return np.array(
        [*sums_of(ones, linear + square), *sums_of(w, linear), *sums_of(w**2, [(0, 0)])]
    )


def _fit(sums: np.ndarray, reach: int, pixel: float) -> _Fits:
    width = 2 * reach + 1
    means = ndimage.uniform_filter(sums, (1, width, width), mode="constant")
    count = means[0] * width**2
    x, z, xx, xz, zz, w, wx, wz, ww = means[1:] / means[0].clip(min=0.5 / width**2)
    xx, xz, zz, wx, wz = xx - x * x, xz - x * z, zz - z * z, wx - w * x, wz - w * z
    spread = xx * zz - xz * xz
    enough = (count > 3.5) & (spread > 0.01 * pixel**4)  # four pixels, and not all in one line
    spread[~enough] = 1
    a, c = (wx * zz - wz * xz) / spread, (wz * xx - wx * xz) / spread
    misfit = (ww - w * w - a * wx - c * wz).clip(min=0) * count / (count - 3).clip(min=1)
    leverage = enough * (xx + zz) / (spread * count.clip(min=1))
    return _Fits(np.array([a, w - a * x - c * z, c]), misfit, leverage, w)


def _usual_misfits(misfit: np.ndarray, inverse: np.ndarray) -> tuple[list[float], list[float]]:
    """Return some inverse depths in rising order, and the median misfit near each."""
    bins = (2 * np.log2(inverse)).round()
    numbers, counts = np.unique(bins, return_counts=True)
    common = numbers[counts >= counts.max() / 40]  # a rare depth may be that of flying pixels
    members = [bins == number for number in common]
    return [_quantile(inverse[m]) for m in members], [_quantile(misfit[m]) for m in members]


def _slope_variance(fits: _Fits, noise: np.ndarray, apart: int) -> np.ndarray:
    """Return the variance of each window's slope, from how much those `apart` blocks differ.

    The `noise` alone would understate it, since a sensor's noise is smooth across pixels.
    """
    slopes, least = fits.planes[::2, ::2], fits.leverage * noise
    squares = ((slopes[..., apart:] - slopes[..., :-apart]) ** 2).sum(0)
    first, second = least[::2, :-apart], least[::2, apart:]
    if not (both := (first > 0) & (second > 0)).any():
        return least
    # Many pairs lie on two surfaces, so take a low quantile. For noise alone, the squares have an
    # exponential distribution, whose lower quartile is ln(4/3) times its mean.
    return least * _quantile(squares[both] / (first + second)[both], 0.25) / math.log(4 / 3)


def _quantile(values: np.ndarray, share: float = 0.5) -> float:
    return float(np.quantile(values[:: len(values) // _N_SAMPLED + 1], share))


def _covering(pending: np.ndarray, misfit: np.ndarray, reach: int) -> tuple[Indices, Indices]:
    """Return the pending blocks that lie in a flat window, and the centres of those windows.

    A block takes its own window if that is flat, which a finite `misfit` shows. Otherwise it takes
    the flattest one that is off centre, so that blocks beside a crease or a jump have one too.
    """
    rows, columns = np.nonzero(pending)
    shifts = np.array(list(itertools.product((0, -reach, reach), repeat=2)))
    best, padded = np.zeros(len(rows), int), np.pad(misfit, reach, constant_values=np.inf)
    bent = np.isinf(misfit[rows, columns])
    around = rows[bent, None] + shifts[:, 0], columns[bent, None] + shifts[:, 1]
    best[bent] = padded[around[0] + reach, around[1] + reach].argmin(1)
    centres = rows + shifts[best, 0], columns + shifts[best, 1]
    found = np.isfinite(misfit[centres])
    return (rows[found], columns[found]), (centres[0][found], centres[1][found])
