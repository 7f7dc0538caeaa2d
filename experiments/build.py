"""Where settings become objects. The trial and every command come here."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from yacs.config import CfgNode

from data.augment import Augmentation
from data.frames import Frames, Subset, hold_out
from data.samples import Samples
from experiments.datasets import DATASETS
from modules import Predictor, UNITELayer, UNITENet, build_branch
from utils.evaluator import Evaluator
from utils.optimiser import grouped_optimiser
from utils.schedules import make_schedule
from utils.starting_weights import StartingWeights
from utils.tasks import TASKS, Task
from utils.tasks.task import Conventions

_GROUP_FACTORS = {
    "trunk": "BASE_FACTOR",
    "fusion": "UNITES_FACTOR",
    "head": "HEAD_FACTOR",
    "fc8_weight": "FC8_W_FACTOR",
    "fc8_bias": "FC8_B_FACTOR",
    "classifier": "CLASSIFIER_FACTOR",
}


def class_names(cfg: CfgNode) -> tuple[str, ...]:
    return DATASETS[cfg.DATASET_NAME].class_names


def tasks(cfg: CfgNode, names: Sequence[str] | None = None) -> dict[str, Task]:
    """`names` are a checkpoint's class names; the default is the data set's."""
    conventions = Conventions(
        tuple(names or class_names(cfg)), cfg.IGNORE_LABEL, cfg.NORMAL_PROTOCOL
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


def _network(cfg: CfgNode) -> UNITENet:
    model = cfg.MODEL
    branches = {
        task: build_branch(cfg.MTL.BACKBONE_TYPE, n_outputs, model.OUTPUT_STRIDE)
        for task, n_outputs in zip(cfg.MTL.TASKS, cfg.MTL.N_OUTPUT_PER_TASK, strict=True)
    }
    if len(branches) == 1:
        return UNITENet(branches)
    widths = branches[cfg.MTL.TASKS[0]].trunk.channels
    fusions = [
        UNITELayer(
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
        for channels, n_patches in zip(widths, model.N_PATCHES, strict=True)
    ]
    norm_first = model.BN_BEFORE_ACTIVATION and not model.RESIDUAL
    return UNITENet(branches, fusions, shortcut=model.SHORTCUT, norm_first=norm_first)


def predictor(cfg: CfgNode, net: UNITENet) -> Predictor:
    return Predictor(net, cfg.INPUT_SHORT_SIDE)


def starting_weights(cfg: CfgNode) -> StartingWeights:
    return StartingWeights(
        dict(zip(cfg.MTL.TASKS, cfg.MTL.WEIGHT_PER_TASK, strict=True)),
        backbone=cfg.MTL.BACKBONE_TYPE,
        folder=cfg.MTL.WEIGHT_DIR,
        dataset=cfg.DATASET_NAME,
        normal_protocol=cfg.NORMAL_PROTOCOL,
    )


def optimiser(cfg: CfgNode, net: UNITENet) -> torch.optim.Optimizer:
    rates = {group: cfg.BASE_LR * cfg[factor] for group, factor in _GROUP_FACTORS.items()}
    return grouped_optimiser(
        cfg.OPTIMIZER, net, rates, cfg.MOMENTUM, cfg.WEIGHT_DECAY, cfg.DECAY_NORMS_AND_BIASES
    )


def schedule(cfg: CfgNode, optimiser: torch.optim.Optimizer, steps: int) -> LRScheduler:
    return make_schedule(
        optimiser,
        cfg.SCHEDULER,
        steps,
        momentum=cfg.MOMENTUM if cfg.CYCLE_MOMENTUM else None,
        warmup=cfg.N_WARMUP_UNITS,
        power=cfg.POLY_POWER,
    )


def training_samples(cfg: CfgNode, seed: int) -> Samples:
    frames = DATASETS[cfg.DATASET_NAME].open(cfg, "train")
    if cfg.TRAIN.HOLDOUT:
        frames, _ = hold_out(frames, cfg.TRAIN.HOLDOUT)
    return _samples(cfg, frames, cfg.TRAIN, cfg.INPUT_SHORT_SIDE, seed)


def validation_samples(cfg: CfgNode) -> Samples:
    """At the labels' own resolution, and the same whatever the run's seed."""
    dataset = DATASETS[cfg.DATASET_NAME]
    if cfg.TRAIN.HOLDOUT:
        _, frames = hold_out(dataset.open(cfg, "train"), cfg.TRAIN.HOLDOUT)
    else:
        frames = dataset.open(cfg, "val")
    if cfg.TEST.LIMIT:
        frames = Subset(frames, range(min(cfg.TEST.LIMIT, len(frames))))
    return _samples(cfg, frames, cfg.TEST, short_side=0, seed=0)


def _samples(cfg: CfgNode, frames: Frames, section: CfgNode, short_side: int, seed: int) -> Samples:
    augmentation = Augmentation(
        size=tuple(section.OUTPUT_SIZE),
        short_side=short_side,
        scale_range=tuple(cfg.TRAIN.SCALE_RANGE) if section.RANDOM_SCALE else (1.0, 1.0),
        mirror=section.RANDOM_MIRROR,
        random_crop=section.RANDOM_CROP,
        jitter=section.RANDOM_JITTER,
    )
    kinds = {name: task.label_kind for name, task in tasks(cfg).items()}
    return Samples(frames, kinds, augmentation, seed)
