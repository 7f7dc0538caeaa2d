"""What the formats of annotation tools share."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

import numpy as np
from torch import Tensor

from unite.data.formats.class_names import BACKGROUND
from unite.data.labels import VOID
from unite.data.sources import Source
from unite.inference.objects import object_tasks
from unite.inference.trained import Trained
from unite.inference.writers.base import PredictedImage, Writer
from unite.tasks.overlays import photo_tile
from unite.utils.errors import UserError


class PolygonWriter(Writer):
    """Writes one task as polygons, with a copy of each image to correct them on.

    A task with objects stands for the segmentation that gives their classes too. Its objects take
    the place of the countable classes' regions, and the other classes keep theirs.

    Attributes:
        segmentation: The task that `regions` come from, or "" if the model has only objects.
        class_names: The classes that `regions` has.
        no_data: Its value for the pixels that have no class.
        object_names: The classes of the objects, if the task has any.
    """

    format: ClassVar[str]

    def __init__(self, model: Trained, task: str) -> None:
        super().__init__(model)
        self.task = self.segmentation = task
        self.object_names: list[str] = []
        self._countable: list[int] = []
        if with_objects := object_tasks(self.tasks).get(task):
            self.segmentation, classes = with_objects.classes_from, with_objects.object_classes
            self.object_names, self._countable = classes.names, classes.places
        self.class_names, self.no_data = [BACKGROUND, *self.object_names], VOID
        if self.segmentation:
            self.class_names = model.task_class_names[self.segmentation]
            self.no_data = int(self.tasks[self.segmentation].no_data)
        self.folder = self.format if len(_outlined_tasks(model)) == 1 else f"{self.format}/{task}"

    @classmethod
    def for_model(cls, model: Trained) -> Sequence[Writer]:
        if not (tasks := _outlined_tasks(model)):
            raise UserError(
                f"--format {cls.format} needs a segmentation or objects, which this model lacks."
            )
        return [cls(model, task) for task in tasks]

    def regions(self, predictions: Mapping[str, Tensor]) -> np.ndarray:
        """Return the mask of the classes that are not countable.

        The others' pixels are background, or have no data if there is no such class.
        """
        if not self.segmentation:
            return np.zeros(predictions[self.task].shape, np.uint8)
        mask = self.tasks[self.segmentation].as_array(predictions[self.segmentation])
        if not self._countable:
            return mask
        names = [name.lower() for name in self.class_names]
        values = np.arange(np.iinfo(mask.dtype).max + 1, dtype=mask.dtype)
        values[self._countable] = names.index(BACKGROUND) if BACKGROUND in names else self.no_data
        return values[mask]

    def ids(self, predictions: Mapping[str, Tensor]) -> np.ndarray | None:
        """Return the objects' ids, or None for a segmentation alone."""
        return predictions[self.task].numpy() if self.object_names else None

    def class_and_score(self, image: PredictedImage, object_id: int) -> tuple[str, float]:
        """Return the name of an object's class, and its score."""
        classes, scores = image.objects[self.task]
        return self.object_names[classes[object_id - 1]], round(float(scores[object_id - 1]), 4)

    def copy_name(self, name: str, source: Source) -> str:
        """Return the file name of an image's copy."""
        if file := _plain_file(source):
            return name + file.suffix.lower()
        return f"{name}.png" if self.model.cfg.INPUT_STRETCH else f"{name}.jpg"

    def write_copy(self, image: PredictedImage, path: Path) -> None:
        if file := _plain_file(image.source):
            shutil.copyfile(file, path)
        else:
            photo_tile(image.rgb).save(path, quality=95)


def _outlined_tasks(model: Trained) -> list[str]:
    """Return the tasks with objects, and the segmentations that none of those stands for."""
    with_objects = object_tasks(model.tasks)
    included = {task.classes_from for task in with_objects.values()}
    return [*with_objects, *(task for task in model.task_class_names if task not in included)]


def _plain_file(source: Source) -> Path | None:
    """Return the image's file, if every annotation tool would show it alike."""
    if source.file and source.file.suffix.lower() in (".jpg", ".jpeg", ".png"):
        with suppress(UserError):  # which is reported when the image is read
            if (header := source.header).orientation == 1 and not header.deep:
                return source.file
    return None
