"""Surface normals."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from unite.data.labels import NormalMap
from unite.data.labels.kind import stored_values
from unite.data.labels.normal_map import read_channels
from unite.data.sources import source_at
from unite.data.sources.arrays import ArrayFile
from unite.tasks.loss import Loss
from unite.tasks.task import MetricState, Task
from unite.utils.errors import UserError
from unite.utils.parts import Option, register

_THRESHOLDS = {"11.25": 11.25, "22.5": 22.5, "30": 30.0, "45": 45.0}
_BINS_PER_DEGREE = 200
_N_BINS = 180 * _BINS_PER_DEGREE


@register("cosine")
class Cosine(Loss):
    """The loss is one minus the cosine of the angle between two vectors."""

    kinds = ("normal",)

    def __call__(self, output: Tensor, label: Tensor) -> Tensor:
        return 1 - (_unit(output) * _unit(label)).sum(1)


@register("chord")
class Chord(Loss):
    """The loss is the distance between two unit vectors: nearly their angle, not its square."""

    kinds = ("normal",)

    def __call__(self, output: Tensor, label: Tensor) -> Tensor:
        return ((_unit(output) - _unit(label)).square().sum(1) + 1e-4).sqrt()


@register("normal")
class Normal(Task):
    """The task of predicting each pixel's surface normal, as a unit vector."""

    default_loss_factor = 20.0
    fills_gaps = True
    metric_names = ("mean", "median", "rmse", *_THRESHOLDS)
    larger_is_better = tuple(_THRESHOLDS)
    units: ClassVar = {
        "mean": "degrees, the mean angle off",
        "median": "degrees, the median angle off",
        "rmse": "degrees, the root mean square angle off",
        **{name: f"% of pixels within {name}°" for name in _THRESHOLDS},
    }
    table_columns: ClassVar = {
        "mean": "mean (°)",
        "median": "median (°)",
        **{name: f"≤{name}° (%)" for name in ("11.25", "22.5", "30")},
    }
    disagreement_unit = "°"
    headline, baseline = "mean", 20.0
    error_scale = (60, "°")
    n_outputs = 3
    run_settings = ("NORMAL_PROTOCOL",)
    options = (
        Option("X_CHANNEL", overrides="LABELS.NORMAL_X_CHANNEL"),
        Option("LOSS", overrides="LOSS.NORMAL"),
    )

    def __init__(self, name: str, normal_protocol: str = "geometric", x_channel: int = 0) -> None:
        super().__init__(name)
        self.protocol = {"NORMAL_PROTOCOL": normal_protocol}
        self._nddr = normal_protocol == "nddr"
        kind = NormalMap(normal_protocol, x_channel)
        self.label_kind, self.mirror_signs = kind, kind.mirror_signs

    def valid(self, label: Tensor) -> Tensor:
        return label[:, 0].bool() | label[:, 1].bool() | label[:, 2].bool()

    def pixel_losses(self, output: Tensor, label: Tensor) -> Tensor:
        return Cosine()(output.float(), label)

    def predict(self, output: Tensor) -> Tensor:
        return _unit(output.float())

    postprocess = predict

    def describe(self) -> dict[str, Any]:
        return {"values": "unit vectors, in the axes that normal_axes gives"}

    def errors(self, prediction: Tensor, label: Tensor) -> Tensor:
        """Return the angles in degrees by atan2, which unlike acos is exact in float32."""
        a, b = prediction.unbind(1), label.unbind(1)
        dot = _dot(prediction, label)
        squares = torch.full_like(dot, 1e-36)  # so that a zero vector is 90° from everything
        for i, j in ((0, 1), (1, 2), (2, 0)):
            cross = (a[i] * b[j]).addcmul_(a[j], b[i], value=-1)
            squares.addcmul_(cross, cross)
        return squares.sqrt_().atan2_(dot).rad2deg_().nan_to_num_(180)

    def metric_state(self, prediction: Tensor, label: Tensor) -> MetricState:
        """Count the angular errors. `predict` and `read` give vectors of length one or zero."""
        if self._nddr:
            label = _unit(label)
        valid = _dot(label, label).round_()
        angles = _dot(prediction, label).nan_to_num_(-1).clamp_(-1, 1).acos_()
        state = _count(angles.mul_(math.degrees(_BINS_PER_DEGREE)), valid)
        # In float32 an arc cosine is fast, but up to 0.03° off near zero.
        if 100 * state["histogram"][: _BINS_PER_DEGREE // 4].sum() > state["histogram"].sum():
            return _count(self.errors(prediction, label).mul_(_BINS_PER_DEGREE), valid)
        return state

    def metrics(self, state: Mapping[str, Tensor]) -> dict[str, float]:
        cumulative = state["histogram"].cumsum(0)
        n = int(cumulative[-1])
        if n == 0:
            return dict.fromkeys(self.metric_names, math.nan)
        middle = [int((cumulative <= rank).sum()) for rank in ((n - 1) // 2, n // 2)]
        total, squares = state["sums"].tolist()
        within = {k: int(cumulative[round(v * _BINS_PER_DEGREE)]) for k, v in _THRESHOLDS.items()}
        return {
            "mean": total / n,
            "median": max(sum(middle) / 2 - 0.5, 0) / _BINS_PER_DEGREE,
            "rmse": math.sqrt(squares / n),
            **{name: 100 * count / n for name, count in within.items()},
        }

    def details(self, state: Mapping[str, Tensor]) -> dict[str, Any]:
        counts = state["histogram"][1:].view(180, -1).sum(1)
        counts[0] += state["histogram"][0]
        return {"pixels_per_degree": counts.tolist()}

    def picture(self, values: Tensor) -> np.ndarray:
        unit = _unit(values[None].float())
        # The nddr protocol's vectors already point along the file's colours.
        colours = unit * 255 if self._nddr else (unit + 1) * 127.5 * self.valid(unit)
        return colours[0].clamp(0, 255).round().byte().permute(1, 2, 0).cpu().numpy()

    def _from_colours(self, colours: np.ndarray) -> np.ndarray:
        return colours / 255 if self._nddr else colours / 127.5 - 1

    def cloud_columns(
        self, prediction: Tensor, rays: Sequence[np.ndarray]
    ) -> dict[str, np.ndarray]:
        return dict(zip(("nx", "ny", "nz"), prediction.numpy(), strict=True))

    def read(self, path: Path) -> Tensor:
        is_array = isinstance(source := source_at(path), ArrayFile)
        array = stored_values(source) if is_array else self._from_colours(read_channels(source))
        if array.shape[2:] != (3,) or array.dtype.kind != "f":
            raise UserError(
                f"{path} holds {array.dtype} of shape {array.shape}. Save normals as H×W×3 floats."
            )
        if not np.isfinite(array).all():
            raise UserError(f"{path} holds NaN or infinity. Predict a direction for every pixel.")
        return _unit(torch.from_numpy(array.astype(np.float64)).permute(2, 0, 1)[None])[0].float()


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a[:, 0] * b[:, 0]).addcmul_(a[:, 1], b[:, 1]).addcmul_(a[:, 2], b[:, 2])


def _count(steps: Tensor, valid: Tensor) -> MetricState:
    """Return the histogram and sums of angles in bin widths. Bin k counts those in (k − 1, k]."""
    steps.mul_(valid)
    sums = torch.stack([steps.sum(-1), torch.linalg.vecdot(steps, steps), valid.sum(-1)])
    total, squares, n_valid = sums.double().sum((1, 2))
    histogram = torch.bincount(
        steps.ceil_().clamp_(max=_N_BINS).int().flatten(), minlength=_N_BINS + 1
    )
    histogram[0] -= valid.numel() - n_valid.long()
    sums = torch.stack([total / _BINS_PER_DEGREE, squares / _BINS_PER_DEGREE**2])
    return {"histogram": histogram, "sums": sums}


def _unit(vectors: Tensor) -> Tensor:
    """Scale B×3×H×W vectors to length one. A zero vector stays zero: 90° from everything."""
    return vectors * vectors.square().sum(1, keepdim=True).clamp(min=1e-20).rsqrt()
