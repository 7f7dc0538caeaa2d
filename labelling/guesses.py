"""Guess the class of any pixel, from the labels so far and from a trained model if there is one."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from unite.data.points.table import distinct
from unite.labelling.choosing import fit_probe


class Examples(NamedTuple):
    """Labelled pixels, as lists of equal length. A tuple for each would slow Python's collector."""

    features: list[Tensor]  # each 1×C
    names: list[str]  # of their classes
    images: list[str]

    def classes(self, names: Sequence[str]) -> Tensor:
        """Return the place of each pixel's class among `names`."""
        numbers = {name.casefold(): number for number, name in enumerate(names)}
        return torch.tensor([numbers[name.casefold()] for name in self.names])


class ModelNames:
    """Follows a trained model's classes, as the data set's are renamed and merged.

    Args:
        names: The model's classes.
        is_own: Whether it learned from this data set. A class that this now lacks is then gone.
    """

    def __init__(self, names: Sequence[str], is_own: bool) -> None:
        self.is_own = is_own
        self._renamed = {name: name for name in names}

    def rename(self, old: str, new: str) -> None:
        """Call the class `old` by the name `new`, for as long as no label has the old one."""
        for name, renamed in self._renamed.items():
            if old.casefold() in (name.casefold(), renamed.casefold()):
                self._renamed[name] = new

    def today(self, in_use: Iterable[str]) -> list[str]:
        """Return the name of each of the model's classes, or "" for one that is gone."""
        spellings = {name.casefold(): name for name in distinct(in_use)}
        return [
            spellings.get(name.casefold())
            or spellings.get(new.casefold(), "" if self.is_own else new)
            for name, new in self._renamed.items()
        ]


class Guesser:
    """This averages the probabilities of a linear classifier on features, and of a trained model.

    Args:
        examples: What the classifier learns from.
        model_classes: Today's name for each class of the trained model, if there is one. For a
            class that is gone, that is "", and the classifier guesses what has taken its place.
    """

    def __init__(self, examples: Examples, model_classes: Sequence[str] = ()) -> None:
        taught = distinct(examples.names)
        self.names = distinct([*taught, *model_classes])
        numbers = {name.casefold(): number for number, name in enumerate([*self.names, ""])}
        self._of_model = torch.tensor([numbers[name.casefold()] for name in model_classes])
        self._probe = None
        if len(taught) > 1:
            features, classes = torch.cat(examples.features), examples.classes(self.names)
            self._probe = fit_probe(features, classes, len(self.names))

    def __call__(self, features: Tensor, model_probabilities: Tensor | None) -> Tensor | None:
        """Return N×names probabilities, or None while there is nothing to guess from.

        `features` are N×C, and `model_probabilities` are the trained model's at those pixels.
        """
        guess = self._probe(features) if self._probe else None
        if model_probabilities is None or not self.names:
            return guess
        empty = torch.zeros(len(features), len(self.names) + 1)
        of_model = empty.index_add(1, self._of_model, model_probabilities)
        kept, gone = of_model[:, :-1], of_model[:, -1:]
        return kept + gone / len(self.names) if guess is None else (kept + (1 + gone) * guess) / 2

    def ranking(self, features: Tensor, model_probabilities: Tensor | None) -> list[str]:
        """Return the classes that one pixel may have, the likeliest first. Here N is 1."""
        if (probabilities := self(features, model_probabilities)) is None:
            return []
        return [self.names[n] for n in probabilities[0].argsort(descending=True, stable=True)]
