"""The training losses of one step."""

import math
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from unite.data.points.masks import DENSE
from unite.data.sampling.samples import weight_key
from unite.modules.unite_net import resize
from unite.tasks import Task


def mean_losses(
    tasks: Mapping[str, Task],
    outputs: Mapping[str, Tensor],
    labels: Mapping[str, Tensor],
    slots: int = 1,
    stride: int = 1,
) -> Tensor:
    """Return each task's mean loss over the global batch's valid pixels, equal on every slot.

    The gradient is this slot's share times `slots`, so the slots' average is the true gradient of
    any function of these losses. With no valid pixel a loss is zero, and still has a gradient.
    Only about every `stride`-th row and column of the labels counts. `labels` may hold a
    weight for each pixel, under a task's `weight_key`.
    """
    losses = []
    for name, task in tasks.items():  # each output is at full size only while its loss is taken
        label = thinned(labels[name], stride)
        output, valid = resize(outputs[name], label.shape[-2:]), task.valid(label)
        unweighted = task.training_losses(output, label)
        weighted = task.balanced(unweighted, label)
        if weight_key(name) in labels:
            weights = thinned(labels[weight_key(name)], stride)
            # Point labels already have equal weights, and a balance by area would undo that.
            sparse = valid.float().mean((1, 2), keepdim=True) < DENSE
            weighted = torch.where(sparse, unweighted, weighted)
            weighted, valid = weighted * weights, valid * weights
        total, count = _over_slots(
            torch.stack([weighted.sum().double(), valid.sum().double()]), slots
        )
        losses.append((total / count.clamp(min=1)).float())
        if (sums := task.batch_sums(output, label)) is not None:
            losses[-1] = losses[-1] + task.batch_loss(_over_slots(sums, slots))
    return torch.stack(losses)


def _over_slots(sums: Tensor, slots: int) -> Tensor:
    if slots == 1:
        return sums
    dist.all_reduce(totals := sums.detach().clone())
    return totals + slots * (sums - sums.detach())


def thinned(label: Tensor, stride: int) -> Tensor:
    """Keep about every `stride`-th row and column, from corner to corner as `resize` samples."""
    if stride <= 1:
        return label
    for axis in (-2, -1):
        last = label.shape[axis] - 1
        places = torch.linspace(0, last, math.ceil(last / stride) + 1, device=label.device)
        label = label.index_select(axis, places.round().long())
    return label
