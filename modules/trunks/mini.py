"""A trunk so small that a whole run takes seconds."""

from torch import nn

from unite.modules.blocks import ConvNormReLU
from unite.modules.trunks.base import TrunkWithEps

_WIDTHS = (8, 16, 24, 32, 48)


class Mini(TrunkWithEps):
    def __init__(self, output_stride: int) -> None:
        stages = []
        for index, (inputs, width) in enumerate(zip((3, *_WIDTHS), _WIDTHS, strict=False)):
            stage = nn.Sequential(ConvNormReLU(inputs, width, 3))
            if 2**index < output_stride:
                stage.append(nn.MaxPool2d(3, stride=2, padding=1))
            stages.append(stage)
        super().__init__(stages, _WIDTHS, output_stride)
