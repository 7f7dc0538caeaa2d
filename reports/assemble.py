"""Building a report from run folders and checkpoints."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from unite.building import build, splits
from unite.data.sources.bands import network_input
from unite.inference.evaluate.evaluation_set import EvaluationSet, find_evaluation_set
from unite.inference.evaluate.scoring import Scored, score_model
from unite.inference.trained import stored_settings
from unite.reports.examples import Examples, best_and_worst, most_changed
from unite.reports.fusion import Fusion, describe_fusion
from unite.reports.gains import Run, first_difference, multi_task_gains
from unite.reports.page import render_page
from unite.settings.layers import Layer, flatten
from unite.storage.checkpoint import read_checkpoint
from unite.storage.selection import find_checkpoint, short_names, tell_choice
from unite.tasks.measures import held_out_by_task
from unite.utils.atomic import write_text
from unite.utils.errors import UserError
from unite.utils.logs import log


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
    described = {
        name: describe_run(name, find_checkpoint(path, best)) for path, name in names.items()
    }
    for path, name in names.items():
        tell_choice(path, described[name].checkpoint, best, described[name].tasks)
    if mismatch := first_difference([run for run in described.values() if run.metrics]):
        log.info("In training, %s", mismatch)

    why_stored = ""
    try:
        places = {name: described[name].checkpoint for name in (*alone, *shown)}
        evaluation_set = find_evaluation_set(places, layer, split, same_tasks=False)
        described, examples = _scored_together(described, shown, evaluation_set)
    except UserError as error:
        needs_scoring = mismatch and (alone or _has_its_data(described[shown[-1]]))
        if split or layer.parsed().keys() - {"PLUGINS"} or needs_scoring:
            raise
        if unvalidated := [name for name, run in described.items() if not run.metrics]:
            raise UserError(
                f"{unvalidated[0]} has not been validated, and cannot be scored now. {error}"
            ) from None
        log.warning("The page has the stored scores, with no pictures and no verdicts. %s", error)
        why_stored, examples = str(error), {name: _examples(described[name]) for name in shown}
    gains = multi_task_gains([described[n] for n in shown], [described[n] for n in alone])
    write_text(out, render_page(list(described.values()), gains, examples, mismatch, why_stored))
    return {name: gain["Δm"] for name, gain in gains.items()}


def _has_its_data(run: Run) -> bool:
    folder = run.settings["DATASET_DIR"]
    return not folder or any(Path(folder).glob("*"))


def _scored_together(
    runs: Mapping[str, Run], shown: Sequence[str], evaluation_set: EvaluationSet
) -> tuple[dict[str, Run], dict[str, Examples]]:
    """Return the runs with their scores on one set, and the examples of those that are shown."""
    rescored, examples, first = {}, {}, None
    for name, run in runs.items():
        scored = score_model(run.checkpoint, evaluation_set)
        rescored[name] = _with_scores(run, scored, evaluation_set)
        if name in shown:
            examples[name] = _examples(rescored[name], scored, first)
        first = first or (name, scored)
    return rescored, examples


def _with_scores(run: Run, scored: Scored, evaluation_set: EvaluationSet) -> Run:
    cfg, split = scored.trained.cfg, evaluation_set.split
    part = split or ("the hold-out" if splits.share_held_out(cfg) else "the validation set")
    changed = {k: v for k, v in evaluation_set.layer.parsed().items() if k.startswith("INFERENCE.")}
    return replace(
        run,
        settings={**run.settings, **changed},
        tasks=scored.trained.tasks,
        record={**run.record, **scored.scores._asdict()},
        n_scored=len(set[int]().union(*scored.errors.values())),
        scored_on=f"{Path(cfg.DATASET_DIR).name or cfg.DATASET_NAME}, {part}",
    )


def describe_run(name: str, place: Path) -> Run:
    """Read a checkpoint's settings, stored scores and parameter counts."""
    checkpoint = read_checkpoint(place)
    cfg, record = stored_settings(checkpoint), checkpoint.record
    with torch.device("meta"):
        parameters = list(build.network(cfg).parameters())
    size = sum(p.numel() for p in parameters)
    trained = sum(p.numel() for p in parameters if p.requires_grad)
    n_scored = int(record["validation_set"].partition(" ")[0] or 0)  # "7 images, HASH"
    return Run(name, place, flatten(cfg), build.tasks(cfg), record, size, trained, n_scored)


def _examples(
    run: Run, scored: Scored | None = None, first: tuple[str, Scored] | None = None
) -> Examples:
    """Draw the model that was just `scored`, and how it differs from the `first`, with its name.

    With no data, only its mixing weights can be shown, and only if the stored scores are theirs.
    """
    if not scored:
        is_current = run.scored_step == run.record["step"]
        return Examples(describe_fusion(run.checkpoint)) if is_current else Examples()
    extremes, fusion = {name: best_and_worst(scored, name) for name in run.tasks}, Fusion()
    if (predictor := scored.trained.predictor).net.fusions:
        image = network_input(scored.samples.load(0))[None].to(scored.trained.device)
        fusion = describe_fusion(run.checkpoint, predictor.view(image))
    amounts = held_out_by_task(run.tasks, scored.blocks, scored.samples.frames)
    if not first:
        return Examples(fusion, extremes, amounts)
    pair, first_scored = dict([first, (run.name, scored)]), first[1]
    changed = {name: most_changed(pair, name) for name in run.tasks if name in first_scored.errors}
    return Examples(
        fusion, extremes, amounts, scored.differences_from(first_scored.blocks), changed
    )
