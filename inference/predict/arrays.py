"""Predicting for one source into arrays, with the values that `unite predict` would write."""

import numpy as np
import torch
from torch import Tensor

from unite.data.sources import Source
from unite.data.sources.inputs import Depth, InputReader, read_photo
from unite.inference.objects import object_tasks
from unite.inference.predict.images import predict_image, predictions_from_kept, take_objects
from unite.inference.predict.parts import is_in_parts
from unite.inference.predict.rasters import RasterPredictor
from unite.inference.scale import Scale, is_mosaic, predictor_for, raster_scale
from unite.inference.trained import Trained
from unite.utils.logs import log
from unite.utils.paging import empty_tensor


def predict_arrays(
    trained: Trained, source: Source, depth: Depth, confidence: bool
) -> dict[str, np.ndarray]:
    """Return each task's prediction, and with `confidence` each segmentation's NAME_confidence.

    A task with objects also gets NAME_classes and NAME_scores.
    """
    scale, reading = (
        raster_scale(trained, source),
        (trained.cfg.INPUT_STRETCH, trained.bands, depth),
    )
    if scale and is_in_parts(source, scale):
        predictions = _from_parts(trained, InputReader(source, *reading), scale, confidence)
    else:
        image = read_photo(source, *reading, is_mosaic(trained, source, scale))
        valid = None if image.valid.all() else torch.tensor(image.valid)
        pixels, predictor = image.tensor(), predictor_for(trained, source.size, scale)
        del image  # a second copy of the pixels
        predictions = predict_image(
            predictor, trained.tasks, pixels, trained.device, confidence, valid
        )
    tables = take_objects(predictions, trained.tasks)
    arrays = {name: task.as_array(predictions.pop(name)) for name, task in trained.tasks.items()}
    for name, task in object_tasks(trained.tasks).items():
        arrays[f"{name}_classes"] = np.array(task.object_classes.names)[tables[name].classes]
        arrays[f"{name}_scores"] = tables[name].scores
    return arrays | {name: values.numpy() for name, values in predictions.items()}


def _from_parts(
    trained: Trained, reader: InputReader, scale: Scale, confidence: bool
) -> dict[str, Tensor]:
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
    return wholes | predictions_from_kept(fields, trained.tasks, predictor.stride, valid)
