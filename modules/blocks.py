"""The conv, norm and ReLU arrangements that trunks, heads and fusion layers share."""

from typing import Any

from torch import Tensor, nn

from unite.modules.atrous import AtrousConv
from unite.utils.errors import UserError

NORM_EPS = 1e-3
NORM_MOMENTUM = 0.05


def batch_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=NORM_EPS, momentum=NORM_MOMENTUM)


def kaiming_conv(
    inputs: int,
    outputs: int,
    kernel: int = 1,
    *,
    dilation: int = 1,
    groups: int = 1,
    bias: bool = False,
) -> nn.Conv2d:
    """Return a conv that keeps the map's size, with Kaiming-normal weights and a zero bias."""
    padding = dilation * (kernel // 2)
    kind = AtrousConv if kernel == 3 and dilation > 1 and groups == 1 else nn.Conv2d
    conv = kind(
        inputs, outputs, kernel, padding=padding, dilation=dilation, groups=groups, bias=bias
    )
    nn.init.kaiming_normal_(conv.weight)
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return conv


def sync_batch_norms(net: nn.Module) -> None:
    """Make every batch norm take its statistics over all slots, in place."""
    norms = {type(module) for module in net.modules() if isinstance(module, nn.BatchNorm2d)}
    subclasses = norms - {nn.BatchNorm2d}
    if not subclasses:
        nn.SyncBatchNorm.convert_sync_batchnorm(net)
    elif all(subclass.__module__.startswith("timm.") for subclass in subclasses):
        from timm.layers import convert_sync_batchnorm  # torch's would drop their activations

        convert_sync_batchnorm(net)
    else:
        names = ", ".join(subclass.__name__ for subclass in subclasses)
        raise UserError(f"TRAIN.SYNC_BN would replace {names} by a plain norm. Set it to false.")


def pad_with(module: nn.Module, mode: Any) -> None:
    """Set the padding mode of every conv in `module` that is larger than 1×1.

    Zero padding marks the image's edge, where a network then learns only from labels that reach it.
    """
    for conv in module.modules():
        if isinstance(conv, nn.Conv2d) and conv.kernel_size != (1, 1):
            conv.padding_mode = mode


class ConvNormReLU(nn.Sequential):
    def __init__(
        self, inputs: int, outputs: int, kernel: int = 1, dilation: int = 1, groups: int = 1
    ) -> None:
        super().__init__()
        self.conv = kaiming_conv(inputs, outputs, kernel, dilation=dilation, groups=groups)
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
        """Apply the ReLU and the norm to `z`, which is the conv's output."""
        for layer in list(self)[1:]:
            z = layer(z)
        return z
