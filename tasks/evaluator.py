"""Metrics over a whole validation set, from sums and two numbers an image."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unite.data.sources.bands import network_input
from unite.modules import Predictor
from unite.tasks.intervals import N_BLOCKS, interval
from unite.tasks.measures import amount_state
from unite.tasks.overall import OVERALL, overall
from unite.tasks.task import ROWS, MetricState, Task

MetricStates = dict[str, MetricState]

_ERRORS = f"error{ROWS}"  # a row for each labelled image: its mean error and its index
_N_EXTREMES = 3


class Scores(NamedTuple):
    """The results of an evaluation: the metrics, and the results that are not single numbers."""

    metrics: dict[str, float]
    details: dict[str, dict[str, Any]]  # by task


class Evaluator:
    """Accumulates metrics over batches. Slots can each take a share, and merge their states.

    It counts each block of the `n_images` apart, so that its scores have intervals. An image's
    index decides its block, so the batch size and the slot count do not matter.
    """

    def __init__(
        self, tasks: Mapping[str, Task], loss_factors: Mapping[str, float], n_images: int = 1
    ) -> None:
        self.tasks, self.loss_factors, self._n_images = tasks, loss_factors, n_images
        self.reset()

    def reset(self) -> None:
        self._blocks: list[MetricStates] = [{} for _ in range(min(self._n_images, N_BLOCKS))]

    def _block_of(self, index: int) -> int:
        return index * len(self._blocks) // self._n_images

    def add(self, states: MetricStates, index: int = 0) -> None:
        """Add what has been counted of the image at `index`, or of images in its block."""
        _add(self._blocks[self._block_of(index)], states)

    def update_from(self, predictor: Predictor, stack: Mapping[str, Tensor]) -> list[MetricStates]:
        """Predict and count a batch. Return what was added to each block that it has images of."""
        indices, added = stack["index"].tolist(), []
        for _, group in groupby(range(len(indices)), lambda row: self._block_of(indices[row])):
            rows = list(group)
            part = {key: values[rows] for key, values in stack.items()}
            stride = predictor.stride(part["image"].shape[2:])
            strips = predictor.strips(network_input(part))
            states, sums = self.count(strips, part, stride, part["index"].tolist())
            image_sum = part["image"][..., ::4, ::4].sum()
            for name, (errors, pixels) in sums.items():
                by_image = torch.stack([errors / pixels, part["index"]], dim=1)[pixels > 0]
                states[name] |= {_ERRORS: by_image, "image_sum": image_sum}
            self.add(states, indices[rows[0]])
            added.append(states)
        return added

    def count(
        self,
        strips: Iterable[tuple[slice, Mapping[str, Tensor]]],
        labels: Mapping[str, Tensor],
        stride: int = 1,
        indices: Sequence[int] = (),
    ) -> tuple[MetricStates, dict[str, Tensor]]:
        """Count the network's outputs, which come a few rows at a time.

        Also return for each task a 2×B tensor: each image's sum of errors, and its valid pixels.
        With the images' `indices`, their shares and counts are measured too.
        """
        targets = {name: task.training_target(labels[name]) for name, task in self.tasks.items()}
        states: MetricStates = {}
        sums: dict[str, Any] = dict.fromkeys(self.tasks, 0)
        held: dict[str, list[Tensor]] = {}
        # The predicted strips of each segmentation, to measure and to give objects their classes.
        giving_classes = {task.classes_from for task in self.tasks.values()}
        classes: dict[str, list[Tensor]] = {
            name: []
            for name, task in self.tasks.items()
            if (task.measured_classes or name in giving_classes) and not task.needs_whole_image
        }

        for rows, outputs in strips:
            for name, task in self.tasks.items():
                label, target = labels[name][..., rows, :], targets[name][..., rows, :]
                _add(states, {name: _loss_state(task, outputs[name], target, label)})
                if task.needs_whole_image:
                    held.setdefault(name, []).append(task.kept_of(outputs[name]))
                    continue
                prediction = task.predict(outputs[name])
                _add(states, {name: task.metric_state(prediction, label)})
                sums[name] += task.error_sums(prediction, label)
                if name in classes:
                    classes[name].append(prediction)
        predictions = {name: torch.cat(parts, 1) for name, parts in classes.items()}
        for name, parts in held.items():
            task = self.tasks[name]
            predictions |= task.predict_from_kept(torch.cat(parts, 2), stride)
            _add(states, {name: task.joint_metric_state(predictions, labels)})
            sums[name] = task.error_sums(predictions[name], labels[name])
        _add(states, self._amounts(predictions, labels, indices))
        return states, sums

    def _amounts(
        self,
        predictions: Mapping[str, Tensor],
        labels: Mapping[str, Tensor],
        indices: Sequence[int],
    ) -> MetricStates:
        return {
            name: amount_state(task, predictions, labels, indices)
            for name, task in self.tasks.items()
            if task.measured_classes and name in predictions
        }

    def update_predictions(
        self, predictions: Mapping[str, Tensor], labels: Mapping[str, Tensor], index: int = 0
    ) -> None:
        """Count finished predictions, which have no loss, in the block of the image at `index`."""
        for name in predictions:
            self.add({name: self.tasks[name].joint_metric_state(predictions, labels)}, index)
        n_images = len(next(iter(predictions.values())))
        self.add(self._amounts(predictions, labels, range(index, index + n_images)), index)

    def state(self) -> list[MetricStates]:
        """Return each block's counts and sums so far, on the CPU."""
        return [_total([block]) for block in self._blocks]

    def merge(self, states: Iterable[Sequence[MetricStates]]) -> None:
        """Replace the state with the sum of every slot's."""
        self._blocks = list(map(_total, zip(*states, strict=True)))

    def image_errors(self, name: str) -> dict[int, float]:
        """Return each labelled image's mean error in a task, by its index, from least to most."""
        rows = (row for block in self._blocks if block for row in block[name][_ERRORS].tolist())
        return {int(index): error for error, index in sorted(rows)}

    def metrics(self, blocks: Iterable[MetricStates]) -> dict[str, float]:
        """Return the metrics of some blocks together."""
        states = _total(blocks)
        losses = {
            name: states[name]["loss"].item() / max(states[name]["pixels"].item(), 1)
            for name in self.tasks
            if "loss" in states[name]
        }
        metrics = {f"{name}_loss": loss for name, loss in losses.items()}
        if losses:
            total = sum(self.loss_factors[name] * loss for name, loss in losses.items())
            metrics = {"validation_loss": total, **metrics}
        for name, task in self.tasks.items():
            metrics |= {task.prefix + k: v for k, v in task.metrics(states[name]).items()}
        metrics[OVERALL] = overall(self.tasks.values(), metrics)
        return metrics

    def left_out_scores(self, blocks: Sequence[MetricStates]) -> dict[str, dict[int, float]]:
        """Return each headline metric as it is without one block, by that block's number.

        A block that has no label for a metric says nothing about it, and so has no entry.
        """
        keys = [task.headline for task in self.tasks.values()] + [OVERALL] * (len(self.tasks) > 1)
        scores: dict[str, dict[int, float]] = {key: {} for key in keys}
        counted = {number: block for number, block in enumerate(blocks) if block}
        if len(counted) < 2:
            return scores
        for number, block in counted.items():
            alone = self.metrics([block])
            without = self.metrics(b for n, b in counted.items() if n != number)
            for key, values in scores.items():
                if math.isfinite(alone[key]):
                    values[number] = without[key]
        return scores

    def compute(self) -> Scores:
        """Return the scores. Each task's details hold the `intervals` of the headlines it is in."""
        states = _total(blocks := self.state())
        metrics, left_out, details = self.metrics([states]), self.left_out_scores(blocks), {}
        for name, task in self.tasks.items():
            details[name] = task.details(state := states[name])
            if _ERRORS in state:
                ranked = list(self.image_errors(name))
                details[name] |= {
                    "best": ranked[:_N_EXTREMES],
                    "worst": ranked[::-1][:_N_EXTREMES],
                    "valid_pixels": int(state["pixels"]),
                    "image_sum": int(state["image_sum"]),
                    "label_sum": float(state["checksum"]),
                }
            details[name]["intervals"] = {
                key: interval(metrics[key], list(values.values()), _most(task, key))
                for key, values in left_out.items()
                if key in (task.headline, OVERALL)
            }
        return Scores(metrics, details)


def _add(sums: MetricStates, states: MetricStates) -> None:
    for name, state in states.items():
        of_task = sums.setdefault(name, {})
        for key, value in state.items():
            if key not in of_task:
                of_task[key] = value
            else:
                old = of_task[key]
                of_task[key] = torch.cat([old, value]) if key.endswith(ROWS) else old + value


def _total(blocks: Iterable[MetricStates]) -> MetricStates:
    """Add up some blocks, on the CPU."""
    total: MetricStates = {}
    for block in blocks:
        _add(total, {name: {k: v.cpu() for k, v in state.items()} for name, state in block.items()})
    return total


def _loss_state(task: Task, output: Tensor, target: Tensor, label: Tensor) -> MetricState:
    valid = task.valid(label)
    losses = task.pixel_losses(output, target).where(valid, 0)
    checksum = label.abs().sum(-1).sum(dtype=torch.float64)
    return {"loss": _by_image(losses).sum(), "pixels": valid.sum(), "checksum": checksum}


def _most(task: Task, key: str) -> float:
    """Return the highest value that a metric can have."""
    return 100.0 if key in task.larger_is_better and task.unit_of(key).startswith("%") else math.inf


def _by_image(values: Tensor) -> Tensor:
    """Add up B×H×W values. Rows are added in float32, which is fast, and their sums in float64."""
    return values.sum(2).sum(1, dtype=torch.float64)


def metric_names(tasks: Mapping[str, Task]) -> list[str]:
    """Return the name of every metric that a validation of these tasks reports."""
    task_metrics = [metric for task in tasks.values() for metric in task.reported]
    return ["validation_loss", *(f"{name}_loss" for name in tasks), *task_metrics, OVERALL]
