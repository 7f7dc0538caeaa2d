"""Scale, jitter, pad, crop, mirror and turn a frame. Only the crop's region is resampled.

Arrays are H×W×C by their axes, but lie in memory channel by channel: NumPy is several times slower
along an axis of three, and torch wants them so in the end.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image
from torchvision.transforms.functional import adjust_hue, adjust_saturation

from unite.data.frames import Frame
from unite.data.labels import LabelKind
from unite.data.sampling.pasting import with_pasted_objects
from unite.data.sampling.transforms import Transform, transformed

_JITTER = 0.05
_PADDING_COLOUR = np.array([124, 116, 104], np.uint8)  # ImageNet's mean


def nearest_pixels(source: int, scaled: int) -> np.ndarray:
    """Return the source pixel under each pixel's centre, when an axis is resized to `scaled`."""
    return (2 * np.arange(scaled) + 1) * source // (2 * scaled)


@dataclass(frozen=True)
class _Axis:
    """Along one axis, a view resizes `source` pixels to `scaled` and keeps `length` from `start`.

    The view reaches past the scaled image where it is padded, so `start` can be negative.
    """

    source: int
    scaled: int
    length: int
    start: int

    @property
    def kept(self) -> range:
        """Return the pixels of the scaled image that are in the view."""
        return range(max(self.start, 0), min(self.start + self.length, self.scaled))

    @property
    def target(self) -> slice:
        """Return where the kept pixels are in the view."""
        return slice(self.kept.start - self.start, self.kept.stop - self.start)

    @property
    def edges(self) -> tuple[float, float]:
        """Return where the kept pixels start and end in the source image."""
        return (
            self.kept.start * self.source / self.scaled,
            self.kept.stop * self.source / self.scaled,
        )

    @property
    def nearest(self) -> np.ndarray:
        return nearest_pixels(self.source, self.scaled)[self.kept.start : self.kept.stop]


@dataclass(frozen=True)
class View:
    """A view is a resized crop of a frame. Its labels are not yet decoded, to save memory."""

    image: np.ndarray
    labels: Mapping[str, np.ndarray]
    rows: _Axis
    columns: _Axis
    scale: float
    mirror: bool
    quarter_turns: int = 0  # anticlockwise, after the mirror
    pasted_parity: int | None = None  # of the ids of the objects that are pasted, if any are

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in (self.image, *self.labels.values()))

    def decoded(self, kinds: Mapping[str, LabelKind]) -> dict[str, np.ndarray]:
        """Return the padded, mirrored and turned `image`, as H×W×3 bytes, and each label."""
        pixels = _pad(self.image, self.rows, self.columns, _PADDING_COLOUR)
        sample = {"image": np.rot90(pixels[:, ::-1] if self.mirror else pixels, self.quarter_turns)}
        for task, kind in kinds.items():
            if task in self.labels:
                label = kind.zoomed(kind.decode(self.labels[task]), self.scale)
                label = _pad(label, self.rows, self.columns, kind.invalid)
            else:
                label = _filled(self.rows, self.columns, kind.invalid)
            sample[task] = kind.mirrored(label) if self.mirror else label
            for _ in range(self.quarter_turns):
                sample[task] = kind.turned(sample[task])
        if self.pasted_parity is None:
            return sample
        return with_pasted_objects(sample, kinds, self.pasted_parity)


@dataclass(frozen=True)
class Augmentation:
    """Turn a frame into a randomly augmented sample. The defaults change nothing.

    A side of -1 in `size` means the image's side, after resizing to `short_side`.
    """

    size: tuple[int, int] = (-1, -1)
    short_side: int = 0
    scale_range: tuple[float, float] = (1.0, 1.0)
    mirror: bool = False
    random_crop: bool = False
    jitter: bool = False
    turn: bool = False
    transforms: Sequence[Transform] = ()
    paste: bool = False

    def __call__(
        self, frame: Frame, kinds: Mapping[str, LabelKind], rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        return self.view(frame, rng, None, ()).decoded(kinds)

    def view(
        self,
        frame: Frame,
        rng: np.random.Generator,
        flip: bool | None,
        size: Sequence[int],
        clean: bool = False,
    ) -> View:
        """Draw a random view of the frame.

        `flip` replaces the random choice to mirror. `size` replaces the size from `own_size`, and
        the image is scaled to fit it. A `clean` view gets no `transforms` and no pasted objects.
        """
        zoom, coin, top, left, hue, saturation = rng.random(6).tolist()
        base = self.short_side / min(frame.image.size) if self.short_side else 1.0
        scale = self.scale_range[0] + zoom * (self.scale_range[1] - self.scale_range[0])
        default_size = self.own_size(frame.image.height, frame.image.width)
        quarter_turns = int(rng.integers(4)) if self.turn else 0
        size = (size or default_size)[:: -1 if quarter_turns % 2 else 1]  # before the turn
        scale *= min((size[a] / default_size[a] for a in (0, 1) if self.size[a] < 0), default=1)
        rows = self._axis(frame.image.height, size[0], base, scale, top)
        columns = self._axis(frame.image.width, size[1], base, scale, left)

        box = (columns.edges[0], rows.edges[0], columns.edges[1], rows.edges[1])
        image = frame.image.resize(
            (len(columns.kept), len(rows.kept)), Image.Resampling.BILINEAR, box
        ).convert("RGB")
        if self.jitter:
            image = adjust_hue(image, _JITTER * (2 * hue - 1))
            image = adjust_saturation(image, 1 + _JITTER * (2 * saturation - 1))

        mirror = self.mirror and (coin < 0.5 if flip is None else flip)
        planes = np.stack([np.asarray(band) for band in image.split()])
        if self.transforms and not clean:
            planes = transformed(planes, self.transforms, rng)
        labels = {task: _nearest(label, rows, columns) for task, label in frame.labels.items()}
        parity = int(rng.integers(2)) if self.paste and not clean and rng.random() < 0.5 else None
        pixels = planes.transpose(1, 2, 0)
        return View(pixels, labels, rows, columns, scale, mirror, quarter_turns, parity)

    def own_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the default size of the views of an image with this height and width."""
        base = self.short_side / min(height, width) if self.short_side else 1.0
        rows, columns = self.size
        return (
            rows if rows > 0 else round(height * base),
            columns if columns > 0 else round(width * base),
        )

    def _axis(self, source: int, length: int, base: float, scale: float, draw: float) -> _Axis:
        scaled = max(round(source * base * scale), 1)
        slack = scaled - length
        start = min(slack, 0) + int(draw * (abs(slack) + 1)) if self.random_crop else slack // 2
        return _Axis(source, scaled, length, start)


def _nearest(values: np.ndarray, rows: _Axis, columns: _Axis) -> np.ndarray:
    if values.ndim == 3:
        planes = [_nearest(plane, rows, columns) for plane in values.transpose(2, 0, 1)]
        return np.stack(planes).transpose(1, 2, 0)
    nearest = columns.nearest
    region = values[rows.nearest, nearest[0] : nearest[-1] + 1]
    return region.take(nearest - nearest[0], axis=1, mode="wrap")  # skips the bounds check


def _filled(rows: _Axis, columns: _Axis, pixel: np.ndarray) -> np.ndarray:
    planes = np.full((*pixel.shape, rows.length, columns.length), pixel[..., None, None])
    return planes.transpose(1, 2, 0) if pixel.ndim else planes


def _pad(values: np.ndarray, rows: _Axis, columns: _Axis, pixel: np.ndarray) -> np.ndarray:
    if values.shape[:2] == (rows.length, columns.length):
        return values
    padded = _filled(rows, columns, pixel)
    padded[rows.target, columns.target] = values
    return padded
