"""The training losses of one step."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from unite.data.sampling.samples import target_key, weight_key
from unite.modules.unite_net import resize
from unite.tasks import CrossTaskLoss, Task
from unite.tasks.loss import masked, pixel_mean, without_void
from unite.utils.errors import UserError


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
        target = labels.get(target_key(name))
        target = thinned(task.training_target(labels[name]) if target is None else target, stride)
        valid = task.valid(thinned(labels[name], stride))
        weights = thinned(labels[key], stride) if (key := weight_key(name)) in labels else None
        output = resize(outputs[name], valid.shape[-2:])
        losses.append(task.batch_loss(output, target, valid, weights, slots))
    return torch.stack(losses)


def mean_across_tasks(
    name: str,
    loss: CrossTaskLoss,
    tasks: Mapping[str, Task],
    outputs: Mapping[str, Tensor],
    labels: Mapping[str, Tensor],
    slots: int = 1,
    stride: int = 1,
) -> Tensor:
    """Return the mean of a loss across tasks over the global batch, as `mean_losses` does."""
    labels = {task: thinned(labels[task], stride) for task in loss.tasks}
    valid = {task: tasks[task].valid(label) for task, label in labels.items()}
    shape = valid[loss.tasks[0]].shape
    outputs = {task: resize(outputs[task], shape[1:]).float() for task in labels}
    match loss(outputs, {task: without_void(labels[task], valid[task]) for task in labels}, valid):
        case (losses, Tensor(dtype=torch.bool) as counted) if counted.shape == shape:
            return pixel_mean(masked(losses, counted, f"The loss {name}"), counted, None, slots)
    raise UserError(
        f"The loss {name} must return two tensors of the shape B×H×W, here {list(shape)}: each "
        "pixel's loss, and booleans that say which pixels count."
    )


def thinned(label: Tensor, stride: int) -> Tensor:
    """Keep about every `stride`-th row and column, from corner to corner as `resize` samples."""
    if stride <= 1:
        return label
    for axis in (-2, -1):
        last = label.shape[axis] - 1
        places = torch.linspace(0, last, math.ceil(last / stride) + 1, device=label.device)
        label = label.index_select(axis, places.round().long())
    return label
