"""Building a report from run folders and checkpoints."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from unite.building import build, splits
from unite.data.bands import network_input
from unite.data.separation import Seen
from unite.inference.evaluate.differences import N_BLOCKS
from unite.inference.evaluate.evaluation_set import EvaluationSet, find_evaluation_set
from unite.inference.evaluate.scoring import score_model
from unite.inference.trained import load_trained, settings_at, stored_settings
from unite.reports.changes import Changes, Contender, changes
from unite.reports.examples import Examples, draw_examples, influence, mixing_shares
from unite.reports.gains import Run, first_difference, multi_task_gains
from unite.reports.page import render_page
from unite.settings.layers import Layer, flatten
from unite.storage.checkpoint import read_checkpoint
from unite.storage.selection import find_checkpoint, short_names, tell_choice
from unite.tasks.class_scores import with_point_counts
from unite.utils.atomic import write_text
from unite.utils.devices import default_device
from unite.utils.errors import UserError
from unite.utils.text import with_protocol

log = logging.getLogger("unite")


def write_report(
    runs: Sequence[Path],
    baselines: Sequence[Path],
    best: bool,
    layer: Layer,
    split: str | None,
    out: Path,
) -> dict[str, float]:
    """Write the HTML report to `out`. Return each run's Δm, if there are baselines."""
    names = short_names([*runs, *baselines])
    shown, alone = (
        list(dict.fromkeys(names[Path(os.path.abspath(path))] for path in paths))
        for paths in (runs, baselines)
    )
    places = {name: find_checkpoint(path, best) for path, name in names.items()}
    described = {name: describe_run(name, place) for name, place in places.items()}
    for path, name in names.items():
        tell_choice(path, places[name], best, described[name].tasks)

    evaluation_set, changed = None, dict[str, Changes]()
    mismatch = first_difference(list(described.values()))
    must_score = bool(split or layer.parsed() or mismatch)
    if must_score or shown[1:]:
        log.info("%s", f"{mismatch} So each is scored anew." if mismatch else "Scoring anew.")
        try:
            found = find_evaluation_set(
                {n: places[n] for n in (*alone, *shown)}, layer, split, False
            )
            described, changed = _scored_together(described, shown, places, found)
            evaluation_set = found
        except UserError as error:
            if must_score:
                raise
            log.warning("The page has the runs' stored scores, and no verdicts. %s", error)
    gains = multi_task_gains([described[n] for n in shown], [described[n] for n in alone])
    examples = {name: _examples(described[name], places[name], evaluation_set) for name in shown}
    write_text(out, render_page(list(described.values()), gains, examples, changed))
    return {name: gain["Δm"] for name, gain in gains.items()}


def _scored_together(
    runs: Mapping[str, Run],
    shown: Sequence[str],
    places: Mapping[str, Path],
    evaluation_set: EvaluationSet,
) -> tuple[dict[str, Run], dict[str, Changes]]:
    """Score the runs as `evaluate` does. Return them, and how those shown differ from the first."""
    scored, changed, first = {}, {}, None
    for name, run in runs.items():
        trained = evaluation_set.load(places[name], default_device())
        samples = evaluation_set.samples(trained)
        contender = Contender(
            name, trained, samples, score_model(trained, samples, n_blocks=N_BLOCKS)
        )
        scored[name] = _with_scores(run, contender, evaluation_set)
        if first and name in shown:
            changed[name] = changes(first, contender)
        first = first or contender
    return scored, changed


def _with_scores(run: Run, contender: Contender, evaluation_set: EvaluationSet) -> Run:
    _, trained, samples, scored = contender
    scores, cfg = scored.evaluator.compute(), trained.cfg
    record = {
        "metrics": with_protocol(scores.metrics, cfg.NORMAL_PROTOCOL),
        "details": with_point_counts(scores.details, trained.tasks, samples.frames),
        "validation_set": samples.frames.fingerprint(with_labels=False),
    }
    part = evaluation_set.split or ("the hold-out" if cfg.TRAIN.HOLDOUT else "the validation set")
    scored_on = f"{Path(cfg.DATASET_DIR).name or cfg.DATASET_NAME}, {part}"
    changed = {k: v for k, v in evaluation_set.layer.parsed().items() if k.startswith("INFERENCE.")}
    run = replace(run, settings={**run.settings, **changed}, record={**run.record, **record})
    return replace(run, tasks=trained.tasks, scored_on=scored_on)


def describe_run(name: str, folder: Path) -> Run:
    """Read a validated checkpoint's settings, scores and parameter counts."""
    checkpoint = read_checkpoint(folder)
    if not checkpoint.record["metrics"]:
        raise UserError(f"{name} has not been validated yet. Let it train as far as a validation.")
    cfg = stored_settings(checkpoint)
    with torch.device("meta"):
        parameters = list(build.network(cfg).parameters())
    size = sum(p.numel() for p in parameters)
    trained = sum(p.numel() for p in parameters if p.requires_grad)
    return Run(name, flatten(cfg), build.tasks(cfg), checkpoint.record, size, trained)


def _examples(run: Run, place: Path, evaluation_set: EvaluationSet | None) -> Examples:
    load = evaluation_set.load if evaluation_set else load_trained
    trained = load(place, default_device(), fast=False)
    name, record = run.name, run.record
    shares = mixing_shares(trained.predictor.net)
    constant = shares and trained.cfg.MODEL.INIT_METHOD == "constant"
    first = mixing_shares(build.network(settings_at(place))) if constant else {}
    try:
        samples = (
            evaluation_set.samples(trained)
            if evaluation_set
            else splits.validation_samples(trained.cfg, seen=Seen.from_record(trained.record))
        )
        if samples.frames.fingerprint(with_labels=False) != record["validation_set"]:
            raise UserError(
                "The validation images are no longer those that were scored. To score those that "
                "are there now, add --split val."
            )
        extremes, attention = draw_examples(
            trained.predictor, trained.tasks, samples, record["details"], default_device()
        )
    except UserError as error:
        log.warning("%s has no pictures of images. %s", name, error)
        return Examples(shares, first_shares=first)
    moved = influence(trained.predictor, network_input(samples.load(0)).to(default_device()))
    return Examples(shares, extremes, attention, first, moved)
