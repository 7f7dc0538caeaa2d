"""Keep depth and normals sound where a sensor never gives a label.

Most sensors are blind in the same strip of every frame. A network can tell where a pixel is, so
nothing holds its output there, and it drifts. A pull towards the nearby labels stops that.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from unite.modules.unite_net import resize
from unite.tasks import Task
from unite.tasks.losses import thinned

_STRIDE = 4


def gap_gradients(
    tasks: Mapping[str, Task],
    outputs: Mapping[str, Tensor],
    labels: Mapping[str, Tensor],
    weight: float,
) -> Tensor:
    """Return a zero for each task, whose gradient pulls unlabelled pixels towards nearby labels.

    Added to the tasks' losses, it changes what is learned and not what is reported. `weight` is
    that of a pixel in a gap, against a labelled one.
    """
    terms = []
    for name, task in tasks.items():
        loss = outputs[name].new_zeros(())
        if weight and task.fills_gaps:
            label = thinned(labels[name], _STRIDE)
            valid = task.valid(label)
            planes = label if label.ndim == 4 else label[:, None]
            label = filled(planes, valid[:, None].to(label.dtype)).reshape(label.shape)
            output = resize(outputs[name], label.shape[-2:])
            losses = task.training_losses(output, task.training_target(label), task.valid(label))
            loss = weight * (losses * ~valid).mean()
        terms.append(loss - loss.detach())
    return torch.stack(terms)


def filled(values: Tensor, known: Tensor) -> Tensor:
    """Fill each gap in B×C×H×W `values` with a mean of the nearest known ones.

    `known` is B×1×H×W, with 1 at those and 0 in the gaps. An image with none becomes all zeros.
    """
    values = values * known
    if max(values.shape[2:]) == 1:
        return values
    sums, counts = (F.avg_pool2d(x, 3, 2, 1) for x in (values, known))
    coarse = filled(sums / counts.clamp(min=1e-6), (counts > 0).to(known.dtype))
    return values + (1 - known) * resize(coarse, values.shape[2:])
