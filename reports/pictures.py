"""The pictures of one frame in a page, each with its title and its legend."""

import base64
import io
from collections.abc import Mapping
from itertools import starmap
from typing import NamedTuple

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image
from torch import Tensor

from unite.tasks import Task
from unite.tasks.colours import Colour
from unite.tasks.objects.drawing import outlines
from unite.tasks.objects.matching import MISTAKES, Matching
from unite.tasks.objects.scores import counts_of, figures_of
from unite.tasks.overlays import overlay, painted, photo_tile, points_in, shrunk, with_marks

_LEAST_HEIGHT = 240  # to which a small image is enlarged, so that marks fit on it
_OPACITY = 0.7
_RED, _BLUE, _WHITE = (230, 30, 30), (30, 120, 255), (255, 255, 255)
_OF_MISTAKES = ((255, 190, 0), (200, 80, 255), _BLUE, _RED)  # in the order of MISTAKES


class Picture(NamedTuple):
    title: str
    url: str  # which holds the picture itself
    legend: Mapping[str, Colour]


class FramePictures:
    """Draws over one frame, whose longer side becomes at most `longest` pixels."""

    def __init__(self, task: Task, image: Tensor, label: Tensor, longest: int = 1600) -> None:
        self._task, self._image, self.label = task, image, label
        self.valid, self._points = task.valid(label[None])[0], list(points_in(task, label))
        height = max(image.shape[1], _LEAST_HEIGHT)
        self._height = max(min(height, image.shape[1] * longest // max(image.shape)), 1)

    def side_by_side(self, predictions: Mapping[str, Tensor]) -> list[Picture]:
        """Draw the photo, the label, and then each of the predictions under its title."""
        photo = Picture("input", jpeg_url(photo_tile(self._image, self._height)), {})
        return [photo, *starmap(self._overlay, [("label", self.label), *predictions.items()])]

    def _overlay(self, title: str, values: Tensor) -> Picture:
        picture = overlay(self._task, self._image, values, self._height)
        shown = values if self._task.class_names else shrunk(values, self._height)
        return Picture(title, jpeg_url(picture), self._task.legend(shown))

    def error(
        self, title: str, prediction: Tensor, notes: Mapping[tuple[int, int], str] | None = None
    ) -> Picture:
        """Draw where the prediction is wrong. `notes` are texts, by their row and column."""
        top, unit = self._task.error_scale
        shares = (self._errors(prediction) / top).nan_to_num().clamp(0, 1)
        if self._task.class_names:
            colours = np.array([_WHITE, _RED], np.uint8)[shares.long().numpy()]
            legend = {"wrong": _RED} | ({"a right point": _WHITE} if self._points else {})
        else:
            colours, marks = heat(shares, "YlOrRd"), torch.tensor([0.25, 0.5, 1])
            titles = [
                f"{top * share:g}{unit}{' or more' * (share == 1)}" for share in marks.tolist()
            ]
            legend = dict(zip(titles, map(tuple, heat(marks, "YlOrRd").tolist()), strict=True))
        picture = with_marks(self._painted(colours, shares), notes or {}, shares.shape)
        return Picture(title, jpeg_url(picture), legend)

    def mistakes(self, prediction: Tensor) -> Picture:
        """Draw the objects that are merged, split, missed or false, with predicted outlines."""
        matching = Matching(prediction.numpy(), self.label.numpy())
        codes = shrunk(torch.from_numpy(matching.mistake_map()), self._height).numpy()
        is_outline = outlines(shrunk(prediction, self._height).numpy())
        colours = np.array([_WHITE, *_OF_MISTAKES], np.uint8)[codes * ~is_outline]
        opacity = _OPACITY * ((codes > 0) | is_outline)
        picture = painted(self._image, colours, opacity, (), self._height)
        counts = figures_of(counts_of(matching)[0].tolist())
        legend = dict(zip((f"{counts[k]:,} {k}" for k in MISTAKES), _OF_MISTAKES, strict=True))
        title = f"mistakes: {counts['predicted']:,} predicted, {counts['true']:,} true"
        return Picture(title, jpeg_url(picture), legend)

    def change(self, before: Tensor, after: Tensor) -> Picture:
        """Draw where the prediction `after` is nearer to the label than `before`, and farther."""
        top, _ = self._task.error_scale
        gain = ((self._errors(before) - self._errors(after)) / top).nan_to_num()
        colours = np.array([_RED, _WHITE, _BLUE], np.uint8)[(gain.sign() + 1).long().numpy()]
        picture = self._painted(colours, gain.abs().clamp(max=1))
        return Picture("change", jpeg_url(picture), {"better": _BLUE, "worse": _RED})

    def _errors(self, prediction: Tensor) -> Tensor:
        return self._task.errors(prediction[None], self.label[None])[0]

    def _painted(self, colours: np.ndarray, shares: Tensor) -> Image.Image:
        opacity = _OPACITY * (3 * shares).clamp(max=1) * self.valid
        return painted(self._image, colours, opacity.numpy(), self._points, self._height)


def heat(shares: Tensor, colours: str) -> np.ndarray:
    """Return the RGB bytes that one of matplotlib's colour maps gives to values in 0..1."""
    return colormaps[colours](shares.nan_to_num().clamp(0, 1).numpy(), bytes=True)[..., :3]


def jpeg_url(picture: Image.Image) -> str:
    """Return the picture as a JPEG data URL."""
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=88, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
