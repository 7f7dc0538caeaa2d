"""Semantic segmentation."""

import colorsys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from data.labels import VOID, ClassMap
from utils.tasks.task import Colour, Conventions, Tally, Task


def _colour(index: int) -> list[int]:
    """Hues a golden angle apart, in five tones, keep the classes distinct."""
    saturation, value = ((0.4, 0.9), (0.85, 0.75), (0.75, 1.0), (0.6, 0.5), (0.2, 0.7))[index % 5]
    return [
        round(255 * c) for c in colorsys.hsv_to_rgb((0.58 + 0.382 * index) % 1, saturation, value)
    ]


PALETTE = np.array([*map(_colour, range(VOID)), [0, 0, 0]], dtype=np.uint8)
_LEAST_SHARE = 0.004  # of an image, so that a few stray pixels get no huge weight


class Seg(Task):
    default_loss_factor = 1.0
    metric_names = larger_is_better = ("mIoU", "pixel_acc", "mean_acc")
    suffix = ".png"
    has_classes = True
    protocol_settings = ("CLASS_NAMES",)
    headline, error_scale = "mIoU", (100, "% wrong")

    def __init__(self, conventions: Conventions) -> None:
        super().__init__(conventions)
        self.n_outputs = len(conventions.class_names)
        self.label_kind = ClassMap(
            self.n_outputs,
            conventions.ignore_label,
            conventions.offset,
            conventions.value_map,
            conventions.colours,
            remedy="Renumber the file, or set LABELS.OFFSET, LABELS.VALUE_MAP or IGNORE_LABEL",
        )

    def valid(self, label: Tensor) -> Tensor:
        return label != VOID

    def pixel_losses(self, output: Tensor, label: Tensor) -> Tensor:
        return F.cross_entropy(output.float(), label.long(), ignore_index=VOID, reduction="none")

    def training_losses(self, output: Tensor, label: Tensor) -> Tensor:
        """Weighted within each image, so that this needs no survey and no other slot's images."""
        losses = self.pixel_losses(output, label)
        if not (power := self.conventions.class_balance):
            return losses
        classes, valid = label.flatten(1).long(), self.valid(label).flatten(1).float()
        areas = valid.new_zeros(len(label), VOID + 1).scatter_add_(1, classes, valid)
        shares = areas / classes.shape[1] + _LEAST_SHARE
        weights = shares.pow(-power).gather(1, classes) * valid
        weights = weights * valid.sum(1, True) / weights.sum(1, True).clamp(min=1e-9)
        return losses * weights.view_as(losses)

    def predict(self, output: Tensor) -> Tensor:
        return output.max(dim=1).indices.to(torch.uint8)  # on a CPU, much faster than argmax

    def errors(self, prediction: Tensor, label: Tensor) -> Tensor:
        return 100.0 * (prediction != label)

    def tally(self, prediction: Tensor, label: Tensor) -> Tally:
        n = self.n_outputs
        cells = label.int().mul_(n).add_(prediction).flatten()  # VOID's row is counted, and dropped
        return {"confusion": torch.bincount(cells, minlength=n * n)[: n * n].view(n, n)}

    def metrics(self, tally: Mapping[str, Tensor]) -> dict[str, float]:
        confusion = tally["confusion"].double()
        return {
            "mIoU": _iou(confusion).nanmean().item(),
            "pixel_acc": (100 * confusion.trace() / confusion.sum()).item(),
            "mean_acc": (100 * confusion.diag() / confusion.sum(1)).nanmean().item(),
        }

    def details(self, tally: Mapping[str, Tensor]) -> dict[str, Any]:
        iou = _iou(tally["confusion"].double()).tolist()
        return {
            "class_iou": dict(zip(self.conventions.class_names, iou, strict=True)),
            "confusion": tally["confusion"].tolist(),
        }

    def picture(self, values: Tensor) -> np.ndarray:
        return PALETTE[values.cpu().numpy()]

    def legend(self, values: Tensor) -> dict[str, Colour]:
        names = self.conventions.class_names
        return {names[i]: tuple(PALETTE[i].tolist()) for i in values.unique().tolist() if i != VOID}

    def write(self, prediction: Tensor, path: Path) -> None:
        image = Image.fromarray(prediction.cpu().numpy())
        image.putpalette(PALETTE.tobytes())
        image.save(path)

    def read(self, path: Path) -> Tensor:
        return torch.from_numpy(ClassMap(self.n_outputs, None).read(path))


def _iou(confusion: Tensor) -> Tensor:
    """Percent for each class; NaN for one in neither labels (rows) nor predictions (columns)."""
    hits = confusion.diag()
    return 100 * hits / (confusion.sum(0) + confusion.sum(1) - hits)
