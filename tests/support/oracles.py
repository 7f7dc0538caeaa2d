"""Plain float64 formulations, independent of the product's."""

import numpy as np
from sklearn.metrics import (
    accuracy_score,
    jaccard_score,
    mean_absolute_percentage_error,
    recall_score,
    root_mean_squared_error,
)


def seg_metrics(predictions, labels):
    valid = labels != 255
    truth, guess = labels[valid], predictions[valid]
    return {
        "mIoU": 100 * jaccard_score(truth, guess, average="macro"),
        "pixel_acc": 100 * accuracy_score(truth, guess),
        "mean_acc": 100 * recall_score(truth, guess, labels=np.unique(truth), average="macro"),
    }


def normal_metrics(predictions, labels):
    """Of N×3 arrays that hold only valid pixels."""
    a, b = predictions.astype(np.float64), labels.astype(np.float64)
    angles = np.degrees(np.arctan2(np.linalg.norm(np.cross(a, b), axis=1), (a * b).sum(1)))
    return {
        "mean": angles.mean(),
        "median": np.median(angles),
        "rmse": np.sqrt((angles**2).mean()),
        **{name: 100 * (angles <= float(name)).mean() for name in ("11.25", "22.5", "30", "45")},
    }


def depth_metrics(predictions, labels):
    """Of arrays that hold only valid pixels."""
    return {
        "depth_rmse": root_mean_squared_error(labels, predictions),
        "depth_abs_rel": mean_absolute_percentage_error(labels, predictions),
        "depth_delta1": 100 * (np.abs(np.log(predictions / labels)) < np.log(1.25)).mean(),
    }


def one_cycle_rates(peak, steps):
    """Each step's rate: half a cosine up from a 25th for 30% of them, and down to a 250,000th."""
    top, step = 0.3 * steps - 1, np.arange(steps)
    rising = peak / 25 + (peak - peak / 25) * (1 - np.cos(np.pi * step / top)) / 2
    done = (step - top) / (steps - 1 - top)
    falling = peak / 250_000 + (peak - peak / 250_000) * (1 + np.cos(np.pi * done)) / 2
    return np.where(step <= top, rising, falling).tolist()
