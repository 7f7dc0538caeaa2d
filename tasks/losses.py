"""The training losses of one step."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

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

    Only about every `stride`-th row and column of the labels counts. `labels` may hold a weight for
    each pixel, under a task's `weight_key`.
    """
    losses = []
    for name, task in tasks.items():  # each output is at full size only while its loss is taken
        target = thinned(task.training_target(labels[name]), stride)
        valid = task.valid(thinned(labels[name], stride))
        weights = thinned(labels[key], stride) if (key := weight_key(name)) in labels else None
        output = resize(outputs[name], valid.shape[-2:])
        losses.append(task.batch_loss(output, target, valid, weights, slots))
    return torch.stack(losses)


def thinned(label: Tensor, stride: int) -> Tensor:
    """Keep about every `stride`-th row and column, from corner to corner as `resize` samples."""
    if stride <= 1:
        return label
    for axis in (-2, -1):
        last = label.shape[axis] - 1
        places = torch.linspace(0, last, math.ceil(last / stride) + 1, device=label.device)
        label = label.index_select(axis, places.round().long())
    return label
