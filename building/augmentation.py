"""Building the augmentation from the settings."""

from dataclasses import replace

from yacs.config import CfgNode

from unite.building import build
from unite.building.datasets import USUAL_AXES, normal_axes
from unite.building.parts import options_of
from unite.data.labels import NormalMap, ObjectMap
from unite.data.sampling.augment import Augmentation
from unite.data.sampling.transforms import Transform
from unite.settings.layers import flatten
from unite.utils.errors import UserError
from unite.utils.parts import TRANSFORM, part_named


def for_training(cfg: CfgNode) -> Augmentation:
    """Return the augmentation of the training set."""
    if cfg.TRAIN.RANDOM_TURN and (name := task_that_cannot_turn(cfg)):
        raise UserError(
            f"TRAIN.RANDOM_TURN cannot turn the vectors of {name}, since unite does not know which "
            "of their channels points up. Set it to false."
        )
    shared = _of_section(cfg, cfg.TRAIN, cfg.INPUT_SHORT_SIDE)
    turn, paste = cfg.TRAIN.RANDOM_TURN, cfg.TRAIN.RANDOM_PASTE
    return replace(shared, turn=turn, transforms=transforms(cfg), paste=paste)


def for_validation(cfg: CfgNode) -> Augmentation:
    """Return the augmentation of the validation set, which by default changes nothing."""
    return _of_section(cfg, cfg.TEST, short_side=0)


def transforms(cfg: CfgNode) -> list[Transform]:
    """Return the transforms of TRAIN.AUGMENT. Only training needs their plug-ins."""
    return [
        part_named(TRANSFORM, name, "TRAIN.AUGMENT")(**options_of(flatten(cfg), name))
        for name in cfg.TRAIN.AUGMENT
    ]


def task_that_cannot_turn(cfg: CfgNode) -> str | None:
    """Return a task whose labels are directions in axes that are not known, if there is one."""
    for name, task in build.tasks(cfg).items():
        if isinstance(kind := task.label_kind, NormalMap):
            if kind.x_channel or normal_axes(flatten(cfg)) != USUAL_AXES:
                return name
        elif min(task.mirror_signs) < 0 and not isinstance(kind, ObjectMap):
            return name
    return None


def _of_section(cfg: CfgNode, section: CfgNode, short_side: int) -> Augmentation:
    return Augmentation(
        size=tuple(section.OUTPUT_SIZE),
        short_side=short_side,
        scale_range=tuple(cfg.TRAIN.SCALE_RANGE) if section.RANDOM_SCALE else (1.0, 1.0),
        mirror=section.RANDOM_MIRROR,
        random_crop=section.RANDOM_CROP,
        jitter=section.RANDOM_JITTER,
    )
