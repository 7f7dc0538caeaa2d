"""From run folders and checkpoints to a report."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from unite.inference.checkpoint import read_checkpoint
from unite.inference.choosing import find_checkpoint, tell_choice
from unite.inference.trained import Trained, load_trained, stored_settings
from unite.reports.examples import Examples, draw_examples, influence, mixing_shares
from unite.reports.gains import Run, multi_task_gains, refuse_unlike
from unite.reports.page import render_page
from unite.settings import build, splits
from unite.settings.layers import Layer, flatten
from unite.settings.schema import PLACE, has
from unite.utils.devices import default_device
from unite.utils.errors import UserError
from unite.utils.whole_files import write_text

log = logging.getLogger("unite")


def write_report(
    runs: Sequence[Path], baselines: Sequence[Path], best: bool, layers: Sequence[Layer], out: Path
) -> dict[str, float]:
    """Returns each run's Δm, if there are baselines."""
    for layer in layers:
        if other := [key for key in layer.parsed() if not has(key, PLACE)]:
            raise UserError(
                f"{layer.source}: a report shows runs as they were scored, so {other[0]} cannot "
                "change. Only DATASET_DIR can; for other settings, use unite evaluate."
            )
    paths = list(dict.fromkeys(Path(os.path.abspath(path)) for path in (*runs, *baselines)))
    checkpoints = {path: find_checkpoint(path, best) for path in paths}
    described = {
        path: describe_run(name, checkpoints[path]) for path, name in _names(paths).items()
    }

    for path, run in described.items():
        tell_choice(path, checkpoints[path], best, run.tasks)

    def chosen(given: Sequence[Path]) -> dict[Path, Run]:
        return {(path := Path(os.path.abspath(p))): described[path] for p in given}

    refuse_unlike(list(described.values()))
    gains = multi_task_gains(list(chosen(runs).values()), list(chosen(baselines).values()))
    examples = {
        run.name: _examples(
            run.name, load_trained(checkpoints[path], default_device(), layers, fast=False)
        )
        for path, run in chosen(runs).items()
    }
    write_text(out, render_page(list(described.values()), gains, examples))
    return {name: gain["Δm"] for name, gain in gains.items()}


def _names(paths: Sequence[Path]) -> dict[Path, str]:
    """Each folder's name, or its relative path where names collide."""
    root, names = os.path.commonpath([path.parent for path in paths]), [path.name for path in paths]
    return {p: p.name if names.count(p.name) == 1 else str(p.relative_to(root)) for p in paths}


def describe_run(name: str, folder: Path) -> Run:
    checkpoint = read_checkpoint(folder)
    if not checkpoint.record["metrics"]:
        raise UserError(f"{name} has not been validated yet. Let it train as far as a validation.")
    cfg = stored_settings(checkpoint)
    with torch.device("meta"):
        parameters = list(build.network(cfg).parameters())
    size, trained = (
        sum(p.numel() for p in parameters if p.requires_grad or frozen_too)
        for frozen_too in (True, False)
    )
    return Run(name, flatten(cfg), build.tasks(cfg), checkpoint.record, size, trained)


def _examples(name: str, trained: Trained) -> Examples:
    record, shares = trained.record, mixing_shares(trained.predictor.net)
    constant = shares and trained.cfg.MODEL.INIT_METHOD == "constant"
    first = mixing_shares(build.network(trained.cfg)) if constant else {}
    try:
        samples = splits.validation_samples(trained.cfg)
        if samples.frames.fingerprint(with_labels=False) != record["validation_set"]:
            raise UserError("The validation images are no longer those that were scored.")
        extremes, attention = draw_examples(
            trained.predictor, trained.tasks, samples, record["details"], default_device()
        )
    except UserError as error:
        log.warning("%s has no pictures of images. %s", name, error)
        return Examples(shares, first_shares=first)
    moved = influence(trained.predictor, samples.load(0)["image"].to(default_device()))
    return Examples(shares, extremes, attention, first, moved)
