"""The probability of each pixel's predicted class."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from unite.data.sources import Source
from unite.inference.trained import Trained
from unite.inference.writers.base import PredictedImage, Writer
from unite.utils.errors import UserError
from unite.utils.parts import register


@register("confidence")
class ConfidenceWriter(Writer):
    """Writes confidence/TASK/NAME.png, in which 255 stands for 1."""

    needs_confidence = True

    def __init__(self, model: Trained) -> None:
        super().__init__(model)
        if not model.task_class_names:
            raise UserError("--format confidence needs a segmentation, which this model lacks.")

    def files(self, name: str, source: Source) -> Mapping[str, str]:
        return {task: f"confidence/{task}/{name}.png" for task in self.model.task_class_names}

    def write(self, image: PredictedImage, paths: Mapping[str, Path]) -> None:
        for task, path in paths.items():
            shares = (strip.predictions[f"{task}_confidence"] for strip in image.strips())
            levels = [(255 * share).round().byte().numpy() for share in shares]
            Image.fromarray(np.concatenate(levels)).save(path)
