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
) -> dict[str, Tensor]:
    """This slot's losses, whose mean over the slots is the mean over the global batch's pixels.

    With no valid pixel a loss is zero, and still has a gradient to exchange.
    """
    counts = torch.stack([task.valid(labels[name]).sum() for name, task in tasks.items()])
    if slots > 1:
        dist.all_reduce(counts)
    return {
        name: task.pixel_losses(outputs[name], labels[name]).sum() * slots / count.clamp(min=1)
        for (name, task), count in zip(tasks.items(), counts, strict=True)
    }
