"""Putting all of a trunk's convs and pools on one grid, so that none shifts the image.

With a stride of 2, a 3×3 kernel's result lies on its input's first cell, and a 2×2 kernel's lies
between the first two. A model that mixes both, as ResNet-D does, fits neither grid.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_STEM_CELL = 2  # pixels; a layer whose input has cells up to this size is part of the stem


class Grid(NamedTuple):
    """How an aligned trunk takes its image."""

    tiles_image: bool
    translation: int  # pixels by which to move the image down and right


class _Window(NamedTuple):
    """A layer that slides a kernel over the trunk's map. Sizes are in its input's cells."""

    layer: nn.Module
    stride: int
    span: int  # from the kernel's first cell to its last
    padding: int | None  # None for TensorFlow's, which puts an odd cell on the far side
    width: int  # of its output
    is_padded_before: bool  # on the far side, by the layer's caller

    def offset(self, is_even: bool = False) -> float:
        """Return how far its first result lies from its input's first cell."""
        same = (self.span - is_even * (self.stride - 1)) // 2
        return self.span / 2 - (same if self.padding is None else self.padding)


class Margin(nn.Module):
    """Adds `cells` to each side of a map. That number may be negative, or end in a half."""

    def __init__(self, cells: float) -> None:
        super().__init__()
        self.cells = cells

    def extra_repr(self) -> str:
        return str(self.cells)

    def forward(self, x: Tensor) -> Tensor:
        if whole := math.ceil(self.cells):
            x = F.pad(x, [whole] * 4, mode="replicate" if whole > 0 else "constant")
        return x if whole == self.cells else F.avg_pool2d(x, 2, stride=1)


def align(stages: Sequence[nn.Module], image: Tensor) -> Grid:
    """Give a `Margin` to each layer that is off the grid of the trunk's last strided step.

    Layers that are on that grid stay as they are, and so do all the state dict's keys.

    Args:
        stages: The trunk's stages, in eval mode.
        image: Any image whose sides are multiples of the trunk's stride.
    """
    windows, width = _windows(stages, image)
    # A step with no strided layer reshapes 2×2 cells into one, as Swin's does.
    last_step = [window for window in windows if window.stride > 1 and window.width == width]
    tiles_image = all(w.offset() % 1 or w.offset() == (w.stride - 1) / 2 for w in last_step)
    stem_shift = 0.0
    for window in windows:
        wanted = (window.stride - 1) / 2 if tiles_image else 0
        cell = image.shape[-1] / (window.width * window.stride)
        # Half a cell's margin blurs. In the stem that costs more than the pixel that it gains.
        if cell <= _STEM_CELL and (tiles_image or window.is_padded_before):
            stem_shift += cell * (window.offset(tiles_image) - wanted)
        elif window.offset() != wanted and not window.is_padded_before:
            window.layer.margin = Margin(window.offset() - wanted)
            window.layer.register_forward_pre_hook(_add_margin)
            if window.padding is None and window.stride == 1:  # it keeps the cell that was added
                window.layer.register_forward_hook(_drop_far_side)
    # No path through a stem is off by over 2 pixels, but the sum counts parallel paths too.
    return Grid(tiles_image, max(-1, min(int(stem_shift), 1)))


def _add_margin(layer: Any, inputs: tuple[Tensor]) -> Tensor:
    return layer.margin(*inputs)


def _drop_far_side(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output[..., :-1, :-1]


@torch.no_grad()
def _windows(stages: Sequence[nn.Module], image: Tensor) -> tuple[list[_Window], int]:
    """Run the stages, and return the windows that the map passes, and the last map's width."""
    from timm.layers import BlurPool2d

    windows: list[_Window] = []
    widths: dict[nn.Module, tuple[int, int]] = {}

    def note(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        widths[layer] = inputs[0].shape[-1], output.shape[-1]

    flow = (image,)
    for stage in stages:
        widths.clear()
        with ExitStack() as hooks:
            for layer in stage.modules():
                if isinstance(layer, nn.Conv2d | nn.AvgPool2d | nn.MaxPool2d | BlurPool2d):
                    hooks.enter_context(layer.register_forward_hook(note))
            flow = outputs if isinstance(outputs := stage(*flow), tuple) else (outputs,)
        for layer, (before, after) in widths.items():
            window = _window(layer, before, after)
            is_on_the_map = after >= flow[0].shape[-1]  # a coarser map holds an attention's keys
            if is_on_the_map and before == window.stride * after + window.is_padded_before:
                windows.append(window)
    return windows, flow[0].shape[-1]


def _window(layer: Any, before: int, after: int) -> _Window:
    """Describe `layer`, which has turned a map that is `before` cells wide into one of `after`."""
    kernel = layer.filt_size if hasattr(layer, "filt_size") else layer.kernel_size
    sizes = kernel, layer.stride, layer.padding, getattr(layer, "dilation", 1)
    across: list[Any] = [size if isinstance(size, int | str) else size[-1] for size in sizes]
    kernel, stride, padding, dilation = across
    if padding == "same" or type(layer).__name__.endswith("Same"):
        padding = None
    is_padded_before = stride == 1 and before == after + 1
    return _Window(layer, stride, dilation * (kernel - 1), padding, after, is_padded_before)
