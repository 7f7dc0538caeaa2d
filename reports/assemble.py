"""Building a report from run folders and checkpoints."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import torch

from unite.building import build, splits
from unite.data.sources.bands import network_input
from unite.inference.evaluate.evaluation_set import EvaluationSet, find_evaluation_set
from unite.inference.evaluate.scoring import score_model
from unite.inference.trained import load_trained, settings_at, stored_settings
from unite.reports.changes import Changes, Contender, changes
from unite.reports.examples import (
    Examples,
    attention_pictures,
    best_and_worst,
    influence,
    mixing_shares,
)
from unite.reports.gains import Run, first_difference, multi_task_gains
from unite.reports.page import Stored, render_page
from unite.settings.layers import Layer, flatten
from unite.storage.checkpoint import STATE, read_checkpoint
from unite.storage.selection import find_checkpoint, short_names, tell_choice
from unite.utils.atomic import write_text
from unite.utils.devices import default_device
from unite.utils.errors import UserError

log = logging.getLogger("unite")


def write_report(
    runs: Sequence[Path],
    baselines: Sequence[Path],
    best: bool,
    layer: Layer,
    split: str | None,
    out: Path,
) -> dict[str, float]:
    """Write the HTML report to `out`. Return each run's Δm, if there are baselines.

    The runs are scored as `evaluate` scores them. Only where that fails are stored scores shown.
    """
    names = short_names([*runs, *baselines])
    shown, alone = (
        list(dict.fromkeys(names[Path(os.path.abspath(path))] for path in paths))
        for paths in (runs, baselines)
    )
    places = {name: find_checkpoint(path, best) for path, name in names.items()}
    described = {name: describe_run(name, place) for name, place in places.items()}
    for path, name in names.items():
        tell_choice(path, places[name], best, described[name].tasks)
    if mismatch := first_difference([run for run in described.values() if run.metrics]):
        log.info("In training, %s", mismatch)

    stored = None
    try:
        in_order = {name: places[name] for name in (*alone, *shown)}
        evaluation_set = find_evaluation_set(in_order, layer, split, same_tasks=False)
        described, examples, changed = _scored_together(described, shown, places, evaluation_set)
    except UserError as error:
        needs_scoring = mismatch and (alone or _has_its_data(described[shown[-1]]))
        if split or layer.parsed().keys() - {"PLUGINS"} or needs_scoring:
            raise
        if unvalidated := [name for name, run in described.items() if not run.metrics]:
            raise UserError(
                f"{unvalidated[0]} has not been validated, and cannot be scored now. {error}"
            ) from None
        log.warning("The page has the stored scores, with no pictures and no verdicts. %s", error)
        stored = Stored(str(error), {name: _saved_at(place) for name, place in places.items()})
        examples, changed = {name: _examples(described[name], places[name]) for name in shown}, {}
    gains = multi_task_gains([described[n] for n in shown], [described[n] for n in alone])
    page = render_page(list(described.values()), gains, examples, changed, mismatch, stored)
    write_text(out, page)
    return {name: gain["Δm"] for name, gain in gains.items()}


def _has_its_data(run: Run) -> bool:
    folder = run.settings["DATASET_DIR"]
    return not folder or any(Path(folder).glob("*"))


def _saved_at(place: Path) -> datetime:
    seconds = (place if place.is_file() else place / STATE).stat().st_mtime
    return datetime.fromtimestamp(seconds).astimezone()


def _scored_together(
    runs: Mapping[str, Run],
    shown: Sequence[str],
    places: Mapping[str, Path],
    evaluation_set: EvaluationSet,
) -> tuple[dict[str, Run], dict[str, Examples], dict[str, Changes]]:
    """Score the runs. Return them, their pictures, and how those shown differ from the first."""
    scored, examples, changed, first = {}, {}, {}, None
    for name, run in runs.items():
        trained = evaluation_set.load(places[name], default_device())
        samples = evaluation_set.samples(trained)
        contender = Contender(name, trained, samples, score_model(trained, samples))
        scored[name] = _with_scores(run, contender, evaluation_set)
        if name in shown:
            examples[name] = _examples(scored[name], places[name], contender, evaluation_set)
        if first and name in shown:
            changed[name] = changes(first, contender)
        first = first or contender
    return scored, examples, changed


def _with_scores(run: Run, contender: Contender, evaluation_set: EvaluationSet) -> Run:
    _, trained, _, scored = contender
    cfg, split = trained.cfg, evaluation_set.split
    record = {**run.record, **scored.scores._asdict()}
    part = split or ("the hold-out" if splits.share_held_out(cfg) else "the validation set")
    scored_on = f"{Path(cfg.DATASET_DIR).name or cfg.DATASET_NAME}, {part}"
    changed = {k: v for k, v in evaluation_set.layer.parsed().items() if k.startswith("INFERENCE.")}
    run = replace(run, settings={**run.settings, **changed}, record=record)
    n_labelled = len(set[int]().union(*scored.errors.values()))
    return replace(run, tasks=trained.tasks, n_scored=n_labelled, scored_on=scored_on)


def describe_run(name: str, folder: Path) -> Run:
    """Read a checkpoint's settings, stored scores and parameter counts."""
    checkpoint = read_checkpoint(folder)
    cfg = stored_settings(checkpoint)
    with torch.device("meta"):
        parameters = list(build.network(cfg).parameters())
    size = sum(p.numel() for p in parameters)
    trained = sum(p.numel() for p in parameters if p.requires_grad)
    n_scored = int(checkpoint.record["validation_set"].partition(" ")[0] or 0)  # "7 images, HASH"
    return Run(name, flatten(cfg), build.tasks(cfg), checkpoint.record, size, trained, n_scored)


def _examples(
    run: Run,
    place: Path,
    contender: Contender | None = None,
    evaluation_set: EvaluationSet | None = None,
) -> Examples:
    """Draw the model that was just scored. With no data, only its mixing weights can be shown."""
    if run.scored_step != run.record["step"]:  # the weights are not those that were scored
        return Examples()
    extremes = {name: best_and_worst(contender, name) for name in run.tasks} if contender else {}
    if contender and not contender.trained.predictor.net.fusions:
        return Examples(extremes=extremes)
    load = evaluation_set.load if evaluation_set else load_trained
    trained = load(place, default_device(), fast=False)  # whose norms are not folded into the mix
    shares = mixing_shares(trained.predictor.net)
    constant = shares and trained.cfg.MODEL.INIT_METHOD == "constant"
    first = mixing_shares(build.network(settings_at(place))) if constant else {}
    if not contender:
        return Examples(shares, first_shares=first)
    image = network_input(contender.samples.load(0)).to(trained.device)
    attention = attention_pictures(trained.predictor, image)
    return Examples(shares, extremes, attention, first, influence(trained.predictor, image))
