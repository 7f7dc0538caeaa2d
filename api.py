"""The public functions, one for each command, and what they return. docs/python.md describes them.

Each function imports what it needs when it is called, so that `import unite` is fast and loading
a model needs neither Determined nor matplotlib.

In `settings`, keys are nested or dotted, and relative paths start from the working directory.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unite.settings.arguments import (
    Place,
    Settings,
    as_layer,
    as_names,
    as_path,
    as_paths,
    check_counts,
    output_file,
)
from unite.utils import trial_folders
from unite.utils.errors import RunError, UserError
from unite.utils.isolation import isolated

if TYPE_CHECKING:
    import numpy as np
    import torch
    from PIL import Image

    from unite.inference.trained import Trained
    from unite.labelling.suggest import Suggester

__all__ = [
    "Measures",
    "Model",
    "Run",
    "RunError",
    "UserError",
    "accept",
    "audit",
    "cache",
    "check",
    "compare",
    "evaluate",
    "export",
    "init",
    "label",
    "load",
    "measure",
    "predict",
    "pull",
    "report",
    "score",
    "search",
    "suggest",
    "train",
]


@dataclass(frozen=True)
class Run:
    """A finished training run. It can be passed wherever a path to a run folder is expected.

    Attributes:
        path: The run folder.
        metrics: What the run's metrics.json holds.
        results: The metrics and the other results, such as `intervals`, as `evaluate` returns them.
    """

    path: Path
    metrics: dict[str, Any]
    results: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True, repr=False)
class Measures:
    """The rows of the tables that docs/measuring.md describes. `pandas.DataFrame` takes each list.

    Attributes:
        images: A dict for each image and class.
        objects: A dict for each object, or for each region if there are no objects.
        totals: A dict for each class, with its sums over all images.
        zones: A dict for each image, zone and class, if `zones` were given.
    """

    images: list[dict[str, Any]]
    objects: list[dict[str, Any]]
    totals: list[dict[str, Any]]
    zones: list[dict[str, Any]]

    def __repr__(self) -> str:
        counts = (f"{name}=[{len(rows)} rows]" for name, rows in vars(self).items())
        return f"Measures({', '.join(counts)})"


class Model:
    """A trained model that predicts on single images. Create one with `load`.

    Attributes:
        device: The device that the model runs on.
        step: The training step of its checkpoint.
        tasks: Each task's kind, by the task's name.
        task_class_names: Each segmentation task's class names, by the task's name.
        class_names: The class names of the task `seg`, or else of the first segmentation.
    """

    def __init__(self, _trained: Trained) -> None:
        self._trained = _trained
        tasks = _trained.tasks
        self.device: torch.device = _trained.device
        self.step: int = _trained.record["step"]
        self.tasks: dict[str, str] = {name: task.kind for name, task in tasks.items()}
        self.task_class_names: dict[str, list[str]] = _trained.task_class_names
        self.class_names: list[str] = _trained.class_names

    def predict(
        self,
        image: Place | Image.Image | np.ndarray,
        *,
        depth: Place | np.ndarray | None = None,
        confidence: bool = False,
        doubt: bool = False,
    ) -> dict[str, np.ndarray]:
        """Predict every task for one image. A raster is read in windows, at the model's scale.

        Args:
            image: A path, a PIL image, or an array: H×W×3 RGB bytes or floats, or H×W grey. For a
                model with numbers in `INPUT_BANDS`, it has those bands too.
            depth: For a model with depth in `INPUT_BANDS`, a file or an H×W array, in the unit of
                the training set's. For an image's path, the default is ../depth/NAME.
            confidence: Whether to add each segmentation's confidence, such as `seg_confidence`.
            doubt: Whether to add the image's `doubt`, `familiarity` and `novelty`, as in
                images.csv, and its `descriptor`: a unit vector, which is empty if the image was not
                checked. Otherwise a blank or unfamiliar image is logged as a warning.

        Returns:
            An array for each task, at the image's size: H×W class indices for a segmentation, H×W×3
            for normals, H×W metres for depth, and H×W in 0..1 for edges. Where the image has no
            data, it holds the no-data value that `predict` writes.

            The task `instances` gives H×W int32 ids: 0 for the background, the objects from 1 with
            no gap, and −1 for no data. `instances_classes` has the name of each object's class, and
            `instances_scores` its score in 0..1. Their entry i is that of the id i + 1.

        Raises:
            UserError: If the image cannot be read, or if it may be either a mosaic or a sharp photo
                and INPUT_SCALE does not say which.
        """
        from unite.data.sources import as_source
        from unite.inference.predict.arrays import predict_arrays

        return predict_arrays(self._trained, as_source(image), depth, confidence, doubt)

    def measure(
        self, image: Place | Image.Image | np.ndarray, *, depth: Place | np.ndarray | None = None
    ) -> Measures:
        """Predict for one image and measure it, as `predict` does with the format `csv`.

        Args:
            image: A path, a PIL image or an array, as for `Model.predict`.
            depth: A sensor's depth, as for `Model.predict`. Any model takes it, for true sizes.

        Returns:
            The image's rows. Their unit follows from the image, or from the settings of `load`.

        Raises:
            UserError: If the image cannot be read, or the model has no segmentation or objects.
        """
        from unite.data.sources import as_source
        from unite.inference.measure.entry import measure_image

        return Measures(*measure_image(self._trained, as_source(image), depth))


def init(folder: Place) -> Path:
    """Write a trial folder, with the code and the recipes, for `det experiment create`.

    Args:
        folder: The folder to write into.

    Returns:
        The folder's path.

    Raises:
        UserError: If the folder already holds one of the files, or cannot be written to.
    """
    trial_folders.write_trial_folder(folder := as_path(folder))
    return folder


@isolated()
def check(
    experiment: Place, *, settings: Settings = None, sheet: Place | None = None
) -> dict[str, Any]:
    """Read every file of an experiment's data set, and look for problems.

    Args:
        experiment: A data set's folder, a run that was planned from one, a Determined YAML file, or
            an installed recipe such as `const.yaml`.
        settings: Settings that override the experiment's, such as `{"DATASET_DIR": "mydata"}`.
        sheet: A .png file in which to draw the labels over some training images.

    Returns:
        The data's `format`, its `problems` and `warnings`, a summary of each of its `splits`, the
        number of `skipped_points`, and its `files`: `n_used`, and under `unused` the names of the
        others by reason.

    Raises:
        UserError: If an argument or a setting is wrong, `sheet` is a file of the data set, or the
            experiment names a plug-in that PLUGINS in `settings` does not. Also if the data set has
            problems; the error's `result` then holds the findings.
    """
    from unite.planning.task_choice import experiment_to_check
    from unite.reports.data_check import check_data

    picture = None if sheet is None else output_file(sheet, ".png", inputs=[experiment])
    return check_data(experiment_to_check(experiment, settings), picture)


@isolated()
def train(
    experiment: Place,
    out: Place | None = None,
    *,
    settings: Settings = None,
    epochs: int | None = None,
    batches: int | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    slots: int = 1,
    resume: bool = False,
    start_from: Place | None = None,
    minutes: float | None = None,
) -> Run:
    """Train on this machine, through Determined's training loop. No master is needed.

    Given a data set, this measures it, plans the run, and writes the plan into the run's folder.

    Args:
        experiment: A data set's folder, a run that was planned from one, a Determined YAML file, or
            an installed recipe such as `const.yaml`.
        out: The run folder. It must be new or empty, unless `resume` is true. The default is
            runs/NAME, after the data set or the experiment, with a number if that exists.
        settings: Settings that override the experiment's, such as `{"DATASET_DIR": "mydata"}`.
        epochs: The number of epochs, in place of the experiment's length.
        batches: The number of batches, in place of the experiment's length. Not with `epochs`.
        batch_size: The global batch size, in place of the experiment's.
        seed: The random seed, in place of the experiment's.
        slots: The number of GPUs, or of CPU processes, that share the work.
        resume: Whether to continue from the newest checkpoint in `out`.
        start_from: A run, a checkpoint or a .pth file whose weights the new run starts from.
        minutes: The time that a planned run should take. Not with `epochs` or `batches`.

    Returns:
        The finished run.

    Raises:
        UserError: If an argument, a setting or a file is wrong.
        RunError: If training diverges, the disk is full, or a signal such as Ctrl-C stops it.
    """
    from unite.building.experiment import Overrides
    from unite.inference.evaluate.scoring import last_results
    from unite.planning.planned_run import plan_and_train

    check_counts(slots=slots)
    options = Overrides.of_options(epochs, batches, batch_size, seed, start_from)
    run = plan_and_train(
        as_path(experiment), out, settings, options, slots=slots, resume=resume, minutes=minutes
    )
    return Run(run.path, json.loads(run.metrics.read_bytes()), last_results(run))


@isolated()
def evaluate(
    run: Place | Iterable[Place],
    *,
    best: bool = False,
    settings: Settings = None,
    batch_size: int = 4,
    slots: int = 1,
    per_frame: bool = False,
    split: str | None = None,
    trust: bool = False,
) -> dict[str, Any]:
    """Score one model, or several models on the same images.

    Args:
        run: A run folder, a checkpoint, a .pth file or an exported file, or a list of them.
        best: Whether to use a run's best checkpoint, and not its latest.
        settings: Settings that override the stored ones. They cannot change the trained network.
        batch_size: The global batch size.
        slots: The number of GPUs, or of CPU processes, that share the work.
        per_frame: Whether to add each frame's metrics, as `frames`.
        split: `train`, `val`, `test` or `all`, to score in place of the validation set.
        trust: Whether to open a .pt2 file. That can run any code that its author put in it.

    Returns:
        For one model, its metrics, `classes`, `class_iou`, `never_predicted`, `objects`,
        `measures`, `tasks` and `step`, and as `intervals` each headline metric's 95% interval.
        For a list, each model's results as `runs`, and their `differences` from the first.

    Raises:
        UserError: If an argument, a setting or a file is wrong, or a .pt2 file is not trusted.
    """
    from unite.inference.evaluate.scoring import score_models
    from unite.inference.trained import named_model_paths

    check_counts(batch_size=batch_size, slots=slots)
    layer = as_layer(settings)
    paths = named_model_paths(as_paths(run), best, trust)
    results = score_models(paths, layer, split, batch_size, slots, per_frame)
    return results["runs"].popitem()[1] if isinstance(run, str | os.PathLike) else results


@isolated()
def score(experiment: Place, predictions: Place, *, settings: Settings = None) -> dict[str, Any]:
    """Score saved predictions, from any model, on the experiment's validation set.

    Args:
        experiment: A data set's folder, a run that was planned from one, a Determined YAML file, or
            an installed recipe such as `const.yaml`.
        predictions: A folder with seg/STEM.png, normal/STEM.npy and so on, as `predict` writes it.
        settings: Settings that override the experiment's, such as `{"DATASET_DIR": "mydata"}`.

    Returns:
        The results as `evaluate` returns them for one model, without the losses.

    Raises:
        UserError: If an argument, a setting or a file is wrong.
    """
    from unite.inference.evaluate.scoring import score_files
    from unite.planning.task_choice import experiment_to_score

    folder = as_path(predictions)
    return score_files(folder, experiment_to_score(experiment, settings, folder).resolve())


@isolated()
def load(
    run: Place,
    *,
    best: bool = False,
    device: str | torch.device | None = None,
    settings: Settings = None,
    trust: bool = False,
) -> Model:
    """Load a trained model, to predict with it from Python.

    Args:
        run: A run folder, a checkpoint, a .pth file or an exported file.
        best: Whether to use a run's best checkpoint, and not its latest.
        device: The device to run on. The default is a GPU if there is one, and else the CPU.
        settings: Settings that override the stored ones. They cannot change the trained network.
        trust: Whether to open a .pt2 file. That can run any code that its author put in it.

    Returns:
        The model.

    Raises:
        UserError: If the model cannot be read or is a .pt2 file that is not trusted, a setting is
            wrong, or `device` cannot be used.
    """
    from unite.inference.trained import load_trained, model_path
    from unite.utils.devices import chosen_device

    layer = as_layer(settings)
    return Model(load_trained(model_path(run, best, trust), chosen_device(device), [layer]))


@isolated()
def predict(
    run: Place,
    inputs: Place | Iterable[Place],
    out: Place,
    *,
    best: bool = False,
    overwrite: bool = False,
    settings: Settings = None,
    formats: str | Iterable[str] = (),
    frames: bool = False,
    trust: bool = False,
    slots: int = 1,
    zones: Place | None = None,
) -> list[Path]:
    """Predict every task for images or videos, and add the predictions to a folder.

    Inputs that have this model's predictions there already are not predicted again.

    Args:
        run: A run folder, a checkpoint, a .pth file or an exported file.
        inputs: An image, a folder of images or a video, or a list of them.
        out: The folder for the predictions.
        best: Whether to use a run's best checkpoint, and not its latest.
        overwrite: Whether to replace files of the same names in `out`. Inputs, and polygons that
            the user corrected, are never replaced.
        settings: Settings that override the stored ones. They cannot change the trained network.
        formats: Any of `csv`, `png`, `overlay`, `confidence`, `coco`, `labelme`, `geojson`,
            `gpkg` and `ply`, or a plug-in's. docs/files.md says what each one writes.
        frames: Whether to write the files of each frame of a video too.
        slots: The number of GPUs, or of CPU processes, that share the inputs, and a large raster's
            windows.
        zones: A file of polygons, such as plots, which get rows in zones.csv. It implies `csv`.
        trust: Whether to open a .pt2 file. That can run any code that its author put in it.

    Returns:
        The paths of the inputs that now have predictions, with one for each page of a TIFF stack.

    Raises:
        UserError: If an argument or a setting is wrong, a .pt2 file is not trusted, or a file in
            `out` may not be replaced. Also if some inputs cannot be read; the rest are then
            predicted first, and the error's `result` holds their paths.
        RunError: If the disk is full.
    """
    from unite.inference.predict.files import predict_on_slots
    from unite.inference.trained import model_path
    from unite.measuring.options import Options

    check_counts(slots=slots)
    layer = as_layer(settings)
    return predict_on_slots(
        *(slots, model_path(run, best, trust), layer),
        inputs=as_paths(inputs),
        out=as_path(out),
        overwrite=overwrite,
        formats=as_names(formats) + ([] if zones is None else ["csv"]),
        frames=frames,
        options=Options(zones_file=None if zones is None else as_path(zones)),
    )


@isolated()
def measure(
    source: Place | Mapping[str, np.ndarray] | np.ndarray,
    out: Place | None = None,
    *,
    settings: Settings = None,
    overwrite: bool = False,
    objects: bool = True,
    zones: Place | None = None,
    class_names: Sequence[str] = (),
    image: Place | Image.Image | np.ndarray | None = None,
    depth: Place | np.ndarray | None = None,
) -> Measures:
    """Measure labels or predictions: each class's area, share and count, and each object's size.

    Args:
        source: A data set's folder or an experiment, or a folder of predictions, in which a file
            that the user corrected goes first. Or what `Model.predict` returns, or one H×W mask.
        out: A folder to write images.csv, objects.csv and totals.csv into.
        settings: Settings such as `{"PIXEL_SIZE": "0.5mm"}`, and those for reading a data set.
        overwrite: Whether to replace tables in `out` that the user changed, or of other images.
        objects: Whether to return the objects' rows, which may be millions. `out` gets them anyway.
        zones: A file of polygons, such as plots, which get rows of their own, and in zones.csv.
        class_names: The names of the classes, where `source` has none, as for arrays.
        image: For arrays, their image, which gives the means of the bands and any pixel size.
        depth: For arrays, a sensor's depth, which gives true sizes with the setting CAMERA. For
            true sizes from predicted depth, use `Model.measure`.

    Returns:
        The rows of the tables.

    Raises:
        UserError: If an argument, a setting or a file is wrong, the labels are only points, or a
            file in `out` may not be replaced.
    """
    from unite.data.sources import as_source
    from unite.inference.measure.entry import Request, measure_arrays, measure_folder
    from unite.planning.task_choice import experiment_to_measure

    folder = None if out is None else as_path(out)
    polygons = None if zones is None else as_path(zones)
    request = Request(
        as_layer(settings).parsed(), class_names, folder, overwrite, objects, polygons
    )
    if not isinstance(source, str | os.PathLike):
        pixels = None if image is None else as_source(image)
        return Measures(*measure_arrays(source, pixels, depth, request))
    if image is not None or depth is not None:
        extra = "depth" if image is None else "image"
        raise UserError(f"The images of {source} are found by their names. Leave out {extra}.")
    place = as_path(source)
    return Measures(*measure_folder(place, lambda s: experiment_to_measure(place, s), request))


@isolated()
def export(
    run: Place,
    out: Place,
    *,
    best: bool = False,
    settings: Settings = None,
    tasks: str | Iterable[str] = (),
    input: str = "float",
    class_ids: bool = False,
    size: tuple[int, int] | None = None,
    float16: bool = False,
    opset: int | None = None,
    int8: bool = False,
) -> dict[str, Any]:
    """Write an .onnx or .pt2 file that runs without unite, or a .pth file for unite to open.

    A .pth file is the model as it was trained, so it takes none of the options from `tasks` on, and
    no setting but PLUGINS.

    Args:
        run: A run folder, a checkpoint or a .pth file.
        out: The file to write. Its suffix chooses the format.
        best: Whether to use a run's best checkpoint, and not its latest.
        settings: Settings that override the stored ones. They cannot change the trained network.
        tasks: The names of the tasks to export. The default is all tasks.
        input: `float` for B×3×H×W floats, or `rgb8` or `bgr8` for B×H×W×3 bytes.
        class_ids: Whether a segmentation gives class ids and their confidence, in place of logits.
        size: A fixed height and width. The file then takes one image of this size.
        float16: Whether to store the weights in float16. Inputs and outputs keep their types.
        opset: The ONNX opset version.
        int8: Whether to quantise the model, and to score and time it beside the float model.

    Returns:
        Each task's `differences` from the trained model, their `units`, and what they were
        `checked_on`. With `int8`, also the figures of both `files`, their `intervals`, and what
        they were `scored_on` and `timed_on`.

    Raises:
        UserError: If an argument, a setting or a file is wrong.
        RunError: If the disk is full.
    """
    from unite.inference.export.deployable import Form
    from unite.inference.export.writer import export_run

    path = output_file(out, ".onnx", ".pt2", ".pth", inputs=[run])
    form = Form(input, class_ids, (*size,) if size else None, float16, opset, int8)
    return export_run(run, best, as_layer(settings), as_names(tasks), form, path)


@isolated()
def report(
    runs: Place | Iterable[Place],
    out: Place,
    *,
    baselines: Iterable[Place] = (),
    best: bool = False,
    settings: Settings = None,
    split: str | None = None,
) -> dict[str, float]:
    """Write one self-contained HTML page on a run, on several side by side, or on a study.

    Each run is scored as `evaluate` scores it. If its data is out of reach, the page has the scores
    that training stored, and says so. A study's page always has the stored scores.

    Args:
        runs: A run folder or a checkpoint, or a list of them. Or one study's folder.
        out: The .html file to write.
        baselines: One single-task run for each task, to compute the multi-task gain Δm against.
        best: Whether to use a run's best checkpoint, and not its latest.
        settings: Settings that override the stored ones. They cannot change the trained network.
        split: `train`, `val`, `test` or `all`, to score in place of the validation set.

    Returns:
        Each run's Δm in percent, by the run's name. It is empty if there are no baselines. For a
        study, it is each row's mean.

    Raises:
        UserError: If an argument, a setting or a file is wrong, or the runs' protocols differ.
    """
    from unite.reports.assemble import write_report
    from unite.studies.page import write_study_page
    from unite.studies.results import STUDY_FILE

    run_paths, baseline_paths = as_paths(runs), as_paths(baselines)
    page = output_file(out, ".html", ".htm", inputs=[*run_paths, *baseline_paths])
    if not run_paths:
        raise UserError("There is no run to report on. Give one or more.")
    if studies := [path for path in run_paths if (path / STUDY_FILE).is_file()]:
        if run_paths[1:] or baseline_paths or best or split:
            raise UserError(
                f"{studies[0]} is a study. Give it by itself, with no --baseline, --best or "
                "--split, or give some of the runs in it."
            )
        return write_study_page(studies[0], as_layer(settings), page)
    return write_report(run_paths, baseline_paths, best, as_layer(settings), split, page)


@isolated()
def compare(
    experiment: Place,
    out: Place,
    *,
    settings: Settings = None,
    seeds: int | None = None,
    jobs: int = 1,
    epochs: int | None = None,
    pretrain: int | None = None,
    master: str | None = None,
    rows: str | Iterable[str] = (),
) -> dict[str, Any]:
    """Train a study's rows at several seeds, and tabulate them.

    Args:
        experiment: A study file, a Determined YAML file, or an installed recipe such as
            `const.yaml`. An experiment's rows are each task alone, and all tasks with each fusion.
        out: The folder for the runs. A second call trains only what it lacks.
        settings: Settings that override the experiment's, such as `{"DATASET_DIR": "mydata"}`.
            What a row states stays as it is.
        seeds: The number of runs of each row. By default, a study file's seeds, or else 3.
        jobs: The number of runs that train at the same time.
        epochs: The number of epochs of each run, in place of the experiment's length.
        pretrain: First train each task alone for this many epochs, and start from those weights.
            In a study file, it is the length of each row that another starts from.
        master: The address of a Determined master, which then trains the runs. The call waits for
            them, and pulls them into `out`.
        rows: The rows to train and show, with those that they need. By default, all.

    Returns:
        What comparison.json holds.

    Raises:
        UserError: If an argument, a setting or a file is wrong.
        RunError: If a run has diverged or failed. The other runs are trained first, and the
            error's `result` is what comparison.json holds.
    """
    from unite.storage.experiment_file import find_file
    from unite.studies.driver import run_study

    check_counts(seeds=seeds, jobs=jobs, epochs=epochs, pretrain=pretrain)
    return run_study(
        find_file(experiment, settings),
        as_path(out),
        rows=as_names(rows),
        n_seeds=seeds,
        epochs=epochs,
        pretraining=pretrain,
        n_jobs=jobs,
        master=master,
    )


@isolated()
def search(
    experiment: Place, out: Place, *, settings: Settings = None, jobs: int = 0, tpe: bool = False
) -> dict[str, Any]:
    """Run an experiment's grid, random or ASHA search on this machine.

    Args:
        experiment: A Determined YAML file or an installed recipe. One with no ranges, or a run
            that was planned, is the first trial of a random search around it.
        out: The folder for the trials. A second call continues from what it holds.
        settings: Settings that override the experiment's, such as `{"DATASET_DIR": "mydata"}`.
        jobs: The number of trials at a time. With 0, one runs on each GPU, or one on the CPU.
        tpe: Whether to draw new settings near those of the good trials so far.

    Returns:
        What search.json holds.

    Raises:
        UserError: If an argument, a setting or a file is wrong.
        RunError: If the search cannot go on, for example because the disk is full.
    """
    from unite.searching.driver import run_search

    check_counts(least=0, jobs=jobs)
    return run_search(as_path(experiment), as_path(out), settings, jobs, tpe)


@isolated()
def pull(experiment: int, out: Place, *, master: str | None = None) -> dict[str, Any]:
    """Copy an experiment from a Determined master into the folder that a local one would leave.

    A single trial becomes a run folder, and a search becomes a search's folder. The experiment may
    still be running: a later call adds what is new.

    Args:
        experiment: The experiment's number.
        out: A new folder, or one into which this experiment was pulled before.
        master: The master's address. Without it, the one that `det` uses.

    Returns:
        The experiment's `state` and `progress`, the count of `new_checkpoints`, a row for each of
        the `trials`, and as `search` what search.json holds, or None for a single trial.

    Raises:
        UserError: If there is no master, login or such experiment. Also if checkpoints cannot be
            fetched; all else is then pulled first, and the error's `result` is the above.
        RunError: If the connection is lost or the disk is full.
    """
    from unite.pulling.experiment import pull_experiment

    check_counts(experiment=experiment)
    return pull_experiment(experiment, as_path(out).resolve(), master)


@isolated()
def audit(
    experiment: Place, out: Place = "audit.html", *, count: int = 20, settings: Settings = None
) -> dict[str, list[dict[str, Any]]]:
    """Find the labels that are probably wrong, in every split, and write a page that shows them.

    Args:
        experiment: A data set's folder, a run that was planned from one, a Determined YAML file, or
            an installed recipe such as `const.yaml`.
        out: The .html file to write.
        count: The number of frames to list for each task.
        settings: Settings that override the experiment's, such as `{"DATASET_DIR": "mydata"}`.

    Returns:
        By task, the most suspect frames, worst first. Each has its `image`, `label`, `score` and
        `finding`, and as `points` its suspect rows of points.csv.

    Raises:
        UserError: If an argument, a setting or a file is wrong.
    """
    from unite.labelling.audit import run_audit
    from unite.storage.experiment_file import find_experiment

    check_counts(count=count)
    page = output_file(out, ".html", ".htm", inputs=[experiment])
    file = find_experiment(experiment, settings)
    return run_audit(file.resolve(), count, page, file.settings)


@isolated()
def label(
    experiment: Place, *, run: Place | None = None, port: int = 0, settings: Settings = None
) -> None:
    """Open a page that asks about single points, and write each answer to the data's points.csv.

    It serves the page on this machine alone. After Ctrl-C it logs a summary, and returns.

    Args:
        experiment: A data set's folder, a run that was planned from one, or a Determined YAML file.
        run: A trained model, whose guesses and doubts then count too.
        port: The port to serve on. With 0, it is any free one.
        settings: Settings that override the experiment's, such as `{"DATASET_DIR": "mydata"}`.

    Raises:
        UserError: If an argument, a setting or a file is wrong.
    """
    from unite.labelling.server import Server
    from unite.labelling.session import Session
    from unite.storage.experiment_file import find_experiment

    check_counts(least=0, port=port)
    with Server(port) as server:
        server.serve(session := Session(_suggester(experiment, run, settings)))
    file = find_experiment(experiment, settings)
    session.progress.log_summary(as_path(experiment), file, None if run is None else as_path(run))


@isolated()
def suggest(
    experiment: Place,
    out: Place | None = None,
    *,
    count: int = 500,
    run: Place | None = None,
    settings: Settings = None,
    images: int | None = None,
) -> list[dict[str, Any]]:
    """Choose what to label next: photos to outline, or points for another tool to ask about.

    With `images`, it picks the photos that are least like the outlined ones and each other. It
    writes a copy of each, with a trained model's prediction to correct in LabelMe.
    Otherwise it chooses points, as `label` does for its own page.

    Args:
        experiment: A data set's folder, a run that was planned from one, a Determined YAML file, or
            an installed recipe such as `const.yaml`. With `images` it is the trained run, or else
            the data set's folder if `run` is given.
        out: A .json file to write the points to. With `images` it is the folder for the photos,
            which by default is `corrections` in the data set.
        count: The number of points to choose.
        run: A trained model, whose uncertainty then also guides the choice.
        settings: Settings that override the experiment's, such as `{"DATASET_DIR": "mydata"}`.
        images: The number of photos to pick, in place of points.

    Returns:
        Each point's `image`, `x` and `y`, and up to ten likeliest `classes`, best first. With
        `images`: each photo's `image`, and the `file` to correct.

    Raises:
        UserError: If an argument, a setting or a file is wrong.
    """
    from unite.utils.atomic import write_text
    from unite.utils.text import to_json

    if images is not None:
        return _suggest_photos(experiment, out, images, run, settings)
    if out and as_path(out).suffix.lower() in (".html", ".htm"):
        raise UserError(f"To answer in a browser, run `unite label`. {out} must end in .json.")
    path = output_file(out, ".json", inputs=[experiment, run or experiment]) if out else None
    check_counts(count=count)
    questions = _suggester(experiment, run, settings).questions(count)
    if path:
        write_text(path, to_json(questions))
    return questions


@isolated()
def accept(
    predictions: Place, images: str | Iterable[str] = (), *, everything: bool = False
) -> list[dict[str, str]]:
    """Accept some predictions as right, so that they count as labels although they are untouched.

    Args:
        predictions: A data set, a folder of predictions, or one predicted file.
        images: The images' names or stems. They may be left out if there is only one.
        everything: Whether to accept every untouched prediction there.

    Returns:
        The `image` and the `file` of each prediction that was accepted.

    Raises:
        UserError: If a name fits no untouched prediction, or those of several images.
    """
    from unite.data.marks.accepting import accept

    return accept(as_path(predictions), as_names(images), everything)


def cache(folder: Place | None = None, *, clear: bool = False) -> dict[str, Any]:
    """Describe what the feature cache holds, and optionally empty it.

    Args:
        folder: A run's CACHE.DIR. The default is `unite/features` in the user's cache folder.
        clear: Whether to remove all cached features.

    Returns:
        The cache's `folder`, its size in `bytes`, whether it was `cleared`, and a summary for each
        of its `models`. With `clear`, the figures are from before the removal.

    Raises:
        UserError: If the folder cannot be read or changed.
    """
    from unite.utils.cache_folder import cache_root, describe

    return describe(cache_root(as_path(folder) if folder else ""), clear)


def _suggest_photos(
    experiment: Place, out: Place | None, images: int, run: Place | None, settings: Settings
) -> list[dict[str, Any]]:
    from unite.inference.trained import checkpoint_path, load_trained
    from unite.labelling.photos import suggest_photos
    from unite.storage.experiment_file import find_experiment
    from unite.utils.devices import default_device

    check_counts(images=images)
    if (folder := as_path(out) if out else None) and folder.suffix.lower() == ".json":
        raise UserError(f"With --images, --out is the folder for the photos. It is {out}.")
    if run and "DATASET_DIR" not in (settings := find_experiment(experiment, settings).settings):
        raise UserError(f"{experiment} is no data set. With --images, give RUN or DATA --run RUN.")
    layer, checkpoint = as_layer(settings), checkpoint_path(run or experiment, best=False)
    trained = load_trained(checkpoint, default_device(), [layer])
    return suggest_photos(trained, checkpoint, images, folder)


def _suggester(experiment: Place, run: Place | None, settings: Settings) -> Suggester:
    from unite.inference.trained import checkpoint_path
    from unite.labelling.suggest import Suggester
    from unite.storage.experiment_file import find_experiment

    file = find_experiment(experiment, settings)
    return Suggester(*file, None if run is None else checkpoint_path(run, best=False))
