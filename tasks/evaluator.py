"""Metrics over a whole validation set, in constant memory."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from unite.modules import Predictor
from unite.tasks.overall import OVERALL, overall
from unite.tasks.task import MetricState, Task

MetricStates = dict[str, MetricState]

_RANKS = "ranks"  # rows of an image's mean error and its index, sorted
_N_EXTREMES = 3
_RANKED_STEP = 3  # between the rows and columns that rank the images, which is enough for that


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    details: dict[str, dict[str, Any]]  # by task


class Evaluator:
    """Reset, update, compute. Slots can each take a share, and merge their states."""

    def __init__(self, tasks: Mapping[str, Task], loss_factors: Mapping[str, float]) -> None:
        self.tasks, self.loss_factors = tasks, loss_factors
        self.reset()

    def reset(self) -> None:
        self._tallies: MetricStates = {}

    def update_from(self, predictor: Predictor, stack: Mapping[str, Tensor]) -> None:
        """Count a batch of samples, and remember those with the least and the greatest errors."""
        sums: Any = 0
        held: dict[str, list[Tensor]] = {
            n: [] for n, t in self.tasks.items() if t.scores_whole_images
        }
        for rows, outputs in predictor.bands(stack["image"]):
            labels = {name: stack[name][..., rows, :] for name in self.tasks}
            sums += self.update(outputs, labels, held)
        self.update_predictions({name: torch.cat(bands, -2) for name, bands in held.items()}, stack)
        image_sum = stack["image"][..., ::4, ::4].sum()
        for name, (errors, pixels) in zip(self.tasks, sums, strict=True):
            ranks = torch.stack([errors / pixels, stack["index"]], dim=1)
            self._add(name, {_RANKS: ranks[pixels > 0], "image_sum": image_sum})

    def update(
        self,
        outputs: Mapping[str, Tensor],
        labels: Mapping[str, Tensor],
        held: Mapping[str, list[Tensor]] | None = None,
    ) -> Tensor:
        """Count the network's outputs. Returns T×2×B: each image's errors and valid pixels.

        The predictions of the tasks in `held` are put there, to be counted later.
        """
        per_image, predictions = [], {n: task.predict(outputs[n]) for n, task in self.tasks.items()}
        for name, task in self.tasks.items():
            label = labels[name]
            losses = task.validation_losses(outputs[name], label).sum(2).sum(1, dtype=torch.float64)
            pixels = task.valid(label).sum((1, 2))
            checksum = label.abs().sum(-1).sum(dtype=torch.float64)
            self._add(name, {"loss": losses.sum(), "pixels": pixels.sum(), "checksum": checksum})
            some = [own[..., ::_RANKED_STEP, ::_RANKED_STEP] for own in (predictions[name], label)]
            errors = task.errors(*some).where(valid := task.valid(some[1]), 0)
            per_image.append(torch.stack([errors.sum((1, 2)), valid.sum((1, 2))]).double())
        for name, bands in (held or {}).items():
            bands.append(predictions.pop(name))
        self.update_predictions(predictions, labels)
        return torch.stack(per_image)

    def update_predictions(
        self, predictions: Mapping[str, Tensor], labels: Mapping[str, Tensor]
    ) -> None:
        """Count a batch of finished predictions, which have no loss."""
        for name, prediction in predictions.items():
            self._add(name, self.tasks[name].metric_state(prediction, labels[name]))

    def state(self) -> MetricStates:
        return {name: {k: v.cpu() for k, v in t.items()} for name, t in self._tallies.items()}

    def merge(self, states: Iterable[MetricStates]) -> None:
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
            metrics |= {task.prefix + k: v for k, v in task.metrics(tallies[name]).items()}
        metrics[OVERALL] = overall(self.tasks.values(), metrics)
        details = {name: task.details(tallies[name]) for name, task in self.tasks.items()}
        for name, tally in tallies.items():
            if _RANKS in tally:
                ranked = [int(index) for _, index in tally[_RANKS].tolist()]
                details[name] |= {
                    "best": ranked[:_N_EXTREMES],
                    "worst": ranked[::-1][:_N_EXTREMES],
                    "valid_pixels": int(tally["pixels"]),
                    "image_sum": int(tally["image_sum"]),
                    "label_sum": float(tally["checksum"]),
                }
        return Scores(metrics, details)

    def _add(self, name: str, tally: MetricState) -> None:
        sums = self._tallies.setdefault(name, {})
        for key, value in tally.items():
            if key == _RANKS:
                ranks = torch.cat([sums.get(key, value[:0]), value])
                ranks = ranks[ranks[:, 0].argsort()]
                sums[key] = torch.cat([ranks[:_N_EXTREMES], ranks[_N_EXTREMES:][-_N_EXTREMES:]])
            else:
                sums[key] = sums[key] + value if key in sums else value


def metric_names(tasks: Mapping[str, Task]) -> list[str]:
    """Every metric that a validation of these tasks reports."""
    own = [metric for task in tasks.values() for metric in task.reported]
    return ["validation_loss", *(f"{name}_loss" for name in tasks), *own, OVERALL]
