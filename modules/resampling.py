"""Antialiased and bicubic resizing, in a form that every ONNX runtime computes alike.

TensorRT refuses a Resize operator with either, and OpenVINO ignores its antialiasing. So an export
gets the same filter as two matrix products.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from unite.modules.tracing import is_compiling

_REACH = 2  # of a cubic filter, to each side


def resampled(x: Tensor, size: Sequence[int], mode: str, antialias: bool) -> Tensor:
    """Return what `F.interpolate` does, for a `mode` of "bilinear" or "bicubic"."""
    if not is_compiling():
        return F.interpolate(x, size, mode=mode, antialias=antialias)
    rows, columns = (
        filter_matrix(old, new, mode, antialias, x.device).to(x.dtype)
        for old, new in zip(x.shape[2:], size, strict=True)
    )
    return rows @ x @ columns.T


def filter_matrix(old: int, new: int, mode: str, antialias: bool, device: torch.device) -> Tensor:
    """Return the new×old weights with which each new pixel along one axis mixes the old ones."""
    source, target = (torch.arange(count, device=device).float() for count in (old, new))
    scale = (source[-1:] + 1) / (target[-1:] + 1)
    middles = (target[:, None] + 0.5) * scale - 0.5
    if antialias:  # the filter widens with the scale, and ends at the border
        weights = _filter((middles - source).abs() / scale.clamp(min=1), mode, -0.5)
        return weights / weights.sum(1, keepdim=True)
    padded = torch.arange(-_REACH, old + _REACH, device=device).float()  # the border repeats
    repeats = torch.minimum(padded.clamp(min=0), source[-1:])[:, None] == source
    return _filter((middles - padded).abs(), mode, -0.75) @ repeats.float()


def _filter(distances: Tensor, mode: str, slope: float) -> Tensor:
    """Return a triangle, or Keys' cubic with this `slope` at a distance of 1."""
    if mode == "bilinear":
        return (1 - distances).clamp(min=0)
    near, far = distances.clamp(max=1), distances.clamp(1, _REACH)
    inner = ((slope + 2) * near - (slope + 3)) * near * near + 1
    return inner + slope * (((far - 5) * far + 8) * far - 4)
