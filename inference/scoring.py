"""Scoring a validation set outside training: from a model, or from saved predictions."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from yacs.config import CfgNode

from unite.data.augment import Augmentation
from unite.data.batches import validation_batches
from unite.data.samples import Skipped, collate, count_images, unpack
from unite.inference.output_folder import locate_predictions
from unite.inference.results import by_class, task_kinds
from unite.inference.trained import load_trained
from unite.settings import build, splits
from unite.settings.layers import Layer
from unite.tasks.evaluator import Evaluator
from unite.utils.devices import default_device
from unite.utils.errors import UserError
from unite.utils.memory import reuse_freed_memory
from unite.utils.progress import Progress, track
from unite.utils.results import with_protocol
from unite.utils.slots import Slot

log = logging.getLogger("unite")


@torch.no_grad()
def score_checkpoint(
    checkpoint: Path, layer: Layer, per_slot: int, per_frame: bool, slot: Slot
) -> dict[str, Any]:
    reuse_freed_memory((device := default_device()).type)
    trained = load_trained(checkpoint, device, [layer])
    samples, evaluator = splits.validation_samples(trained.cfg), build.evaluator(trained.cfg)
    batches = validation_batches(len(samples), 1 if per_frame else per_slot)[slot.rank :: slot.size]
    loader = DataLoader(
        samples,
        batch_sampler=batches,
        collate_fn=collate,
        num_workers=4 if device.type == "cuda" else 0,  # a CPU's cores are busy with the model
        pin_memory=device.type == "cuda",
    )
    progress = Progress("evaluating", sum(map(len, batches)), "image", show=slot.rank == 0)
    skipped, frames = Skipped("validation"), {}
    try:
        for batch in loader:
            skipped.note(batch)
            for stack in unpack(batch, trained.device):
                own = build.evaluator(trained.cfg) if per_frame else evaluator
                own.update_from(trained.predictor, stack)
                if per_frame:
                    frames[int(stack["index"])] = own.compute().metrics
                    evaluator.merge([evaluator.state(), own.state()])
            progress.advance(count_images(batch))
    finally:
        progress.close()
    skipped.log(samples.frames, slot.allgather)
    evaluator.merge(slot.allgather(evaluator.state()))
    log.info("Scored step %d on %d images.", trained.record["step"], len(samples))
    results = _results(evaluator, trained.cfg) | {"step": trained.record["step"]}
    if not trained.has_losses:
        for scores in (results, *frames.values()):
            for key in ("validation", *trained.task_class_names):
                del scores[f"{key}_loss"]
    if per_frame:
        frames = {index: own for part in slot.allgather(frames) for index, own in part.items()}
        results["frames"] = {samples.frames.name(index): frames[index] for index in sorted(frames)}
    return results


def _results(evaluator: Evaluator, cfg: CfgNode) -> dict[str, Any]:
    scores = evaluator.compute()
    metrics = with_protocol(scores.metrics, cfg.NORMAL_PROTOCOL)
    return metrics | task_kinds(evaluator.tasks) | by_class(scores.details)


def score_files(folder: Path, cfg: CfgNode) -> dict[str, Any]:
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
    sound = list(range(len(samples)))
    if cfg.SKIP_BAD_FRAMES:
        sound = [i for i in track(sound, "reading", "image") if not samples.load(i)["skipped"]]
        log.info("Skipped %d frames as bad.", len(samples) - len(sound))
    images = [samples.frames.name(index) for index in sound]
    files = {
        name: locate_predictions(folder / name, task.suffix, images)
        for name, task in evaluator.tasks.items()
    }
    for index in track(range(len(sound)), "scoring", "image"):
        labels = {name: label[None] for name, label in samples.load(sound[index]).items()}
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
    log.info("Scored %d images.", len(sound))
    return _results(evaluator, cfg)
