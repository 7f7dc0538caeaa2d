"""Predicting for one source into arrays, with the values that `unite predict` would write."""

import numpy as np
import torch
from torch import Tensor

from unite.data.sources import Source
from unite.data.sources.inputs import Depth, InputReader, read_photo
from unite.inference.doubt import doubt_of
from unite.inference.familiarity import Familiarity, joined_tables
from unite.inference.objects import object_tasks
from unite.inference.predict.flags import flags_of, tell_flags
from unite.inference.predict.images import predict_image, predictions_from_kept, take_objects
from unite.inference.predict.parts import is_in_parts
from unite.inference.predict.rasters import RasterPredictor
from unite.inference.scale import Scale, is_mosaic, predictor_for, raster_scale
from unite.inference.trained import Trained
from unite.inference.writers.base import strip_rows
from unite.utils.logs import log
from unite.utils.paging import empty_tensor


def predict_arrays(
    trained: Trained, source: Source, depth: Depth, confidence: bool, doubt: bool = False
) -> dict[str, np.ndarray]:
    """Return each task's prediction, and with `confidence` each segmentation's NAME_confidence.

    A task with objects also gets NAME_classes and NAME_scores. `Model.predict` says what `doubt`
    adds. Without it, an image that is blank or unfamiliar is logged.
    """
    scale, reading = (
        raster_scale(trained, source),
        (trained.cfg.INPUT_STRETCH, trained.bands, depth),
    )
    if scale and is_in_parts(source, scale):
        reader = InputReader(source, *reading)
        predictions, familiarity = _from_parts(trained, reader, scale, confidence or doubt)
    else:
        image = read_photo(source, *reading, is_mosaic(trained, source, scale))
        valid = None if image.valid.all() else torch.tensor(image.valid)
        pixels, predictor = image.tensor(), predictor_for(trained, source.size, scale).summarising()
        del image  # a second copy of the pixels
        predictions = predict_image(
            predictor, trained.tasks, pixels, trained.device, confidence or doubt, valid
        )
        familiarity = trained.training_features.judge_seen(predictor)
    tables = take_objects(predictions, trained.tasks)
    arrays = {name: task.as_array(predictions[name]) for name, task in trained.tasks.items()}
    for name, task in object_tasks(trained.tasks).items():
        arrays[f"{name}_classes"] = np.array(task.object_classes.names)[tables[name].classes]
        arrays[f"{name}_scores"] = tables[name].scores
    if confidence:
        arrays |= {name: x.numpy() for name, x in predictions.items() if name not in trained.tasks}
    if doubt:
        strips = (
            {k: x[..., r, :] for k, x in predictions.items()} for r in strip_rows(source.size)
        )
        return arrays | _as_arrays(
            doubt_of(strips, trained.tasks, tables, familiarity), familiarity
        )
    for flag in flags_of(source, familiarity):
        if repr(flag) not in trained.told:  # since a video's arrays all have one name
            trained.told.add(repr(flag))
            tell_flags([flag])
    return arrays


def _as_arrays(doubt: float, familiarity: Familiarity) -> dict[str, np.ndarray]:
    verdict, novelty, _, descriptor, _ = familiarity
    return {
        "doubt": np.array(doubt),
        "familiarity": np.array(verdict),
        "novelty": np.array(novelty, float),
        "descriptor": np.zeros(0, np.float32) if descriptor is None else descriptor,
    }


def _from_parts(
    trained: Trained, reader: InputReader, scale: Scale, confidence: bool
) -> tuple[dict[str, Tensor], Familiarity]:
    """Predict a large raster part by part, so that only the predictions are held whole."""
    for doubt in reader.doubts():
        log.warning("%s: %s.", reader.source, doubt)
    predictor = RasterPredictor(trained, reader, scale, confidence)
    wholes: dict[str, Tensor] = {}
    with_objects = object_tasks(trained.tasks)
    valid = empty_tensor(reader.size, torch.bool) if with_objects else None
    for (top, left, height, width), predictions, valid_in_part in predictor.blocks(predictor.parts):
        place = slice(top, top + height), slice(left, left + width)
        if valid is not None:
            valid[place] = valid_in_part
        for name, values in predictions.items():
            if name not in wholes:
                wholes[name] = empty_tensor((*values.shape[:-2], *reader.size), values.dtype)
            wholes[name][..., place[0], place[1]] = values
    fields = {name: wholes[name] for name in with_objects}
    wholes |= predictions_from_kept(fields, trained.tasks, predictor.stride, valid)
    return wholes, trained.training_features.judge(joined_tables(predictor.window_tables.values()))
