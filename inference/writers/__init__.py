"""This package has a writer for each output format of `predict`."""

from collections.abc import Iterable

from unite.inference.objects import object_tasks
from unite.inference.trained import Trained
from unite.inference.writers import (  # noqa: F401
    coco,
    confidence,
    labelme,
    maps,
    point_cloud,
)
from unite.inference.writers.base import Writer
from unite.inference.writers.object_table import ObjectTableWriter
from unite.inference.writers.overlay import OutlineWriter, OverlayWriter
from unite.inference.writers.preview import PreviewWriter
from unite.inference.writers.tables import CsvWriter
from unite.inference.writers.task_files import TaskFileWriter
from unite.measuring.options import Options
from unite.utils.parts import part_named


def writers_for(
    model: Trained, formats: Iterable[str], options: Options | None = None
) -> list[Writer]:
    """Return the writers of the tasks' own files and of the previews, and then the others."""
    chosen = [part_named(Writer.role, name, "--format") for name in formats]
    if not any(issubclass(cls, TaskFileWriter) for cls in chosen):
        chosen.append(TaskFileWriter)
    chosen.sort(key=lambda cls: not issubclass(cls, TaskFileWriter))
    always = [chosen[0], PreviewWriter]
    if object_tasks(model.tasks):
        always.append(ObjectTableWriter)
        if OverlayWriter not in chosen:
            always.append(OutlineWriter)
    classes = dict.fromkeys([*always, *chosen])
    writers = [writer for cls in classes for writer in cls.for_model(model)]
    for writer in writers:
        if options and isinstance(writer, CsvWriter):
            writer.measure_with(options)
    return writers
