"""Labels, predictions and errors, laid over their photo. Single points are drawn as marks."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from unite.data.labels import ObjectMap
from unite.data.points.masks import pieces
from unite.data.sampling.augment import nearest_pixels
from unite.tasks.colours import Colour
from unite.tasks.objects.drawing import outlined
from unite.tasks.task import Task

_OPACITY = 0.6
_SPARSE = 0.1  # a mask that labels less than this share of its image may hold points
_MARK = 0.022  # a mark's radius, as a share of the picture's shorter side
_LEAST_MARK = 4  # pixels

_Point = tuple[int, int]  # a row and a column


def overlay(task: Task, image: Tensor, values: Tensor, height: int = 0) -> Image.Image:
    """Draw a label or a prediction over its image, at `height` or at their own size."""
    photo, small = photo_tile(image, height), shrunk(values, height) if height else values
    if isinstance(task.label_kind, ObjectMap):
        return outlined(_grey(photo), small.cpu().numpy())
    colours = task.picture(small)
    if task.class_names:  # a dark border shows a thin shape, even beside a colour as light
        ids = small.cpu().numpy()
        border = np.diff(ids, axis=0, prepend=ids[:1]) | np.diff(ids, axis=1, prepend=ids[:, :1])
        colours[border != 0] //= 3
    drawn = Image.blend(_grey(photo), Image.fromarray(colours), _OPACITY)
    if not is_mostly_unlabelled(task, values):
        return drawn
    drawn = Image.composite(drawn, photo, Image.fromarray(task.valid(small[None])[0].cpu().numpy()))
    marks = {at: task.picture(values[at][None, None])[0, 0] for at in points_in(task, values)}
    return with_marks(drawn, marks, values.shape)


def painted(
    image: Tensor, colours: np.ndarray, opacity: np.ndarray, points: Iterable[_Point], height: int
) -> Image.Image:
    """Lay H×W×3 `colours` over the image in grey, each as far as its H×W `opacity` says.

    Each of the `points` is a mark in the colour of its pixel.
    """
    layer = torch.from_numpy(np.dstack([colours, (255 * opacity).astype(np.uint8)]))
    small = Image.fromarray(shrunk(layer.permute(2, 0, 1), height).permute(1, 2, 0).numpy())
    picture = Image.composite(small.convert("RGB"), _grey(photo_tile(image, height)), small)
    return with_marks(picture, {at: colours[at] for at in points}, opacity.shape)


def is_mostly_unlabelled(task: Task, values: Tensor) -> bool:
    """Return whether `values` is a segmentation's label that leaves out most of its image."""
    return bool(task.class_names and task.valid(values[None, ::2, ::2]).float().mean() < _SPARSE)


def points_in(task: Task, label: Tensor) -> Iterator[_Point]:
    """Yield the middle of each piece of a sparse label that is smaller than a mark."""
    if is_mostly_unlabelled(task, label):
        widest = 2 * max(_MARK * min(label.shape), _LEAST_MARK)
        for rows, columns in pieces(label.cpu().numpy(), task.label_kind.invalid):
            if max(np.ptp(rows), np.ptp(columns)) < widest:
                yield int(rows[len(rows) // 2]), int(columns[len(rows) // 2])


def with_marks(
    picture: Image.Image, marks: Mapping[_Point, Colour | np.ndarray | str], size: Any
) -> Image.Image:
    """Draw a disc for each colour, and each text beside its place in an image of `size`."""
    draw, radius = ImageDraw.Draw(picture), max(_MARK * min(picture.size), _LEAST_MARK)
    for (row, column), mark in marks.items():
        x, y = (column + 0.5) * picture.width / size[1], (row + 0.5) * picture.height / size[0]
        if isinstance(mark, str):
            side, font = (1 if x < picture.width / 2 else -1), ImageFont.load_default(2.6 * radius)
            place, anchor = (x + side * (radius + 4), y), "lm" if side > 0 else "rm"
            draw.text(place, mark, "white", font, anchor, stroke_width=2, stroke_fill="black")
            continue
        for reach, colour in ((2, (0, 0, 0)), (1, (255, 255, 255)), (0, tuple(map(int, mark)))):
            reach += round(radius)
            draw.ellipse((x - reach, y - reach, x + reach, y + reach), colour)
    return picture


def _grey(photo: Image.Image) -> Image.Image:
    return photo.convert("L").convert("RGB")


def photo_tile(image: Tensor, height: int = 0) -> Image.Image:
    """Turn a 3×H×W image into a tile of `height`, or keep its size if that is 0."""
    step = max(image.shape[1] // (4 * height), 1) if height else 1  # a large image is not copied
    photo = Image.fromarray(image[:, ::step, ::step].permute(1, 2, 0).cpu().numpy())
    size = _tile_size(image, height)[::-1] if height else photo.size
    return photo.resize(size, Image.Resampling.BILINEAR)


def shrunk(values: Tensor, height: int) -> Tensor:
    """Resize a label or prediction to a tile's size, by nearest neighbour."""
    rows, columns = map(nearest_pixels, values.shape[-2:], _tile_size(values, height))
    return values[..., torch.from_numpy(rows)[:, None], torch.from_numpy(columns)]


def _tile_size(values: Tensor, height: int) -> tuple[int, int]:
    """Return a tile's height and width. A very wide image gets less than `height`."""
    rows, columns = values.shape[-2:]
    scale = min(height / rows, 4 * height / columns)
    return max(round(rows * scale), 1), max(round(columns * scale), 1)
