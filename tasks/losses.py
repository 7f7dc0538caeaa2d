"""The training losses of one step."""

import math
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from unite.modules.unite_net import resize
from unite.tasks import Task


def mean_losses(
    tasks: Mapping[str, Task],
    outputs: Mapping[str, Tensor],
    labels: Mapping[str, Tensor],
    slots: int = 1,
    stride: int = 1,
) -> Tensor:
    """Each task's mean over the valid pixels of the global batch, the same on every slot.

    The gradient is this slot's share times `slots`, so the slots' average is the true gradient of
    any function of these losses. With no valid pixel a loss is zero, and still has a gradient.
    Only about every `stride`-th row and column of the labels counts.
    """
    labels = {name: _thinned(labels[name], stride) for name in tasks}
    # Each output is at full size only while its own loss is taken.
    sums = torch.stack(
        [
            task.training_losses(resize(outputs[name], labels[name].shape[-2:]), labels[name]).sum()
            for name, task in tasks.items()
        ]
    )
    counts = torch.stack([task.valid(labels[name]).sum() for name, task in tasks.items()])
    if slots > 1:
        totals = torch.stack([sums.detach().double(), counts.double()])
        dist.all_reduce(totals)
        sums, counts = totals[0].float() + slots * (sums - sums.detach()), totals[1].long()
    return sums / counts.clamp(min=1)


def _thinned(label: Tensor, stride: int) -> Tensor:
    """Evenly spaced from corner to corner, which is where `resize` takes the outputs."""
    for axis in (-2, -1) if stride > 1 else ():
        last = label.shape[axis] - 1
        places = torch.linspace(0, last, math.ceil(last / stride) + 1, device=label.device)
        label = label.index_select(axis, places.round().long())
    return label
