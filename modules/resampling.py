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
_MOST_BLOCK = 48  # rows
_MOST_REREAD = 3  # times that the blocks together may read the old rows


def resampled(x: Tensor, size: Sequence[int], mode: str, antialias: bool) -> Tensor:
    """Return what `F.interpolate` does, for a `mode` of "bilinear" or "bicubic"."""
    if not is_compiling():
        return F.interpolate(x, size, mode=mode, antialias=antialias)
    rows, columns = (
        filter_matrix(old, new, mode, antialias, x.device).to(x.dtype)
        for old, new in zip(x.shape[2:], size, strict=True)
    )
    return (mixed_rows(rows, x) if mode == "bilinear" else rows @ x) @ columns.T


def mixed_rows(matrix: Tensor, x: Tensor) -> Tensor:
    """Return `matrix @ x`, for the matrix of a bilinear resize, which is zero off a narrow band.

    At a fixed size, each block of new rows reads only the old rows near it.
    """
    new, old = matrix.shape
    if not (isinstance(new, int) and isinstance(old, int)):
        return matrix @ x
    block, reach = max(n for n in range(1, _MOST_BLOCK + 1) if new % n == 0), old // new + 2
    width = block * old // new + 2 * reach
    if width * new > _MOST_REREAD * block * old or 2 * width > old:
        return matrix @ x
    starts = (min(max(row * old // new - reach, 0), old - width) for row in range(0, new, block))
    near = torch.tensor([list(range(start, start + width)) for start in starts], device=x.device)
    blocks = matrix.unflatten(0, (-1, block)).gather(2, near[:, None].expand(-1, block, -1))
    return (blocks @ x.index_select(2, near.flatten()).unflatten(2, near.shape)).flatten(2, 3)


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
