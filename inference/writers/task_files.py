"""Each task's own file, which `unite score` reads."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from unite.data.marks.pixels import mark
from unite.data.sources import Source
from unite.inference.writers.base import PredictedImage, Writer
from unite.inference.writers.geotiff import GeoTiff, geotiff_files, gets_geotiffs
from unite.utils.parts import register


class TaskFileWriter(Writer):
    """Writes TASK/NAME in the format that each task chooses, or for a map as a GeoTIFF."""

    def files(self, name: str, source: Source) -> Mapping[str, str]:
        if not gets_geotiffs(source):
            return {key: f"{key}/{name}{task.suffix}" for key, task in self.tasks.items()}
        stems = {task: f"{task}/{name}" for task in self.tasks}
        return geotiff_files(stems, source, self.model.task_class_names)

    def needs_whole(self, source: Source) -> bool:
        return not gets_geotiffs(source)

    def write(self, image: PredictedImage, paths: Mapping[str, Path]) -> None:
        if gets_geotiffs(image.source):
            return self._write_geotiffs(image, paths)
        for name, task in self.tasks.items():
            task.write(image.predictions[name], paths[name])
            mark(paths[name])

    def _write_geotiffs(self, image: PredictedImage, paths: Mapping[str, Path]) -> None:
        with ExitStack() as stack:
            files = {}
            for name, task in self.tasks.items():
                colours = task.describe().get("class_colors", ())
                classes = list(zip(task.class_names, colours, strict=False))
                file = GeoTiff(paths, name, image.source, name, task.no_data.flat[0], classes)
                files[name] = stack.enter_context(file)
            for window, predictions, valid in image.blocks():
                for name, task in self.tasks.items():
                    values = task.as_array(predictions[name])
                    values = values.view(np.uint32) if name in image.objects else values
                    files[name].write(window, values, valid.numpy())


@register("png")
class PngWriter(TaskFileWriter):
    """Writes TASK/NAME.png, in place of the arrays and GeoTIFFs."""

    def files(self, name: str, source: Source) -> Mapping[str, str]:
        return {task: f"{task}/{name}.png" for task in self.tasks}

    def needs_whole(self, source: Source) -> bool:
        return True

    def write(self, image: PredictedImage, paths: Mapping[str, Path]) -> None:
        for name, task in self.tasks.items():
            task.write_png(image.predictions[name], paths[name])
            mark(paths[name])
