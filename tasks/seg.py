"""Semantic segmentation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from unite.data.labels import VOID, ClassMap
from unite.data.points.masks import DENSE
from unite.data.sources import source_at
from unite.measuring.regions import areas_and_counts
from unite.modules.tracing import is_compiling
from unite.tasks.colours import Colour, class_colours
from unite.tasks.loss import over_slots, pixel_mean
from unite.tasks.task import MetricState, Task
from unite.utils.errors import UserError
from unite.utils.parts import Option, register

_LEAST_SHARE = 0.004  # of an image, so that a few stray pixels get no huge weight
_MOST_DENSE = 255  # classes, for which the whole confusion matrix is stored
_CELL_FIELDS = ("labels", "predictions", "pixels")


@register("seg")
class Seg(Task):
    """The task of predicting each pixel's class."""

    metric_names = larger_is_better = ("mIoU", "pixel_acc", "mean_acc")
    units: ClassVar = {
        "mIoU": "%, the mean of the classes' IoU",
        "pixel_acc": "% of pixels right",
        "mean_acc": "% right, the mean over classes",
    }
    suffix = ".png"
    table_columns: ClassVar = {"mIoU": "mIoU (%)", "pixel_acc": "pixel acc. (%)"}
    disagreement_unit = "% of pixels"
    headline, baseline = "mIoU", 50.0
    error_scale = (100, "% wrong")
    options = (
        Option("CLASS_NAMES", overrides="CLASS_NAMES", for_all=False),
        Option("IGNORE_LABEL", overrides="IGNORE_LABEL"),
        *(Option(name, overrides=f"LABELS.{name}") for name in ("OFFSET", "VALUE_MAP", "COLORS")),
        *(Option(name, overrides=f"LOSS.{name}") for name in ("CLASS_BALANCE", "DICE")),
    )

    def __init__(
        self,
        name: str,
        class_names: Sequence[str],
        ignore_label: int = VOID,
        offset: int = 0,
        value_map: Sequence[tuple[int, int]] = (),
        colors: Sequence[tuple[int, ...]] = (),
        class_balance: float = 0.0,
        dice: float = 0.0,
    ) -> None:
        super().__init__(name)
        n = self.n_outputs = len(class_names)
        self.class_names = self.measured_classes = list(class_names)
        self._balance, self._dice = class_balance, dice
        section = f"TASKS.{name}." if self.prefix else ""
        labels = section or "LABELS."
        self.protocol = {f"{section}CLASS_NAMES": self.class_names}
        ignore_label = 2**16 - 1 if n > VOID == ignore_label else ignore_label
        for value, target in value_map:
            if not -1 <= target < n and target != ignore_label:
                raise UserError(
                    f"{labels}VALUE_MAP turns {value} into {target}, but the classes are "
                    f"0..{n - 1}. Give one of those, or -1 for void."
                )
        if len(set(map(tuple, colors))) < len(colors):
            raise UserError(f"{labels}COLORS has a colour twice. Give each class its own.")
        if offset <= ignore_label < offset + n and ignore_label == VOID:
            raise UserError(
                f"With {labels}OFFSET, {VOID} is a class. Set {section}IGNORE_LABEL to 0."
            )
        remedy = (
            f"Renumber the file, or set {labels}OFFSET, {labels}VALUE_MAP or {section}IGNORE_LABEL"
        )
        self.label_kind = ClassMap(n, ignore_label, offset, tuple(value_map), tuple(colors), remedy)
        self._void = int(self.label_kind.invalid)
        self._dtype = torch.int16 if n > VOID else torch.uint8
        self._palette = np.zeros((max(n, VOID) + 1, 3), np.uint8)
        self._palette[:n] = class_colours(class_names)

    def valid(self, label: Tensor) -> Tensor:
        return label != self._void

    def pixel_losses(self, output: Tensor, label: Tensor) -> Tensor:
        return F.cross_entropy(
            output.float(), label.long(), ignore_index=self._void, reduction="none"
        )

    def batch_loss(
        self, output: Tensor, target: Tensor, valid: Tensor, weights: Tensor | None, slots: int
    ) -> Tensor:
        unbalanced = self.training_losses(output, target, valid)
        losses = self._balanced(unbalanced, target)
        if weights is not None:
            # Point labels already have equal weights, and a balance by area would undo that.
            sparse = valid.float().mean((1, 2), keepdim=True) < DENSE
            losses = torch.where(sparse, unbalanced, losses)
        loss = pixel_mean(losses, valid, weights, slots)
        return loss + self._dice_loss(output, target, valid, slots) if self._dice else loss

    def _balanced(self, losses: Tensor, label: Tensor) -> Tensor:
        """Weigh the classes within each image, which needs no survey and no other slot's images."""
        if not (power := self._balance):
            return losses
        classes, valid = label.flatten(1).long(), self.valid(label).flatten(1).float()
        areas = valid.new_zeros(len(label), self._void + 1).scatter_add_(1, classes, valid)
        shares = areas / classes.shape[1] + _LEAST_SHARE
        weights = shares.pow(-power).gather(1, classes) * valid
        weights = weights * valid.sum(1, True) / weights.sum(1, True).clamp(min=1e-9)
        return losses * weights.view_as(losses)

    def _dice_loss(self, output: Tensor, label: Tensor, valid: Tensor, slots: int) -> Tensor:
        """Return the Dice term: a mean over the classes that the global batch has labels of."""
        shares, classes = output.float().softmax(1), label.long() * valid
        hits = shares.gather(1, classes[:, None])[:, 0] * valid
        intersection, area = (
            hits.new_zeros(self.n_outputs).index_add(0, classes.flatten(), values.flatten())
            for values in (hits, valid.float())
        )
        predicted = (shares * valid[:, None]).sum((0, 2, 3))
        sums = torch.stack([intersection, predicted, area])
        intersection, predicted, area = over_slots(sums, slots)
        losses = (1 - 2 * intersection / (predicted + area + 1)) * (area > 0)
        return self._dice * losses.sum() / (area > 0).sum().clamp(min=1)

    def predict(self, output: Tensor) -> Tensor:
        if not output.is_cpu or is_compiling():
            return output.max(dim=1).indices.to(self._dtype)
        # On a CPU, torch vectorises amax, but neither argmax nor a comparison that gives booleans.
        n, logits = output.shape[1], output.detach().float()
        ranks = torch.arange(n, 0, -1, dtype=self._dtype).view(n, *[1] * (output.ndim - 2))
        is_best = ~(logits.numpy() < logits.amax(1, keepdim=True).numpy())
        return n - (torch.from_numpy(is_best).view(torch.uint8) * ranks).amax(1)

    def describe(self) -> dict[str, Any]:
        colours = self._palette[: self.n_outputs].tolist()
        return {"values": "logits", "class_names": self.class_names, "class_colors": colours}

    def errors(self, prediction: Tensor, label: Tensor) -> Tensor:
        return 100.0 * (prediction != label)

    def metric_state(self, prediction: Tensor, label: Tensor) -> MetricState:
        n = self.n_outputs
        cells = label.clamp(max=n).int().mul_(n).add_(prediction).flatten()  # void's row is dropped
        return {"confusion": torch.bincount(cells, minlength=n * n)[: n * n].view(n, n)}

    def amounts(
        self,
        predicted: Mapping[str, np.ndarray],
        true: Mapping[str, np.ndarray],
        is_labelled: np.ndarray,
    ) -> np.ndarray:
        # Void is not cut out of the prediction, or it would part regions that `predict` joins.
        where = None if is_labelled.all() else is_labelled
        true_pixels, true_counts = areas_and_counts(true[self.name], self.class_names)
        pixels, counts = areas_and_counts(predicted[self.name], self.class_names, where)
        return np.column_stack([true_pixels, pixels, true_counts, counts])

    def metrics(self, state: Mapping[str, Tensor]) -> dict[str, float]:
        confusion = state["confusion"].double()
        return {
            "mIoU": _iou(confusion, self.unscored).nanmean().item(),
            "pixel_acc": (100 * confusion.trace() / confusion.sum()).item(),
            "mean_acc": (100 * confusion.diag() / confusion.sum(1)).nanmean().item(),
        }

    def details(self, state: Mapping[str, Tensor]) -> dict[str, Any]:
        iou = _iou(state["confusion"].double(), self.unscored).tolist()
        details: dict[str, Any] = {"class_iou": dict(zip(self.class_names, iou, strict=True))}
        details |= {"unscored": list(self.unscored)} if self.unscored else {}
        if self.n_outputs <= _MOST_DENSE:
            return details | {"confusion": state["confusion"].tolist()}
        rows, columns = state["confusion"].nonzero(as_tuple=True)
        cells = rows.tolist(), columns.tolist(), state["confusion"][rows, columns].tolist()
        return details | {"confusion_cells": dict(zip(_CELL_FIELDS, cells, strict=True))}

    def picture(self, values: Tensor) -> np.ndarray:
        return self._palette.take(values.cpu().numpy(), axis=0, mode="clip")

    def legend(self, values: Tensor) -> dict[str, Colour]:
        shown = (i for i in values.unique().tolist() if i != self._void)
        return {self.class_names[i]: tuple(self._palette[i].tolist()) for i in shown}

    def as_array(self, prediction: Tensor) -> np.ndarray:
        return prediction.cpu().numpy().view(np.uint16 if self.n_outputs > VOID else np.uint8)

    def write(self, prediction: Tensor, path: Path) -> None:
        image = Image.fromarray(self.as_array(prediction))
        if self.n_outputs <= VOID:
            image.putpalette(self._palette.tobytes())
        image.save(path)

    def cloud_columns(
        self, prediction: Tensor, rays: Sequence[np.ndarray]
    ) -> dict[str, np.ndarray]:
        return {f"{self.prefix}class": self.as_array(prediction)}

    def read(self, path: Path) -> Tensor:
        return torch.from_numpy(ClassMap(self.n_outputs).read(source_at(path)))


def confidence_of(logits: Tensor) -> Tensor:
    """Return the predicted class's B×H×W probability."""
    # ONNX Runtime's softmax along the channels would take ten times as long.
    gaps = logits.float() - logits.amax(1, keepdim=True)
    return 1 / gaps.exp().sum(1)


def confusion_cells(details: Mapping[str, Any]) -> tuple[np.ndarray, ...]:
    """Return the label, the prediction and the pixel count of each confusion cell that is not 0.

    `details` are a segmentation's, which hold either the whole matrix or only those cells.
    """
    if "confusion_cells" in details:
        return tuple(np.array(details["confusion_cells"][key], np.int64) for key in _CELL_FIELDS)
    matrix = np.array(details["confusion"])
    return *matrix.nonzero(), matrix[matrix.nonzero()]


def _iou(confusion: Tensor, unscored: Sequence[int]) -> Tensor:
    """Return each class's IoU in percent.

    It is NaN for a class that is `unscored`, or in neither labels (rows) nor predictions (columns).
    """
    hits = confusion.diag()
    hits[list(unscored)] = torch.nan
    return 100 * hits / (confusion.sum(0) + confusion.sum(1) - hits)
