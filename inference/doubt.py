"""One number for an image, which ranks the predictions that are likely to be wrong first."""

from collections.abc import Iterable, Mapping

import numpy as np
from torch import Tensor

from unite.inference.familiarity import BLANK, Familiarity
from unite.inference.objects import ObjectTable
from unite.tasks import Task

_FEW_PIXELS = 64  # a class with fewer counts for less, since any image may have a stray speck


def doubt_of(
    pieces: Iterable[Mapping[str, Tensor]],
    tasks: Mapping[str, Task],
    objects: Mapping[str, ObjectTable],
    familiarity: Familiarity,
) -> float:
    """Return an image's doubt, from 0 to 1. It is 1 wherever the image is blank or unfamiliar.

    Elsewhere it is the mean over the tasks. A segmentation's is one minus the confidence, in which
    each predicted class counts alike, or else the background would hide all the others. That of
    objects is one minus their mean score.

    Args:
        pieces: The predictions for each piece of the image, with each segmentation's confidence.
        tasks: The model's tasks.
        objects: The image's objects, by task.
        familiarity: How like the training images it is.
    """
    if familiarity.verdict == BLANK:
        return 1.0
    sums = {name: np.zeros((2, task.n_outputs)) for name, task in tasks.items() if task.class_names}
    for predictions in pieces:
        for name, (pixels, confidence) in sums.items():
            classes, n = tasks[name].as_array(predictions[name]).ravel(), len(pixels)
            pixels += np.bincount(classes, minlength=n)[:n]  # which leaves out no data
            confidence += np.bincount(classes, predictions[f"{name}_confidence"].ravel(), n)[:n]
    doubts = [
        1 - np.average(confidence / pixels.clip(min=1), weights=pixels.clip(max=_FEW_PIXELS))
        for pixels, confidence in sums.values()
        if pixels.any()
    ]
    doubts += [1 - table.scores.mean() for table in objects.values() if len(table.scores)]
    share = familiarity.unfamiliar_share or 0.0
    return float(share + (1 - share) * np.mean(doubts or 0))
