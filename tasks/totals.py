"""A 95% interval for the true total of new images, from a model's errors on held-out ones.

An *amount* is a class's share of an image, or its count there. The true amount is taken to be the
predicted one, plus a bias and a scatter that both grow with it. docs/trust.md has the method.
"""

import math
from typing import NamedTuple

import numpy as np

from unite.tasks.intervals import N_BLOCKS, interval, students_t

LEAST_IMAGES = 8  # that were held out
LEAST_WITH_CLASS = 5  # of those, whose labels have the class
_FLOOR = 0.25  # of the mean amount. An image with nothing predicted errs as if it had this much


class Amounts(NamedTuple):
    """These are the amounts that were predicted for some new images, with an entry for each.

    The total is the sum of `values` times `weights`.
    """

    values: np.ndarray  # in the size of one held-out image
    weights: np.ndarray  # for a share, the image's area. For a count, how many such sizes it has
    pieces: np.ndarray  # how many parts of it err apart from each other: 1, but more in a raster


class ErrorModel(NamedTuple):
    """This sums up the errors of one class's share or count, for any number of held-out images.

    An image's *scale* is its predicted amount plus `floor`. The bias is a multiple of the scale.
    """

    is_of_the_rest: bool  # whether the amounts are one minus a share, which is over a half
    floor: float
    mean_scale: float
    largest: float  # of the predicted amounts
    n_images: int
    n_effective: float  # which is less than `n_images` as far as a few of them hold most of it all
    bias: float
    bias_low: float
    bias_high: float
    variance_by_scale: float
    variance_by_square: float

    def interval(self, amounts: Amounts, is_share: bool) -> tuple[float, float]:
        """Return the ends of the interval for the true total."""
        values, weights, pieces = amounts
        values, whole = 1 - values if self.is_of_the_rest else values, weights.sum()
        scales = values + self.floor
        scale = weights @ scales
        middle = weights @ values + self.bias * scale
        # Nothing shows that the bias shrinks on images with less than the held-out ones had.
        scale_ends = np.array([scale, max(scale, whole * self.mean_scale)])
        below = self.bias * scale - (self.bias_low * scale_ends).min()
        above = (self.bias_high * scale_ends).max() - self.bias * scale
        # A raster's amount lies as unevenly in its pieces as that of the held-out images did.
        unevenness = np.clip(pieces, 1, self.n_images / self.n_effective)
        squares = (weights**2 / pieces) @ (unevenness * scales**2)
        variance = max(
            self.variance_by_scale * (weights**2 / pieces) @ scales,
            self.variance_by_square * squares,
        )
        scatter = students_t(max(self.n_effective, 2)) * math.sqrt(variance)
        # The hold-out may have missed a rare kind of image on which the model fails altogether.
        # This is the root mean square of that loss, since a few new images may hold one or none.
        unseen = math.sqrt((scale / self.n_effective) ** 2 + squares / self.n_effective)
        untested = weights @ (values - self.largest).clip(0)
        low = max(middle - math.hypot(below, scatter, unseen, untested), 0)
        high = max(middle + math.hypot(above, scatter, unseen, untested), 0)
        if is_share:
            low, high = min(low, whole), min(high, whole)
        if self.is_of_the_rest:
            low, high = whole - high, whole - low
        return float(low), float(high)


def fit_errors(
    true: np.ndarray, predicted: np.ndarray, sizes: np.ndarray | None = None
) -> ErrorModel | None:
    """Sum up the errors of held-out images, or return None if they are too few for an interval.

    Args:
        true: Each image's labelled amount. Neighbours may show the same scene.
        predicted: Each image's predicted amount.
        sizes: If the amounts are shares, the pixels that each one is a share of.
    """
    if (n := len(true)) < LEAST_IMAGES or np.count_nonzero(true) < LEAST_WITH_CLASS:
        return None
    weights = np.full(n, 1 / n) if sizes is None else sizes / sizes.sum()
    if is_of_the_rest := bool(sizes is not None and weights @ true > 0.5):
        true, predicted = 1 - true, 1 - predicted
    if not (floor := _FLOOR * max(weights @ true, weights @ predicted)):
        return None  # the class fills every image, so nothing else was seen
    errors, scales = weights * (true - predicted), weights * (predicted + floor)
    bias, ends = errors.sum() / scales.sum(), []
    for groups in (np.arange(n) * min(n, N_BLOCKS) // n, np.arange(n)):
        left_out = np.divide(*(v.sum() - np.bincount(groups, v) for v in (errors, scales)))
        # One plus the bias is a ratio of amounts, and like a score it cannot be negative.
        ends += [end - 1 for end in interval(1 + bias, list(1 + left_out), math.inf).values()]
    # Each image is set against the bias of the others, or the fit would hide a part of its error.
    squares = ((errors - left_out * scales) ** 2).sum()
    return ErrorModel(
        is_of_the_rest,
        float(floor),
        float(scales.sum()),
        float(predicted.max()),
        n,
        float(scales.sum() ** 2 / (scales @ scales)),
        float(bias),
        float(np.nanmin([bias, *ends])),
        float(np.nanmax([bias, *ends])),
        float(squares / (weights @ scales)),
        float(squares / (scales @ scales)),
    )
