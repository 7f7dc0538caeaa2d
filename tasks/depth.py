"""Depth, in metres along the view."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unite.data.labels import DepthMap
from unite.data.sources import source_at
from unite.data.sources.arrays import ArrayFile, one_channel
from unite.tasks.colours import Colour
from unite.tasks.task import MetricState, Task
from unite.utils.errors import UserError
from unite.utils.parts import Option, register

_LEAST = 1e-3  # a prediction is never 0, which means invalid
_MARKS = (0.5, 1, 1.5, 2, 3, 4, 6, 10, 25, 80)  # one scale of colours, so that pictures compare
_TURBO = "3c358b 467df4 25c0e6 29eea0 8bfe4b d4e735 fcb035 f36315 c72803 7a0402"  # at those marks


@register("depth")
class Depth(Task):
    """The task of predicting each pixel's depth, in metres."""

    fills_gaps = True
    metric_names = ("depth_rmse", "depth_abs_rel", "depth_delta1")
    larger_is_better = ("depth_delta1",)
    also_shown = larger_is_better
    units: ClassVar = {
        "depth_rmse": "metres, the root mean square error",
        "depth_abs_rel": "the mean of error over depth",
        "depth_delta1": "% of pixels within a factor of 1.25",
    }
    table_columns: ClassVar = {
        "depth_rmse": "RMSE (m)",
        "depth_abs_rel": "abs rel",
        "depth_delta1": "δ1 (%)",
    }
    headline, baseline = "depth_rmse", 0.5
    error_scale = (50, "% off")
    zoom_power = 1
    n_outputs = 1
    options = tuple(Option(name, overrides=f"LABELS.DEPTH_{name}") for name in ("UNIT", "RANGE"))

    def __init__(self, name: str, unit: float = 0.0, range: Sequence[float] = (0, 0)) -> None:
        super().__init__(name)
        self.label_kind = DepthMap(unit, (range[0], range[1]))

    def valid(self, label: Tensor) -> Tensor:
        return label > 0

    def pixel_losses(self, output: Tensor, label: Tensor) -> Tensor:
        return (output[:, 0].float() - label).abs()

    def predict(self, output: Tensor) -> Tensor:
        return self.postprocess(output)[:, 0]

    def postprocess(self, output: Tensor) -> Tensor:
        return output.float().clamp(min=_LEAST)

    def describe(self) -> dict[str, Any]:
        return {
            "values": "depth along the view, for the training camera's field of view",
            "unit": "m",
        }

    def starting_output(self, labels: Iterable[Tensor]) -> float | None:
        known = torch.cat([label[label > 0] for label in labels])
        return float(known.median()) if len(known) else None

    def disagreement(self, prediction: Tensor, reference: Tensor) -> Tensor:
        """Return the mean relative difference, in percent.

        The divisor is at least the mean depth, since a poor model may predict only 1 mm.
        """
        divisor = reference.clamp(min=max(float(reference.mean()), 0.1))
        return 100 * ((prediction - reference).abs() / divisor).mean()

    def errors(self, prediction: Tensor, label: Tensor) -> Tensor:
        return 100 * (prediction - label).abs() / label

    def metric_state(self, prediction: Tensor, label: Tensor) -> MetricState:
        valid = self.valid(label)
        guess, truth = prediction[valid].double(), label[valid].double()
        errors, within = (guess - truth).abs(), (guess < 1.25 * truth) & (truth < 1.25 * guess)
        sums = [valid.sum(), errors.square().sum(), (errors / truth).sum(), within.sum()]
        return {"sums": torch.stack([value.double() for value in sums])}

    def metrics(self, state: Mapping[str, Tensor]) -> dict[str, float]:
        squares, relative, within = (state["sums"][1:] / state["sums"][0]).tolist()
        return dict(
            zip(self.metric_names, (math.sqrt(squares), relative, 100 * within), strict=True)
        )

    def picture(self, values: Tensor) -> np.ndarray:
        metres = values.cpu().numpy()
        return _colours(metres) * (metres > 0)[..., None]

    def legend(self, values: Tensor) -> dict[str, Colour]:
        known = values[values > 0]
        marks = [m for m in _MARKS if len(known) and known.min() / 1.5 < m < 1.5 * known.max()]
        return {f"{mark} m": tuple(_colours(np.array([mark]))[0].tolist()) for mark in marks}

    def cloud_columns(
        self, prediction: Tensor, rays: Sequence[np.ndarray]
    ) -> dict[str, np.ndarray]:
        depth = prediction.numpy()
        right, up = (slopes.astype(np.float32) for slopes in rays)
        return {"x": depth * right, "y": depth, "z": depth * up}

    def write_png(self, prediction: Tensor, path: Path) -> None:
        """Save the depth as 16-bit millimetres. A depth too large for that becomes 0 (invalid)."""
        steps = (1000 * prediction).round().numpy()
        Image.fromarray(np.where(steps < 2**16, steps, 0).astype(np.uint16)).save(path)

    def read(self, path: Path) -> Tensor:
        if not isinstance(source := source_at(path), ArrayFile):
            return torch.from_numpy(DepthMap().read(source))
        array = source.stored()
        if (plane := one_channel(array)) is None or array.dtype.kind != "f":
            raise UserError(
                f"{path} holds {array.dtype} of shape {array.shape}. Save H×W float metres."
            )
        if not np.isfinite(plane).all():
            raise UserError(f"{path} holds NaN or infinity. Predict a depth for every pixel.")
        return torch.from_numpy(plane.astype(np.float64))


def _colours(metres: np.ndarray) -> np.ndarray:
    channels = np.frombuffer(bytes.fromhex(_TURBO), np.uint8).reshape(-1, 3).T
    return np.stack([np.interp(metres, _MARKS, channel) for channel in channels], -1).astype(
        np.uint8
    )
