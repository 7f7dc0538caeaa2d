"""From settings to a run's training and validation sets."""

import logging

from yacs.config import CfgNode

from data.augment import Augmentation
from data.checks import refuse_ignored_foreground, refuse_problems, try_some
from data.frames import Frames, Subset, hold_out
from data.labels import LabelKind
from data.samples import Samples
from experiments import build
from experiments.class_names import check_class_names
from experiments.datasets import DATASETS
from experiments.schema import ENCODINGS, SCHEMA
from experiments.settings import flatten
from utils.errors import UserError
from utils.survey import Survey

log = logging.getLogger("unite")


def training_samples(cfg: CfgNode, seed: int) -> Samples:
    """Checked as far as that is cheap."""
    frames = _sound_split(cfg, "train")
    refuse_ignored_foreground(frames, _kinds(cfg))
    for warning in (*frames.warnings, *try_some(frames, _kinds(cfg))):
        log.warning(warning)
    if cfg.TRAIN.HOLDOUT:
        frames, _ = hold_out(frames, cfg.TRAIN.HOLDOUT)
    return _samples(cfg, frames, cfg.TRAIN, cfg.INPUT_SHORT_SIDE, seed)


def validation_samples(cfg: CfgNode) -> Samples:
    """At the labels' own resolution, and the same whatever the run's seed."""
    if cfg.TRAIN.HOLDOUT:
        _, frames = hold_out(_sound_split(cfg, "train"), cfg.TRAIN.HOLDOUT)
    else:
        frames = _sound_split(cfg, "val")
    warnings = list(frames.warnings)
    if cfg.TEST.LIMIT:
        frames = Subset(frames, range(min(cfg.TEST.LIMIT, len(frames))))
    for warning in (*warnings, *try_some(frames, _kinds(cfg))):
        log.warning(warning)
    return _samples(cfg, frames, cfg.TEST, short_side=0, seed=0)


def survey(cfg: CfgNode) -> Survey:
    """Read every file. With a hold-out, the data set need have no validation split."""
    found = Survey(build.tasks(cfg))
    for split in ("val", "train"):
        try:
            frames = _split(cfg, split)
        except UserError as error:
            if split == "train" or not cfg.TRAIN.HOLDOUT:
                found.problems = list(dict.fromkeys([*found.problems, str(error)]))
            continue
        if split == "train" or len(frames) or not cfg.TRAIN.HOLDOUT:
            found.add(split, frames)
    return found


def _split(cfg: CfgNode, split: str) -> Frames:
    check_class_names(cfg)
    frames, values = DATASETS[cfg.DATASET_NAME].open(cfg, split), flatten(cfg)
    for key in () if frames.encoded_as_set else ENCODINGS:
        if values[key] != SCHEMA[key].default:
            raise UserError(
                f"{key} is set, but this layout of {cfg.DATASET_NAME} has its own encoding. "
                f"Set it back to {SCHEMA[key].default}."
            )
    return frames


def _sound_split(cfg: CfgNode, split: str) -> Frames:
    refuse_problems(frames := _split(cfg, split))
    return frames


def _kinds(cfg: CfgNode) -> dict[str, LabelKind]:
    return {name: task.label_kind for name, task in build.tasks(cfg).items()}


def _samples(cfg: CfgNode, frames: Frames, section: CfgNode, short_side: int, seed: int) -> Samples:
    augmentation = Augmentation(
        size=tuple(section.OUTPUT_SIZE),
        short_side=short_side,
        scale_range=tuple(cfg.TRAIN.SCALE_RANGE) if section.RANDOM_SCALE else (1.0, 1.0),
        mirror=section.RANDOM_MIRROR,
        random_crop=section.RANDOM_CROP,
        jitter=section.RANDOM_JITTER,
    )
    return Samples(frames, _kinds(cfg), augmentation, seed)
