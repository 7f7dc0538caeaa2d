"""Match predicted objects to true ones, and count what the scores need."""

import numpy as np


def match_counts(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Return one image's true, predicted and matched objects, summed IoU and error of the count."""
    predicted, true = predicted[true >= 0].astype(np.int64), true[true >= 0]
    areas, true_areas = np.bincount(predicted, minlength=1), np.bincount(true, minlength=1)
    both = (predicted > 0) & (true > 0)
    pairs, shared = np.unique(predicted[both] * len(true_areas) + true[both], return_counts=True)
    ours, theirs = np.divmod(pairs, len(true_areas))
    iou = shared / (areas[ours] + true_areas[theirs] - shared)
    n_true, n_predicted = np.count_nonzero(true_areas[1:]), np.count_nonzero(areas[1:])
    return np.array(
        [n_true, n_predicted, (iou > 0.5).sum(), iou[iou > 0.5].sum(), abs(n_true - n_predicted)]
    )
