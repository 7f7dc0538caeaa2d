"""A light multi-scale head, for a trunk whose last map is enough."""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor, nn

from unite.modules.blocks import ConvNormReLU
from unite.modules.heads.base import Head, without_autocast
from unite.modules.heads.guided import GuidedUpsampling
from unite.modules.pooling import AveragePool
from unite.modules.trunks.base import Stages
from unite.utils.parts import register

_MAX_WIDTH = 256


@register("pyramid")
class PyramidHead(Head):
    """Adds context at 1/2 and 1/4 resolution and from the mean, then upsamples along edges."""

    upsamples_tiles = True

    def __init__(self, trunk: Stages, n_outputs: int) -> None:
        super().__init__()
        channels, width = trunk.channels[-1], min(trunk.channels[-1], _MAX_WIDTH)
        self.reduce = ConvNormReLU(channels, width) if channels > width else nn.Identity()
        self.levels = nn.ModuleList(  # with no batch norm, which cannot train on one 1×1 map
            nn.Sequential(
                AveragePool(stride=2),
                nn.Conv2d(width, width, 3, padding=1, groups=width),
                nn.ReLU(),
                _starting_at_zero(width),
            )
            for _ in range(2)
        )
        self.whole = _starting_at_zero(width)
        self.refine = ConvNormReLU(width, width, 3)
        self.output = nn.Conv2d(width, n_outputs, 1)
        self.upsample = GuidedUpsampling(width)

    def forward(self, x: Tensor, stages: Mapping[int, Tensor], image: Tensor) -> Tensor:
        x = level = self.reduce(x)
        x = x + self.whole(x.mean((2, 3), keepdim=True))
        for shrink in self.levels:
            level = shrink(level)
            x = x + F.interpolate(level, x.shape[2:], mode="bilinear")
        x = self.refine(x)
        return without_autocast(self.output, lambda x: self.upsample(self.output(x), x, image), x)


def _starting_at_zero(width: int) -> nn.Conv2d:
    conv = nn.Conv2d(width, width, 1)
    for parameter in conv.parameters():
        nn.init.zeros_(parameter)
    return conv
