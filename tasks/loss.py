"""The base class of training losses, and their mean over the slots."""

import inspect
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from unite.utils.errors import UserError
from unite.utils.parts import LOSS, PARTS, Option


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
        """Return the B×H×W losses, and not their mean.

        A subclass may add an argument called `valid`. It then gets B×H×W booleans that say which
        pixels have a label, which a loss needs if it looks at more than one pixel at a time.

        Args:
            output: The network's B×n_outputs×H×W float32 output, such as logits.
            label: B×H×W or B×C×H×W labels. Classes are int64. Unlabelled pixels hold zero, and
                their losses are ignored.
        """

    def of_valid_pixels(self, output: Tensor, label: Tensor, valid: Tensor) -> Tensor:
        """Call the loss, and return its B×H×W losses with zero where not `valid`.

        Raises:
            UserError: If its result has another shape.
        """
        mask = {"valid": valid} if self._takes_mask else {}
        losses = self(output.float(), without_void(label, valid), **mask)
        name = next((n for n, loss in PARTS[LOSS].items() if loss is type(self)), type(self))
        return masked(losses, valid, f"The loss {name}")

    @cached_property
    def _takes_mask(self) -> bool:
        return "valid" in inspect.signature(self.__call__).parameters


def without_void(label: Tensor, valid: Tensor) -> Tensor:
    """Return labels as a plug-in's loss gets them: zero where not `valid`, and classes as int64."""
    label = label.where(valid[:, None] if label.ndim == 4 else valid, 0)
    return label if label.is_floating_point() else label.long()


def masked(losses: object, valid: Tensor, source: str) -> Tensor:
    """Return B×H×W `losses` with zero where not `valid`, or refuse what `source` has returned."""
    if isinstance(losses, Tensor) and losses.shape == valid.shape:
        return losses.where(valid, 0)
    found = f"a {type(losses).__name__}"
    if isinstance(losses, Tensor):
        found = f"the shape {list(losses.shape)}" if losses.ndim else "one number"
    raise UserError(
        f"{source} returns {found}. Return a loss for each pixel, B×H×W, here {list(valid.shape)}, "
        'as with reduction="none". unite takes their mean over the labelled pixels.'
    )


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
