"""torchvision's ResNets as five-stage, dilated trunks."""

from collections.abc import Mapping

from torch import Tensor, nn
from torchvision import models

from unite.modules.blocks import batch_norm
from unite.modules.trunks.base import TrunkWithEps

_STAGE_OF = {
    "conv1": "stages.0.0",
    "bn1": "stages.0.1",
    **{f"layer{n}": f"stages.{n}" for n in (1, 2, 3, 4)},
}


class ResNet(TrunkWithEps):
    def __init__(self, depth: int, output_stride: int) -> None:
        net = models.get_model(f"resnet{depth}", norm_layer=batch_norm)
        if output_stride == 8:
            _trade_stride_for_dilation(net.layer3, 1)
        _trade_stride_for_dilation(net.layer4, 16 // output_stride)
        stem = nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool)
        widths = [width * net.layer1[0].expansion for width in (64, 128, 256, 512)]
        stages = [stem, net.layer1, net.layer2, net.layer3, net.layer4]
        super().__init__(stages, [64, *widths], output_stride)

    def rename_pretrained(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        renamed = {}
        for key, tensor in state.items():
            first, _, rest = key.partition(".")
            if first in _STAGE_OF:
                renamed[f"{_STAGE_OF[first]}.{rest}"] = tensor
        return renamed


def _trade_stride_for_dilation(layer: nn.Module, dilation: int) -> None:
    """Make `layer` compute the same features on a grid twice as dense.

    `dilation` is that of the layer's input. torchvision does this only for bottleneck blocks.
    """
    for conv in layer.modules():
        if not isinstance(conv, nn.Conv2d):
            continue
        if conv.kernel_size == (3, 3):
            conv.dilation = conv.padding = (dilation, dilation)
            if conv.stride == (2, 2):
                dilation *= 2
        conv.stride = (1, 1)
