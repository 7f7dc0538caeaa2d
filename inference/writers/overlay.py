"""Each prediction over its photo."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from unite.data.sources import Source
from unite.inference.objects import object_tasks
from unite.inference.trained import Trained
from unite.inference.writers.base import PredictedImage, Writer
from unite.inference.writers.geotiff import gets_geotiffs
from unite.tasks import Task
from unite.tasks.colours import class_colours
from unite.tasks.instances import Instances
from unite.tasks.objects.drawing import outlined
from unite.tasks.overlays import overlay, photo_tile
from unite.tasks.sheet import with_legend
from unite.utils.parts import register

_LONGEST = 4096  # pixels, of a large map's overlay
_LONGEST_JPEG = 65500  # pixels
_MOST_OUTLINED = 32_000_000  # pixels, since objects get their overlay unasked


@register("overlay")
class OverlayWriter(Writer):
    """Writes overlay/TASK/NAME.jpg."""

    def files(self, name: str, source: Source) -> Mapping[str, str]:
        return {task: f"overlay/{task}/{name}.jpg" for task in self.tasks}

    def needs_whole(self, source: Source) -> bool:
        return not gets_geotiffs(source)

    def write(self, image: PredictedImage, paths: Mapping[str, Path]) -> None:
        image = image.shrunk(_LONGEST)
        for name, task in self.tasks.items():
            scale = math.sqrt(_MOST_OUTLINED / math.prod(image.size))
            is_shrunk = isinstance(task, Instances) and scale < 1
            picture = overlaid(task, image, round(scale * image.size[0]) if is_shrunk else 0)
            picture.thumbnail((_LONGEST_JPEG, _LONGEST_JPEG))
            picture.save(paths[name], quality=90)


class OutlineWriter(OverlayWriter):
    """Writes the overlays of objects unasked, since a file of ids looks black in most viewers."""

    def __init__(self, model: Trained) -> None:
        super().__init__(model)
        self.tasks = {**object_tasks(model.tasks)}


def overlaid(task: Task, image: PredictedImage, height: int = 0) -> Image.Image:
    """Draw a task's prediction over its photo with a legend, at `height` or at its own size."""
    prediction = image.predictions[task.name]
    return with_legend(overlay(task, image.rgb, prediction, height), task.legend(prediction))


def video_frame(task: Task, image: PredictedImage) -> Image.Image:
    """Draw an overlay for a video. Objects get their classes' colours, since ids would flicker."""
    if not isinstance(task, Instances):
        return overlaid(task, image)
    names, classes = task.object_classes.names, image.objects[task.name].classes
    colours, counts = class_colours(names), np.bincount(classes, minlength=len(names))
    ids = task.as_array(image.predictions[task.name])
    picture = outlined(photo_tile(image.rgb), ids, np.array(colours, np.uint8)[classes])
    return with_legend(
        picture, {f"{names[n]}: {counts[n]}": colours[n] for n in counts.nonzero()[0]}
    )
