"""COCO's average precision of masks, with no limit on the objects in an image.

It equals that of pycocotools, whose matching takes quadratic time. Objects that never overlap
need none of that, because each can match only what covers half of it.
"""

import math

import numpy as np

from unite.tasks.objects.matching import Matching

AP_NAMES = ("AP", "AP50", "AP75")

_IOUS, _RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
_IGNORED = -1


def detections_of(
    matching: Matching, scores: np.ndarray, predicted: np.ndarray, true: np.ndarray
) -> np.ndarray:
    """Return a row for each predicted object: its class, its score, and an outcome for each IoU.

    The outcome is 1 if it is right, 0 if it is wrong, and −1 if it is ignored, since it lies in a
    crowd. `predicted` and `true` hold each object's class.
    """
    pairs = matching.pairs
    pairs = pairs.where(predicted[pairs.predicted] == true[pairs.true])
    pairs = pairs.where(np.argsort(-scores[pairs.predicted], kind="stable"))
    ious = pairs.shared / (pairs.union + matching.void_areas[pairs.predicted])
    outcomes = _IGNORED * (matching.void_areas / matching.areas >= _IOUS[:, None])
    for outcome, least in zip(outcomes, _IOUS, strict=True):
        near = pairs.where(ious >= least)
        outcome[near.predicted[np.unique(near.true, return_index=True)[1]]] = 1
    return np.column_stack([predicted, scores, *outcomes]).astype(float)


def average_precisions(detections: np.ndarray, n_true: np.ndarray) -> dict[str, float]:
    """Return AP, AP50 and AP75 in percent, as means over the classes that have true objects."""
    detections = detections[np.argsort(-detections[:, 1])]
    by_class = []
    for number in np.flatnonzero(n_true):
        _, scores, *outcomes = detections[detections[:, 0] == number].T
        by_class.append([_area(scores, outcome, n_true[number]) for outcome in outcomes])
    by_iou = 100 * np.mean(by_class, 0) if by_class else np.full(len(_IOUS), math.nan)
    return dict(zip(AP_NAMES, map(float, (by_iou.mean(), by_iou[0], by_iou[5])), strict=True))


def _area(scores: np.ndarray, outcomes: np.ndarray, n_true: int) -> float:
    """Return the mean precision over the recalls. Objects with equal scores enter together."""
    scores, outcomes = scores[outcomes != _IGNORED], outcomes[outcomes != _IGNORED]
    lasts = np.flatnonzero(np.diff(scores, append=-math.inf))
    right = outcomes.cumsum()[lasts]
    precisions = np.maximum.accumulate(np.append(right / (lasts + 1), 0)[::-1])[::-1]
    return float(precisions[np.searchsorted(right / n_true, _RECALLS)].mean())
