"""Changing the length of a trunk's filters without changing what it computes."""

from itertools import pairwise

import torch
from torch import nn


@torch.no_grad()
def rescale_filters(trunk: nn.Module, length: float) -> None:
    """Scale each conv that feeds a batch norm, so that its filters' mean length is `length`.

    The norm undoes the scale, but SGD turns a filter at a speed of rate / length². The filters of
    timm's `a1` ResNets are about 10 long, so they hardly learn at any rate that the norms bear.
    """
    for conv, norm in pairwise(trunk.modules()):
        if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d | nn.SyncBatchNorm):
            if norm.running_mean is None or norm.running_var is None:
                continue
            scale = length / conv.weight.flatten(1).norm(dim=1).mean()
            conv.weight.mul_(scale)
            norm.running_mean.mul_(scale)
            norm.running_var.add_(norm.eps).mul_(scale**2).sub_(norm.eps).clamp_(min=0)
