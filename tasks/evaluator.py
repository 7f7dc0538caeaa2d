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
        self._tallies: MetricStates = {}

    def update_from(self, predictor: Predictor, stack: Mapping[str, Tensor]) -> None:
        """Predict and count a batch, and remember each labelled sample's mean error."""
        sums: Any = 0
        held: dict[str, list[Tensor]] = {
            n: [] for n, t in self.tasks.items() if t.scores_whole_images
        }
        for rows, outputs in predictor.strips(network_input(stack)):
            labels = {name: stack[name][..., rows, :] for name in self.tasks}
            sums += self.update(outputs, labels, held)
        self.update_predictions(
            {name: torch.cat(strips, -2) for name, strips in held.items()}, stack
        )
        image_sum = stack["image"][..., ::4, ::4].sum()
        for name, (errors, pixels) in zip(self.tasks, sums, strict=True):
            rows_of_errors = torch.stack([errors / pixels, stack["index"]], dim=1)[pixels > 0]
            self._add(name, {_ERRORS: rows_of_errors, "image_sum": image_sum})

    def update(
        self,
        outputs: Mapping[str, Tensor],
        labels: Mapping[str, Tensor],
        held: Mapping[str, list[Tensor]] | None = None,
    ) -> Tensor:
        """Count the network's outputs, and return each image's errors and valid pixels, T×2×B.

        The predictions of the tasks in `held` are put there, to be counted later.
        """
        predictions = {name: task.predict(outputs[name]) for name, task in self.tasks.items()}
        per_image = []
        for name, task in self.tasks.items():
            label = labels[name]
            losses = task.validation_losses(outputs[name], label).sum(2).sum(1, dtype=torch.float64)
            pixels = (valid := task.valid(label)).sum((1, 2))
            checksum = label.abs().sum(-1).sum(dtype=torch.float64)
            self._add(name, {"loss": losses.sum(), "pixels": pixels.sum(), "checksum": checksum})
            errors = task.errors(predictions[name], label).where(valid, 0)
            per_image.append(torch.stack([errors.sum(2).sum(1, dtype=torch.float64), pixels]))
        for name, strips in (held or {}).items():
            strips.append(predictions.pop(name))
        self.update_predictions(predictions, labels)
        return torch.stack(per_image)

    def update_predictions(
        self, predictions: Mapping[str, Tensor], labels: Mapping[str, Tensor]
    ) -> None:
        """Count a batch of finished predictions, which have no loss."""
        for name, prediction in predictions.items():
            self._add(name, self.tasks[name].metric_state(prediction, labels[name]))

    def state(self) -> MetricStates:
        """Return each task's counts and sums so far, on the CPU."""
        return {name: {k: v.cpu() for k, v in t.items()} for name, t in self._tallies.items()}

    def merge(self, states: Iterable[MetricStates]) -> None:
        """Replace the state with the sum of every slot's."""
        self.reset()
        for state in states:
            for name, task_state in state.items():
                self._add(name, task_state)

    def image_errors(self, name: str) -> dict[int, float]:
        """Return each labelled image's mean error in a task, by its index, from least to most."""
        rows = self._tallies[name][_ERRORS].tolist()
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
        sums = self._tallies.setdefault(name, {})
        for key, value in state.items():
            if key == _ERRORS:
                sums[key] = torch.cat([sums.get(key, value[:0]), value])
            else:
                sums[key] = sums[key] + value if key in sums else value


def metric_names(tasks: Mapping[str, Task]) -> list[str]:
    """Return the name of every metric that a validation of these tasks reports."""
    task_metrics = [metric for task in tasks.values() for metric in task.reported]
    return ["validation_loss", *(f"{name}_loss" for name in tasks), *task_metrics, OVERALL]
