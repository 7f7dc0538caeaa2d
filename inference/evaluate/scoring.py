"""Scoring a validation set outside training: from a model, or from saved predictions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby
from math import isnan
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch.utils.data import DataLoader
from yacs.config import CfgNode

from unite.building import build, splits
from unite.data.labels import ClassMap, ObjectMap
from unite.data.sampling.augment import Augmentation
from unite.data.sampling.batches import validation_batches
from unite.data.sampling.samples import Sample, Samples, Skipped, collate, count_images, unpack
from unite.data.scenes.blocks import Block
from unite.data.scenes.masks import MapMask
from unite.data.sources import source_at
from unite.inference.evaluate.evaluation_set import EvaluationSet, find_evaluation_set
from unite.inference.evaluate.saved import read_prediction
from unite.inference.objects import object_tasks
from unite.inference.predict.names import locate_predictions
from unite.inference.scale import Scale, predictor_for, raster_scale
from unite.inference.trained import Trained, stored_settings
from unite.modules import Predictor
from unite.settings.layers import Layer
from unite.storage.checkpoint import read_without_weights
from unite.storage.run_folder import RunFolder
from unite.storage.selection import find_checkpoint
from unite.tasks import Instances, Task
from unite.tasks.class_scores import class_scores, with_point_counts
from unite.tasks.evaluator import Evaluator, MetricStates, Scores
from unite.tasks.intervals import margin, stored_intervals
from unite.tasks.measures import held_out_by_task, measure_scores, with_measures
from unite.tasks.overall import is_larger_better
from unite.utils.devices import default_device
from unite.utils.errors import UserError
from unite.utils.logs import log
from unite.utils.memory import reuse_freed_memory
from unite.utils.progress import Progress, track
from unite.utils.slots import Slot, run_on_slots
from unite.utils.text import with_protocol

_MOST_UNPREDICTED = 0.01  # of a block


class Scored(NamedTuple):
    """A model, the samples that it was scored on, and the results."""

    trained: Trained
    samples: Samples
    scores: Scores
    blocks: list[MetricStates]  # the metric states of each block of neighbouring frames
    frames: dict[str, dict[str, float]]  # each frame's metrics, if `per_frame` was set
    errors: dict[str, dict[int, float]]  # by task, each frame's mean error, from least to most

    def differences_from(self, first: Sequence[MetricStates]) -> dict[str, dict[str, Any]]:
        """Compare with the `blocks` of another model, on the tasks that both have."""
        tasks = {name: task for name, task in self.trained.tasks.items() if name in first[0]}
        evaluator = Evaluator(tasks, build.loss_factors(self.trained.cfg))
        return differences(evaluator, first, self.blocks) if tasks else {}


def score_models(
    places: Mapping[str, Path],
    layer: Layer,
    split: str | None,
    batch_size: int,
    slots: int,
    per_frame: bool,
) -> dict[str, Any]:
    """Return each model's results (`runs`), and its difference from the first (`differences`)."""
    evaluation_set = find_evaluation_set(places, layer, split)
    per_slot = math.ceil(batch_size / slots)
    return run_on_slots(slots, partial(_score_on_slot, places, evaluation_set, per_slot, per_frame))


def _score_on_slot(
    places: Mapping[str, Path],
    evaluation_set: EvaluationSet,
    per_slot: int,
    per_frame: bool,
    slot: Slot,
) -> dict[str, Any]:
    reuse_freed_memory(default_device().type)
    runs, gaps, first_blocks = {}, {}, list[MetricStates]()
    for name, place in places.items():
        trained = (scored := score_model(place, evaluation_set, per_slot, per_frame, slot)).trained
        runs[name] = as_results(*scored.scores, trained.tasks) | {"step": trained.record["step"]}
        if not trained.has_losses:
            for scores in (runs[name], *scored.frames.values()):
                for key in ("validation", *trained.task_class_names):
                    del scores[f"{key}_loss"]
        if per_frame:
            runs[name]["frames"] = scored.frames
        if first_blocks:
            gaps[name] = scored.differences_from(first_blocks)
        first_blocks = first_blocks or scored.blocks
    return {"runs": runs, "differences": gaps}


@torch.no_grad()
def score_model(
    place: Path,
    evaluation_set: EvaluationSet,
    per_slot: int = 4,
    per_frame: bool = False,
    slot: Slot = Slot(),  # noqa: B008
) -> Scored:
    """Score the model at `place`. Each slot takes a share of the batches, and gets all results."""
    trained, samples = evaluation_set.load(place, default_device())
    batches = validation_batches(len(samples), 1 if per_frame else per_slot)[slot.rank :: slot.size]
    on_gpu = trained.device.type == "cuda"
    loader = DataLoader(
        samples,
        batch_sampler=batches,
        collate_fn=collate,
        num_workers=4 if on_gpu else 0,  # a CPU's cores are busy with the model
        pin_memory=on_gpu,
    )
    evaluator = Evaluator(trained.tasks, build.loss_factors(trained.cfg), len(samples))
    skipped, frames = Skipped("validation"), {}
    n_images = sum(map(len, batches))
    with closing(Progress("evaluating", n_images, "image", show=slot.rank == 0)) as progress:
        for batch in loader:
            skipped.note(batch)
            for stack in unpack(batch, trained.device):
                for predictor, part in _by_scale(trained, samples, stack):
                    added = evaluator.update_from(predictor, part)
                if per_frame:
                    frames[int(stack["index"])] = evaluator.metrics(added)
            progress.advance(count_images(batch))
    skipped.log(samples.frames, slot.allgather)
    evaluator.merge(slot.allgather(evaluator.state()))
    log.info("Scored step %d on %d images.", trained.record["step"], len(samples))
    frames = {i: metrics for part in slot.allgather(frames) for i, metrics in part.items()}
    return Scored(
        trained,
        samples,
        _scores(evaluator, trained.cfg, samples),
        evaluator.state(),
        {samples.frames.name(index): frames[index] for index in sorted(frames)},
        {name: evaluator.image_errors(name) for name in trained.tasks},
    )


def predictor_of_sample(
    trained: Trained, samples: Samples, index: int, sample: Sample
) -> Predictor:
    """Return the predictor with which one of a validation set's samples is scored."""
    size = (sample["image"].shape[-2], sample["image"].shape[-1])
    return predictor_for(trained, size, _scale_of(trained, samples, index, sample))


def _scale_of(trained: Trained, samples: Samples, index: int, sample: Sample) -> Scale | None:
    """Return the scale at which `predict` reads a sample's image. A crop of it has none."""
    if sample.get("skipped"):
        return None
    is_as_trained = trained.record["settings"].get("BLOCKS") == dict(trained.cfg.BLOCKS)
    if samples.frames.has_blocks and is_as_trained and trained.cfg.INPUT_SCALE == "auto":
        return None  # the block has been resampled already, as for validation
    source = samples.frames.source(index)
    return raster_scale(trained, source) if source.size == sample["image"].shape[-2:] else None


def _by_scale(
    trained: Trained, samples: Samples, stack: Sample
) -> Iterator[tuple[Predictor, Sample]]:
    """Yield the runs of a stack's images that `predict` would read alike, with their predictor."""
    size = (stack["image"].shape[2], stack["image"].shape[3])
    scales = [
        _scale_of(trained, samples, index, {key: values[row] for key, values in stack.items()})
        for row, index in enumerate(stack["index"].tolist())
    ]
    for scale, group in groupby(range(len(scales)), scales.__getitem__):
        rows = list(group)
        part = {key: values[rows[0] : rows[-1] + 1] for key, values in stack.items()}
        yield predictor_for(trained, size, scale), part


def _scores(evaluator: Evaluator, cfg: CfgNode, samples: Samples) -> Scores:
    metrics, details = evaluator.compute()
    details = with_point_counts(details, evaluator.tasks, samples.frames)
    held_out = held_out_by_task(evaluator.tasks, evaluator.state(), samples.frames)
    return Scores(with_protocol(metrics, cfg.NORMAL_PROTOCOL), with_measures(details, held_out))


def score_files(folder: Path, cfg: CfgNode) -> dict[str, Any]:
    """Score the predictions saved in `folder` against the validation labels."""
    samples = splits.validation_samples(cfg)
    evaluator = build.evaluator(cfg, len(samples))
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
    images, blocks = [samples.frames.name(index) for index in readable], list[Block]()
    if samples.frames.has_blocks:  # whose predictions are those of their scenes
        blocks = [cast(Block, samples.frames.source(index)) for index in readable]
        images = [block.scene.name for block in blocks]
    unique = list(dict.fromkeys(images))
    files = {}
    for name, task in evaluator.tasks.items():
        paths = locate_predictions(folder / name, task.suffix, unique)
        files[name] = list(map(dict(zip(unique, paths, strict=True)).__getitem__, images))
    for index in track(range(len(readable)), "scoring", "image"):
        labels = {name: label[None] for name, label in samples.load(readable[index]).items()}
        predictions = {}
        for name, task in evaluator.tasks.items():
            path, label = files[name][index], labels[name]
            if blocks:
                predictions[name] = _on_block(path, blocks[index], task, label)
            else:
                predictions[name] = read_prediction(task, path, label[0])[None]
        evaluator.update_predictions(predictions, labels, readable[index])
    log.info("Scored %d images.", len(readable))
    return as_results(*_scores(evaluator, cfg, samples), evaluator.tasks)


def _on_block(path: Path, block: Block, task: Task, label: torch.Tensor) -> torch.Tensor:
    """Return the 1×H×W classes or ids that a scene's saved prediction has under a block."""
    if not (task.class_names or isinstance(task, Instances)):
        raise UserError(
            f"Only classes and objects are scored by place. Leave {task.name} out of MTL.TASKS."
        )
    kind = ClassMap(task.n_outputs) if task.class_names else ObjectMap()
    classes = torch.from_numpy(MapMask(source_at(path), block.scene).classes(block, kind))[None]
    lacking = classes == int(kind.invalid)
    # Two grids may differ by a pixel along the edge of no-data.
    if (lacking & (label != int(kind.invalid))).float().mean() > _MOST_UNPREDICTED:
        raise UserError(f"{path} has no data for a part of {block}. Predict the whole scene.")
    return classes.masked_fill(lacking, 0)


def differences(
    evaluator: Evaluator, first: Sequence[MetricStates], second: Sequence[MetricStates]
) -> dict[str, dict[str, Any]]:
    """Return `second` minus `first` for each headline metric, with a 95% confidence interval.

    The interval comes from a block jackknife, which leaves out one block of frames at a time.
    """
    old, new = map(evaluator.metrics, (first, second))
    old_parts, new_parts = map(evaluator.left_out_scores, (first, second))
    by_metric = {}
    for key, parts in new_parts.items():
        gap = new[key] - old[key]
        half = margin([parts[n] - old_parts[key][n] for n in parts if n in old_parts[key]])
        is_better = (gap > 0) == is_larger_better(key, evaluator.tasks.values())
        verdict = "better" if is_better else "worse"
        by_metric[key] = {
            "difference": gap,
            "low": gap - half,
            "high": gap + half,
            "verdict": verdict if abs(gap) > half else "no clear difference",
        }
    return by_metric


def as_results(
    metrics: Mapping[str, Any], details: Mapping[str, Any], tasks: Mapping[str, Task]
) -> dict[str, Any]:
    """Return a model's scores in the format that `evaluate` returns."""
    classes = {name: class_scores(of) for name, of in details.items() if "class_iou" in of}
    return {
        **metrics,
        "intervals": stored_intervals(details),
        "tasks": {name: task.kind for name, task in tasks.items()},
        "class_iou": {name: details[name]["class_iou"] for name in classes},
        "never_predicted": {
            name: [key for key, of in scores.items() if of["pixels"] and isnan(of["precision"])]
            for name, scores in classes.items()
        },
        "classes": classes,
        "objects": {name: details[name]["objects"] for name in object_tasks(tasks)},
        "measures": measure_scores(details),
    }


def last_results(run: RunFolder) -> dict[str, Any]:
    """Return the scores of a run that has just ended, in the format that `evaluate` returns."""
    checkpoint = read_without_weights(find_checkpoint(run.path))
    record, tasks = checkpoint.record, build.tasks(stored_settings(checkpoint))
    return as_results(record["metrics"], record["details"], tasks) | {"step": record["step"]}
