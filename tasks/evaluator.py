"""Metrics over a whole validation set, from sums and two numbers an image."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unite.data.sources.bands import network_input
from unite.modules import Predictor
from unite.tasks.overall import OVERALL, overall
from unite.tasks.task import MetricState, Task

MetricStates = dict[str, MetricState]

_ERRORS = "image_errors"  # a row for each labelled image: its mean error and its index
_N_EXTREMES = 3


class Scores(NamedTuple):
    """The results of an evaluation: the metrics, and the results that are not single numbers."""

    metrics: dict[str, float]
    details: dict[str, dict[str, Any]]  # by task


class Evaluator:
    """Accumulates metrics over batches. Slots can each take a share, and merge their states."""

    def __init__(self, tasks: Mapping[str, Task], loss_factors: Mapping[str, float]) -> None:
        self.tasks, self.loss_factors = tasks, loss_factors
        self.reset()

    def reset(self) -> None:
        self._states: MetricStates = {}

    def update_from(self, predictor: Predictor, stack: Mapping[str, Tensor]) -> None:
        """Predict and count a batch, and remember each labelled sample's mean error."""
        sums = self.update(predictor.strips(network_input(stack)), stack)
        image_sum = stack["image"][..., ::4, ::4].sum()
        for name, (errors, pixels) in sums.items():
            rows_of_errors = torch.stack([errors / pixels, stack["index"]], dim=1)[pixels > 0]
            self._add(name, {_ERRORS: rows_of_errors, "image_sum": image_sum})

    def update(
        self, strips: Iterable[tuple[slice, Mapping[str, Tensor]]], labels: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Count the network's outputs, which come a few rows at a time.

        Return for each task a 2×B tensor: each image's sum of errors, and its valid pixels.
        """
        targets = {name: task.training_target(labels[name]) for name, task in self.tasks.items()}
        sums: dict[str, Any] = dict.fromkeys(self.tasks, 0)
        held: dict[str, list[Tensor]] = {}
        for rows, outputs in strips:
            for name, task in self.tasks.items():
                label = labels[name][..., rows, :]
                self._count_loss(name, outputs[name], targets[name][..., rows, :], label)
                if task.needs_whole_image:
                    held.setdefault(name, []).append(outputs[name])
                else:
                    sums[name] += self._count_errors(name, outputs[name], label)
        for name, parts in held.items():
            sums[name] = self._count_errors(name, torch.cat(parts, 2), labels[name])
        return sums

    def _count_loss(self, name: str, output: Tensor, target: Tensor, label: Tensor) -> None:
        valid = self.tasks[name].valid(label)
        losses = self.tasks[name].pixel_losses(output, target).where(valid, 0)
        checksum = label.abs().sum(-1).sum(dtype=torch.float64)
        loss = _by_image(losses).sum()
        self._add(name, {"loss": loss, "pixels": valid.sum(), "checksum": checksum})

    def _count_errors(self, name: str, output: Tensor, label: Tensor) -> Tensor:
        task = self.tasks[name]
        prediction, valid = task.predict(output), task.valid(label)
        errors = task.errors(prediction, label).where(valid, 0)
        self._add(name, task.metric_state(prediction, label))
        return torch.stack([_by_image(errors), valid.sum((1, 2))])

    def update_predictions(
        self, predictions: Mapping[str, Tensor], labels: Mapping[str, Tensor]
    ) -> None:
        """Count a batch of finished predictions, which have no loss."""
        for name, prediction in predictions.items():
            self._add(name, self.tasks[name].metric_state(prediction, labels[name]))

    def state(self) -> MetricStates:
        """Return each task's counts and sums so far, on the CPU."""
        return {name: {k: v.cpu() for k, v in t.items()} for name, t in self._states.items()}

    def merge(self, states: Iterable[MetricStates]) -> None:
        """Replace the state with the sum of every slot's."""
        self.reset()
        for state in states:
            for name, task_state in state.items():
                self._add(name, task_state)

    def image_errors(self, name: str) -> dict[int, float]:
        """Return each labelled image's mean error in a task, by its index, from least to most."""
        rows = self._states[name][_ERRORS].tolist()
        return {int(index): error for error, index in sorted(rows)}

    def metrics(self) -> dict[str, float]:
        states = self.state()
        losses = {
            name: state["loss"].item() / max(state["pixels"].item(), 1)
            for name, state in states.items()
            if "loss" in state
        }
        metrics = {f"{name}_loss": loss for name, loss in losses.items()}
        if losses:
            total = sum(self.loss_factors[name] * loss for name, loss in losses.items())
            metrics = {"validation_loss": total, **metrics}
        for name, task in self.tasks.items():
            metrics |= {task.prefix + k: v for k, v in task.metrics(states[name]).items()}
        metrics[OVERALL] = overall(self.tasks.values(), metrics)
        return metrics

    def compute(self) -> Scores:
        states = self.state()
        details = {name: task.details(states[name]) for name, task in self.tasks.items()}
        for name, state in states.items():
            if _ERRORS in state:
                ranked = list(self.image_errors(name))
                details[name] |= {
                    "best": ranked[:_N_EXTREMES],
                    "worst": ranked[::-1][:_N_EXTREMES],
                    "valid_pixels": int(state["pixels"]),
                    "image_sum": int(state["image_sum"]),
                    "label_sum": float(state["checksum"]),
                }
        return Scores(self.metrics(), details)

    def _add(self, name: str, state: MetricState) -> None:
        sums = self._states.setdefault(name, {})
        for key, value in state.items():
            if key == _ERRORS:
                sums[key] = torch.cat([sums.get(key, value[:0]), value])
            else:
                sums[key] = sums[key] + value if key in sums else value


def _by_image(values: Tensor) -> Tensor:
    """Add up B×H×W values. Rows are added in float32, which is fast, and their sums in float64."""
    return values.sum(2).sum(1, dtype=torch.float64)


def metric_names(tasks: Mapping[str, Task]) -> list[str]:
    """Return the name of every metric that a validation of these tasks reports."""
    task_metrics = [metric for task in tasks.values() for metric in task.reported]
    return ["validation_loss", *(f"{name}_loss" for name in tasks), *task_metrics, OVERALL]
