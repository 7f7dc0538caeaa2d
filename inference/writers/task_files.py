"""Each task's own file, which `unite score` reads."""

from collections.abc import Mapping
from pathlib import Path

from unite.data.sources import Source
from unite.inference.writers.base import PredictedImage, Writer
from unite.utils.parts import register


class TaskFileWriter(Writer):
    """Writes TASK/NAME in the format that each task chooses."""

    def files(self, name: str, source: Source) -> Mapping[str, str]:
        return {key: f"{key}/{name}{task.suffix}" for key, task in self.tasks.items()}

    def write(self, image: PredictedImage, paths: Mapping[str, Path]) -> None:
        for name, task in self.tasks.items():
            task.write(image.predictions[name], paths[name])


@register("png")
class PngWriter(TaskFileWriter):
    """Writes TASK/NAME.png, in place of the arrays."""

    def files(self, name: str, source: Source) -> Mapping[str, str]:
        return {task: f"{task}/{name}.png" for task in self.tasks}

    def write(self, image: PredictedImage, paths: Mapping[str, Path]) -> None:
        for name, task in self.tasks.items():
            task.write_png(image.predictions[name], paths[name])
