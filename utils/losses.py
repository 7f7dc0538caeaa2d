"""The training losses of one step."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from modules.unite_net import resize
from utils.tasks import Task


def mean_losses(
    tasks: Mapping[str, Task],
    outputs: Mapping[str, Tensor],
    labels: Mapping[str, Tensor],
    slots: int = 1,
) -> Tensor:
    """Each task's mean over the valid pixels of the global batch, the same on every slot.

    The gradient is this slot's share times `slots`, so the slots' average is the true gradient of
    any function of these losses. With no valid pixel a loss is zero, and still has a gradient.
    """
    # Each output is at full size only while its own loss is taken.
    sums = torch.stack(
        [
            task.pixel_losses(resize(outputs[name], labels[name].shape[-2:]), labels[name]).sum()
            for name, task in tasks.items()
        ]
    )
    counts = torch.stack([task.valid(labels[name]).sum() for name, task in tasks.items()])
    if slots > 1:
        totals = torch.stack([sums.detach().double(), counts.double()])
        dist.all_reduce(totals)
        sums, counts = totals[0].float() + slots * (sums - sums.detach()), totals[1].long()
    return sums / counts.clamp(min=1)
