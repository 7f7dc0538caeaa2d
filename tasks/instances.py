"""Objects that are told apart, also where they touch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from unite.data.labels import ObjectMap
from unite.tasks.loss import pixel_mean
from unite.tasks.objects.decoding import decode, field_of
from unite.tasks.objects.flows import flow_targets
from unite.tasks.objects.matching import match_counts
from unite.tasks.task import MetricState, Task
from unite.utils.parts import Option, register


@register("instances")
class Instances(Task):
    """The task of giving each object a number of its own.

    The outputs are the logit of lying in an object, and the x and the y of a *flow*, which is the
    unit vector toward the object's middle.
    """

    suffix = ".png"
    n_outputs = 3
    mirror_signs = (1.0, -1.0, 1.0)
    metric_names = ("PQ", "F1", "count_error")
    larger_is_better = ("PQ", "F1")
    headline, baseline = "PQ", 50.0
    also_shown = ("count_error",)
    units: ClassVar = {
        "PQ": "%, the panoptic quality of the objects",
        "F1": "% of objects matched, at an IoU of 0.5",
        "count_error": "% of the true count, summed over the images",
    }
    table_columns: ClassVar = {"PQ": "PQ (%)", "count_error": "count error (%)"}
    error_scale = (100, "% wrong")
    disagreement_unit = "% of pixels"
    needs_whole_image = True
    options = (Option("CLASSES", [], "The classes whose objects count. If empty, all do"),)

    def __init__(self, name: str, classes: tuple[str, ...] = ()) -> None:
        super().__init__(name)
        self.label_kind = ObjectMap(tuple(classes))

    def valid(self, label: Tensor) -> Tensor:
        return label >= 0

    def training_target(self, label: Tensor) -> Tensor:
        return flow_targets(label)

    def pixel_losses(self, output: Tensor, target: Tensor) -> Tensor:
        return _inside_losses(output, target) + _flow_losses(output, target)

    def batch_loss(
        self, output: Tensor, target: Tensor, valid: Tensor, weights: Tensor | None, slots: int
    ) -> Tensor:
        if self.loss:
            return super().batch_loss(output, target, valid, weights, slots)
        inside = pixel_mean(_inside_losses(output, target) * valid, valid, None, slots)
        return inside + pixel_mean(_flow_losses(output, target), valid, target[:, 3], slots)

    def predict(self, output: Tensor) -> Tensor:
        ids = [decode(field).ids for field in field_of(output.detach()).cpu().numpy()]
        return torch.from_numpy(np.stack(ids)).to(output.device)

    def describe(self) -> dict[str, Any]:
        return {"values": "the logit of an object, and the x and y of the flow"}

    def errors(self, prediction: Tensor, label: Tensor) -> Tensor:
        return 100.0 * ((prediction > 0) != (label > 0))

    def metric_state(self, prediction: Tensor, label: Tensor) -> MetricState:
        counts = map(match_counts, prediction.cpu().numpy(), label.cpu().numpy())
        return {"counts": torch.from_numpy(np.sum(list(counts), 0))}

    def metrics(self, state: Mapping[str, Tensor]) -> dict[str, float]:
        true, predicted, matched, iou, off = state["counts"]
        values = (
            200 * iou / (true + predicted),
            200 * matched / (true + predicted),
            100 * off / true,
        )
        return dict(zip(self.metric_names, map(float, values), strict=True))

    def picture(self, values: Tensor) -> np.ndarray:
        ids = values.cpu().numpy()
        colours = np.random.default_rng(0).integers(70, 256, (256, 3), np.uint8)
        return np.where(ids[..., None] > 0, colours[ids % 256], 30 * (ids[..., None] == 0)).astype(
            np.uint8
        )

    def write(self, prediction: Tensor, path: Path) -> None:
        Image.fromarray(prediction.clamp(min=0).cpu().numpy().astype(np.uint16)).save(path)


def _inside_losses(output: Tensor, target: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(output[:, 0].float(), target[:, 0], reduction="none")


def _flow_losses(output: Tensor, target: Tensor) -> Tensor:
    return (output[:, 1:].float() - target[:, 1:3]).square().sum(1) * target[:, 0]
