"""Each object's class and score, beside the file of ids."""

import csv
from collections.abc import Mapping
from pathlib import Path

from unite.data.points.table import guarded
from unite.data.sources import Source
from unite.inference.objects import object_tasks
from unite.inference.writers.base import PredictedImage, Writer


class ObjectTableWriter(Writer):
    """Writes TASK/NAME.csv, with a row for each object."""

    streams = True

    def files(self, name: str, source: Source) -> Mapping[str, str]:
        return {task: f"{task}/{name}.csv" for task in object_tasks(self.tasks)}

    def write(self, image: PredictedImage, paths: Mapping[str, Path]) -> None:
        for name, task in object_tasks(self.tasks).items():
            cells = [guarded(class_name, "class") for class_name in task.object_classes.names]
            objects = enumerate(zip(*image.objects[name], strict=True), start=1)
            with paths[name].open("w", encoding="utf-8", newline="") as file:
                table = csv.writer(file, lineterminator="\n")
                table.writerow(("id", "class", "score"))
                table.writerows(
                    (i, cells[number], f"{score:.4f}") for i, (number, score) in objects
                )
