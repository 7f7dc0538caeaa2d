"""Build learning-rate schedules, which step with the optimiser over exactly the run's steps."""

import math
import warnings
from collections.abc import Callable

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR
from yacs.config import CfgNode

from unite.settings.schema import MOMENTUM_SWING

# Each maps the progress after the warm-up, from 0 to 1, to a share of the peak rate.
_DECAYS: dict[str, Callable[[float, float], float]] = {
    "Poly": lambda done, power: (1 - done) ** power,
    "Cosine": lambda done, _: (1 + math.cos(math.pi * done)) / 2,
    "Step": lambda done, _: 0.1 ** int(4 * done),
}


def make_schedule(cfg: CfgNode, optimiser: Optimizer, steps: int) -> LRScheduler:
    """Build the schedule, with each group's present rate as its peak."""
    if cfg.SCHEDULER == "OneCycle":  # which has its own warm-up
        return OneCycleLR(
            optimiser,
            max_lr=[group["lr"] for group in optimiser.param_groups],
            total_steps=steps,
            cycle_momentum=cfg.CYCLE_MOMENTUM,
            base_momentum=cfg.MOMENTUM - MOMENTUM_SWING,
            max_momentum=cfg.MOMENTUM + MOMENTUM_SWING,
        )

    def share(step: int) -> float:
        if step < (warmup := cfg.N_WARMUP_UNITS):
            return (step + 1) / warmup
        done = min((step - warmup) / max(steps - warmup, 1), 1)
        return _DECAYS[cfg.SCHEDULER](done, cfg.POLY_POWER)

    return LambdaLR(optimiser, share)


def move_to(schedule: LRScheduler, update: int) -> None:
    """Set the rates and momenta as they are after `update` updates. Nothing else affects them."""
    schedule.last_epoch = update - 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the optimiser has not stepped yet
        schedule.step()
