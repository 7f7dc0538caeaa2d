"""The probability of each pixel's predicted class."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from unite.data.sources import Source
from unite.inference.trained import Trained
from unite.inference.writers.base import PredictedImage, Writer
from unite.inference.writers.geotiff import GeoTiff, geotiff_files, gets_geotiffs
from unite.utils.errors import UserError
from unite.utils.parts import register


@register("confidence")
class ConfidenceWriter(Writer):
    """Writes confidence/TASK/NAME.png or .tif, in which 255 stands for 1, and 0 for no data."""

    needs_confidence = True

    def __init__(self, model: Trained) -> None:
        super().__init__(model)
        if not model.task_class_names:
            raise UserError("--format confidence needs a segmentation, which this model lacks.")

    def files(self, name: str, source: Source) -> Mapping[str, str]:
        stems = {task: f"confidence/{task}/{name}" for task in self.model.task_class_names}
        if gets_geotiffs(source):
            return geotiff_files(stems, source)
        return {task: f"{stem}.png" for task, stem in stems.items()}

    def needs_whole(self, source: Source) -> bool:
        return not gets_geotiffs(source)

    def write(self, image: PredictedImage, paths: Mapping[str, Path]) -> None:
        for task in self.model.task_class_names:
            name = f"{task}_confidence"
            if gets_geotiffs(image.source):
                with GeoTiff(paths, task, image.source, name, no_data=0) as file:
                    for window, predictions, valid in image.blocks():
                        file.write(window, _levels(predictions[name]).clip(min=1), valid.numpy())
            else:
                levels = [_levels(strip.predictions[name]) for strip in image.strips()]
                Image.fromarray(np.concatenate(levels)).save(paths[task])


def _levels(shares: Tensor) -> np.ndarray:
    return (255 * shares).round().byte().numpy()
