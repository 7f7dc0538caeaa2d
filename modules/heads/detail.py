"""A head that sees the image's own pixels, for structures finer than the trunk's cells."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unite.modules.blocks import ConvNormReLU, batch_norm
from unite.modules.heads.base import Head, without_autocast
from unite.modules.trunks.base import Stages
from unite.utils.parts import register

_WIDTHS = (16, 32, 64)  # of the U-Net's levels, at 1/2, 1/4 and 1/8 of the image's resolution
_STRIDE = 8
_CONTEXT_WIDTH = 128
_REACH = 3  # pixels to each side, over which the slope of depth is taken
_SLOPE_GAIN = 25  # which keeps a slanted floor within the range of tanh, and an edge beyond it


@register("detail")
class DetailHead(Head):
    """A small U-Net on the image, whose deepest level also reads the trunk's features.

    The output is at the image's resolution. It is the sum of one from the trunk's cells, and one
    from the U-Net. Every layer is local, so the head can train on crops and predict whole images.

    Args:
        trunk: The stages whose last map it reads.
        n_outputs: The number of output channels.
        bands: For each channel that the image has after its RGB, whether that is depth in metres.
    """

    upsamples_tiles = True

    def __init__(self, trunk: Stages, n_outputs: int, bands: Sequence[bool] = ()) -> None:
        super().__init__()
        self.bands = _Bands(bands) if bands else None
        n_inputs = 3 + (self.bands.n_outputs if self.bands else 0)
        half, quarter, eighth = _WIDTHS
        self.context = nn.Sequential(
            nn.Dropout2d(0.1), ConvNormReLU(trunk.channels[-1], _CONTEXT_WIDTH, 3)
        )
        self.down = nn.ModuleList(  # the first level takes each 2×2 pixels as its channels
            ConvNormReLU(inputs, outputs, 3)
            for inputs, outputs in ((4 * n_inputs, half), (half, quarter), (quarter, eighth))
        )
        self.narrow = nn.ModuleList(
            nn.Conv2d(inputs, outputs, 1, bias=False)
            for inputs, outputs in ((quarter, half), (eighth, quarter), (_CONTEXT_WIDTH, eighth))
        )
        self.up = nn.ModuleList(ConvNormReLU(width, width, 3) for width in _WIDTHS)
        # One row for each output, so that `--from` can keep a class. A row holds the weights of the
        # context, and then those of the first level for each of its 2×2 pixels.
        self.output = nn.Conv2d(_CONTEXT_WIDTH + 4 * half, n_outputs, 1)

    def forward(self, x: Tensor, stages: Mapping[int, Tensor], image: Tensor) -> Tensor:
        height, width = image.shape[2:]
        rows, columns = ((side + _STRIDE - 1) // _STRIDE for side in (height, width))
        padding = (0, _STRIDE * columns - width, 0, _STRIDE * rows - height)
        image = image.to(self.output.weight)
        pixels = image / 64 - 2
        if self.bands:
            pixels = torch.cat([pixels[:, :3], self.bands(image[:, 3:])], 1)
        pixels = F.pad(pixels, padding, mode="replicate")
        pixels = F.pixel_unshuffle(pixels, 2).contiguous(memory_format=torch.channels_last)
        levels = [self.down[0](pixels)]
        for down in self.down[1:]:
            levels.append(down(F.max_pool2d(levels[-1], 2)))

        context = self.context(x)
        y = self.narrow[2](context)
        y = _sampling(y, 2, height, rows) @ y @ _sampling(y, 3, width, columns).T
        y = self.up[2](levels[2] + y)
        for level in (1, 0):
            y = F.interpolate(self.narrow[level](y), scale_factor=2.0, mode="bilinear")
            y = self.up[level](levels[level] + y)
        last_layer = partial(self._sum, height=height, width=width)
        return without_autocast(self.output, last_layer, context, y)

    def _sum(self, context: Tensor, first_level: Tensor, height: int, width: int) -> Tensor:
        of_context, of_level = self.output.weight.split([_CONTEXT_WIDTH, 4 * _WIDTHS[0]], 1)
        coarse = F.conv2d(context, of_context, self.output.bias).contiguous()
        fine = F.conv2d(first_level, of_level.reshape(-1, _WIDTHS[0], 1, 1)).contiguous()
        fine = F.pixel_shuffle(fine, 2).narrow(2, 0, height).narrow(3, 0, width)
        return fine + F.interpolate(coarse, (height, width), mode="bilinear")


class _Bands(nn.Module):
    """Standardises the bands beyond RGB, whose ranges differ from sensor to sensor.

    Depth becomes four planes: where it is known, its logarithm, and that logarithm's slopes across
    and down. The slopes say how a surface is tilted, and are far too small for a conv to find.
    """

    def __init__(self, is_depth: Sequence[bool]) -> None:
        super().__init__()
        self._is_depth = tuple(is_depth)
        self.n_outputs = len(is_depth) + 3 * sum(is_depth)
        self.norm = batch_norm(self.n_outputs)

    def forward(self, bands: Tensor) -> Tensor:
        planes = []
        for index, is_depth in enumerate(self._is_depth):
            band = bands[:, index : index + 1]
            planes += _depth_planes(band) if is_depth else [band / 8]
        return self.norm(torch.cat(planes, 1))


def _depth_planes(metres: Tensor) -> list[Tensor]:
    known = (metres > 0).to(metres.dtype)
    logarithm = metres.clamp(min=1e-3).log() * known
    both = F.pad(torch.cat([logarithm, known], 1), (_REACH,) * 4, mode="replicate")
    span, inner = 2 * _REACH, slice(_REACH, -_REACH)
    pairs = (
        (both[..., inner, span:], both[..., inner, :-span]),
        (both[..., span:, inner], both[..., :-span, inner]),
    )
    slopes = [(_SLOPE_GAIN * (a[:, :1] - b[:, :1])).tanh() * a[:, 1:] * b[:, 1:] for a, b in pairs]
    return [known, logarithm, *slopes]


def _sampling(cells: Tensor, axis: int, length: int, count: int) -> Tensor:
    """Return the matrix that samples `cells` linearly at the middles of the deepest level's cells.

    Along `axis`, `cells` tile the image's `length` pixels, while the level's `count` cells reach
    into the padding. A plain resize would stretch the one over the other, by up to 7 pixels.
    """
    source, target = (
        torch.arange(size, device=cells.device).float() for size in (cells.shape[axis], count)
    )
    places = (target + 0.5) * (_STRIDE * cells.shape[axis]) / length - 0.5
    places = torch.minimum(places.clamp(min=0), source[-1:])
    return (1 - (places[:, None] - source).abs()).clamp(min=0).to(cells.dtype)
