"""What the formats of annotation tools share."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

import numpy as np

from unite.data.sources import Source
from unite.inference.trained import Trained
from unite.inference.writers.base import PredictedImage, Writer
from unite.tasks.overlays import photo_tile
from unite.utils.errors import UserError


class PolygonWriter(Writer):
    """Writes one segmentation as polygons, with a copy of each image to correct them on."""

    format: ClassVar[str]

    def __init__(self, model: Trained, task: str) -> None:
        super().__init__(model)
        self.task, self.class_names = task, model.task_class_names[task]
        self.folder = self.format if len(model.task_class_names) == 1 else f"{self.format}/{task}"

    @classmethod
    def for_model(cls, model: Trained) -> Sequence[Writer]:
        if not model.task_class_names:
            raise UserError(f"--format {cls.format} needs a segmentation, which this model lacks.")
        return [cls(model, task) for task in model.task_class_names]

    def mask(self, image: PredictedImage) -> np.ndarray:
        return self.tasks[self.task].as_array(image.predictions[self.task])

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


def _plain_file(source: Source) -> Path | None:
    """Return the image's file, if every annotation tool would show it alike."""
    if source.file and source.file.suffix.lower() in (".jpg", ".jpeg", ".png"):
        with suppress(UserError):  # which is reported when the image is read
            if (header := source.header).orientation == 1 and not header.deep:
                return source.file
    return None
