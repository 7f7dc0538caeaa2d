"""Build the optimiser with its learning-rate groups, and its schedule over the run's steps."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR

from unite.building.parts import options_of
from unite.modules import UNITENet
from unite.settings.layers import flatten
from unite.settings.schema import MOMENTUM_SWING
from unite.tasks import WEIGHTINGS, Weighting
from unite.training.muon import Muon, is_matrix
from unite.utils.errors import UserError
from unite.utils.parts import is_built_in

if TYPE_CHECKING:  # the benchmarks import this file where there is no yacs
    from yacs.config import CfgNode

_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm, nn.GroupNorm, nn.LayerNorm)
_GROUP_FACTORS = {
    "trunk": "BASE_FACTOR",
    "adapter": "ADAPTER_FACTOR",
    "fusion": "UNITES_FACTOR",
    "head": "HEAD_FACTOR",
    "fc8_weight": "FC8_W_FACTOR",
    "fc8_bias": "FC8_B_FACTOR",
    "classifier": "CLASSIFIER_FACTOR",
}
# Each maps the progress after the warm-up, from 0 to 1, to a share of the peak rate.
_DECAYS: dict[str, Callable[[float, float], float]] = {
    "Poly": lambda done, power: (1 - done) ** power,
    "Cosine": lambda done, _: (1 + math.cos(math.pi * done)) / 2,
    "Step": lambda done, _: 0.1 ** int(4 * done),
}


def _fused() -> dict[str, Any]:
    """Return the option that selects fused kernels, if this torch can use them."""
    # Before torch 2.5 they are missing, or refuse a channels-last 1×1 conv.
    return {"fused": True} if torch.__version__ >= "2.5" else {}


def _sgd(groups: list[dict[str, Any]], momentum: float) -> torch.optim.Optimizer:
    optimiser = torch.optim.SGD(groups, momentum=momentum, **_fused())
    # The fused kernel would leave the buffers uninitialised if float16's scaler skips step one.
    if momentum:
        for group in groups:
            for parameter in group["params"]:
                optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimiser


OPTIMISERS: dict[str, Callable[[list[dict[str, Any]], float], torch.optim.Optimizer]] = {
    "SGD": _sgd,
    "AdamW": lambda groups, momentum: torch.optim.AdamW(
        groups, betas=(momentum, 0.999), **_fused()
    ),
    "Muon": Muon,
}


def make_weighting(cfg: CfgNode) -> Weighting:
    """Build what balances the tasks' losses. The optimiser trains its parameters, if it has any."""
    if not any(cfg.MTL.LOSS_FACTORS):
        raise UserError("MTL.LOSS_FACTORS are all 0, so nothing would be learned. Raise one.")
    weighting = WEIGHTINGS[name := cfg.MTL.WEIGHTING]
    options = {} if is_built_in(weighting) else options_of(flatten(cfg), name)
    if name == "cagrad":
        options["c"] = cfg.MTL.CAGRAD_C
    return weighting(len(cfg.MTL.TASKS), **options)


def make_optimiser(
    cfg: CfgNode, net: UNITENet, weighting: Weighting | None = None
) -> torch.optim.Optimizer:
    """Build an optimiser with a group for each of the network's, or two if part does not decay."""
    exempt = set() if cfg.DECAY_NORMS_AND_BIASES else _norms_and_biases(net)
    groups = []
    for name, parameters in net.parameter_groups().items():
        rate = cfg.BASE_LR * cfg[_GROUP_FACTORS[name]]
        for decays in (True, False):
            if chosen := [p for p in parameters if p.requires_grad and (p not in exempt) == decays]:
                decay = cfg.WEIGHT_DECAY if decays else 0.0
                groups.append({"params": chosen, "name": name, "lr": rate, "weight_decay": decay})
    if cfg.OPTIMIZER == "Muon":
        groups = _with_matrices_apart(groups, net)
    if weighting is not None and (learned := list(weighting.parameters())):
        rate = cfg.BASE_LR * cfg.WEIGHTING_FACTOR
        groups.append({"params": learned, "name": "weighting", "lr": rate, "weight_decay": 0.0})
    return OPTIMISERS[cfg.OPTIMIZER](groups, cfg.MOMENTUM)


def _with_matrices_apart(groups: list[dict[str, Any]], net: UNITENet) -> list[dict[str, Any]]:
    """Split each group for Muon. A head's last layer is no hidden matrix: its rows are outputs."""
    heads = [net.branch(task).head for task in net.branches]
    layers = [getattr(head, head.output_layer, None) for head in heads]
    last = {p for layer in layers if isinstance(layer, nn.Module) for p in layer.parameters()}
    return [
        group | {"params": chosen, "matrices": matrices}
        for group in groups
        for matrices in (True, False)
        if (chosen := [p for p in group["params"] if (is_matrix(p) and p not in last) == matrices])
    ]


def current_rates(optimiser: torch.optim.Optimizer) -> dict[str, float]:
    """Return each group's learning rate, under the name that it is reported by."""
    return {f"lr_{group['name']}": float(group["lr"]) for group in optimiser.param_groups}


def fit_state(saved: dict[str, Any], optimiser: torch.optim.Optimizer) -> None:
    """Make a saved state fit `optimiser`, whose rates and kernels stay as they are.

    The fused kernels assume their parameters' strides.
    """
    for saved_group, group in zip(saved["param_groups"], optimiser.param_groups, strict=True):
        saved_group |= {"fused": None} | {
            key: value for key, value in group.items() if key != "params"
        }
        for number, parameter in zip(saved_group["params"], group["params"], strict=True):
            state = saved["state"].get(number, {})
            for key, value in state.items():
                if value is not None and value.ndim == 4:
                    state[key] = torch.empty_like(parameter, device="cpu").copy_(value)


def _norms_and_biases(net: nn.Module) -> set[nn.Parameter]:
    return {
        parameter
        for module in net.modules()
        for parameter in module.parameters(recurse=False)
        if isinstance(module, _NORMS) or parameter is getattr(module, "bias", None)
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
