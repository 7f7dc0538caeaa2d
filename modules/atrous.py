"""A dilated 3×3 conv that does no work on padding."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from unite.modules.tracing import is_compiling

_MOST_REAL_TAPS = 0.8  # if a larger share of the taps is not padding, PyTorch's conv is faster


class AtrousConv(nn.Conv2d):
    """A dilated 3×3 conv that skips the zero padding on a CPU.

    Each tap (kernel position) is a matrix product over the window where it meets real pixels.
    On a 41×41 map that saves 35%, 63% and 83% of the work at the dilations 12, 24 and 36.
    """

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda or is_compiling() or x.dtype == torch.float16:
            return super().forward(x)
        rate = self.dilation[0]
        real = [(side + 2 * max(side - rate, 0)) / (3 * side) for side in x.shape[2:]]
        if real[0] * real[1] > _MOST_REAL_TAPS:
            return super().forward(x)
        y = _Taps.apply(x, self.weight.to(x.dtype), rate)
        return y if self.bias is None else y + self.bias.to(y.dtype)[:, None, None]


def _windows(length: int, rate: int) -> Iterator[tuple[int, slice, slice]]:
    """Yield each tap that meets real pixels on one axis, with its input and output slices."""
    yield 1, slice(None), slice(None)
    if rate < length:
        yield 0, slice(length - rate), slice(rate, None)
        yield 2, slice(rate, None), slice(length - rate)


def _strip(x: Tensor, columns: slice) -> Tensor:
    """Copy `columns` of B×C×H×W into H×w×B×C, in which any run of rows is one matrix."""
    return x[..., columns].permute(2, 3, 0, 1).contiguous()


def _matrix(strip: Tensor, rows: slice) -> Tensor:
    return strip[rows].flatten(0, 2)


def _new_map(like: Tensor, channels: int) -> Tensor:
    """Return zeros with the size and memory format of `like`."""
    layout = torch.contiguous_format if like.is_contiguous() else torch.channels_last
    shape = (len(like), channels, *like.shape[2:])
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout).zero_()


def _apply_taps(x: Tensor, taps: Tensor, rate: int) -> Tensor:
    """Convolve `x` with `taps`, which is 3×3×inputs×outputs, at the dilation `rate`."""
    y = _new_map(x, taps.shape[3])
    for column, read, written in _windows(x.shape[3], rate):
        source = _strip(x, read)
        target = source.new_zeros(*source.shape[:3], taps.shape[3])
        for row, above, below in _windows(x.shape[2], rate):
            part = _matrix(target, below)
            torch.addmm(part, _matrix(source, above), taps[row, column], out=part)
        y[..., written] += target.permute(2, 3, 0, 1)
    return y


class _Taps(torch.autograd.Function):
    """The conv with a custom backward pass, as autograd makes a full-size gradient per window."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, rate: int) -> Tensor:
        taps = weight.permute(2, 3, 0, 1).contiguous()
        ctx.save_for_backward(x, weight)
        ctx.rate = rate
        return _apply_taps(x, taps.mT, rate)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        dx = dweight = None
        if ctx.needs_input_grad[0]:
            dx = _apply_taps(dy, weight.permute(2, 3, 0, 1).contiguous().flip(0, 1), ctx.rate)
        if ctx.needs_input_grad[1]:
            dtaps = weight.new_zeros(3, 3, *weight.shape[:2])
            for column, read, written in _windows(x.shape[3], ctx.rate):
                source, target = _strip(x, read), _strip(dy, written)
                for row, above, below in _windows(x.shape[2], ctx.rate):
                    dtaps[row, column] = _matrix(target, below).T @ _matrix(source, above)
            dweight = dtaps.permute(2, 3, 0, 1)
        return dx, dweight, None
