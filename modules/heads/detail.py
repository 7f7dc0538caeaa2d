"""A head that sees the image's own pixels, for structures finer than the trunk's cells."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unite.modules.blocks import ConvNormReLU
from unite.modules.heads.base import Head
from unite.modules.trunks.base import Stages

_WIDTHS = (16, 32, 64)  # of the U-Net's levels, at 1/2, 1/4 and 1/8 of the image's resolution
_STRIDE = 8
_CONTEXT_WIDTH = 128


class DetailHead(Head):
    """A small U-Net on the image, whose deepest level also reads the trunk's features.

    The output is at the image's resolution. It is the sum of one from the trunk's cells, and one
    from the U-Net. Every layer is local, so the head can train on crops and predict whole images.
    """

    upsamples_tiles = True

    def __init__(self, trunk: Stages, n_outputs: int) -> None:
        super().__init__()
        half, quarter, eighth = _WIDTHS
        self.context = nn.Sequential(
            nn.Dropout2d(0.1), ConvNormReLU(trunk.channels[-1], _CONTEXT_WIDTH, 3)
        )
        self.down = nn.ModuleList(  # the first level takes each 2×2 pixels as 12 channels
            ConvNormReLU(inputs, outputs, 3)
            for inputs, outputs in ((12, half), (half, quarter), (quarter, eighth))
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
        pixels = F.pad(image.to(self.output.weight) / 64 - 2, padding, mode="replicate")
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

        if y.is_cpu and y.dtype == torch.bfloat16:  # bfloat16 would round depth to steps of 0.4%
            with torch.autocast("cpu", enabled=False):
                return self._sum(context.float(), y.float(), height, width)
        return self._sum(context, y, height, width)

    def _sum(self, context: Tensor, first_level: Tensor, height: int, width: int) -> Tensor:
        of_context, of_level = self.output.weight.split([_CONTEXT_WIDTH, 4 * _WIDTHS[0]], 1)
        coarse = F.conv2d(context, of_context, self.output.bias).contiguous()
        fine = F.conv2d(first_level, of_level.reshape(-1, _WIDTHS[0], 1, 1)).contiguous()
        fine = F.pixel_shuffle(fine, 2).narrow(2, 0, height).narrow(3, 0, width)
        return fine + F.interpolate(coarse, (height, width), mode="bilinear")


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
