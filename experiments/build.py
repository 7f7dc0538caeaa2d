"""Where settings become objects. The trial and every command come here, and to sets.py."""

import os
from pathlib import Path

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from yacs.config import CfgNode

from modules import BACKBONES, Branch, Predictor, UNITENet
from modules.adapters import Adapters
from modules.fusions import FUSIONS, Stage
from utils.evaluator import Evaluator
from utils.optimiser import grouped_optimiser
from utils.schedules import make_schedule
from utils.speed import Speed, Updates
from utils.starting_weights import StartingWeights
from utils.tasks import TASKS, Task
from utils.tasks.task import Conventions
from utils.weighting import WEIGHTINGS, Weighting

_GROUP_FACTORS = {
    "trunk": "BASE_FACTOR",
    "adapter": "ADAPTER_FACTOR",
    "fusion": "UNITES_FACTOR",
    "head": "HEAD_FACTOR",
    "fc8_weight": "FC8_W_FACTOR",
    "fc8_bias": "FC8_B_FACTOR",
    "classifier": "CLASSIFIER_FACTOR",
}


def tasks(cfg: CfgNode) -> dict[str, Task]:
    conventions = Conventions(
        class_names=tuple(cfg.CLASS_NAMES),
        ignore_label=cfg.IGNORE_LABEL,
        normal_protocol=cfg.NORMAL_PROTOCOL,
        offset=cfg.LABELS.OFFSET,
        value_map=tuple(map(tuple, cfg.LABELS.VALUE_MAP)),
        colours=tuple(map(tuple, cfg.LABELS.COLORS)),
        depth_unit=cfg.LABELS.DEPTH_UNIT,
        normal_x_channel=cfg.LABELS.NORMAL_X_CHANNEL,
        class_balance=cfg.LOSS.CLASS_BALANCE,
        normal_loss=cfg.LOSS.NORMAL,
    )
    return {name: TASKS[name](conventions) for name in cfg.MTL.TASKS}


def loss_factors(cfg: CfgNode) -> dict[str, float]:
    return dict(zip(cfg.MTL.TASKS, cfg.MTL.LOSS_FACTORS, strict=True))


def evaluator(cfg: CfgNode) -> Evaluator:
    return Evaluator(tasks(cfg), loss_factors(cfg))


def network(cfg: CfgNode) -> UNITENet:
    """With random weights: this reads no file and needs no network."""
    net = _network(cfg)
    if cfg.TRAIN.FREEZE_BN:
        net._never_training += (nn.BatchNorm2d, nn.SyncBatchNorm)
    if not cfg.TRAIN.DROPOUT:
        net._never_training += (nn.Dropout,)
    return net.train()


def _branches(cfg: CfgNode) -> dict[str, Branch]:
    model, backbone = cfg.MODEL, BACKBONES[cfg.MTL.BACKBONE_TYPE]
    n_shared, all_shared = _stages_in_common(cfg), FUSIONS[model.FUSION].one_trunk
    branches: dict[str, Branch] = {}
    for task, n_outputs in zip(cfg.MTL.TASKS, cfg.MTL.N_OUTPUT_PER_TASK, strict=True):
        first, adapters = next(iter(branches.values()), None), None
        if first and all_shared:
            trunk, adapters = first.trunk, first.adapters
        elif n_shared == backbone.n_stages:
            trunk = first.trunk if first else backbone.trunk(model.OUTPUT_STRIDE)
            adapters = Adapters(trunk, model.N_ADAPTERS or n_shared, model.ADAPTER_WIDTH)
        else:
            trunk = backbone.trunk(model.OUTPUT_STRIDE)
            for index, stage in enumerate(first.trunk.stages[:n_shared] if first else ()):
                trunk.stages[index] = stage
        branches[task] = backbone.branch(trunk, n_outputs, adapters)
    return branches


def _stages_in_common(cfg: CfgNode) -> int:
    return max(_count(cfg, "SHARED_STAGES"), _count(cfg, "FROZEN_STAGES"))


def _count(cfg: CfgNode, key: str) -> int:
    return cfg.MODEL[key] if cfg.MODEL[key] >= 0 else BACKBONES[cfg.MTL.BACKBONE_TYPE].n_stages


def _network(cfg: CfgNode) -> UNITENet:
    model, branches, frozen = cfg.MODEL, _branches(cfg), _count(cfg, "FROZEN_STAGES")
    fusion, first = FUSIONS[model.FUSION], branches[cfg.MTL.TASKS[0]]
    if len(branches) == 1 or fusion.layer is None:
        return UNITENet(branches, _frozen_stages=frozen)
    own = (
        first.adapters.channels
        if first.adapters
        else first.trunk.channels[_stages_in_common(cfg) :]
    )
    fusions = [
        fusion.layer(
            Stage(
                channels,
                len(branches),
                n_patches,
                similarity=model.SIMILARITY,
                reconstruct=model.RECONSTRUCT_SRC,
                context_from=model.CONTEXT_FROM,
                norm_first=model.BN_BEFORE_ACTIVATION,
                residual=model.RESIDUAL,
                init_method=model.INIT_METHOD,
                init_weights=model.INIT_WEIGHTS,
            )
        )
        for channels, n_patches in zip(own, model.N_PATCHES[-len(own) :], strict=True)
    ]
    norm_first = model.BN_BEFORE_ACTIVATION and not model.RESIDUAL
    return UNITENet(
        branches, fusions, shortcut=model.SHORTCUT, norm_first=norm_first, _frozen_stages=frozen
    )


def predictor(cfg: CfgNode, net: UNITENet, windows: bool = True) -> Predictor:
    own = tasks(cfg)
    return Predictor(
        net,
        cfg.INPUT_SHORT_SIDE,
        window=cfg.INFERENCE.WINDOW if windows else (-1, -1),
        overlap=cfg.INFERENCE.OVERLAP,
        scales=cfg.INFERENCE.SCALES,
        mirror=cfg.INFERENCE.MIRROR,
        mirror_signs={name: task.mirror_signs for name, task in own.items()},
        zoom_powers={name: task.zoom_power for name, task in own.items()},
    )


def cache_folder(cfg: CfgNode) -> Path | None:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "unite", "features")
    return Path(cfg.CACHE.DIR or default) if cfg.CACHE.ENABLED else None


def weighting(cfg: CfgNode) -> Weighting:
    return WEIGHTINGS[cfg.MTL.WEIGHTING](len(cfg.MTL.TASKS))


def starting_weights(cfg: CfgNode) -> StartingWeights:
    return StartingWeights(
        dict(zip(cfg.MTL.TASKS, cfg.MTL.WEIGHT_PER_TASK, strict=True)),
        backbone=cfg.MTL.BACKBONE_TYPE,
        folder=cfg.MTL.WEIGHT_DIR,
        dataset=cfg.DATASET_NAME,
        normal_protocol=cfg.NORMAL_PROTOCOL,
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


def speed(cfg: CfgNode) -> Speed:
    own = cfg.SPEED
    return Speed(own.PRECISION, own.MEMORY_FORMAT, own.COMPILE, own.RECOMPUTE)


def updates(cfg: CfgNode, device: torch.device) -> Updates:
    return Updates(speed(cfg).dtype(device), device, cfg.MAX_GRAD_NORM)


def schedule(cfg: CfgNode, optimiser: torch.optim.Optimizer, steps: int) -> LRScheduler:
    return make_schedule(
        optimiser,
        cfg.SCHEDULER,
        steps,
        momentum=cfg.MOMENTUM if cfg.CYCLE_MOMENTUM else None,
        warmup=cfg.N_WARMUP_UNITS,
        power=cfg.POLY_POWER,
    )
