"""Ways to balance the tasks' losses. docs/metrics.md has the formulas."""

from typing import Any

import torch
from torch import Tensor, nn


class Weighting(nn.Module):
    """Combines the tasks' losses into a total, and returns it with each loss's weight.

    The losses are the global batch's, each times its factor. Every slot gives it the same values,
    so its state and its own gradients agree on all of them. A loss of exactly zero is a task with
    no valid pixel, and is left out. This base class gives every loss the weight 1.
    """

    def __init__(self, n_tasks: int) -> None:
        super().__init__()

    def forward(self, losses: Tensor, epoch: int) -> tuple[Tensor, Tensor]:
        return losses.sum(), torch.ones_like(losses)


class Uncertainty(Weighting):
    """Weights each loss by a learned s = log σ² (Kendall, Gal and Cipolla, CVPR 2018)."""

    def __init__(self, n_tasks: int) -> None:
        super().__init__(n_tasks)
        self.log_variances = nn.Parameter(torch.zeros(n_tasks))

    def forward(self, losses: Tensor, epoch: int) -> tuple[Tensor, Tensor]:
        weights = (-self.log_variances).exp()
        return (weights * losses + self.log_variances * (losses != 0)).sum(), weights.detach()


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

    def forward(self, losses: Tensor, epoch: int) -> tuple[Tensor, Tensor]:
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


class Geometric(Weighting):
    """Takes the geometric mean of the losses."""

    def forward(self, losses: Tensor, epoch: int) -> tuple[Tensor, Tensor]:
        present = losses > 0
        safe, count = torch.where(present, losses, 1), present.sum().clamp(min=1)
        mean = (safe.log().sum() / count).exp() * present.any()
        return mean, (present * mean / (count * safe)).detach()


WEIGHTINGS: dict[str, type[Weighting]] = {
    "fixed": Weighting,
    "uncertainty": Uncertainty,
    "dwa": DynamicWeightAverage,
    "geometric": Geometric,
}
