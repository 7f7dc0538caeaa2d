"""Build, from the settings, the objects that only training needs."""

import torch
from torch.optim.lr_scheduler import LRScheduler
from yacs.config import CfgNode

from unite.building import build
from unite.modules import UNITENet
from unite.tasks.balancing import WEIGHTINGS, Weighting
from unite.training.optimiser import grouped_optimiser
from unite.training.schedules import make_schedule
from unite.training.starting_weights import StartingWeights
from unite.training.updates import Updates
from unite.utils.errors import UserError

_GROUP_FACTORS = {
    "trunk": "BASE_FACTOR",
    "adapter": "ADAPTER_FACTOR",
    "fusion": "UNITES_FACTOR",
    "head": "HEAD_FACTOR",
    "fc8_weight": "FC8_W_FACTOR",
    "fc8_bias": "FC8_B_FACTOR",
    "classifier": "CLASSIFIER_FACTOR",
}


def weighting(cfg: CfgNode) -> Weighting:
    if not any(cfg.MTL.LOSS_FACTORS):
        raise UserError("MTL.LOSS_FACTORS are all 0, so nothing would be learned. Raise one.")
    return WEIGHTINGS[cfg.MTL.WEIGHTING](len(cfg.MTL.TASKS))


def starting_weights(cfg: CfgNode) -> StartingWeights:
    return StartingWeights(
        dict(zip(cfg.MTL.TASKS, cfg.MTL.WEIGHT_PER_TASK, strict=True)),
        backbone=cfg.MTL.BACKBONE_TYPE,
        folder=cfg.MTL.WEIGHT_DIR,
        dataset=cfg.DATASET_NAME,
        normal_protocol=cfg.NORMAL_PROTOCOL,
        optimiser=cfg.OPTIMIZER,
    )


def optimiser(
    cfg: CfgNode, net: UNITENet, weighting: Weighting | None = None
) -> torch.optim.Optimizer:
    rates = {group: cfg.BASE_LR * cfg[factor] for group, factor in _GROUP_FACTORS.items()}
    learned = list(weighting.parameters()) if weighting is not None else []
    rate = cfg.BASE_LR * cfg.WEIGHTING_FACTOR
    more = [{"params": learned, "name": "weighting", "lr": rate, "weight_decay": 0.0}]
    return grouped_optimiser(
        cfg.OPTIMIZER,
        net,
        rates,
        cfg.MOMENTUM,
        cfg.WEIGHT_DECAY,
        cfg.DECAY_NORMS_AND_BIASES,
        more if learned else (),
    )


def updates(cfg: CfgNode, device: torch.device) -> Updates:
    return Updates(build.speed(cfg).precision_on(device).dtype, device, cfg.MAX_GRAD_NORM)


def schedule(cfg: CfgNode, optimiser: torch.optim.Optimizer, steps: int) -> LRScheduler:
    return make_schedule(
        optimiser,
        cfg.SCHEDULER,
        steps,
        momentum=cfg.MOMENTUM if cfg.CYCLE_MOMENTUM else None,
        warmup=cfg.N_WARMUP_UNITS,
        power=cfg.POLY_POWER,
    )
