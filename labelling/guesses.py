"""Guess the class of any pixel, from the labels so far and from a trained model if there is one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from unite.data.points.table import distinct
from unite.labelling.choosing import fit_probe


class Guesser:
    """A linear classifier on frozen features, whose opinion is averaged with a trained model's.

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

    def __call__(self, features: Tensor, opinions: Tensor | None) -> Tensor | None:
        """Return N×names probabilities, or None while there is nothing to guess from.

        `features` are N×C, and `opinions` are the trained model's probabilities at those pixels.
        """
        guesses = [] if self._probe is None else [self._probe(features)]
        if opinions is not None:
            empty = torch.zeros(len(features), len(self.names))
            guesses.append(empty.index_add(1, self._of_model, opinions))
        return torch.stack(guesses).mean(0) if guesses else None

    def ranking(self, features: Tensor, opinion: Tensor | None) -> list[str]:
        """Return the classes that one pixel may have, the likeliest first."""
        shares = self(features[None], None if opinion is None else opinion[None])
        order = [] if shares is None else shares[0].argsort(descending=True, stable=True).tolist()
        return [self.names[number] for number in order]
