"""Guess the class of any pixel, from the labels so far and from a trained model if there is one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from unite.data.points.table import distinct
from unite.labelling.choosing import fit_probe


class Guesser:
    """This averages the probabilities of a linear classifier on features, and of a trained model.

    Args:
        examples: The features of labelled pixels, each with its class.
        model_classes: The trained model's classes, if there is one.
    """

    def __init__(
        self, examples: Sequence[tuple[Tensor, str]], model_classes: Sequence[str] = ()
    ) -> None:
        taught = distinct(name for _, name in examples)
        self.names = distinct([*taught, *model_classes])
        numbers = {name.casefold(): number for number, name in enumerate(self.names)}
        self._of_model = torch.tensor([numbers[name.casefold()] for name in model_classes])
        self._probe = None
        if len(taught) > 1:
            classes = torch.tensor([numbers[name.casefold()] for _, name in examples])
            features = torch.stack([features for features, _ in examples])
            self._probe = fit_probe(features, classes, len(self.names))

    def __call__(self, features: Tensor, model_probabilities: Tensor | None) -> Tensor | None:
        """Return N×names probabilities, or None while there is nothing to guess from.

        `features` are N×C, and `model_probabilities` are the trained model's at those pixels.
        """
        guesses = [] if self._probe is None else [self._probe(features)]
        if model_probabilities is not None:
            empty = torch.zeros(len(features), len(self.names))
            guesses.append(empty.index_add(1, self._of_model, model_probabilities))
        return torch.stack(guesses).mean(0) if guesses else None

    def ranking(self, features: Tensor, model_probabilities: Tensor | None) -> list[str]:
        """Return the classes that one pixel may have, the likeliest first. Here N is 1."""
        if (probabilities := self(features, model_probabilities)) is None:
            return []
        return [self.names[n] for n in probabilities[0].argsort(descending=True, stable=True)]
