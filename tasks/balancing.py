"""The base class of the ways to balance tasks, and the ways that need only the losses."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from unite.tasks.shared_parameters import SharedParameters
from unite.utils.parts import WEIGHTING, Option, register


class Weighting(nn.Module, ABC):
    """A way to balance the tasks, which `MTL.WEIGHTING` chooses.

    Every slot gives it the same values and the same random numbers, so its state and its own
    gradients agree on all of them. The optimiser trains its parameters, and checkpoints hold its
    `state_dict`. So keep in parameters or buffers all that a later step needs.

    Args:
        n_tasks: The number of tasks, which may be 1.
        **options: The values of `options`, which become attributes in lower case.
    """

    role = WEIGHTING
    options: ClassVar[tuple[Option, ...]] = ()
    acts_only_on_shared: ClassVar[bool] = False  # if so, it is `fixed` where nothing is shared

    def __init__(self, n_tasks: int, **options: Any) -> None:
        super().__init__()
        vars(self).update(options)

    @abstractmethod
    def forward(
        self, losses: Tensor, shared: SharedParameters, epoch: int
    ) -> tuple[Tensor, Tensor]:
        """Balance one batch.

        Args:
            losses: The T tasks' losses over the global batch, each times its factor. A loss of
                exactly zero is a task with no valid pixel.
            shared: The parameters that several tasks reach, with each task's gradient of them.
            epoch: The epoch's number, from 0.

        Returns:
            The total to backpropagate, and the T weights to report. The total is a function of
            `losses`, or `shared.total_with(gradient)`.
        """


@register("fixed")
class Fixed(Weighting):
    """Gives every loss the weight 1."""

    def forward(
        self, losses: Tensor, shared: SharedParameters, epoch: int
    ) -> tuple[Tensor, Tensor]:
        return losses.sum(), torch.ones_like(losses)


@register("uncertainty")
class Uncertainty(Weighting):
    """Weights each loss by a learned s = log σ² (Kendall, Gal and Cipolla, CVPR 2018)."""

    def __init__(self, n_tasks: int) -> None:
        super().__init__(n_tasks)
        self.log_variances = nn.Parameter(torch.zeros(n_tasks))

    def forward(
        self, losses: Tensor, shared: SharedParameters, epoch: int
    ) -> tuple[Tensor, Tensor]:
        weights = (-self.log_variances).exp()
        return (weights * losses + self.log_variances * (losses != 0)).sum(), weights.detach()


@register("dwa")
class DynamicWeightAverage(Weighting):
    """Favours a loss that fell less in the last epoch (Liu, Johns and Davison, CVPR 2019)."""

    TEMPERATURE = 2.0
    sums: Tensor  # for each task, this epoch's sum of losses and its number of labelled batches
    means: Tensor  # the mean losses of the two previous epochs; zero while unknown

    def __init__(self, n_tasks: int) -> None:
        super().__init__(n_tasks)
        self._epoch = 0
        self.register_buffer("sums", torch.zeros(2, n_tasks))
        self.register_buffer("means", torch.zeros(2, n_tasks))

    def forward(
        self, losses: Tensor, shared: SharedParameters, epoch: int
    ) -> tuple[Tensor, Tensor]:
        if epoch != self._epoch:
            self.means = torch.stack([self.means[1], self.sums[0] / self.sums[1].clamp(min=1)])
            self.sums, self._epoch = torch.zeros_like(self.sums), epoch
        self.sums += torch.stack([losses.detach(), losses != 0])
        ratios = torch.where((self.means > 0).all(0), self.means[1] / self.means[0], 1)
        weights = len(losses) * (ratios / self.TEMPERATURE).softmax(0)
        return (weights * losses).sum(), weights

    def get_extra_state(self) -> Any:
        return self._epoch

    def set_extra_state(self, state: Any) -> None:
        self._epoch = state


@register("geometric")
class Geometric(Weighting):
    """Takes the geometric mean of the losses."""

    def forward(
        self, losses: Tensor, shared: SharedParameters, epoch: int
    ) -> tuple[Tensor, Tensor]:
        present = losses > 0
        safe, count = torch.where(present, losses, 1), present.sum().clamp(min=1)
        mean = (safe.log().sum() / count).exp() * present.any()
        return mean, (present * mean / (count * safe)).detach()
