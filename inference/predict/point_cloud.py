"""Predicted depth as a point cloud, with colours, normals and classes."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from unite.building.datasets import USUAL_AXES
from unite.data.geometry.derived_normals import normals_from_depth
from unite.data.labels import NormalMap
from unite.tasks import Task

_TYPES = {"<f4": "float", "|u1": "uchar", "<u2": "ushort"}
_NORMALS = ("nx", "ny", "nz")


def has_cloud_axes(tasks: Mapping[str, Task], normal_axes: str) -> bool:
    """Return whether the normals that these tasks predict, if any, are in a cloud's axes."""
    kinds = [task.label_kind for task in tasks.values() if isinstance(task.label_kind, NormalMap)]
    return not kinds or (normal_axes == USUAL_AXES and kinds[0].x_channel == 0)


def write_cloud(
    path: Path,
    tasks: Mapping[str, Task],
    image: Tensor,
    predictions: Mapping[str, Tensor],
    rays: tuple[np.ndarray, np.ndarray],
    derive_normals: bool,
) -> None:
    """Write a binary PLY file with one point per pixel, in metres: x right, y away and z up.

    With `derive_normals`, the normals are those of the points, in place of the predicted ones.
    """
    columns: dict[str, np.ndarray] = {}
    for name, task in tasks.items():
        # Where two tasks give the same column, the first one wins.
        columns = task.cloud_columns(predictions[name], rays) | columns
    columns = {axis: columns[axis] for axis in "xyz"} | columns
    if derive_normals:
        columns |= dict(zip(_NORMALS, _normals_of(columns["y"], rays), strict=True))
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


def _normals_of(depth: np.ndarray, rays: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Return a depth map's 3×H×W normals. A pixel at an edge takes the nearest pixel's normal."""
    from scipy import ndimage

    normals = normals_from_depth(depth, *rays).astype(np.float32)
    if (unknown := ~normals.any(2)).all():
        normals[..., 1] = -1  # towards the camera
    else:
        nearest = ndimage.distance_transform_edt(
            unknown, return_distances=False, return_indices=True
        )
        normals = normals[tuple(nearest)]
    return normals.transpose(2, 0, 1)
