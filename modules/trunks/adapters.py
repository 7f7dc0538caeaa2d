"""A task's own small stages, beside a trunk that all tasks share."""

import torch.nn.functional as F
from torch import Tensor, nn

from unite.modules.blocks import ConvNormReLU, batch_norm, kaiming_conv
from unite.modules.trunks.base import Stages, Trunk


class Adapters(Stages):
    """Holds one adapter for each of the trunk's last `count` stages, at that stage's resolution.

    `stages` runs from the last one back, so that a key means one stage whatever the count.
    """

    def __init__(self, trunk: Trunk, count: int, width: int) -> None:
        if not 2 <= count <= len(trunk.stages):
            raise ValueError(f"expected 2 to {len(trunk.stages)} adapters, got {count}")
        stages = [_Adapter(channels, width) for channels in trunk.channels[::-1][:count]]
        super().__init__(stages, [width] * count, trunk.stride)


def standardised(x: Tensor) -> Tensor:
    """Normalise each pixel over its channels, since a transformer has a few very large tokens."""
    return F.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2], eps=1e-6).permute(0, 3, 1, 2)


class _Adapter(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.reduce = ConvNormReLU(channels, width)
        self.spread = ConvNormReLU(width, width, 3, groups=width)
        norm = batch_norm(width)
        nn.init.zeros_(norm.weight)  # with a deep random start, rare classes take long to learn
        self.mix = nn.Sequential(kaiming_conv(width, width), norm)

    def forward(self, features: Tensor, previous: Tensor | None) -> Tensor:
        """Combine the trunk's standardised map with the task's map from the previous adapter."""
        x = self.reduce(features)
        if previous is not None:
            x = x + F.interpolate(previous, x.shape[2:], mode="bilinear").to(x.dtype)
        return x + self.mix(self.spread(x))
