"""DeepLab's VGG-16, with batch norm."""

from collections.abc import Mapping, Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from unite.modules.blocks import ConvNormReLU
from unite.modules.pooling import AveragePool
from unite.modules.trunks.base import TrunkWithEps

_DEPTHS = (2, 2, 3, 3, 3)
_WIDTHS = (64, 128, 256, 512, 512)
_TORCHVISION_CONVS = (0, 3, 7, 10, 14, 17, 20, 24, 27, 30, 34, 37, 40)


class VGG16(TrunkWithEps):
    def __init__(self, output_stride: int) -> None:
        n_halving = 3 if output_stride == 8 else 4
        stages, inputs = [], 3
        for index, (depth, width) in enumerate(zip(_DEPTHS, _WIDTHS, strict=True)):
            last = index == len(_DEPTHS) - 1
            stage = nn.Sequential()
            for _ in range(depth):
                stage.append(ConvNormReLU(inputs, width, 3, 16 // output_stride if last else 1))
                inputs = width
            if index < n_halving:
                stage.extend([nn.ZeroPad2d((0, 1, 0, 1)), nn.MaxPool2d(3, stride=2)])
            else:
                stage.append(nn.MaxPool2d(3, stride=1, padding=1))
            if last:
                stage.append(AveragePool(stride=1, count_padding=False))
            stages.append(stage)
        super().__init__(stages, _WIDTHS, output_stride)

    def fit(self, x: Tensor) -> Tensor:
        """Resize the image, and pad its top and left by `stride - 1` pixels.

        The pools pad only the bottom and right, so the first cell lies that far inside the input.
        """
        return F.pad(super().fit(x), (self.stride - 1, 0) * 2, mode="replicate")

    def rename_pretrained(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self.rename_flat(state, _TORCHVISION_CONVS)

    def rename_flat(self, state: Mapping[str, Tensor], convs: Sequence[int]) -> dict[str, Tensor]:
        """Rename `features.N.*`, where N is one of `convs` or, for its norm, the next index."""
        blocks = [name for name, block in self.named_modules() if isinstance(block, ConvNormReLU)]
        renamed: dict[str, Tensor] = {}
        for block, index in zip(blocks, convs, strict=True):
            renamed |= rename_block(state, "features", index, block)
        return renamed


def rename_block(
    state: Mapping[str, Tensor], sequence: str, index: int, block: str
) -> dict[str, Tensor]:
    """Rename a conv and the norm after it to a ConvNormReLU's keys.

    Our convs have no bias, so one is folded into the norm's running mean.
    """
    renamed = {}
    for prefix, layer in ((f"{sequence}.{index}.", "conv"), (f"{sequence}.{index + 1}.", "norm")):
        for key, tensor in state.items():
            if key.startswith(prefix):
                renamed[f"{block}.{layer}.{key.removeprefix(prefix)}"] = tensor
    bias, mean = f"{block}.conv.bias", f"{block}.norm.running_mean"
    if bias in renamed and mean in renamed:
        renamed[mean] = renamed[mean] - renamed.pop(bias)
    return renamed
