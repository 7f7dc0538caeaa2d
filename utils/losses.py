"""The training losses of one step."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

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
    sums = torch.stack([t.pixel_losses(outputs[k], labels[k]).sum() for k, t in tasks.items()])
    counts = torch.stack([task.valid(labels[name]).sum() for name, task in tasks.items()])
    if slots > 1:
        totals = torch.stack([sums.detach().double(), counts.double()])
        dist.all_reduce(totals)
        sums, counts = totals[0].float() + slots * (sums - sums.detach()), totals[1].long()
    return sums / counts.clamp(min=1)
