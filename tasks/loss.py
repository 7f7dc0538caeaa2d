"""The base class of training losses, and their mean over the slots."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from unite.utils.parts import LOSS, Option


class Loss(ABC):
    """A training loss for each pixel, which `TASKS.task.LOSS` chooses in place of the usual one.

    Validation keeps the usual loss of the task's kind, so that runs compare. Without a constructor
    of its own, a subclass gets each of its options as an attribute in lower case.
    """

    role = LOSS
    options: ClassVar[tuple[Option, ...]] = ()
    kinds: ClassVar[tuple[str, ...]] = ()  # the kinds of task that it suits. Empty means any

    def __init__(self, **options: Any) -> None:
        vars(self).update(options)

    @abstractmethod
    def __call__(self, output: Tensor, label: Tensor) -> Tensor:
        """Return the B×H×W losses.

        Args:
            output: The network's B×n_outputs×H×W float32 output, such as logits.
            label: B×H×W or B×C×H×W labels. Classes are int64. Unlabelled pixels hold zero, and
                their losses are ignored.
        """


def pixel_mean(losses: Tensor, valid: Tensor, weights: Tensor | None, slots: int) -> Tensor:
    """Return the mean of B×H×W `losses` over all slots' valid pixels, or zero if there are none."""
    if weights is not None:
        losses, valid = losses * weights, valid * weights
    total, count = over_slots(torch.stack([losses.sum().double(), valid.sum().double()]), slots)
    return (total / count.clamp(min=1)).float()


def over_slots(sums: Tensor, slots: int) -> Tensor:
    """Add up `sums` over the slots.

    The gradient is this slot's share times `slots`, so the slots' average is the true gradient of
    any function of the totals.
    """
    if slots == 1:
        return sums
    dist.all_reduce(totals := sums.detach().clone())
    return totals + slots * (sums - sums.detach())
