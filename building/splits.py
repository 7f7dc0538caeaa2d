"""Building a run's training and validation sets from the settings."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from yacs.config import CfgNode

from unite.building import augmentation, build
from unite.building.classes_by_image import classes_by_image, segmentation_task
from unite.building.datasets import DATASETS, own_folder
from unite.building.named_tasks import check_class_names, class_name_keys, labels_of
from unite.data.account import Account, account_for
from unite.data.formats.class_names import places_of_classes
from unite.data.frames import (
    Countable,
    ForTasks,
    Frames,
    Joined,
    Subset,
    WithoutClasses,
    hold_out,
    spread,
)
from unite.data.geometry.camera import given_camera
from unite.data.labels import ClassMap, LabelKind, ObjectMap
from unite.data.object_checks import judge_objects
from unite.data.preflight import (
    check_hold_out,
    refuse_one_class,
    refuse_problems,
    skipped_as_incomplete,
    try_some,
)
from unite.data.sampling.augment import Augmentation
from unite.data.sampling.samples import Samples, image_sizes
from unite.data.sampling.tiles import Tiles
from unite.data.sources.bands import DEPTH
from unite.data.splits.hold_out import hold_out_scenes
from unite.data.splits.inventory import Inventory, short_hash
from unite.data.splits.near_copies import repeats
from unite.data.splits.seen import Record, Seen
from unite.settings.layers import flatten
from unite.settings.migrations import upgrade_settings
from unite.settings.schema import ENCODING, has, setting_of
from unite.tasks.survey import Survey
from unite.utils.errors import UserError, unknown
from unite.utils.logs import log
from unite.utils.memory import reuse_freed_memory

SPLITS = ("train", "val", "test", "all")
HELD_OUT = 0.15  # the share held out where there is no validation split, and in a search

_N_CAMERAS = 8  # that give the focal length
_MOST_LISTED = 1000  # images of a public data set's split, which may have millions
_NOTHING = Seen()

# With these settings, point labels cover only what was labelled, however the run trains.
_POINTS_AS_SCORED = {
    "LABELS.SPREAD_POINTS": False,
    "INPUT_SHORT_SIDE": 0,
    "LOSS.STRIDE": 1,
    "TRAIN.RANDOM_SCALE": False,
}


class _Division(NamedTuple):
    """The parts of the training split, and warnings about the frames that are in neither."""

    training: Frames
    held_out: Frames  # empty, if the run is validated on the data's validation split
    warnings: list[str]


def training_frames(cfg: CfgNode, seen: Seen = _NOTHING) -> tuple[Frames, Frames]:
    """Return the frames to train on, and those held out from them, which may be none.

    `seen` is what the model that the run starts from has seen.
    """
    frames = _sound_split(cfg, "train", trained_on=True)
    if frames.format:
        log.info("The data set is read as %s.", frames.format)
    _warn(frames, "train")
    if cfg.DATASET_NAME == "folder":
        log.info("%s", _account(cfg, frames).as_line())
    training, held_out, warnings = _divided(cfg, frames, seen)
    for warning in warnings:
        log.warning(warning)
    for warning in _judge_labels(cfg, training, trained_on=True):
        log.warning(warning)
    return training, held_out


def training_samples(cfg: CfgNode, seed: int, frames: Frames | None = None) -> Samples:
    """Return the augmented training set, after the checks that are cheap.

    `frames` are the first of `training_frames`, if the caller has them already.
    """
    frames = training_frames(cfg)[0] if frames is None else frames
    if frames.may_hold_points:
        frames = Subset(frames, [index for index in range(len(frames)) if frames.labelled(index)])
    _try(cfg, frames)
    if cfg.TRAIN.TILES:
        sizes = image_sizes(frames, cfg.SKIP_BAD_FRAMES)
        frames = Tiles(frames, sizes, cfg.TRAIN.OUTPUT_SIZE, _kinds(cfg))
    changes = augmentation.for_training(cfg)
    return Samples(frames, _kinds(cfg), changes, seed, cfg.TRAIN.VIEWS, cfg.SKIP_BAD_FRAMES)


def validation_samples(
    cfg: CfgNode,
    split: str | None = None,
    seen: Seen = _NOTHING,
    unscored: Mapping[str, Sequence[int]] | None = None,
) -> Samples:
    """Return the validation set, at the labels' resolution and the same for every seed.

    `split`, one of SPLITS, replaces the images that a run is validated on. Unless that is `train`
    or `all`, no image is among them that has been `seen` in training. The labels of each task's
    `unscored` classes become void.
    """
    frames = _all_splits(cfg) if split == "all" else _scored_frames(cfg, split, seen)
    if cfg.TEST.LIMIT:
        frames = Subset(frames, range(min(cfg.TEST.LIMIT, len(frames))))
    _try(cfg, frames)
    frames = WithoutClasses(frames, unscored) if unscored else frames
    changes = augmentation.for_validation(cfg)
    return Samples(frames, _kinds(cfg), changes, skip_bad=cfg.SKIP_BAD_FRAMES, scored=True)


def training_as_labelled(cfg: CfgNode) -> Samples:
    """Return every split's frames, with no augmentation or spread points."""
    _warn(_split(cfg, "train"), "train")
    _try(cfg, frames := _all_splits(cfg))
    return Samples(frames, _kinds(cfg), Augmentation(), skip_bad=cfg.SKIP_BAD_FRAMES, scored=True)


def seen_by(record: Record, may_grow: bool = False) -> Seen:
    """Return what a model has seen. Looks that its record lacks are taken from its data, if any."""
    seen = Seen.from_record(record, may_grow)
    if not seen.everything.rows["look"].any() and len(seen.everything):
        with suppress(UserError):
            frames = own_folder(upgrade_settings(flatten(record["settings"]))).open("train", [])
            return seen.with_looks_of(Inventory.of(frames))
    return seen


def listed(cfg: CfgNode, frames: Frames) -> Frames:
    """Return the frames that a checkpoint lists. Of a public data set, that is a sample."""
    return frames if cfg.DATASET_NAME == "folder" else Subset(frames, spread(frames, _MOST_LISTED))


def summary(cfg: CfgNode, frames: Frames) -> dict[str, Any]:
    """Return the entries of a record that tell which images and labels its scores are of."""
    images = Inventory.of(listed(cfg, frames), with_labels=True)
    return {
        "validation_set": f"{len(frames)} images, {short_hash(images.rows['digest'])}",
        "validation_labels": {name: short_hash(sums) for name, sums in images.labels.items()},
    }


def _present_splits(cfg: CfgNode) -> list[str]:
    return [name for name in SPLITS[:3] if has_split(cfg, name)]


def _all_splits(cfg: CfgNode) -> Frames:
    parts = list[Frames]()
    for name in _present_splits(cfg) or ["train"]:
        try:
            parts.append(_sound_split(cfg, name))
        except UserError as error:
            if name != "test" or not parts:  # a test split often has no labels
                raise
            log.warning("The test split is left out. %s", error)
    return Joined(parts)


def _scored_frames(cfg: CfgNode, split: str | None, seen: Seen) -> Frames:
    """Return one split, or else what a run is validated on. `train` leaves out the hold-out."""
    if split and split not in SPLITS:
        raise unknown("the split", split, SPLITS)
    if split == "test" and split not in (present := _present_splits(cfg)):
        raise UserError(f"The data has no test split. Give --split {', '.join(present)} or all.")
    if (not split and share_held_out(cfg)) or (split == "val" and not has_split(cfg, split)):
        held_out = _divided(cfg, frames := _sound_split(cfg, "train"), seen).held_out
        if not cfg.TRAIN.HOLDOUT:
            log.warning(_no_validation(frames, held_out))
        return held_out
    split = split or "val"
    _warn(frames := _sound_split(cfg, split), split)
    if split == "train":
        return _divided(cfg, frames, seen).training
    unseen = seen.without_trained(frames) if cfg.DATASET_NAME == "folder" else frames
    if not len(unseen):
        raise UserError(
            f"The model has trained on every image of the {split} split. Put new images there, or "
            "to score these all the same, give --split all."
        )
    if n_trained := len(frames) - len(unseen):
        log.warning(
            "%d of the %d %s images are not scored, since the model has trained on them.",
            *(n_trained, len(frames), split),
        )
    return unseen


def _divided(cfg: CfgNode, frames: Frames, seen: Seen) -> _Division:
    """Take out of the training split the images that validation repeats, and then the hold-out."""
    frames, warnings = _without_repeats(cfg, frames)
    if not (share := share_held_out(cfg)):
        return _Division(frames, Subset(frames, []), warnings)
    if _is_split_by_content(cfg):
        classes = partial(classes_by_image, flatten(cfg) | _POINTS_AS_SCORED, frames)
        rest, held = hold_out_scenes(
            frames, share, seen, classes if cfg.TRAIN.SPLIT_BY_CLASS else None
        )
        if gap := len(frames) - len(rest) - len(held):
            reason = "As a gap beside the held-out frames of a clip"
            if frames.has_blocks:
                reason = "Since they overlap the held-out blocks"
            warnings.append(f"{reason}, training leaves out {gap} more.")
    else:
        rest, held = hold_out(frames, share)
        held = seen.without_trained(held) if cfg.DATASET_NAME == "folder" else held
    check_hold_out({"training": rest, "validation": held}, cfg.MTL.TASKS)
    return _Division(rest, held, warnings)


def _is_split_by_content(cfg: CfgNode) -> bool:
    """Return whether images are kept apart by content. A benchmark's splits are its publisher's."""
    return cfg.DATASET_NAME == "folder" and cfg.TRAIN.SPLIT_BY_CONTENT


def _without_repeats(cfg: CfgNode, frames: Frames) -> tuple[Frames, list[str]]:
    """Drop the training frames whose images are also in validation, with a warning if any are."""
    if not (_is_split_by_content(cfg) and has_split(cfg, "val")):
        return frames, []
    if not (repeated := repeats(frames, validation := _split(cfg, "val"))):
        return frames, []
    index, original = next(iter(repeated.items()))
    example = f"such as {frames.name(index)}, which repeats {validation.name(original)}"
    if len(repeated) == len(frames):
        raise UserError(
            f"Every training image is also in validation, {example}. Remove the validation split, "
            "so that a share is held out, or put other images there."
        )
    warning = f"{len(repeated)} images are in validation too, and are not trained on, {example}."
    return Subset(frames, [i for i in range(len(frames)) if i not in repeated]), [warning]


def _account(cfg: CfgNode, training: Frames) -> Account:
    """Return which files of the data set a run uses, and why it does not use the others."""
    in_use, set_aside = [rest := _without_repeats(cfg, training)[0]], dict[str, list[Frames]]()
    if rest is not training:
        set_aside["training frames whose images are also in validation"] = [training]
    for split in ("val", "test"):
        with suppress(UserError):  # which is told when that split is used
            if has_split(cfg, split) and (frames := _split(cfg, split)):
                if split == "val" and not cfg.TRAIN.HOLDOUT:
                    in_use.append(frames)
                else:
                    set_aside[f"the {split} split, which only --split {split} scores"] = [frames]
    return account_for(Path(cfg.DATASET_DIR), in_use, set_aside, cfg.DATASET_NAME != "folder")


def has_split(cfg: CfgNode, split: str) -> bool:
    """Return whether the data set has the split `train`, `val` or `test`."""
    return DATASETS[cfg.DATASET_NAME].has_split(flatten(cfg), split)


def focal_length(cfg: CfgNode, frames: Frames) -> float | None:
    """Return the median focal length of a few frames in the network's pixels, if it is known."""
    lengths = []
    for index in spread(frames, _N_CAMERAS):
        with suppress(UserError):
            if camera := given_camera(cfg.CAMERA) or frames.camera(index):
                lengths.append(camera.focal_length(frames.source(index).size, cfg.INPUT_SHORT_SIDE))
    return median(lengths) if lengths else None


def fields_of_view(cfg: CfgNode, frames: Frames) -> list[list[float]]:
    """Return each distinct `Camera.field_of_view` among a few frames, where it is known."""
    fields = set()
    for index in spread(frames, _N_CAMERAS):
        with suppress(UserError):
            if camera := given_camera(cfg.CAMERA) or frames.camera(index):
                fields.add(camera.field_of_view((source := frames.source(index)).size, source))
    return sorted(map(list, fields))


def survey(cfg: CfgNode) -> Survey:
    """Read every file that a run would read, ignoring TEST.LIMIT, and return the findings."""
    reuse_freed_memory()
    findings = Survey(build.tasks(cfg), cfg.SKIP_BAD_FRAMES)
    for split in ("train",) if share_held_out(cfg) else ("val", "train"):
        parts = {}
        with findings.noting_errors():
            parts[split] = frames = _split(cfg, split, trained_on=split == "train")
            findings.add_listing(split, frames)
            if split == "train" and cfg.DATASET_DIR:
                findings.account = _account(cfg, frames)
            if split == "train" and len(frames):
                training, held_out, warnings = _divided(cfg, frames, _NOTHING)
                parts = {"val": held_out, "train": training} if held_out else {"train": training}
                findings.warnings += warnings
                if held_out and not cfg.TRAIN.HOLDOUT:
                    findings.warnings.append(_no_validation(frames, held_out))
                elif not (held_out or _is_split_by_content(cfg)):
                    findings.warnings += _leaks(frames, _split(cfg, "val"))
            findings.warnings += _judge_labels(cfg, parts[split], trained_on=split == "train")
        for name, part in parts.items():
            findings.add(name, part)
    if cfg.DATASET_NAME == "folder" and "seg" in cfg.MTL.TASKS:
        with findings.noting_errors():
            rows = own_folder(flatten(cfg)).point_rows
            findings.skipped_points = sum(not row.point.name for row in rows)
    return findings


def _leaks(training: Frames, validation: Frames) -> list[str]:
    """Return a warning if images are in both splits."""
    repeated = repeats(training, validation)
    pairs = [f"{training.name(i)} ({validation.name(twin)})" for i, twin in repeated.items()]
    warning = (
        f"In {len(pairs)} of {len(training)} train frames the image is also in the validation set, "
        f"which flatters the scores. Remove one copy. See {', '.join(pairs[:3])}."
    )
    return [warning] if pairs else []


def share_held_out(cfg: CfgNode) -> float:
    """Return the share of the training split that is held out for validation, or 0."""
    return cfg.TRAIN.HOLDOUT or (0 if has_split(cfg, "val") else HELD_OUT)


def _no_validation(frames: Frames, held: Frames) -> str:
    """Return the warning that frames are held out because there is no validation split."""
    unit = "blocks" if frames.has_blocks else "images"
    return (
        f"There is no validation split, so {len(held)} of the {len(frames)} {unit} are held out "
        "for it, with their near-copies. TRAIN.HOLDOUT sets the share."
    )


def _split(cfg: CfgNode, split: str, trained_on: bool = False) -> Frames:
    """Open a split with the labels that the tasks read. Only if `trained_on` may points spread."""
    check_class_names(values := flatten(cfg))
    if not trained_on:
        values |= _POINTS_AS_SCORED
    labels = {name: labels_of(values, task.reads) for name, task in build.tasks(cfg).items()}
    read = [*labels.values(), *(band for band in cfg.INPUT_BANDS if band == DEPTH)]
    if countable := _countable(cfg, values, trained_on):
        read.append("seg")
    frames = DATASETS[cfg.DATASET_NAME].open(values, split, list(dict.fromkeys(read)))
    if not frames.encoded_as_set:
        for key, value in values.items():
            if has(key, ENCODING) and (setting := setting_of(key)) and value != setting.default:
                raise UserError(
                    f"{key} is set, but this layout of {cfg.DATASET_NAME} has its own encoding. "
                    f"Set it back to {setting.default}."
                )
    return ForTasks(frames, labels, cfg.INPUT_STRETCH, build.bands(cfg), countable)


def _countable(cfg: CfgNode, values: Mapping[str, Any], trained_on: bool) -> dict[str, Countable]:
    """Return the classes whose objects count, for each task that names some, if there are classes.

    Data that is only scored may lack some of them.
    """
    kinds = _kinds(cfg).items()
    named = {task: k.classes for task, k in kinds if isinstance(k, ObjectMap) and k.classes}
    if not named or (cfg.DATASET_NAME == "folder" and not own_folder(values).has_labels("seg")):
        return {}
    if not (seg := segmentation_task(values, "seg")) or not isinstance(seg.label_kind, ClassMap):
        return {}
    countable = {}
    for task, names in named.items():
        places = places_of_classes(names, seg.class_names)
        present = [place for place in places if place is not None]
        if not present or (trained_on and None in places):
            error = unknown("the class", names[places.index(None)], seg.class_names)
            raise UserError(f"TASKS.{task}.CLASSES: {error}")
        countable[task] = Countable(seg.label_kind, present)
    return countable


def _sound_split(cfg: CfgNode, split: str, trained_on: bool = False) -> Frames:
    """Open a split, and refuse it if it has a known problem."""
    refuse_problems(frames := _split(cfg, split, trained_on), cfg.SKIP_BAD_FRAMES)
    _judge_labels(cfg, frames, trained_on=False)
    return frames


def _judge_labels(cfg: CfgNode, frames: Frames, trained_on: bool) -> list[str]:
    """Refuse labels from which a task would learn nothing or the wrong thing. Return warnings."""
    values = flatten(cfg)
    names = {task: values[key] for task, key in class_name_keys(values).items()}
    by_task = {name: names.get(task.reads, ()) for name, task in build.tasks(cfg).items()}
    refuse_one_class(frames, _kinds(cfg), by_task | names, trained_on)
    of_objects = {t: kind for t, kind in _kinds(cfg).items() if isinstance(kind, ObjectMap)}
    return [w for t, kind in of_objects.items() for w in judge_objects(frames, t, kind, trained_on)]


def _warn(frames: Frames, split: str) -> None:
    for warning in (*frames.warnings, *skipped_as_incomplete(frames, split)):
        log.warning(warning)


def _try(cfg: CfgNode, frames: Frames) -> None:
    """Read a few frames, so that a fault in the files shows before the work starts."""
    for warning in try_some(frames, _kinds(cfg), cfg.SKIP_BAD_FRAMES):
        log.warning(warning)


def _kinds(cfg: CfgNode) -> dict[str, LabelKind]:
    return {name: task.label_kind for name, task in build.tasks(cfg).items()}
