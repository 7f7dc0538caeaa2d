"""Objects that are told apart, also where they touch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from unite.data.labels import ObjectMap
from unite.tasks.loss import pixel_mean
from unite.tasks.objects.average_precision import AP_NAMES, average_precisions, detections_of
from unite.tasks.objects.classes import ObjectClasses
from unite.tasks.objects.decoding import field_of
from unite.tasks.objects.drawing import object_picture
from unite.tasks.objects.flows import flow_targets
from unite.tasks.objects.id_files import read_ids, write_ids
from unite.tasks.objects.matching import Matching
from unite.tasks.objects.pieces import decode_in_pieces
from unite.tasks.objects.scores import N_COUNTS, counts_of, figures_of
from unite.tasks.task import ROWS, MetricState, Task
from unite.utils.parts import Option, register

_DETECTIONS = f"detection{ROWS}"


@register("instances")
class Instances(Task):
    """The task of giving each object a number of its own.

    The outputs are the logit of lying in an object, and the x and the y of a *flow*, which is the
    unit vector toward the object's middle.
    """

    suffix = ".png"
    n_outputs = 3
    mirror_signs = (1.0, -1.0, 1.0)
    metric_names: tuple[str, ...] = ("PQ", "F1", "count_error")
    larger_is_better = ("PQ", "F1", *AP_NAMES)
    headline, baseline = "PQ", 50.0
    also_shown = ("count_error",)
    units: ClassVar = {
        "PQ": "%, the panoptic quality of the objects",
        "F1": "% of objects matched, at an IoU of 0.5",
        "count_error": "% of the true count, summed over the images",
        "AP": "%, COCO's average precision of masks",
        "AP50": "%, at an IoU of 0.5",
        "AP75": "%, at an IoU of 0.75",
    }
    table_columns: ClassVar = {"PQ": "PQ (%)", "count_error": "count error (%)"}
    error_scale = (100, "% of the objects' area wrong")
    disagreement_unit = "% of pixels"
    needs_whole_image = True
    takes_classes = True
    options = (
        Option("CLASSES", [], "The classes whose objects count. If empty, all do"),
        Option("AP", False, "Whether the metrics include COCO's average precision"),
    )

    def __init__(
        self,
        name: str,
        classes: Sequence[str] = (),
        ap: bool = False,
        segmentation: Task | None = None,
    ) -> None:
        if ap:
            self.metric_names += AP_NAMES
        super().__init__(name)
        class_names = segmentation.class_names if segmentation else ()
        self.classes_from = segmentation.name if segmentation else ""
        self.object_classes = ObjectClasses(class_names, classes)
        self.measured_classes = self.object_classes.names
        self._n_seg_classes, self._gives_ap = len(class_names), ap
        self.label_kind = ObjectMap(tuple(classes))

    def valid(self, label: Tensor) -> Tensor:
        return label >= 0

    def training_target(self, label: Tensor) -> Tensor:
        return flow_targets(label)

    def crop_odds(self, target: Tensor) -> Tensor:
        return target[:, 3].square()  # one over the area, so that each object is as likely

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
        return self.predict_from_kept(self.kept_of(output), 1)[self.name]

    def kept_of(self, output: Tensor) -> Tensor:
        return field_of(output.detach())

    def predict_from_kept(self, kept: Tensor, stride: int) -> dict[str, Tensor]:
        """Return the ids, and as NAME_scores a row of scores for each image, padded with zeros."""
        images = [decode_in_pieces(field, stride) for field in kept.cpu().numpy()]
        ids = [torch.from_numpy(objects.ids) for objects in images]
        scores = [torch.from_numpy(objects.scores) for objects in images]
        return {
            # One image's ids may lie in a temporary file, and `stack` would read them into memory.
            self.name: (ids[0][None] if len(ids) == 1 else torch.stack(ids)).to(kept.device),
            f"{self.name}_scores": pad_sequence(scores, batch_first=True),
        }

    def describe(self) -> dict[str, Any]:
        return {
            "values": "the logit of an object, and the x and y of the flow",
            "object_classes": self.object_classes.names,
        }

    def errors(self, prediction: Tensor, label: Tensor) -> Tensor:
        pairs = zip(prediction.cpu().numpy(), label.cpu().numpy(), strict=True)
        is_wrong = np.stack([Matching(*pair).wrong_pixels() for pair in pairs])
        return 100.0 * torch.from_numpy(is_wrong).to(label.device)

    def error_sums(self, prediction: Tensor, label: Tensor) -> Tensor:
        """Count only the objects' pixels, or an image would rank well for being nearly empty."""
        errors, n_valid = super().error_sums(prediction, label)
        in_objects = ((label > 0) | (prediction > 0) & (label == 0)).sum((1, 2))
        return torch.stack([errors, n_valid.minimum(in_objects.clamp(min=1))])

    def metric_state(self, prediction: Tensor, label: Tensor) -> MetricState:
        return self.joint_metric_state({self.name: prediction}, {self.name: label})

    def joint_metric_state(
        self, predictions: Mapping[str, Tensor], labels: Mapping[str, Tensor]
    ) -> MetricState:
        n_classes, detections = len(self.object_classes.names), []
        counts = np.zeros((1 + n_classes, N_COUNTS), np.int64)  # of all objects, then by class
        for index in range(len(labels[self.name])):
            predicted, true = (
                {
                    n: maps[n][index].cpu().numpy()
                    for n in (self.name, self.classes_from)
                    if n in maps
                }
                for maps in (predictions, labels)
            )
            matching = Matching(predicted[self.name], true[self.name])
            counts[:1] += counts_of(matching)
            if not (classes := self._classes(matching, predicted, true)):
                continue
            counts[1:] += counts_of(matching, classes, n_classes)
            if self._gives_ap:
                scores = np.ones(len(matching.predicted_ids))
                if (by_image := predictions.get(f"{self.name}_scores")) is not None:
                    scores = by_image[index].numpy()[matching.predicted_ids - 1]
                detections.append(detections_of(matching, scores, *classes))
        state = {"counts": torch.from_numpy(counts)}
        if detections:
            state[_DETECTIONS] = torch.from_numpy(np.concatenate(detections))
        return state

    def _classes(
        self,
        matching: Matching,
        predicted: Mapping[str, np.ndarray],
        true: Mapping[str, np.ndarray],
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the classes of an image's predicted and true objects, if its labels show them."""
        of, true_seg = self.object_classes.of, true.get(self.classes_from)
        is_void = true_seg is not None and true_seg.min() >= self._n_seg_classes
        if is_void and len(self.object_classes.names) > 1:
            return None
        return (
            of(predicted[self.name], predicted.get(self.classes_from))[matching.predicted_ids - 1],
            of(true[self.name], true_seg)[matching.true_ids - 1],
        )

    def amounts(
        self,
        predicted: Mapping[str, np.ndarray],
        true: Mapping[str, np.ndarray],
        is_labelled: np.ndarray,
    ) -> np.ndarray | None:
        matching = Matching(predicted[self.name], true[self.name])
        if not (classes := self._classes(matching, predicted, true)):
            return None
        amounts = np.zeros((len(self.measured_classes), 4), np.int64)
        amounts[:, 2:] = counts_of(matching, classes, len(amounts))[:, :2]
        if not self.classes_from:  # whose shares are those of the classes otherwise
            pixels = matching.true_areas, matching.areas - matching.void_areas
            amounts[0, :2] = [areas.sum() for areas in pixels]
        return amounts

    def metrics(self, state: Mapping[str, Tensor]) -> dict[str, float]:
        figures = figures_of(state["counts"][0].tolist())
        if self._gives_ap:
            detections = state.get(_DETECTIONS, torch.empty(0, 2)).numpy()
            figures |= average_precisions(detections, state["counts"][1:, 0].numpy())
        return {name: figures[name] for name in self.metric_names}

    def details(self, state: Mapping[str, Tensor]) -> dict[str, Any]:
        of_all, *by_class = map(figures_of, state["counts"].tolist())
        classes = dict(zip(self.object_classes.names, by_class, strict=True))
        classes = {name: of for name, of in classes.items() if of["true"] or of["predicted"]}
        return {"objects": {**of_all, "classes": classes}}

    def picture(self, values: Tensor) -> np.ndarray:
        return object_picture(values.cpu().numpy())

    def write(self, prediction: Tensor, path: Path) -> None:
        write_ids(self.as_array(prediction), path)

    def read(self, path: Path) -> Tensor:
        return torch.from_numpy(read_ids(path))

    def cloud_columns(
        self, prediction: Tensor, rays: Sequence[np.ndarray]
    ) -> dict[str, np.ndarray]:
        return {f"{self.prefix}object": self.as_array(prediction)}


def _inside_losses(output: Tensor, target: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(output[:, 0].float(), target[:, 0], reduction="none")


def _flow_losses(output: Tensor, target: Tensor) -> Tensor:
    return (output[:, 1:].float() - target[:, 1:3]).square().sum(1) * target[:, 0]
