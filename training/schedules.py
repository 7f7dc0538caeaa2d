"""Build learning-rate schedules, which step with the optimiser over exactly the run's steps."""

import math
import warnings
from collections.abc import Callable

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR

from unite.settings.schema import MOMENTUM_SWING

# Each maps the progress after the warm-up, from 0 to 1, to a share of the peak rate.
_DECAYS: dict[str, Callable[[float, float], float]] = {
    "Poly": lambda done, power: (1 - done) ** power,
    "Cosine": lambda done, _: (1 + math.cos(math.pi * done)) / 2,
    "Step": lambda done, _: 0.1 ** int(4 * done),
}


def make_schedule(
    optimiser: Optimizer,
    name: str,
    steps: int,
    *,
    warmup: int = 0,
    power: float = 0.9,
    momentum: float | None = None,
) -> LRScheduler:
    """Build the schedule `name`, with each group's present rate as its peak.

    OneCycle has its own warm-up, and moves the momentum around `momentum` if that is given.
    """
    if name == "OneCycle":
        return OneCycleLR(
            optimiser,
            max_lr=[group["lr"] for group in optimiser.param_groups],
            total_steps=steps,
            cycle_momentum=momentum is not None,
            base_momentum=(momentum or 0) - MOMENTUM_SWING,
            max_momentum=(momentum or 0) + MOMENTUM_SWING,
        )

    def share(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        return _DECAYS[name](min((step - warmup) / max(steps - warmup, 1), 1), power)

    return LambdaLR(optimiser, share)


def move_to(schedule: LRScheduler, update: int) -> None:
    """Set the rates and momenta as they are after `update` updates. Nothing else affects them."""
    schedule.last_epoch = update - 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the optimiser has not stepped yet
        schedule.step()
