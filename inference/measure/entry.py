"""What `unite.measure` and `Model.measure` do, for each kind of thing that they are given."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from unite.data.labels import OBJECTS
from unite.data.layouts.folder import Folder
from unite.data.sources import Source
from unite.data.sources.bands import DEPTH
from unite.data.sources.inputs import Depth
from unite.inference.measure.arrays import array_subject, stated_subject
from unite.inference.measure.cameras import DepthCondition
from unite.inference.measure.depths import as_sensor, forget_refusals
from unite.inference.measure.labels import labelled_subjects
from unite.inference.measure.predictions import Predictions, holds_predictions
from unite.inference.measure.results import Destination, Tables, tabulate
from unite.inference.measure.sheets import Sheet
from unite.inference.measure.subjects import Depths, Subject, legends_of
from unite.inference.predict.arrays import predict_arrays
from unite.inference.trained import Trained
from unite.measuring.options import SETTINGS, Options
from unite.storage.experiment_file import ExperimentFile
from unite.utils.errors import UserError
from unite.utils.logs import log


class Request(NamedTuple):
    """A request holds the arguments of `unite.measure` that do not say what is measured."""

    settings: Mapping[str, Any]
    class_names: Sequence[str]
    out: Path | None
    overwrite: bool
    with_objects: bool
    zones: Path | None = None

    @property
    def options(self) -> Options:
        settings = {key: self.settings[key] for key in SETTINGS if key in self.settings}
        return Options(settings, zones_file=self.zones)

    @property
    def names(self) -> Sequence[str]:
        """Return the names of the classes, which either of two arguments may give."""
        return list(self.class_names) or self.settings.get("CLASS_NAMES", ())

    def tables(self, subjects: Iterable[Subject | Sheet], measured: Path | None) -> Tables:
        """Check that the tables may be written, and only then go through `subjects`."""
        options = self.options
        destination = Destination(self.out, measured, self.overwrite, options) if self.out else None
        return tabulate(subjects, options, destination, self.with_objects)

    def warn_of_unused(self) -> None:
        if unused := sorted(self.settings.keys() - {*SETTINGS, "CLASS_NAMES"}):
            log.warning("%s has no effect in measuring predictions.", ", ".join(unused))


def measure_folder(
    place: Path, experiment: Callable[[Mapping[str, Any]], ExperimentFile], request: Request
) -> Tables:
    """Measure a folder of predictions, or else the labels of the `experiment` for some settings."""
    if place.is_dir() and holds_predictions(place):
        request.warn_of_unused()
        return request.tables(Predictions(place, request.names).measured(request.options), place)
    if not place.is_dir() and place.suffix.lower() not in (".yaml", ".yml"):
        raise UserError(f"{place} is no folder. Give a data set, or a folder of predictions.")
    names = {"CLASS_NAMES": list(request.names)} if request.names else {}
    try:
        cfg = experiment({**request.settings, **names}).resolve()
    except UserError as error:
        if place.is_dir() and not (request.settings.keys() - {*SETTINGS} or _has_labels(place)):
            raise UserError(
                f"{place} holds no predictions, and no labels that unite reads. To measure photos, "
                f"run `unite predict RUN {place} --out results --format csv`. If it has labels, "
                "`unite check` says what they lack."
            ) from error
        raise
    return request.tables(labelled_subjects(cfg), place)


def _has_labels(place: Path) -> bool:
    return any(map(Folder(place).has_labels, ("seg", OBJECTS)))


def measure_arrays(masks: Any, image: Source | None, depth: Depth, request: Request) -> Tables:
    """Measure one mask, or arrays by task."""
    request.warn_of_unused()
    subject = stated_subject(masks, request.names, image)
    return request.tables([replace(subject, depths=Depths(as_sensor(depth)))], None)


def measure_image(trained: Trained, image: Source, depth: Depth) -> Tables:
    """Predict for one image, and measure it."""
    if not (legends := legends_of(trained.tasks)):
        raise UserError("Measuring needs a segmentation or objects, which this model lacks.")
    arrays = predict_arrays(
        trained, image, depth if DEPTH in trained.cfg.INPUT_BANDS else None, True
    )
    forget_refusals()
    depths = Depths(as_sensor(depth), arrays.__getitem__, DepthCondition.of(trained))
    subject = replace(array_subject(arrays, legends, image), depths=depths)
    return tabulate([subject], Options().for_model(trained.measuring_settings, trained.record))
