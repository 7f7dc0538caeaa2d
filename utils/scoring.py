"""Scoring a validation set outside training: from a model, or from saved predictions."""

from pathlib import Path

import torch
from torch.utils.data import DataLoader

from data.sampler import validation_batches
from data.samples import Samples, collate, count_images, unpack
from modules import Predictor
from utils.errors import UserError
from utils.evaluator import Evaluator, Scores
from utils.predictions import locate_predictions
from utils.progress import Progress, track
from utils.slots import Slot


@torch.no_grad()
def score_model(
    predictor: Predictor,
    samples: Samples,
    evaluator: Evaluator,
    per_slot: int,
    device: torch.device,
    slot: Slot,
) -> Scores:
    batches = validation_batches(len(samples), per_slot)[slot.rank :: slot.size]
    loader = DataLoader(
        samples,
        batch_sampler=batches,
        collate_fn=collate,
        num_workers=4 if device.type == "cuda" else 0,  # a CPU's cores are busy with the model
        pin_memory=device.type == "cuda",
    )
    progress = Progress("evaluating", sum(map(len, batches)), "image", show=slot.rank == 0)
    try:
        for batch in loader:
            for stack in unpack(batch, device):
                evaluator.update_from(predictor, stack)
            progress.advance(count_images(batch))
    finally:
        progress.close()
    evaluator.merge(slot.allgather(evaluator.state()))
    return evaluator.compute()


def score_files(folder: Path, samples: Samples, evaluator: Evaluator) -> Scores:
    if not folder.is_dir():
        raise UserError(
            f"{folder} is not a folder. Give the one that holds a folder for each task."
        )
    images = [samples.frames.name(index) for index in range(len(samples))]
    files = {
        name: locate_predictions(folder / name, task.suffix, images)
        for name, task in evaluator.tasks.items()
    }
    for index in track(range(len(samples)), "scoring", "image"):
        labels = {name: label[None] for name, label in samples.load(index).items()}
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
    return evaluator.compute()
