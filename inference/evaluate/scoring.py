"""Scoring a validation set outside training: from a model, or from saved predictions."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader
from yacs.config import CfgNode

from unite.building import build, splits
from unite.data.augment import Augmentation
from unite.data.batches import validation_batches
from unite.data.samples import Samples, Skipped, collate, count_images, unpack
from unite.inference.evaluate.differences import N_BLOCKS, differences
from unite.inference.evaluate.evaluation_set import EvaluationSet
from unite.inference.evaluate.results import by_class, task_kinds
from unite.inference.predict.output_folder import locate_predictions
from unite.inference.trained import Trained
from unite.tasks.class_scores import with_point_counts
from unite.tasks.evaluator import Evaluator, MetricStates
from unite.utils.devices import default_device
from unite.utils.errors import UserError
from unite.utils.memory import reuse_freed_memory
from unite.utils.progress import Progress, track
from unite.utils.slots import Slot
from unite.utils.text import with_protocol

log = logging.getLogger("unite")


class Scored(NamedTuple):
    """The result of scoring one model."""

    evaluator: Evaluator  # has accumulated every frame
    blocks: list[MetricStates]  # the metric states of each block of neighbouring frames
    frames: dict[str, dict[str, float]]  # each frame's metrics, if `per_frame` was set
    errors: dict[str, dict[int, float]]  # by task, the mean error of each of this slot's frames


def score_models(
    places: Mapping[str, Path],
    evaluation_set: EvaluationSet,
    per_slot: int,
    per_frame: bool,
    slot: Slot,
) -> dict[str, Any]:
    """Return each model's results (`runs`), and its difference from the first (`differences`)."""
    reuse_freed_memory((device := default_device()).type)
    runs, gaps, first_blocks = {}, {}, list[MetricStates]()
    for name, place in places.items():
        trained = evaluation_set.load(place, device)
        n_blocks = N_BLOCKS if len(places) > 1 else 1
        samples = evaluation_set.samples(trained)
        scored = score_model(trained, samples, per_slot, per_frame, n_blocks, slot)
        runs[name] = _results(scored.evaluator, trained.cfg, samples)
        runs[name]["step"] = trained.record["step"]
        if not trained.has_losses:
            for scores in (runs[name], *scored.frames.values()):
                for key in ("validation", *trained.task_class_names):
                    del scores[f"{key}_loss"]
        if per_frame:
            runs[name]["frames"] = scored.frames
        if first_blocks:
            gaps[name] = differences(scored.evaluator, first_blocks, scored.blocks)
        first_blocks = first_blocks or scored.blocks
    return {"runs": runs, "differences": gaps}


@torch.no_grad()
def score_model(
    trained: Trained,
    samples: Samples,
    per_slot: int = 4,
    per_frame: bool = False,
    n_blocks: int = 1,
    slot: Slot = Slot(),  # noqa: B008
) -> Scored:
    """Score a model on `samples`. Each slot takes a share of the batches, and gets all results."""
    batch_size = 1 if per_frame else max(min(per_slot, len(samples) // n_blocks), 1)
    all_batches = validation_batches(len(samples), batch_size)
    batches = list(enumerate(all_batches))[slot.rank :: slot.size]
    on_gpu = trained.device.type == "cuda"
    loader = DataLoader(
        samples,
        batch_sampler=[keys for _, keys in batches],
        collate_fn=collate,
        num_workers=4 if on_gpu else 0,  # a CPU's cores are busy with the model
        pin_memory=on_gpu,
    )
    fresh = partial(Evaluator, trained.tasks, build.loss_factors(trained.cfg))
    blocks = [fresh() for _ in range(min(n_blocks, len(all_batches)))]
    n_images = sum(len(keys) for _, keys in batches)
    progress = Progress("evaluating", n_images, "image", show=slot.rank == 0)
    skipped, frames = Skipped("validation"), {}
    errors: dict[str, dict[int, float]] = {name: {} for name in trained.tasks}
    try:
        for (number, _), batch in zip(batches, loader, strict=True):
            skipped.note(batch)
            block = blocks[number * len(blocks) // len(all_batches)]
            for stack in unpack(batch, trained.device):
                evaluator = fresh() if per_frame else block
                for name, rows in evaluator.update_from(trained.predictor, stack).items():
                    errors[name] |= {int(index): error for error, index in rows.tolist()}
                if per_frame:
                    frames[int(stack["index"])] = evaluator.compute().metrics
                    block.merge([block.state(), evaluator.state()])
            progress.advance(count_images(batch))
    finally:
        progress.close()
    skipped.log(samples.frames, slot.allgather)
    for block in blocks:
        block.merge(slot.allgather(block.state()))
    (whole := fresh()).merge(states := [block.state() for block in blocks])
    log.info("Scored step %d on %d images.", trained.record["step"], len(samples))
    frames = {i: metrics for part in slot.allgather(frames) for i, metrics in part.items()}
    return Scored(
        whole, states, {samples.frames.name(i): frames[i] for i in sorted(frames)}, errors
    )


def _results(evaluator: Evaluator, cfg: CfgNode, samples: Samples) -> dict[str, Any]:
    scores = evaluator.compute()
    metrics = with_protocol(scores.metrics, cfg.NORMAL_PROTOCOL)
    details = with_point_counts(scores.details, evaluator.tasks, samples.frames)
    return metrics | task_kinds(evaluator.tasks) | by_class(details)


def score_files(folder: Path, cfg: CfgNode) -> dict[str, Any]:
    """Score the predictions saved in `folder` against the validation labels."""
    samples, evaluator = splits.validation_samples(cfg), build.evaluator(cfg)
    if samples.augmentation != Augmentation():
        raise UserError(
            "Saved predictions are of whole, unchanged images. "
            "Set TEST.OUTPUT_SIZE to [-1, -1], and the TEST.RANDOM_* switches to false."
        )
    if not folder.is_dir():
        raise UserError(
            f"{folder} is not a folder. Give the one that holds a folder for each task."
        )
    readable = list(range(len(samples)))
    if cfg.SKIP_BAD_FRAMES:
        readable = [
            i for i in track(readable, "reading", "image") if not samples.load(i)["skipped"]
        ]
        log.info("Skipped %d frames as bad.", len(samples) - len(readable))
    images = [samples.frames.name(index) for index in readable]
    files = {
        name: locate_predictions(folder / name, task.suffix, images)
        for name, task in evaluator.tasks.items()
    }
    for index in track(range(len(readable)), "scoring", "image"):
        labels = {name: label[None] for name, label in samples.load(readable[index]).items()}
        predictions = {}
        for name, task in evaluator.tasks.items():
            predictions[name] = task.read(files[name][index])[None]
            size, wanted = predictions[name].shape[-2:], labels[name].shape[-2:]
            if size != wanted:
                raise UserError(
                    f"{files[name][index]} is {size[0]}×{size[1]}, but its label is "
                    f"{wanted[0]}×{wanted[1]}. Save predictions at the image's size."
                )
        evaluator.update_predictions(predictions, labels)
    log.info("Scored %d images.", len(readable))
    return _results(evaluator, cfg, samples)
