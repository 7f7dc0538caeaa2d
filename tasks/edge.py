"""Edges: the boundaries in an image, from their own label files or from a segmentation's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from unite.data.labels import VOID, LabelKind
from unite.data.labels.kind import stored_values, without_no_data
from unite.data.sources import FileSource, source_at
from unite.data.sources.arrays import one_channel
from unite.tasks.task import MetricState, Task
from unite.utils.errors import UserError
from unite.utils.parts import Option, register

_LEVELS = 256  # the grey levels of a prediction's file, which are also the thresholds
_SEAM = 8  # the widest unlabelled gap between classes that is closed, in pixels


class EdgeMap(LabelKind):
    """Reads H×W bytes: 1 wherever the file is not zero."""

    invalid = np.array(VOID, np.uint8)

    def read(self, source: FileSource) -> np.ndarray:
        edges = (_plane(source) > 0).astype(np.uint8)
        # A GIS often declares the background of drawn lines as no-data.
        return edges if source.no_data == 0 else without_no_data(self, edges, source)

    def doubt(self, stored: np.ndarray) -> str | None:
        if np.count_nonzero(stored == 1) > np.count_nonzero(stored == 0):
            return "most pixels count as edges. Save edges as white on black"
        return None


@dataclass(frozen=True)
class Boundaries(LabelKind):
    """Marks both sides of each change of class, after the resize so that no line breaks up.

    Many data sets leave an unlabelled seam between objects, so the classes first grow into those.
    Otherwise it is unknown whether the class changes at or beside an unlabelled pixel.
    """

    classes: LabelKind
    invalid = np.array(VOID, np.uint8)

    @property
    def stored_as(self) -> LabelKind:
        return self.classes

    def read(self, source: FileSource) -> np.ndarray:
        return self.classes.read(source)

    def decode(self, stored: np.ndarray) -> np.ndarray:
        void, grown = self.classes.invalid, stored
        for _ in range(_SEAM // 2):  # void is the greatest value, so any class goes before it
            grown = np.where(grown == void, _neighbours(grown).min(0), grown)
        beside = _neighbours(grown)
        edges = (grown != void) & ((beside != grown) & (beside != void)).any(0)
        unknown = (stored == void) | (_neighbours(stored) == void).any(0)
        return np.where(unknown & ~edges, self.invalid, edges)


@register("edge")
class Edge(Task):
    """The task of predicting how likely each pixel is to lie on an edge."""

    suffix = ".png"
    n_outputs = 1
    metric_names = larger_is_better = ("edge_f", "edge_precision", "edge_recall")
    headline, baseline = "edge_f", 50.0
    error_scale = (100, "% off")
    units: ClassVar = dict.fromkeys(metric_names, "%, at the best threshold")
    table_columns: ClassVar = {"edge_f": "F (%)"}
    needs_whole_image = True  # an edge may be matched by one in another row
    disagreement_unit = " points"
    options = (
        Option(
            "SOURCE", "", "The segmentation whose boundaries are the labels; else its own files"
        ),
        Option(
            "TOLERANCE", 0.0075, "How near an edge counts, as a share of the image's diagonal", 0
        ),
    )

    def __init__(self, name: str, source: Task | None = None, tolerance: float = 0.0075) -> None:
        super().__init__(name)
        if source and not source.class_names:
            raise UserError(f"TASKS.{name}.SOURCE is {source.name}. Name a segmentation.")
        self.label_kind = Boundaries(source.label_kind) if source else EdgeMap()
        self.reads = source.name if source else name
        self._tolerance = tolerance
        self.protocol = {f"TASKS.{name}.TOLERANCE": tolerance}

    def valid(self, label: Tensor) -> Tensor:
        return label != VOID

    def pixel_losses(self, output: Tensor, label: Tensor) -> Tensor:
        """Return the cross-entropy, weighted so that an image's edges count as much as the rest."""
        sides = torch.stack([label == 0, label == 1]).float()
        counts = sides.sum((2, 3), keepdim=True)
        weights = sides * counts.sum(0) / (counts * (counts > 0).sum(0)).clamp(min=1)
        logits = output[:, 0].float()
        return weights[0] * F.softplus(logits) + weights[1] * F.softplus(-logits)

    def predict(self, output: Tensor) -> Tensor:
        return self.postprocess(output)[:, 0]

    def postprocess(self, output: Tensor) -> Tensor:
        return output.float().sigmoid()

    def undo_postprocess(self, exported: Tensor) -> Tensor:
        return exported.logit(1e-7)

    def predict_from_postprocessed(self, exported: Tensor) -> Tensor:
        return exported[:, 0]

    def describe(self) -> dict[str, Any]:
        return {"values": "how sure an edge is, 0..1"}

    def disagreement(self, prediction: Tensor, reference: Tensor) -> Tensor:
        return 100 * (prediction - reference).abs().mean()

    def errors(self, prediction: Tensor, label: Tensor) -> Tensor:
        return 100 * (prediction - (label == 1).float()).abs()

    def metric_state(self, prediction: Tensor, label: Tensor) -> MetricState:
        """Return three histograms over the predicted level.

        They count all valid pixels, the pixels near a true edge, and the true edge pixels by the
        highest level near each.
        """
        radius = max(self._tolerance * math.hypot(*label.shape[1:]), 1)
        valid, edges = self.valid(label), label == 1
        levels = _levels(prediction) * valid
        near = _highest_within(edges.byte(), radius).bool()
        chosen = (levels[valid], levels[valid & near], _highest_within(levels, radius)[edges])
        return {"levels": torch.stack([values.bincount(minlength=_LEVELS) for values in chosen])}

    def metrics(self, state: Mapping[str, Tensor]) -> dict[str, float]:
        scores = _by_threshold(state)
        return dict(zip(self.metric_names, scores[:, scores[0].argmax()].tolist(), strict=True))

    def details(self, state: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"threshold": (1 + int(_by_threshold(state)[0].argmax())) / (_LEVELS - 1)}

    def picture(self, values: Tensor) -> np.ndarray:
        """Draw the edges in orange on white."""
        shares = values.cpu().numpy().astype(np.float32)[..., None]
        return np.where(shares == VOID, 0, 255 - shares * [20, 165, 255]).astype(np.uint8)

    @property
    def no_data(self) -> np.ndarray:
        return np.array(0, np.float32)

    def write(self, prediction: Tensor, path: Path) -> None:
        Image.fromarray(_levels(prediction).cpu().numpy()).save(path)

    def read(self, path: Path) -> Tensor:
        if (plane := _plane(source_at(path))).dtype != np.uint8:
            raise UserError(
                f"{path} holds {plane.dtype}. Save edges as 8-bit grey, where 255 is an edge."
            )
        return torch.tensor(plane) / (_LEVELS - 1)


def _neighbours(values: np.ndarray) -> np.ndarray:
    around = np.pad(values, 1, mode="edge")
    return np.stack([around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]])


def _plane(source: FileSource) -> np.ndarray:
    if (plane := one_channel(stored_values(source, "L"))) is None:
        raise UserError(f"{source} is in colours. Save edges as white on black, in one channel.")
    return plane


def _levels(prediction: Tensor) -> Tensor:
    return (prediction * (_LEVELS - 1)).round().byte()


def _by_threshold(state: Mapping[str, Tensor]) -> Tensor:
    """Return the F-score, precision and recall in percent, at each threshold level from 1.

    With no true edge, the F-score and the recall are NaN.
    """
    predicted, correct, recalled = state["levels"].double().flip(1).cumsum(1).flip(1)
    precision, recall = correct / predicted.clamp(min=1), recalled / recalled[0]
    f_score = 2 * precision * recall / (precision + recall).clamp(min=1e-12)
    return 100 * torch.stack([f_score, precision, recall])[:, 1:]


def _highest_within(values: Tensor, radius: float) -> Tensor:
    """Return the maximum of B×H×W `values` over a disc around each pixel."""
    reach, (height, width) = int(radius), values.shape[1:]
    padded = F.pad(values, (reach,) * 4)
    rows, half, highest = padded.narrow(2, reach, width), 0, values
    for above in range(reach, -1, -1):  # the disc's rows widen from its top to its middle
        while (half + 1) ** 2 + above**2 <= radius**2:
            half += 1
            for start in (reach - half, reach + half):
                rows = rows.maximum(padded.narrow(2, start, width))
        for start in (reach - above, reach + above):
            highest = highest.maximum(rows.narrow(1, start, height))
    return highest
