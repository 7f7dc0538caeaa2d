"""Surface normals."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data.files import read_array
from data.labels import NormalMap
from utils.errors import UserError
from utils.tasks.task import Conventions, Tally, Task

_THRESHOLDS = {"11.25": 11.25, "22.5": 22.5, "30": 30.0, "45": 45.0}
_BINS_PER_DEGREE = 200
_N_BINS = 180 * _BINS_PER_DEGREE


class Normal(Task):
    default_loss_factor = 20.0
    metric_names = ("mean", "median", "rmse", *_THRESHOLDS)
    larger_is_better = tuple(_THRESHOLDS)
    suffix = ".npy"
    headline, error_scale = "mean", (60, "°")
    protocol_settings = ("NORMAL_PROTOCOL",)
    n_outputs = 3

    def __init__(self, conventions: Conventions) -> None:
        super().__init__(conventions)
        kind = NormalMap(conventions.normal_protocol, conventions.normal_x_channel)
        self.label_kind, self.mirror_signs = kind, kind.mirror_signs

    def valid(self, label: Tensor) -> Tensor:
        return (label != 0).any(dim=1)

    def pixel_losses(self, output: Tensor, label: Tensor) -> Tensor:
        return (1 - (_unit(output.float()) * _unit(label)).sum(1)) * self.valid(label)

    def predict(self, output: Tensor) -> Tensor:
        return _unit(output.float())

    finish = predict

    def errors(self, prediction: Tensor, label: Tensor) -> Tensor:
        cosines = (_unit(prediction.double()) * _unit(label.double())).sum(1)
        return cosines.clamp(-1, 1).acos().rad2deg()

    def tally(self, prediction: Tensor, label: Tensor) -> Tally:
        angles = self.errors(prediction, label)[self.valid(label)]
        bins = (angles.nan_to_num(180) * _BINS_PER_DEGREE).long().clamp(max=_N_BINS - 1)
        return {
            "histogram": torch.bincount(bins, minlength=_N_BINS),
            "sums": torch.stack([angles.sum(), angles.square().sum()]),
            "within": torch.stack([(angles <= limit).sum() for limit in _THRESHOLDS.values()]),
        }

    def metrics(self, tally: Mapping[str, Tensor]) -> dict[str, float]:
        cumulative = tally["histogram"].cumsum(0)
        n = int(cumulative[-1])
        if n == 0:
            return dict.fromkeys(self.metric_names, math.nan)
        middle = [int((cumulative <= rank).sum()) for rank in ((n - 1) // 2, n // 2)]
        total, squares = tally["sums"].tolist()
        within = zip(_THRESHOLDS, tally["within"].tolist(), strict=True)
        return {
            "mean": total / n,
            "median": (sum(middle) / 2 + 0.5) / _BINS_PER_DEGREE,
            "rmse": math.sqrt(squares / n),
            **{name: 100 * count / n for name, count in within},
        }

    def details(self, tally: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"pixels_per_degree": tally["histogram"].view(180, -1).sum(1).tolist()}

    def picture(self, values: Tensor) -> np.ndarray:
        unit = _unit(values[None].float())
        if self.conventions.normal_protocol == "nddr":
            colours = unit * 255  # these vectors already point along the file's colours
        else:
            colours = (unit + 1) * 127.5 * self.valid(unit)
        return colours[0].clamp(0, 255).round().byte().permute(1, 2, 0).cpu().numpy()

    def write(self, prediction: Tensor, path: Path) -> None:
        np.save(path, prediction.permute(1, 2, 0).contiguous().cpu().numpy())

    def read(self, path: Path) -> Tensor:
        array = read_array(path)
        if array.shape[2:] != (3,) or array.dtype.kind != "f":
            raise UserError(
                f"{path} holds {array.dtype} of shape {array.shape}. Save normals as H×W×3 floats."
            )
        if not np.isfinite(array).all():
            raise UserError(f"{path} holds NaN or infinity. Predict a direction for every pixel.")
        return torch.from_numpy(array.astype(np.float64)).permute(2, 0, 1)


def _unit(vectors: Tensor) -> Tensor:
    """B×3×H×W at length one. A zero vector stays zero, which is 90° from everything."""
    return vectors * vectors.square().sum(1, keepdim=True).clamp(min=1e-20).rsqrt()
