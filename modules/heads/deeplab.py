"""The DeepLab heads: LargeFOV, V3 and V3+."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unite.modules.blocks import NORM_EPS, ConvNormReLU, kaiming_conv
from unite.modules.heads.base import Head
from unite.modules.trunks.base import Stages
from unite.utils.parts import register


@register("large-fov")
class LargeFOV(Head):
    """The head of DeepLab V1: a dilated 3×3 conv with a large field of view, and two 1×1 convs."""

    output_layer = "fc8"

    def __init__(self, trunk: Stages, n_outputs: int) -> None:
        super().__init__()
        self.fc6 = ConvNormReLU(trunk.channels[-1], 1024, 3, dilation=12)
        self.fc7 = ConvNormReLU(1024, 1024)
        self.dropout = nn.Dropout(0.5)
        self.fc8 = kaiming_conv(1024, n_outputs, bias=True)

    def forward(self, x: Tensor, stages: Mapping[int, Tensor], image: Tensor) -> Tensor:
        return self.fc8(self.dropout(self.fc7(self.dropout(self.fc6(x)))))

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        weight, bias = self.fc8.parameters()
        hidden = [*self.fc6.parameters(), *self.fc7.parameters()]
        return {"head": hidden, "fc8_weight": [weight], "fc8_bias": [bias]}


class ASPP(nn.Module):
    """Atrous spatial pyramid pooling maps B×C×H×W to B×width×H×W.

    DeepLab's image-pooling branch has a batch norm, which cannot train on one 1×1 map. This one
    normalises over the channels instead, with as many parameters.
    """

    def __init__(self, channels: int, stride: int, width: int) -> None:
        super().__init__()
        rates = [rate * 8 // stride for rate in (12, 24, 36)]
        self.branches = nn.ModuleList(
            [ConvNormReLU(channels, width), *(ConvNormReLU(channels, width, 3, r) for r in rates)]
        )
        self.pooling = nn.Sequential(
            kaiming_conv(channels, width), nn.GroupNorm(1, width, eps=NORM_EPS), nn.ReLU()
        )
        self.projection = ConvNormReLU(5 * width, width)
        self.dropout = nn.Dropout(0.5)

    def forward(self, x: Tensor) -> Tensor:
        conv, norm, relu = self.pooling
        # As a 1×1 map in channels-last, the norm's backward pass fails on a CPU in torch 2.2.
        pooled = relu(norm(conv(x.mean((2, 3), keepdim=True)).flatten(2)))
        # These run after the mean, so that its channels-first gradient does not set the memory
        # format of the summed gradients.
        maps = [branch(x) for branch in self.branches]
        maps.append(pooled[..., None].expand_as(maps[0]))
        return self.dropout(self.projection(torch.cat(maps, dim=1)))


@register("deeplab-v3")
class DeepLabV3(Head):
    def __init__(self, trunk: Stages, n_outputs: int, width: int = 256) -> None:
        super().__init__()
        self.aspp = ASPP(trunk.channels[-1], trunk.stride, width)
        self.refine = ConvNormReLU(width, width, 3)
        self.output = kaiming_conv(width, n_outputs, bias=True)

    def forward(self, x: Tensor, stages: Mapping[int, Tensor], image: Tensor) -> Tensor:
        return self.output(self.refine(self.aspp(x)))


@register("deeplab-v3-plus")
class DeepLabV3Plus(Head):
    reads = (1,)

    def __init__(self, trunk: Stages, n_outputs: int, width: int = 256) -> None:
        super().__init__()
        self.aspp = ASPP(trunk.channels[-1], trunk.stride, width)
        self.detail = ConvNormReLU(trunk.channels[1], 48)
        self.refine = ConvNormReLU(width + 48, width, 3)
        self.output = kaiming_conv(width, n_outputs, bias=True)

    def forward(self, x: Tensor, stages: Mapping[int, Tensor], image: Tensor) -> Tensor:
        detail = self.detail(stages[1])
        coarse = F.interpolate(self.aspp(x), detail.shape[-2:], mode="bilinear")
        return self.output(self.refine(torch.cat([coarse, detail], dim=1)))
