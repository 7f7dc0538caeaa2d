"""Inference: at the resolution that a network was trained for, in windows, and averaged."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unite.modules.descriptors import ViewSummary, described_map, noting_maps, summarise_views
from unite.modules.resampling import mixed_rows, resampled
from unite.modules.tracing import is_compiling
from unite.modules.unite_net import UNITENet, resize
from unite.modules.windows import Window, cover

MIN_SIDE = 32

_LONGEST = 32  # no side is enlarged beyond this many times the shorter side
_STRIP_PIXELS = 2**19
_CACHED_PIXELS = 2**15  # the logits of a strip of this size stay in a CPU's cache
_FEW_ROWS = 80
_LONGEST_STRIDE = 64  # which divides the sides of a raster's parts
Outputs = dict[str, Tensor]


class Predictor(nn.Module):
    """Runs a network for inference, with resizing, sliding windows and test-time augmentation.

    Args:
        net: The network.
        short_side: The length in pixels to which each image's shorter side is resized. 0 keeps it.
        window: The largest height and width that the network sees at a time. -1 is no limit.
        overlap: The smallest share by which windows overlap.
        scales: The scales of the image whose outputs are averaged.
        mirror: Whether the outputs for the mirrored image are averaged in too.
        mirror_signs: By task, the factor for each output channel of a mirrored image.
        zoom_powers: By task, a power p. The output at the scale s is multiplied by s ** p.
        n_outputs: The output channels of all tasks together. With hundreds, `strips` are thinner.
        frozen_source: A cache that returns `net.frozen_features` of an image, or None.
        callers_window: For an export, which has no windows, the `window` that its caller uses. An
            input that is such a window is not resized.
        inner_resizing: For a `net` that resizes its input itself, as an exported file does, its
            `short_side` and the largest of its `scales`. Only `stride` depends on them.
    """

    def __init__(
        self,
        net: UNITENet,
        short_side: int = 0,
        *,
        window: Sequence[int] = (-1, -1),
        overlap: float = 0.25,
        scales: Sequence[float] = (1.0,),
        mirror: bool = False,
        mirror_signs: Mapping[str, Sequence[float]] | None = None,
        zoom_powers: Mapping[str, float] | None = None,
        n_outputs: int = 1,
        frozen_source: Callable[[Tensor], Sequence[Tensor] | None] | None = None,
        callers_window: Sequence[int] = (-1, -1),
        inner_resizing: tuple[int, float] | None = None,
    ) -> None:
        super().__init__()
        self.net, self.short_side = net, short_side
        self.window, self._overlap, self._scales, self._mirror = window, overlap, scales, mirror
        self._usual_scale = min(scales, key=lambda scale: abs(scale - 1))
        self._mirror_signs, self._zoom_powers = mirror_signs or {}, zoom_powers or {}
        self._thinning = 1 + n_outputs // 128
        self._frozen_source, self._callers_window = frozen_source, callers_window
        self._inner_resizing = inner_resizing
        self._places: dict[str, list[int]] = {}
        self.zoom: Sequence[float] | None = None
        self.padded_to: Sequence[int] = (0, 0)
        self.summaries: list[ViewSummary] | None = None
        self.summarised: list[tuple[range, range]] = []

    def summarising(self) -> "Predictor":
        """Return a predictor of the same network that adds each window to its own `summaries`.

        `strips` also adds the window's rows and columns in the image to `summarised`. A window
        counts once: unmirrored, and at the scale that is nearest to 1.
        """
        predictor = copy.copy(self)
        predictor.summaries, predictor.summarised = [], []
        return predictor

    def zoomed(
        self, zoom: Sequence[float], window: Sequence[int], padded_to: Sequence[int] = (0, 0)
    ) -> "Predictor":
        """Return a predictor of the same network that resizes by `zoom`, whatever an image's size.

        `zoom` is the factor for the height and that for the width. A window that is smaller than
        `padded_to` is padded for the network.
        """
        predictor = copy.copy(self)
        predictor.zoom, predictor.window, predictor.padded_to = zoom, window, padded_to
        return predictor

    def renumber(self, task: str, places: Sequence[int | None]) -> None:
        """Reorder a task's classes: from now on, output channel i is the logit `places[i]`.

        None stands for a class that is never predicted.
        """
        self._places[task] = [-1 if place is None else place for place in places]

    def forward(self, image: Tensor) -> Outputs:
        """Return the network's outputs, averaged over the scales and the mirrored image.

        Args:
            image: B×3×H×W RGB in 0..255, and after those channels any of INPUT_BANDS.

        Returns:
            A B×n_outputs×H×W tensor for each task, by name.
        """
        if max(self.window) > 0:
            strips = [outputs for _, outputs in self.strips(image)]
            return {task: torch.cat([strip[task] for strip in strips], dim=2) for task in strips[0]}
        total: Outputs = {}  # with no loop over sizes, so that it exports
        for scale in self._scales:
            for task, output in self._coarse(self.view(image, scale), scale).items():
                output = _enlarged(output, image.shape[2:])
                total[task] = total[task] + output if task in total else output
        return total

    def strips(self, image: Tensor) -> Iterator[tuple[slice, Outputs]]:
        """Yield the outputs a few rows at a time, so that none is ever held at full size."""
        height, width = image.shape[2:]
        cached = image.is_cpu and not is_compiling()
        pixels = min(_STRIP_PIXELS, _CACHED_PIXELS) if cached else _STRIP_PIXELS
        step = max(pixels // self._thinning // width, 1)
        strips = [range(top, min(top + step, height)) for top in range(0, height, step)]
        streams = [self._strips_at(scale, image, strips) for scale in self._scales]
        for strip, (total, *other_scales) in zip(strips, zip(*streams, strict=True), strict=True):
            for outputs in other_scales:
                total = {task: output + outputs[task] for task, output in total.items()}
            yield slice(strip.start, strip.stop), total

    def view(self, image: Tensor, scale: float = 1.0) -> Tensor:
        """Resize the image to the size that the network sees at `scale`."""
        if self.zoom:
            zoomed = zoomed_size(image.shape[2:], [scale * factor for factor in self.zoom])
            return image if zoomed == image.shape[2:] else resized_input(image, zoomed)
        shorter = torch.sym_min(*image.shape[2:])
        if not (isinstance(shorter, int) or self.short_side or scale != 1):
            return image  # an export, whose symbolic sizes are then far simpler
        side = resized_side(image.shape[2:], self.short_side, self._callers_window)
        wanted = (side * round(1000 * scale) + 500) // 1000
        wanted = torch.sym_max(wanted, MIN_SIDE)
        if isinstance(shorter, int) and wanted == shorter:
            return image
        size: Any = [(2 * side * wanted + shorter) // (2 * shorter) for side in image.shape[2:]]
        if isinstance(shorter, int):  # a line of pixels would grow without end
            sides = zip(size, image.shape[2:], strict=True)
            size = [min(new, max(old, _LONGEST * wanted)) for new, old in sides]
        return resized_input(image, size)

    def stride(self, size: Sequence[int]) -> int:
        """Return an image's pixels to one of the network's, rounded down to a power of two."""
        short_side, scale = self._inner_resizing or (self.short_side, max(self._scales))
        zoom = max(self.zoom) if self.zoom else short_side / min(size) or 1
        pixels = int(1 / (zoom * scale) + 1e-6)
        return min(1 << max(pixels.bit_length() - 1, 0), _LONGEST_STRIDE)

    def window_outputs(self, views: Tensor) -> list[Outputs]:
        """Return each scale's share of the outputs for windows that are at the network's scale."""
        return [self._coarse(self.view(views, scale), scale) for scale in self._scales]

    def pixels_seen(self, image: Tensor) -> int:
        """Count the pixels that the network sees in all the views and windows of one image."""
        total = 0
        for scale in self._scales:
            sides = zip(self.view(image, scale).shape[2:], self.window, strict=True)
            windows = [cover(side, side, length, self._overlap) for side, length in sides]
            total += math.prod(
                sum(len(window.target) for window in along_axis) for along_axis in windows
            )
        return (1 + self._mirror) * total

    def _head_outputs(self, view: Tensor) -> Outputs:
        frozen = self._frozen_source(view[:, :3]) if self._frozen_source else None
        outputs = self.net.head_outputs(view, frozen)
        for task, places in self._places.items():
            outputs[task] = F.pad(outputs[task].float(), (0, 0, 0, 0, 0, 1), value=-1e4)[:, places]
        return outputs

    def _coarse(self, view: Tensor, scale: float, is_padded: bool = False) -> Outputs:
        """Return this scale's share of the mean output, at the heads' resolution."""
        summaries = self.summaries if scale == self._usual_scale and not is_padded else None
        if self.zoom:
            height, width = view.shape[2:]
            least = [max(round(side * scale), MIN_SIDE) for side in self.padded_to]
            if height < least[0] or width < least[1]:
                padded = _mirrored_to(view, least)
                if summaries is not None:
                    summaries += summarise_views(view, self._unpadded_map(view, padded))
                return {
                    task: resize(output, padded.shape[2:])[..., :height, :width]
                    for task, output in self._coarse(padded, scale, True).items()
                }
        if summaries is not None:
            with noting_maps() as maps:
                outputs = self._head_outputs(view)
            summaries += summarise_views(view, maps.pop() if maps else None)
        else:
            outputs = self._head_outputs(view)
        if self._mirror:
            for task, output in self._head_outputs(view.flip(3)).items():
                signs = output.new_tensor(self._mirror_signs.get(task, [1.0]))[:, None, None]
                outputs[task] = (outputs[task] + signs * output.flip(3)) / 2
        gains = {t: scale ** self._zoom_powers.get(t, 0) / len(self._scales) for t in outputs}
        return {task: output * gains[task] for task, output in outputs.items()}

    def _unpadded_map(self, view: Tensor, padded: Tensor) -> Tensor | None:
        """Return the described map of a window that the network gets with mirrored padding.

        That takes a pass of its own, since DINOv2 finds any symmetric image unfamiliar. A window
        that is mostly padding gets none, since its size alone would make it so.
        """
        is_small = 2 * view.numel() < padded.numel() or min(view.shape[2:]) < MIN_SIDE
        if is_small or not isinstance(self.net, UNITENet):
            return None
        return described_map(self.net, view)

    def _strips_at(self, scale: float, image: Tensor, strips: Sequence[range]) -> Iterator[Outputs]:
        view = self.view(image, scale)
        rows, columns = (
            cover(view.shape[axis], image.shape[axis], length, self._overlap)
            for axis, length in zip((2, 3), self.window, strict=True)
        )
        held: list[tuple[Window, Window, Outputs]] = []
        for strip in strips:
            held = [entry for entry in held if entry[0].target.stop > strip.start]
            while rows and rows[0].target.start < strip.stop:
                row = rows.pop(0)
                held += [
                    (row, c, self._coarse(view[..., row.source, c.source], scale)) for c in columns
                ]
                if self.summaries is not None and scale == self._usual_scale:
                    self.summarised += [(row.target, column.target) for column in columns]
            yield {
                task: _blend(
                    [(r, c, outputs[task]) for r, c, outputs in held], strip, image.shape[3]
                )
                for task in held[0][2]
            }


def window_side(short_side: int, window: Sequence[int]) -> int:
    """Return the shorter side of the windows of an image that is resized to `short_side`."""
    return min(side for side in (short_side, *window) if side >= 0)


def resized_side(size: Sequence[int], short_side: int, window: Sequence[int]) -> Any:
    """Return the shorter side to which an export resizes an input. One window keeps its own."""
    shorter, kept = torch.sym_min(*size), window_side(short_side, window)
    if kept == short_side:
        return short_side or shorter
    # Arithmetic stands in for an `if`, since an export's sizes are symbols.
    misfit = torch.sym_max(shorter - kept, kept - shorter)
    for side, limit in zip(size, window, strict=True):
        if limit > 0:
            misfit = torch.sym_max(misfit, side - limit)
    return kept + (short_side - kept) * torch.sym_min(misfit, 1)


def zoomed_size(size: Sequence[int], zoom: Sequence[float]) -> tuple[int, int]:
    """Return a height and a width, each multiplied by its factor in `zoom`."""
    return max(round(size[0] * zoom[0]), 1), max(round(size[1] * zoom[1]), 1)


def _mirrored_to(image: Tensor, least: Sequence[int]) -> Tensor:
    """Extend a batch of images downwards and to the right, by mirroring it as often as needed."""
    for axis, wanted in zip((2, 3), least, strict=True):
        side = image.shape[axis]
        places = torch.arange(max(wanted, side), device=image.device) % (2 * side)
        image = image.index_select(axis, places.minimum(2 * side - 1 - places))
    return image


def resized_input(image: Tensor, size: Sequence[int]) -> Tensor:
    """Resize a batch of images as training does, and return it as floats.

    Bands beyond RGB take the nearest pixel, so that a hole in depth is not mixed with its edges.
    """
    image = image if image.is_floating_point() else image.float()
    if image.shape[1] <= 3:
        return resampled(image, size, "bilinear", antialias=True)
    bands = image[:, 3:]
    for axis, side in zip((2, 3), size, strict=True):
        middles = 2 * torch.arange(side, device=image.device) + 1
        bands = bands.index_select(axis, middles * image.shape[axis] // (2 * side))
    return torch.cat([resized_input(image[:, :3], size), bands], 1)


def _enlarged(x: Tensor, size: Sequence[int]) -> Tensor:
    """Resize `x`. In an export of fixed size, two matrix products do that faster for few rows."""
    fixed = is_compiling() and all(isinstance(side, int) for side in (*x.shape[2:], *size))
    if not fixed or x.shape[2] > _FEW_ROWS:
        return resize(x, size)
    rows, columns = (
        resize(torch.eye(old, dtype=x.dtype, device=x.device)[None, None], (old, new))[0, 0]
        for old, new in zip(x.shape[2:], size, strict=True)
    )
    return mixed_rows(rows.T, x @ columns)


def _blend(windows: Sequence[tuple[Window, Window, Tensor]], strip: range, width: int) -> Tensor:
    """Resize each window's output to its target, and blend them over the rows of `strip`."""
    if len(windows) == 1:
        return _resize_rows(*windows[0], strip)
    total = windows[0][2].new_zeros(*windows[0][2].shape[:2], len(strip), width)
    for row, column, output in windows:
        rows = range(max(strip.start, row.target.start), min(strip.stop, row.target.stop))
        weights = row.weights[rows.start - row.target.start :][: len(rows), None] * column.weights
        place = total.narrow(2, rows.start - strip.start, len(rows))
        place = place.narrow(3, column.target.start, len(column.target))
        place.addcmul_(_resize_rows(row, column, output, rows), weights.to(total))
    return total


def _resize_rows(row: Window, column: Window, output: Tensor, rows: range) -> Tensor:
    """Return only `rows` of what `resize` would give for the window's whole target."""
    if rows == row.target:
        return resize(output, (len(rows), len(column.target)))
    last = output.shape[2] - 1
    places = torch.arange(rows.start, rows.stop, dtype=torch.float64)
    places = (places - row.target.start) * last / max(len(row.target) - 1, 1)
    # Widening the few old rows first takes half the time of widening the many new ones.
    needed = output[:, :, (first := int(places[0])) : int(places[-1]) + 2]
    wide = resize(needed, (needed.shape[2], len(column.target)))
    above = (places.long() - first).to(output.device)
    below = (above + 1).clamp(max=wide.shape[2] - 1)
    shares = places.frac().to(output)[:, None]
    return wide.index_select(2, above).lerp_(wide.index_select(2, below), shares)
