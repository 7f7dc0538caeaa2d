"""Folding batch norms into the convs before them, for inference."""

from collections import Counter
from itertools import pairwise

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torchvision.models.resnet import BasicBlock, Bottleneck

from unite.modules.atrous import AtrousConv

# The forward passes that run a conv and the norm that is declared after it back to back.
_IN_ORDER = (nn.Sequential.forward, BasicBlock.forward, Bottleneck.forward)


def fold_batch_norms(net: nn.Module) -> None:
    """Fold the norms in place, after which the network can no longer train.

    A subclass may compute anything, as timm's norms with an activation do, so only the plain
    classes are folded. A conv that several modules share is not folded.
    """
    uses = Counter(child for parent in net.modules() for child in parent.children())
    for parent in [module for module in net.modules() if type(module).forward in _IN_ORDER]:
        for (_, conv), (name, norm) in pairwise(list(parent.named_children())):
            if not (isinstance(conv, nn.Conv2d) and type(conv) in (nn.Conv2d, AtrousConv)):
                continue
            if type(norm) is not nn.BatchNorm2d or uses[conv] > 1:
                continue
            if norm.running_mean is not None and norm.running_var is not None:
                statistics = (norm.running_mean, norm.running_var, norm.eps)
                conv.weight, conv.bias = fuse_conv_bn_weights(
                    conv.weight, conv.bias, *statistics, norm.weight, norm.bias
                )
                setattr(parent, name, nn.Identity())
