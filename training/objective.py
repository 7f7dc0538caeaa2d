"""Turn one step's outputs into the total that is minimised, and into the figures to report."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from yacs.config import CfgNode

from unite.building import build
from unite.modules import UNITENet
from unite.tasks.cosines import stage_cosines
from unite.tasks.gaps import gap_gradients
from unite.tasks.losses import mean_across_tasks, mean_losses
from unite.tasks.shared_parameters import SharedParameters
from unite.training.optimiser import make_weighting
from unite.utils.errors import UserError


class Step(NamedTuple):
    """The results of one batch."""

    total: Tensor  # its gradient is what the optimiser gets
    losses: Tensor  # each task's loss without its factor, and then each loss across tasks
    weights: Tensor  # each task's weight in the balancing
    cosines: dict[str, Tensor]  # by their names in a report, in the steps that measure them


class Objective:
    """This takes the tasks' losses, balances them, and adds the losses across tasks."""

    def __init__(
        self, cfg: CfgNode, net: UNITENet, device: torch.device, seed: int = 0, slots: int = 1
    ) -> None:
        self._cfg, self._net, self._seed, self._slots = cfg, net, seed, slots
        self._tasks = build.tasks(cfg)
        self._factors = torch.tensor(cfg.MTL.LOSS_FACTORS, device=device)
        self.weighting = make_weighting(cfg).to(device)
        self.across_tasks = build.losses_across_tasks(cfg)

    def __call__(
        self,
        outputs: Mapping[str, Tensor],
        labels: Mapping[str, Tensor],
        epoch: int = 0,
        step: int = 0,
        scale: Tensor | float = 1.0,
    ) -> Step:
        """Compute the step with this number, from 0. `scale` is that of float16's backward pass."""
        cfg, slots = self._cfg, self._slots
        each = [
            mean_losses({name: task}, outputs, labels, slots, cfg.LOSS.STRIDE)[0]
            + gap_gradients({name: task}, outputs, labels, cfg.LOSS.GAPS)[0]
            for name, task in self._tasks.items()
        ]
        shared = SharedParameters(self._net, each, self._factors, scale, slots, cfg.SPEED.COMPILE)
        total, weights = self._balance(self._factors * torch.stack(each), shared, epoch, step)
        for name, loss in self.across_tasks.items():
            mean = mean_across_tasks(
                name, loss, self._tasks, outputs, labels, slots, cfg.LOSS.STRIDE
            )
            each, total = [*each, mean], total + mean
        cosines = {}
        if (period := cfg.TRAIN.COSINES_EVERY) and step % period == 0 and len(self._tasks) > 1:
            cosines = stage_cosines(list(self._tasks), shared, self._net.parameters_by_stage())
        return Step(total, torch.stack(each).detach(), weights.detach().float(), cosines)

    def _balance(
        self, losses: Tensor, shared: SharedParameters, epoch: int, step: int
    ) -> tuple[Tensor, Tensor]:
        # A random method must draw alike on every slot, and after a resume.
        entropy = np.random.SeedSequence(self._seed, spawn_key=(step,))
        with torch.random.fork_rng([losses.device] if losses.is_cuda else []):
            torch.manual_seed(int(entropy.generate_state(1)[0]))
            result = self.weighting(losses, shared, epoch)
        match result:
            case (Tensor(shape=()) as total, Tensor(shape=losses.shape) as weights):
                return total, weights
        raise UserError(
            f"The weighting {self._cfg.MTL.WEIGHTING} must return two tensors: the total, which "
            f"is one number, and {len(losses)} weights."
        )
