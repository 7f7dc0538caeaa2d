"""The subjects of a labelled data set: every image once, at its own resolution."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from yacs.config import CfgNode

from unite.building import build
from unite.building.datasets import DATASETS, own_folder
from unite.building.named_tasks import labels_of
from unite.data.frames import ForTasks, Frames
from unite.data.labels import VOID, DepthMap
from unite.data.labels.object_map import of_classes
from unite.data.layouts.folder import Folder
from unite.data.preflight import refuse_one_class, refuse_problems, skipped_as_incomplete
from unite.data.scenes.frames import Scenes
from unite.data.sources import Source
from unite.inference.measure.cameras import first_task
from unite.inference.measure.depths import Sensor
from unite.inference.measure.maps import at_labels_resolution, scene_subject
from unite.inference.measure.subjects import (
    Depths,
    Layers,
    Legend,
    Masks,
    Subject,
    from_whole,
    legends_of,
)
from unite.inference.predict.names import name_predictions
from unite.settings.layers import flatten
from unite.tasks import Task
from unite.utils.errors import UserError
from unite.utils.files import sha256_of
from unite.utils.logs import log
from unite.utils.progress import track

_ROLES = ("train", "val", "test")


def labelled_subjects(cfg: CfgNode) -> Iterator[Subject]:
    """Yield each labelled image of all splits."""
    values, tasks = flatten(cfg), build.tasks(cfg)
    if not (legends := legends_of(tasks)):
        raise UserError(f"{cfg.DATASET_DIR} has no labels of classes or objects to measure.")
    folder = own_folder(values) if cfg.DATASET_NAME == "folder" else None
    if folder and isinstance(scenes := folder.reader, Scenes):
        yield from _scenes(scenes, folder, legends[0], tasks, values)
        return
    with_depth = _with_depth(values, folder, first_task(tasks, DepthMap))
    tasks = {n: tasks[n] for legend in legends for n in (legend.segmentation, legend.objects) if n}
    images = _labelled_images(values, folder, tasks)
    names = _names([frames.source(index) for frames, index in images])
    for name, (frames, index) in track(list(zip(names, images, strict=True)), "measuring", "image"):
        try:
            masks = [_masks(frames, index, legend, tasks) for legend in legends]
        except UserError as error:
            if not cfg.SKIP_BAD_FRAMES:
                raise
            log.warning("Skipped: %s", error)
            continue
        depths = Depths(with_depth.get(frames.name(index)), camera=partial(frames.camera, index))
        subject = Subject(name, frames.source(index), list(filter(None, masks)), settings=values)
        yield replace(subject, depths=depths)


def _with_depth(values: Mapping[str, Any], folder: Folder | None, task: str) -> dict[str, Sensor]:
    """Return the reader of each image's depth, by the image's name. Some may have none."""
    if not task:
        return {}
    label = labels_of(values, task)
    return {
        frames.name(index): partial(frames.label, index, label, size=None)
        for frames in (_opened(values, folder, role, [label]) for role in _roles(values))
        for index in range(len(frames))
        if label in frames.labelled(index)
    }


def _scenes(
    scenes: Scenes,
    folder: Folder,
    legend: Legend,
    tasks: Mapping[str, Task],
    values: Mapping[str, Any],
) -> Iterator[Subject]:
    labels = scenes.labels
    if labels.missing and not values["SKIP_BAD_FRAMES"]:
        raise UserError(labels.missing[0])
    for warning in (*labels.missing, *labels.warnings):
        log.warning(warning)
    kind: Any = tasks[legend.segmentation].label_kind if legend.segmentation else None
    names = _names([one.scene.source for one in labels.scenes])
    named = list(zip(names, map(at_labels_resolution, labels.scenes), strict=True))
    for name, one in track(named, "measuring", "scene"):
        classes = partial(scenes.mask_on, one, kind=kind, void=folder.void_uncovered)
        yield replace(scene_subject(name, one, legend, classes if kind else None), settings=values)


def _labelled_images(
    values: Mapping[str, Any], folder: Folder | None, tasks: Mapping[str, Task]
) -> list[tuple[Frames, int]]:
    """Return each image that has masks or shapes, as its split's frames and its index there."""
    images: dict[str, tuple[Frames, int]] = {}
    n_unlabelled = n_with_points = 0
    for frames in _splits(values, folder, tasks):
        for index in range(len(frames)):
            if not (files := frames.labelled(index)):
                n_unlabelled += 1
            elif folder and folder.is_only_points(frames.name(index), next(iter(files.values()))):
                n_with_points += 1
            else:
                images.setdefault(frames.name(index), (frames, index))
    if not images and (n_with_points or (folder and folder.point_rows)):
        raise UserError(
            f"The labels of {values['DATASET_DIR']} are points, which have no area. Train on them, "
            "and then measure with `unite predict RUN photos --out results --format csv`."
        )
    if not images:
        raise UserError(
            f"{values['DATASET_DIR']} has no labelled image, and no predictions. `unite check` "
            "says what it lacks. To measure photos, use `unite predict` with --format csv."
        )
    if n_left_out := n_unlabelled + n_with_points:
        log.warning("%d images have no label or only points, and get no rows.", n_left_out)
    return _without_copies(list(images.values()))


def _splits(
    values: Mapping[str, Any], folder: Folder | None, tasks: Mapping[str, Task]
) -> Iterator[Frames]:
    labels = {name: labels_of(values, name) for name in tasks}
    kinds = {name: task.label_kind for name, task in tasks.items()}
    for role in _roles(values):
        opened = _opened(values, folder, role, list(labels.values()))
        refuse_problems(frames := ForTasks(opened, labels), values["SKIP_BAD_FRAMES"])
        refuse_one_class(frames, kinds, {n: task.class_names for n, task in tasks.items()}, False)
        for warning in (*frames.warnings, *skipped_as_incomplete(frames, role)):
            log.warning(warning)
        yield frames


def _roles(values: Mapping[str, Any]) -> list[str]:
    data = DATASETS[values["DATASET_NAME"]]
    return [role for role in _ROLES if data.has_split(values, role)] or ["train"]


def _opened(
    values: Mapping[str, Any], folder: Folder | None, role: str, labels: Sequence[str]
) -> Frames:
    if folder:  # in this way, no points are painted over the masks
        return replace(folder, to_label=True).open(role, labels)
    return DATASETS[values["DATASET_NAME"]].open(values, role, labels)


def _without_copies(images: Sequence[tuple[Frames, int]]) -> list[tuple[Frames, int]]:
    """Leave out each image whose file has the name and the bytes of one in an earlier split."""
    kept, by_name = [], dict[str, list[tuple[Frames, Path]]]()
    for frames, index in images:
        source = frames.source(index)
        if file := source.file:
            namesakes = by_name.setdefault(source.name.removeprefix(str(file.parent)), [])
            earlier = [path for split, path in namesakes if split is not frames]
            if earlier and sha256_of(file) in map(sha256_of, earlier):
                continue
            namesakes.append((frames, file))
        kept.append((frames, index))
    if n_copies := len(images) - len(kept):
        log.warning("%d images are in two splits, and are measured once.", n_copies)
    return kept


def _names(sources: Sequence[Source]) -> list[str]:
    """Name the images as `predict` would, so that the tables of both can be joined."""
    if not all(source.file for source in sources):
        return [source.name for source in sources]
    files = list(dict.fromkeys(source.file for source in sources if source.file))
    stems: dict[Path | None, str] = dict(zip(files, name_predictions(files), strict=True))
    pages = (getattr(source, "page", None) for source in sources)
    return [
        stems[source.file] + ("" if page is None else f"/{page:04d}")
        for source, page in zip(sources, pages, strict=True)
    ]


def _masks(frames: Frames, index: int, legend: Legend, tasks: Mapping[str, Task]) -> Masks | None:
    """Read an image's labels for one legend. An image may lack either of them."""
    size, present = frames.source(index).size, frames.labelled(index)
    classes, ids = (
        frames.label(index, name, tasks[name].label_kind, size) if name in present else None
        for name in (legend.segmentation, legend.objects)
    )
    if ids is None:
        if classes is None:
            return None
        return Masks(legend._replace(objects=""), from_whole(Layers(classes)))
    if classes is None:
        valid = np.where(ids < 0, np.uint8(VOID), np.uint8(0))
        return Masks(Legend("", legend.objects, ()), from_whole(Layers(valid, ids)))
    void = int(tasks[legend.segmentation].label_kind.invalid)
    if len(places := legend.object_classes.places) < len(legend.class_names) - 1:
        ids = of_classes(ids, classes, places, void)
    return Masks(legend, from_whole(Layers(classes, ids)))
