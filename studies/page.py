"""A study's page: its tables, each row's curves over its seeds, and the same frames from each."""

from collections.abc import Mapping, Sequence
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from unite.data.frames import spread
from unite.data.sources.bands import network_input
from unite.inference.evaluate.evaluation_set import find_evaluation_set
from unite.inference.evaluate.scoring import predictor_of_sample
from unite.inference.predict.images import predict_image
from unite.reports.charts import colour, svg_url
from unite.reports.gains import Run, all_tasks
from unite.reports.pictures import FramePictures, Picture
from unite.reports.templates import render
from unite.settings.layers import Layer
from unite.studies.comparison import GAIN, compare_rows
from unite.studies.results import Results, RowResults, read_results
from unite.studies.table import tables
from unite.tasks.cosines import ALL_STAGES, cosine_prefix
from unite.utils.atomic import write_text
from unite.utils.devices import default_device
from unite.utils.errors import UserError
from unite.utils.logs import log

_N_FRAMES = 3
_LONGEST_SIDE = 640  # of a picture, since a page has one for each row, task and frame

Curve = tuple[list[float], np.ndarray]  # the epochs, and the values as seeds × epochs


def write_study_page(folder: Path, layer: Layer, out: Path) -> dict[str, float]:
    """Write the page of the study in `folder` to `out`, and return each row's mean Δm.

    The scores are the stored ones. Only the pictures need the data, and `layer` changes only them.
    """
    results = read_results(folder)
    comparison = compare_rows(results)
    alike = [row for row in results.rows if row.runs and not results.mismatch(row)]
    common = [seed for seed in results.seeds if all(seed in row.runs for row in alike)]
    seeds = {row.name: next(iter(common or row.runs)) for row in alike}
    frames, why_no_frames = {}, "" if alike else "No row has a finished run."
    try:
        frames = _frames({row.name: row.runs[seeds[row.name]] for row in alike}, layer)
    except UserError as error:
        if layer.parsed().keys() - {"PLUGINS"}:
            raise
        log.warning("The page has no pictures. %s", error)
        why_no_frames = str(error)
    page = render(
        "study.html",
        title=folder.resolve().name,
        comparison=comparison,
        tables=tables(comparison),
        colours={row.name: colour(place) for place, row in enumerate(results.rows) if row.runs},
        curves=_charts(results),
        seeds=seeds,
        frames=frames,
        why_no_frames=why_no_frames,
    )
    write_text(out, page)
    metrics = {name: row["metrics"] for name, row in comparison["rows"].items()}
    metrics.pop(comparison["baseline"], None)
    return {name: scores[GAIN]["mean"] for name, scores in metrics.items() if GAIN in scores}


def _charts(results: Results) -> dict[str, str]:
    """Return the charts as data URLs, by title. A row that was scored otherwise has its own."""
    tasks = all_tasks([run for row in results.rows for run in row.first_runs])
    wanted = [(name, "validation", task.headline) for name, task in tasks.items()]
    wanted += [
        (name, kind, f"{name}_loss") for kind in ("training", "validation") for name in tasks
    ]
    apart = {row.name: f", of {row.name}" for row in results.rows if results.mismatch(row)}
    charts: dict[str, dict[int, Curve]] = {}
    for name, kind, key in wanted:
        unit = f" ({tasks[name].unit_of(key)})" if key == tasks[name].headline else ""
        for place, row in enumerate(results.rows):
            if name in row.tasks:
                title = f"{key}, {kind}{apart.get(row.name, '')}{unit.removesuffix(' ()')}"
                charts.setdefault(title, {})[place] = _curve(row, name, kind, key)
    for place, row in enumerate(results.rows):
        for pair in permutations(row.tasks, 2):
            if (curve := _curve(row, pair[0], "training", cosine_prefix(*pair) + ALL_STAGES))[0]:
                title = f"cosine between the gradients of {' and '.join(sorted(pair))}"
                charts.setdefault(title, {})[place] = curve
    return {title: _chart(curves) for title, curves in charts.items()}


def _curve(row: RowResults, task: str, kind: str, key: str) -> Curve:
    """Return a row's values at the epochs at which all its seeds reported."""
    runs = [run for of_seed in row.runs.values() for run in of_seed if task in run.tasks]
    seeds = [{e["epoch"]: e[key] for e in run.reports(kind) if key in e} for run in runs]
    epochs = [epoch for epoch in seeds[0] if all(epoch in values for values in seeds)]
    return epochs, np.array([[values[epoch] for epoch in epochs] for values in seeds], float)


def _chart(curves: Mapping[int, Curve]) -> str:
    axes = (figure := Figure(figsize=(3.8, 2.6), layout="constrained")).subplots()
    for place, (epochs, values) in curves.items():
        marker = "o" if len(epochs) <= 30 else ""
        axes.plot(epochs, values.mean(0), color=colour(place), marker=marker, markersize=3)
        axes.fill_between(
            epochs, values.min(0), values.max(0), color=colour(place), alpha=0.15, linewidth=0
        )
    axes.set_xlabel("epoch")
    axes.set_xlim(left=0)
    return svg_url(figure)


def _frames(rows: Mapping[str, Sequence[Run]], layer: Layer) -> dict[str, dict[str, list[Picture]]]:
    """Return by task and frame the photo, its label and each row's prediction."""
    places = {run.name: run.checkpoint for runs in rows.values() for run in runs}
    if not places:
        return {}
    evaluation_set = find_evaluation_set(places, layer, None, same_tasks=False)
    canvases: dict[tuple[str, str], FramePictures] = {}
    predictions: dict[tuple[str, str], dict[str, Tensor]] = {}
    for row, run in ((row, run) for row, runs in rows.items() for run in runs):
        trained, samples = evaluation_set.load(run.checkpoint, default_device())
        for index in spread(samples, _N_FRAMES):
            sample: Any = samples.load(index)
            image = network_input(sample)
            predictor = predictor_of_sample(trained, samples, index, sample)
            predicted = predict_image(predictor, trained.tasks, image, trained.device)
            for name, task in trained.tasks.items():
                if (key := (name, samples.frames.name(index))) not in canvases:
                    canvases[key] = FramePictures(
                        task, sample["image"], sample[name], _LONGEST_SIDE
                    )
                predictions.setdefault(key, {})[row] = predicted[name]
    frames: dict[str, dict[str, list[Picture]]] = {}
    for (name, frame), canvas in canvases.items():
        frames.setdefault(name, {})[frame] = canvas.side_by_side(predictions[name, frame])
    return frames
