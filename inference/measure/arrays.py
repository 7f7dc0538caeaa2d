"""The subject of masks that are in memory, such as those that `Model.predict` returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from unite.data.formats.class_names import BACKGROUND
from unite.data.labels import VOID
from unite.data.sources import Source
from unite.data.sources.source import ArraySource
from unite.inference.measure.subjects import Layers, Legend, Masks, Subject, from_whole
from unite.tasks.objects.classes import OBJECT
from unite.utils.errors import UserError

_NO_DATA = (VOID, 2**15 - 1, -1)


def stated_subject(masks: Any, class_names: Sequence[str], image: Source | None) -> Subject:
    """Return the subject of one mask, or of arrays by task, of which no model is known."""
    arrays = dict(masks) if isinstance(masks, Mapping) else {"seg": masks}
    seg, objects = (task if task in arrays else "" for task in ("seg", "instances"))
    if not (seg or objects):
        raise UserError(
            f"The arrays are {', '.join(map(str, arrays)) or 'none'}. Give `seg` or `instances`, "
            "or for other tasks use Model.measure."
        )
    if seg and not class_names:
        if np.asarray(arrays[seg]).dtype != bool:
            raise UserError(
                "The mask's classes have no names. Give class_names, such as model.class_names. "
                'Or for a mask of objects, give {"instances": ids}.'
            )
        class_names = [BACKGROUND, OBJECT]
    return array_subject(arrays, [Legend(seg, objects, list(class_names) if seg else ())], image)


def array_subject(
    arrays: Mapping[str, Any], legends: Sequence[Legend], image: Source | None
) -> Subject:
    """Return the subject of arrays by task, with the objects' classes and scores if they fit."""
    tasks = [task for legend in legends for task in (legend.segmentation, legend.objects) if task]
    maps = {task: _checked(arrays.get(task), task) for task in tasks}
    source = image or ArraySource(maps[tasks[0]], f"The {tasks[0]}")
    for task, values in maps.items():
        if values.shape != source.size:
            raise UserError(
                f"The {task} is {values.shape[0]}×{values.shape[1]}, but {source} is "
                f"{source.size[0]}×{source.size[1]}. Give both at one size."
            )
    masks = [_masks({**arrays, **maps}, legend) for legend in legends]
    name = source.file.stem if source.file else ""
    return Subject(name, source, masks, has_image=image is not None)


def _checked(array: Any, task: str) -> np.ndarray:
    values = np.asarray(array)
    if values.ndim != 2 or not values.size or values.dtype.kind not in "biu":
        raise UserError(
            f"The {task} holds {values.dtype} of shape {values.shape}. Give H×W whole numbers."
        )
    return values.astype(np.uint8) if values.dtype == bool else values


def _masks(arrays: Mapping[str, Any], legend: Legend) -> Masks:
    seg, n_classes = legend.segmentation, len(legend.class_names)
    classes = arrays[seg] if seg else (arrays[legend.objects] < 0) * np.uint8(VOID)
    others = np.unique(classes[(classes < 0) | (classes >= n_classes)]) if seg else ()
    if wrong := [value for value in others if value not in _NO_DATA]:
        raise UserError(
            f"The {seg} holds the value {wrong[0]}, but class_names has {n_classes} classes. Name "
            f"them all, and mark pixels with no data by {VOID} or -1."
        )
    if len(others) and n_classes < VOID:
        classes = np.where(classes < 0, VOID, classes.clip(max=VOID)).astype(np.uint8)
    if not legend.objects:
        shares = arrays.get(f"{seg}_confidence")
        levels = None if shares is None else np.round(255 * np.asarray(shares)).astype(np.uint8)
        return Masks(legend, from_whole(Layers(classes, confidence=levels)))
    ids = arrays[legend.objects]
    names, scores = (arrays.get(f"{legend.objects}_{key}") for key in ("classes", "scores"))
    if scores is not None and len(scores) < ids.max():  # the user has added objects
        scores = None
    if names is None or len(names) < ids.max():
        return Masks(legend, from_whole(Layers(classes, ids)), None, scores)
    places = {name: place for place, name in enumerate(legend.object_classes.names)}
    if unknown := set(map(str, names)) - places.keys() - {OBJECT}:
        raise UserError(f"An object has the class {min(unknown)!r}. Add that to class_names.")
    stated = np.array([places.get(name, len(places) - 1) for name in names], np.int32)
    return Masks(legend, from_whole(Layers(classes, ids)), stated, scores)
