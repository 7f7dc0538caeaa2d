"""Blending the outputs of overlapping windows over any rectangle of an image."""

from collections.abc import Iterable
from functools import lru_cache

import torch
from torch import Tensor

from unite.modules.windows import Window


def blend(
    windows: Iterable[tuple[Window, Window, Tensor]], rows: range, columns: range, like: Tensor
) -> Tensor:
    """Resize each window's output to its target, and return their weighted sum over a rectangle.

    Args:
        windows: Each window's rows, its columns and its C×h×w output. Those outside are left out.
        rows: The rectangle's rows in the image.
        columns: Its columns.
        like: An output with the channels and the device of the result.

    Returns:
        C×len(rows)×len(columns) floats, which are zero where there is no window.
    """
    total = torch.zeros(len(like), len(rows), len(columns), device=like.device)
    for row, column, output in windows:
        down, across = shared(rows, row.target), shared(columns, column.target)
        if not (down and across):
            continue
        used, row_taps = _taps(row, down, output.shape[1], output.device)
        output = output[:, used]
        used, column_taps = _taps(column, across, output.shape[2], output.device)
        output = output[:, :, used].float()
        # Widening the few old rows first is quicker than widening the many new ones.
        wide = output.new_zeros(*output.shape[:2], len(across))
        for places, weights in column_taps:
            wide.addcmul_(output.gather(2, places.expand_as(wide)), weights)
        place = total.narrow(1, down.start - rows.start, len(down))
        place = place.narrow(2, across.start - columns.start, len(across))
        for places, weights in row_taps:
            place.addcmul_(wide.index_select(1, places), weights[:, None])
    return total


def shared(first: range, second: range) -> range:
    """Return the pixels that two ranges have in common."""
    return range(max(first.start, second.start), min(first.stop, second.stop))


@lru_cache(maxsize=512)
def _taps(
    window: Window, pixels: range, length: int, device: torch.device
) -> tuple[slice, list[tuple[Tensor, Tensor]]]:
    """Describe the linear interpolation of an output of `length` at some of a window's `pixels`.

    Return the part of the output that is used, and for each neighbour its places in that part and
    its weights. Those include the window's blending weights. Corners are aligned, as in `resize`.
    """
    offsets = torch.arange(pixels.start, pixels.stop) - window.target.start
    weights = window.weights[offsets]
    places = offsets.double() * (length - 1) / max(len(window.target) - 1, 1)
    before, shares = places.long(), places.frac().float()
    taps = [(before, weights * (1 - shares))]
    if shares.any():
        taps.append(((before + 1).clamp(max=length - 1), weights * shares))
    used = slice(int(before[0]), int(taps[-1][0][-1]) + 1)
    return used, [((at - used.start).to(device), share.to(device)) for at, share in taps]
