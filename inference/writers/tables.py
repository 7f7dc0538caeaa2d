"""What was measured of each image and of each object, as tables."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from unite.data.geometry.camera import given_camera
from unite.data.labels import VOID
from unite.data.sources import Source
from unite.inference.measure.cameras import DepthCondition
from unite.inference.measure.depths import files_version
from unite.inference.measure.intervals import Errors, errors_in, errors_of, pieces_of
from unite.inference.measure.sheets import (
    OBJECTS,
    Sheet,
    table_files,
    texts_of,
    valid_areas,
    write_sheet,
    zones_beside,
)
from unite.inference.measure.subjects import (
    Depths,
    Layers,
    Legend,
    Masks,
    Subject,
    legends_of,
)
from unite.inference.predict.journal import Journal
from unite.inference.results_page import Pictures
from unite.inference.trained import Trained
from unite.inference.writers.base import RECORDS, PredictedImage, Writer
from unite.inference.writers.preview import preview_file
from unite.inference.writers.review import doubt_columns, save_thumbnail
from unite.measuring.options import Options
from unite.utils.errors import UserError
from unite.utils.parts import register


@register("csv")
class CsvWriter(Writer):
    """Writes images.csv, objects.csv, totals.csv and index.html, and with zones zones.csv."""

    streams = only_summarises = needs_confidence = True
    why_outdated = "were measured with another PIXEL_SIZE, camera or zones"

    def __init__(self, model: Trained) -> None:
        super().__init__(model)
        self._legends = legends_of(self.tasks)
        if not self._legends:
            raise UserError("--format csv needs a segmentation or objects, which this model lacks.")
        self._errors = errors_of(model)["digest"]
        self.measure_with(Options())

    def measure_with(self, options: Options) -> None:
        """Take the command's options, before any image is written."""
        self.options = options.for_model(self.model.measuring_settings, self.model.record)
        given_camera(self.options.settings.get("CAMERA", ""))  # for its errors
        self.depends_on, self.summary_files = self.options.version, table_files(options)

    def files(self, name: str, source: Source) -> Mapping[str, str]:
        zones = {"zones": zones_beside(Path(sheet_file(name))).as_posix()}
        files = {"objects": sheet_file(name), "thumbnail": _thumbnail_file(name)}
        return files | (zones if self.options.zones else {})

    def other_inputs(self, source: Source) -> str:
        return files_version(source)

    def check(self, source: Source) -> None:
        self.options.units.scale_of(source)

    def write(self, image: PredictedImage, paths: Mapping[str, Path]) -> Sheet:
        masks = [self._masks(image, legend) for legend in self._legends]
        depths = Depths(None, partial(self._whole, image), DepthCondition.of(self.model))
        doubt = doubt_columns(image, self.tasks)
        subject = Subject(image.name, image.source, masks, depths=depths, doubt_columns=doubt)
        sheet = write_sheet(subject, self.options, paths["objects"], paths.get("zones"))
        colours = save_thumbnail(image, self.tasks[self._legends[0].task], paths["thumbnail"])
        pieces = self._pieces(image, sheet)
        return sheet._replace(file=None, colours=colours, errors=self._errors, pieces=pieces)

    def _pieces(self, image: PredictedImage, sheet: Sheet) -> float:
        if not image.scale:
            return 1.0
        middle = np.divide(image.size, 2)
        pixel_area = float(self.options.units.scale_of(image.source).areas(*middle))
        valid_area = max(valid_areas(sheet.rows).values(), default=0)
        return pieces_of(self.model, valid_area / pixel_area, image.scale)

    def _whole(self, image: PredictedImage, task: str) -> np.ndarray:
        blocks = image.blocks(whole_rows=True)
        return np.concatenate([self.tasks[task].as_array(b.predictions[task]) for b in blocks])

    def _masks(self, image: PredictedImage, legend: Legend) -> Masks:
        strips = partial(self._strips, image, legend)
        return Masks(legend, strips, *image.objects.get(legend.objects, ()))

    def _strips(self, image: PredictedImage, legend: Legend) -> Iterator[Layers]:
        seg = legend.segmentation
        for _, predictions, valid in image.blocks(whole_rows=True):
            if seg:
                classes = self.tasks[seg].as_array(predictions[seg])
            else:
                classes = np.where(valid.numpy(), np.uint8(0), np.uint8(VOID))
            if legend.objects:
                yield Layers(classes, predictions[legend.objects].numpy())
            else:
                levels = (255 * predictions[f"{seg}_confidence"]).round().byte()
                yield Layers(classes, confidence=levels.numpy())

    def summarise(self, records: Mapping[str, Any], folder: Path) -> Sequence[Iterable[str]]:
        errors = errors_in(Journal(folder))
        sheets = [sheet_in(folder, name, record, errors) for name, record in records.items()]
        return texts_of(sheets, folder, self.options)


def sheet_file(name: str) -> str:
    """Return the file with the rows of one image's objects."""
    return f"{RECORDS}/{OBJECTS}/{name}.csv"


def sheet_in(folder: Path, name: str, record: Sequence[Any], errors: Mapping[str, Errors]) -> Sheet:
    """Return an image's sheet, from its record in a folder and that folder's `errors_in`."""
    sheet = Sheet(*record)
    thumbnail, preview = (
        folder.resolve() / _thumbnail_file(name),
        folder.resolve() / preview_file(name),
    )
    larger = preview if preview.exists() else thumbnail  # a video's frames have no preview
    pictures = Pictures(thumbnail, larger, sheet.colours or {})
    return sheet._replace(
        file=folder / sheet_file(name), pictures=pictures, errors=errors.get(sheet.errors)
    )


def _thumbnail_file(name: str) -> str:
    return f"{RECORDS}/thumbnails/{name}.jpg"
