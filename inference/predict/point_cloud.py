"""Predicted depth as a point cloud, with colours, normals and classes."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from unite.tasks import Task

_TYPES = {"<f4": "float", "|u1": "uchar", "<u2": "ushort"}


def write_cloud(
    path: Path,
    tasks: Mapping[str, Task],
    image: Tensor,
    predictions: Mapping[str, Tensor],
    rays: tuple[np.ndarray, np.ndarray],
) -> None:
    """Write a binary PLY file with one point per pixel, in metres: x right, y away and z up."""
    columns: dict[str, np.ndarray] = {}
    for name, task in tasks.items():
        # Where two tasks give the same column, the first one wins.
        columns = task.cloud_columns(predictions[name], rays) | columns
    columns = {axis: columns[axis] for axis in "xyz"} | columns
    columns |= dict(zip(("red", "green", "blue"), image.numpy(), strict=True))
    record = np.dtype([(name, column.dtype) for name, column in columns.items()])
    points = np.rec.fromarrays([column.ravel() for column in columns.values()], record)
    header = ["ply", "format binary_little_endian 1.0"]
    for name, task in tasks.items():
        header += [f"comment {name} {i} {label!a}" for i, label in enumerate(task.class_names)]
    header.append(f"element vertex {len(points)}")
    header += [f"property {_TYPES[column.dtype.str]} {name}" for name, column in columns.items()]
    with path.open("wb") as file:
        file.write("\n".join([*header, "end_header\n"]).encode())
        file.write(points.data)
