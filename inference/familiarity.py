"""Telling whether an image is like those that a model was trained on."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unite.modules import Predictor
from unite.modules.descriptors import ViewSummary, distances, from_texts, summarise_views

FAMILIAR, PARTLY, UNFAMILIAR = "familiar", "partly unfamiliar", "unfamiliar"
BLANK, NOT_CHECKED = "blank", "not checked"
FLAGS = (BLANK, UNFAMILIAR, PARTLY)

_LEAST_KNOWN, _N_BLOCKS = 4, 5
# These factors were chosen on the training images of six data sets.
_MARGIN, _LIGHT_MARGIN = 2, 1.5
_DARK = 4  # levels that are added to a brightness, since ratios near black mean little
_FLAT = 4  # levels of contrast
_LEAST_SHOWN = 0.25  # of a window, whose features are otherwise those of its border
_PARTLY, _MOSTLY = 0.05, 0.5  # shares of an image's area
_N_FACTS = 7  # the columns of a table of windows that come before the descriptor


class Familiarity(NamedTuple):
    """This says how like the training images one image is.

    Attributes:
        verdict: FAMILIAR, NOT_CHECKED, or one of FLAGS.
        novelty: How far its features or its brightness are from the training images', where 1 is
            the limit of the familiar. For an image of several windows, it is their median.
        unfamiliar_share: The share of its valid area whose windows are over that limit.
        descriptor: A unit vector of its features. Those of like images have a product near 1.
        unfamiliar_windows: The top, left, height and width of each window over the limit.
    """

    verdict: str = NOT_CHECKED
    novelty: float | None = None
    unfamiliar_share: float | None = None
    descriptor: np.ndarray | None = None
    unfamiliar_windows: Sequence[Sequence[int]] = ()


class TrainingFeatures:
    """The descriptors of a model's training views, which tell the familiar from the unfamiliar.

    Args:
        texts: The descriptors, as a checkpoint's record holds them. With too few, images are
            only checked for being blank.
        brightness: The mean levels of the darkest view and of the brightest. A pretrained trunk's
            features hardly change with the light, but a head's predictions do.
    """

    def __init__(self, texts: Sequence[str], brightness: Sequence[float] = ()) -> None:
        self._brightness = brightness
        self._known = from_texts(texts) if len(texts) >= _LEAST_KNOWN else None
        self._limit = math.nan if self._known is None else familiar_distance(self._known)

    @property
    def can_compare(self) -> bool:
        """Return whether there are enough descriptors to compare an image with."""
        return self._known is not None

    def judge(self, windows: np.ndarray) -> Familiarity:
        """Return an image's familiarity, from the rows that `window_table` gives."""
        places, (shown, contrasts, levels) = windows[:, :4].astype(int), windows[:, 4:_N_FACTS].T
        is_blank = contrasts.max(initial=0) <= _FLAT
        if self._known is None or windows.shape[1] == _N_FACTS or not shown.any():
            return Familiarity(BLANK if is_blank else NOT_CHECKED)
        counts = shown >= min(_LEAST_SHOWN, shown.max())
        vectors, shares = windows[counts, _N_FACTS:], shown[counts] / shown[counts].sum()
        novelties = distances(torch.from_numpy(vectors), self._known).numpy() / self._limit
        if self._brightness:
            (darkest, brightest), levels = np.add(self._brightness, _DARK), levels[counts] + _DARK
            ratios = np.maximum(darkest / levels, levels / brightest)
            novelties = np.maximum(novelties, np.log(ratios) / math.log(_LIGHT_MARGIN))
        is_over = ~(novelties <= 1)  # so that features which are not finite are not familiar
        share, mean = float(np.average(is_over, weights=shares.astype(float))), shares @ vectors
        verdict = UNFAMILIAR if share > _MOSTLY else PARTLY if share > _PARTLY else FAMILIAR
        return Familiarity(
            BLANK if is_blank else verdict,
            float(np.median(novelties)),
            share,
            mean / np.linalg.norm(mean),
            places[counts][is_over].tolist(),
        )

    def judge_seen(self, predictor: Predictor) -> Familiarity:
        """Return the familiarity of the one image that a `summarising` predictor has predicted."""
        return self.judge(window_table(predictor.summarised, predictor.summaries or ()))


def is_blank_view(view: Tensor) -> bool:
    """Return whether the one image of a batch is blank, as `TrainingFeatures.judge` would say."""
    return bool(summarise_views(view, None)[0].contrast <= _FLAT)


def familiar_distance(known: Tensor) -> float:
    """Return the distance from the nearest of the `known` descriptors that is still familiar.

    Each block of them is held out in turn, since neighbouring images often show the same scene.
    The result is twice the distance within which nine in ten then find one of the others.
    """
    blocks = torch.arange(len(known)) * _N_BLOCKS // len(known)
    held_out = [distances(known[blocks == n], known[blocks != n]) for n in blocks.unique()]
    return _MARGIN * float(torch.cat(held_out).quantile(0.9))


def window_table(
    places: Iterable[tuple[range, range]], summaries: Iterable[ViewSummary]
) -> np.ndarray:
    """Return a row for each window, from its rows and columns in the image and its summary.

    A row holds the top, left, height, width, share with data, contrast, brightness and descriptor.
    """
    rows = []
    for (down, across), (descriptor, *numbers) in zip(places, summaries, strict=True):
        facts = [down.start, across.start, len(down), len(across), *map(float, numbers)]
        rows.append(facts if descriptor is None else facts + descriptor.tolist())
    return np.array(rows, np.float32) if rows else np.zeros((0, _N_FACTS), np.float32)


def joined_tables(tables: Iterable[np.ndarray]) -> np.ndarray:
    """Join the tables of a raster's parts. A window that lies in several of them counts once."""
    rows = {row[:4].tobytes(): row.copy() for table in tables for row in table}
    return np.stack([rows[place] for place in sorted(rows)]) if rows else window_table((), ())
