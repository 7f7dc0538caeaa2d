"""Covering one axis of an image with overlapping windows."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Window:
    """One window's extent along one axis, and its blending weights."""

    source: slice  # its pixels in the image as the network sees it
    target: range  # its pixels in the result
    weights: Tensor  # along `target`. At each pixel, all windows' weights add up to one


def cover(source: int, target: int, length: int, overlap: float) -> list[Window]:
    """Return evenly spaced windows of `length` source pixels that share at least `overlap`."""
    length = min(length, source) if length > 0 else source
    gaps = math.ceil((source - length) / max(length * (1 - overlap), 1))
    spans, total = [], torch.zeros(target)
    for index in range(gaps + 1):
        start = index * (source - length) // max(gaps, 1)
        pixels = range(start * target // source, math.ceil((start + length) * target / source))
        rising = torch.arange(len(pixels)) + 0.5
        tent = rising.minimum(rising.flip(0))  # a window knows least at its edges
        total[pixels.start : pixels.stop] += tent
        spans.append((slice(start, start + length), pixels, tent))
    return [
        Window(s, pixels, tent / total[pixels.start : pixels.stop]) for s, pixels, tent in spans
    ]
