"""Measure how the guesses at randomly drawn points improved as the answers grew."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from unite.data.points.table import distinct
from unite.labelling.choosing import fit_probe
from unite.labelling.guesses import Examples

LEAST_DRAWN = 20  # random points, from which there is a curve

_N_FOLDS, _N_HALVINGS = 4, 4
_SMALL_GAIN = 0.03  # of accuracy, from twice the answers


class Curve(NamedTuple):
    """The accuracy on the randomly drawn points, as the answers doubled."""

    n_drawn: int = 0
    counts: Sequence[int] = ()  # of answers. It is empty while there are too few random points
    accuracies: Sequence[float] = ()
    trend: str = ""  # "rising", "level", or "" if the random points cannot tell


def learning_curve(examples: Examples, ages: Sequence[int], drawn: Sequence[int]) -> Curve:
    """Score a classifier on the random points, after all the answers, half of them, and so on.

    No point is guessed by a classifier that has learned from the same image.

    Args:
        examples: The labelled pixels.
        ages: For each, the number of answers when it was given. That is 0 for a mask's pixel, and
            minus that number for an answer that nothing may learn from.
        drawn: The indices of the examples that were drawn at random.
    """
    images = dict.fromkeys([*(examples.images[index] for index in drawn), *examples.images])
    if len(drawn) < LEAST_DRAWN or len(images) < 2 or len(names := distinct(examples.names)) < 2:
        return Curve(len(drawn))
    fold_of = {image: number % _N_FOLDS for number, image in enumerate(images)}
    folds = torch.tensor([fold_of[image] for image in examples.images])
    features, classes = torch.cat(examples.features), examples.classes(names)
    age, scored = torch.tensor(ages), torch.tensor(drawn)
    counts = [int(age.abs().max()) >> halvings for halvings in range(_N_HALVINGS, -1, -1)]
    right = torch.zeros(len(counts), len(scored))
    for row, count in zip(right, counts, strict=True):
        for fold in folds[scored].unique():
            taught, in_fold = (age >= 0) & (age <= count) & (folds != fold), folds[scored] == fold
            if taught.any():
                guess = fit_probe(features[taught], classes[taught], len(names))
                asked = scored[in_fold]
                row[in_fold] = (guess(features[asked]).argmax(1) == classes[asked]).float()
    return Curve(len(drawn), counts, right.mean(1).tolist(), _trend(right))


def _trend(right: Tensor) -> str:
    """Judge the last two doublings, from whether each point was right after each count."""
    gains = (right[-1] - right[-3]) / 2
    # One more point is taken to differ, so that a few that all agree prove nothing.
    gain, error = gains.mean(), (gains.var() / len(gains) + (0.5 / len(gains)) ** 2).sqrt()
    if gain + 1.64 * error < _SMALL_GAIN:
        return "level"
    last_gain = (right[-1] - right[-2]).mean()
    return "rising" if gain > error and last_gain > _SMALL_GAIN / 2 else ""
