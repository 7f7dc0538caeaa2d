"""Reading the saved predictions that `unite score` compares with labels."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from unite.data.labels import ObjectMap
from unite.data.sources import source_at
from unite.tasks import Instances, Task
from unite.utils.errors import UserError


def read_prediction(task: Task, path: Path, label: Tensor) -> Tensor:
    """Read one image's prediction. It may lack pixels only where its H×W or C×H×W label does."""
    has_data = None
    if path.suffix == ".tif" and isinstance(task, Instances):
        prediction = torch.from_numpy(ObjectMap().read(source_at(path)))
        has_data = prediction >= 0
    elif path.suffix == ".tif" != task.suffix and not task.class_names:
        prediction, has_data = _read_geotiff(task, path, label)
    else:
        prediction = task.read(path)
    if (size := prediction.shape[-2:]) != (wanted := label.shape[-2:]):
        raise UserError(
            f"{path} is {size[0]}×{size[1]}, but its label is {wanted[0]}×{wanted[1]}. Save "
            "predictions at the image's size."
        )
    if task.class_names:
        has_data = task.valid(prediction[None])[0]
    if has_data is not None and (task.valid(label[None])[0] & ~has_data).any():
        gap = f"holds the value {task.no_data}" if task.class_names else "has no data"
        raise UserError(f"{path} {gap} at pixels that have a label. Predict each of those.")
    return prediction


def _read_geotiff(task: Task, path: Path, label: Tensor) -> tuple[Tensor, Tensor]:
    """Return a prediction that a file holds unscaled, and which of its pixels have data."""
    values, valid = source_at(path).read()
    bands, n_bands = np.atleast_3d(values), label.shape[:-2].numel()
    if bands.shape[2] != n_bands:
        raise UserError(f"{path} has {bands.shape[2]} bands. Save {task.name} with {n_bands}.")
    prediction = torch.tensor(np.where(valid[..., None], bands, task.no_data), dtype=torch.float32)
    return prediction.movedim(-1, 0).reshape(*label.shape[:-2], *valid.shape), torch.tensor(valid)
