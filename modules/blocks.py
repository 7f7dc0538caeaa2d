"""The conv, norm and ReLU arrangements that trunks, heads and fusion layers share."""

import torch.nn.functional as F
from torch import Tensor, nn

NORM_EPS = 1e-3
NORM_MOMENTUM = 0.05


def batch_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=NORM_EPS, momentum=NORM_MOMENTUM)


class _AtrousConv(nn.Conv2d):
    """A 3×3 conv that, in training, skips the rows and columns of taps that only see padding.

    On the small crops that a CPU can afford, that is most of a head's widest convs.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        weight, padding = self.weight, list(self.dilation)
        for axis in (0, 1):
            if self.dilation[axis] >= x.shape[2 + axis]:
                weight, padding[axis] = weight.narrow(2 + axis, 1, 1), 0
        return F.conv2d(x, weight, self.bias, 1, padding, [max(p, 1) for p in padding])


def kaiming_conv(
    inputs: int, outputs: int, kernel: int = 1, *, dilation: int = 1, bias: bool = False
) -> nn.Conv2d:
    """A conv that keeps the map's size, with Kaiming-normal weights and a zero bias."""
    padding = dilation * (kernel // 2)
    kind = _AtrousConv if kernel == 3 and dilation > 1 else nn.Conv2d
    conv = kind(inputs, outputs, kernel, padding=padding, dilation=dilation, bias=bias)
    nn.init.kaiming_normal_(conv.weight)
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return conv


class ConvNormReLU(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, kernel: int = 1, dilation: int = 1) -> None:
        super().__init__()
        self.conv = kaiming_conv(inputs, outputs, kernel, dilation=dilation)
        self.norm = batch_norm(outputs)
        self.relu = nn.ReLU(inplace=True)


class Mix(nn.Sequential):
    """A 1×1 conv without bias, then ReLU and norm in either order."""

    def __init__(self, inputs: int, outputs: int, norm_first: bool) -> None:
        super().__init__()
        self.conv = kaiming_conv(inputs, outputs)
        if norm_first:
            self.norm = batch_norm(outputs)
            self.relu = nn.ReLU(inplace=True)
        else:
            self.relu = nn.ReLU(inplace=True)
            self.norm = batch_norm(outputs)

    def after_conv(self, z: Tensor) -> Tensor:
        for layer in list(self)[1:]:
            z = layer(z)
        return z
