"""Metrics over a whole validation set, in constant memory."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from utils.tasks.task import Tally, Task

Tallies = dict[str, Tally]


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    details: dict[str, dict[str, Any]]  # by task
    n_images: int


class Evaluator:
    """Reset, update, compute. Its state is only sums, so slots can each take a share and merge."""

    def __init__(self, tasks: Mapping[str, Task], loss_factors: Mapping[str, float]) -> None:
        self.tasks, self.loss_factors = tasks, loss_factors
        self.reset()

    def reset(self) -> None:
        self._tallies: Tallies = {}

    def update(self, outputs: Mapping[str, Tensor], labels: Mapping[str, Tensor]) -> None:
        """Count a batch of the network's outputs, losses included."""
        for name, task in self.tasks.items():
            loss = task.pixel_losses(outputs[name], labels[name]).sum(dtype=torch.float64)
            self._add(name, {"loss": loss, "pixels": task.valid(labels[name]).sum()})
        predictions = {name: task.predict(outputs[name]) for name, task in self.tasks.items()}
        self.update_predictions(predictions, labels)

    def update_predictions(
        self, predictions: Mapping[str, Tensor], labels: Mapping[str, Tensor]
    ) -> None:
        """Count a batch of finished predictions, which have no loss."""
        for name, task in self.tasks.items():
            self._add(name, task.tally(predictions[name], labels[name]))
            self._add(name, {"images": torch.tensor(len(labels[name]))})

    def state(self) -> Tallies:
        return {name: {k: v.cpu() for k, v in t.items()} for name, t in self._tallies.items()}

    def merge(self, states: Iterable[Tallies]) -> None:
        """Replace the state with the sum of every slot's."""
        self.reset()
        for state in states:
            for name, tally in state.items():
                self._add(name, tally)

    def compute(self) -> Scores:
        tallies = self.state()
        losses = {
            name: tally["loss"].item() / max(tally["pixels"].item(), 1)
            for name, tally in tallies.items()
            if "loss" in tally
        }
        metrics = {f"{name}_loss": loss for name, loss in losses.items()}
        if losses:
            total = sum(self.loss_factors[name] * loss for name, loss in losses.items())
            metrics = {"validation_loss": total, **metrics}
        for name, task in self.tasks.items():
            metrics |= task.metrics(tallies[name])
        details = {name: task.details(tallies[name]) for name, task in self.tasks.items()}
        return Scores(metrics, details, int(next(iter(tallies.values()))["images"]))

    def _add(self, name: str, tally: Tally) -> None:
        sums = self._tallies.setdefault(name, {})
        for key, value in tally.items():
            sums[key] = sums[key] + value if key in sums else value


def metric_names(tasks: Mapping[str, Task] | Mapping[str, type[Task]]) -> list[str]:
    """Every metric that a validation of these tasks reports."""
    own = [metric for task in tasks.values() for metric in task.metric_names]
    return ["validation_loss", *(f"{name}_loss" for name in tasks), *own]
