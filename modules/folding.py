"""Folding batch norms into the convs before them, for inference."""

from itertools import pairwise

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torchvision.models.resnet import BasicBlock, Bottleneck

# These run a conv and the norm that is declared after it back to back.
_IN_ORDER = (nn.Sequential, BasicBlock, Bottleneck)


def fold_batch_norms(net: nn.Module) -> None:
    """In place. The network can then no longer train. A norm after a ReLU stays."""
    for parent in [module for module in net.modules() if isinstance(module, _IN_ORDER)]:
        for (_, conv), (name, norm) in pairwise(list(parent.named_children())):
            if not (isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)):
                continue
            if norm.running_mean is not None and norm.running_var is not None:
                statistics = (norm.running_mean, norm.running_var, norm.eps)
                conv.weight, conv.bias = fuse_conv_bn_weights(
                    conv.weight, conv.bias, *statistics, norm.weight, norm.bias
                )
                setattr(parent, name, nn.Identity())
