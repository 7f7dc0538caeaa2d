"""From settings to a run's training and validation sets."""

import logging

from PIL import Image
from yacs.config import CfgNode

from unite.data.augment import Augmentation
from unite.data.frames import ForTasks, Frames, Subset, hold_out, spread
from unite.data.labels import LabelKind
from unite.data.preflight import (
    check_hold_out,
    refuse_ignored_foreground,
    refuse_problems,
    try_some,
)
from unite.data.samples import Samples
from unite.settings import build
from unite.settings.datasets import DATASETS
from unite.settings.layers import flatten
from unite.settings.named_tasks import check_class_names, labels_of
from unite.settings.schema import ENCODING, has, setting_of
from unite.tasks.sheet import draw_sheet
from unite.tasks.survey import Survey
from unite.utils.errors import UserError
from unite.utils.memory import reuse_freed_memory

log = logging.getLogger("unite")

_SHEET_ROWS = 8


def training_samples(cfg: CfgNode, seed: int) -> Samples:
    """Checked as far as that is cheap, as is the validation set."""
    frames = _sound_split(cfg, "train")
    for warning in frames.warnings:
        log.warning(warning)
    if cfg.TRAIN.HOLDOUT:
        frames, _ = _hold_out(cfg, frames)
    return _samples(cfg, frames, cfg.TRAIN, cfg.INPUT_SHORT_SIDE, seed, cfg.TRAIN.VIEWS)


def validation_samples(cfg: CfgNode) -> Samples:
    """At the labels' own resolution, and the same whatever the run's seed."""
    if cfg.TRAIN.HOLDOUT:
        _, frames = _hold_out(cfg, _sound_split(cfg, "train"))
    else:
        frames = _sound_split(cfg, "val")
    for warning in frames.warnings:
        log.warning(warning)
    if cfg.TEST.LIMIT:
        frames = Subset(frames, range(min(cfg.TEST.LIMIT, len(frames))))
    return _samples(cfg, frames, cfg.TEST, short_side=0, seed=0)


def training_sheet(cfg: CfgNode) -> Image.Image:
    """Some augmented samples, with their labels."""
    samples = training_samples(cfg, seed=0)
    shown = [samples.load(index) for index in spread(samples.frames, _SHEET_ROWS)]
    return draw_sheet(build.tasks(cfg), [sample["image"] for sample in shown], labels=shown)


def survey(cfg: CfgNode) -> Survey:
    """Read every file that a run would, whatever TEST.LIMIT is."""
    reuse_freed_memory()
    found = Survey(build.tasks(cfg))
    for split in ("train",) if cfg.TRAIN.HOLDOUT else ("val", "train"):
        parts = {}
        with found.noting_errors():
            parts[split] = frames = _split(cfg, split)
            found.problems += frames.problems
            found.warnings += frames.warnings
            if cfg.TRAIN.HOLDOUT:
                rest, held = _hold_out(cfg, frames)
                parts = {"val": held, "train": rest}
            refuse_ignored_foreground(frames, _kinds(cfg))
        for name, part in parts.items():
            found.add(name, part)
    return found


def _hold_out(cfg: CfgNode, frames: Frames) -> tuple[Frames, Frames]:
    rest, held = hold_out(frames, cfg.TRAIN.HOLDOUT)
    check_hold_out({"training": rest, "validation": held}, cfg.MTL.TASKS)
    return rest, held


def _split(cfg: CfgNode, split: str) -> Frames:
    check_class_names(values := flatten(cfg))
    labels = {name: labels_of(values, task.reads) for name, task in build.tasks(cfg).items()}
    frames = DATASETS[cfg.DATASET_NAME].open(cfg, split, list(dict.fromkeys(labels.values())))
    for key, value in () if frames.encoded_as_set else values.items():
        if has(key, ENCODING) and (setting := setting_of(key)) and value != setting.default:
            raise UserError(
                f"{key} is set, but this layout of {cfg.DATASET_NAME} has its own encoding. "
                f"Set it back to {setting.default}."
            )
    return ForTasks(frames, labels)


def _sound_split(cfg: CfgNode, split: str) -> Frames:
    refuse_problems(frames := _split(cfg, split))
    refuse_ignored_foreground(frames, _kinds(cfg))
    return frames


def _kinds(cfg: CfgNode) -> dict[str, LabelKind]:
    return {name: task.label_kind for name, task in build.tasks(cfg).items()}


def _samples(
    cfg: CfgNode, frames: Frames, section: CfgNode, short_side: int, seed: int, views: int = 0
) -> Samples:
    for warning in try_some(frames, _kinds(cfg)):
        log.warning(warning)
    augmentation = Augmentation(
        size=tuple(section.OUTPUT_SIZE),
        short_side=short_side,
        scale_range=tuple(cfg.TRAIN.SCALE_RANGE) if section.RANDOM_SCALE else (1.0, 1.0),
        mirror=section.RANDOM_MIRROR,
        random_crop=section.RANDOM_CROP,
        jitter=section.RANDOM_JITTER,
    )
    return Samples(frames, _kinds(cfg), augmentation, seed, views)
