"""Predicted depth as a point cloud, with colours, normals and classes."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from scipy import ndimage

from unite.building.datasets import USUAL_AXES
from unite.data.geometry.camera import given_camera
from unite.data.geometry.derived_normals import normals_from_depth
from unite.data.labels import DepthMap, NormalMap
from unite.data.sources import Source
from unite.inference.trained import Trained
from unite.inference.writers.base import PredictedImage, Writer
from unite.utils.errors import UserError
from unite.utils.logs import log
from unite.utils.parts import register

_TYPES = {"<f4": "float", "|u1": "uchar", "<u2": "ushort", "<i4": "int"}


@register("ply")
class PointCloudWriter(Writer):
    """Writes a binary PLY with a point per valid pixel, in metres: x right, y away and z up."""

    def __init__(self, model: Trained) -> None:
        super().__init__(model)
        kinds = [task.label_kind for task in self.tasks.values()]
        camera = given_camera(model.cfg.CAMERA)
        if not (camera and any(isinstance(kind, DepthMap) for kind in kinds)):
            raise UserError(
                "--format ply needs a model with a depth task, and the camera: add "
                "--set CAMERA=camera.json, or --set 'CAMERA=[fx, fy, cx, cy]'."
            )
        self._camera = camera
        self.depends_on = camera.fx, camera.fy, camera.cx, camera.cy, camera.size
        normals = next((kind for kind in kinds if isinstance(kind, NormalMap)), None)
        self._derives_normals = normals and (model.normal_axes != USUAL_AXES or normals.x_channel)
        if self._derives_normals:
            log.info("The clouds' normals come from the depth: the model's have other axes.")

    def files(self, name: str, source: Source) -> Mapping[str, str]:
        return {"cloud": f"ply/{name}.ply"}

    def check(self, source: Source) -> None:
        self._camera.rays(source.size, source)

    def write(self, image: PredictedImage, paths: Mapping[str, Path]) -> None:
        rays = self._camera.rays((image.rgb.shape[1], image.rgb.shape[2]), image.source)
        columns: dict[str, np.ndarray] = {}
        for name, task in self.tasks.items():
            # Where two tasks give the same column, the first one wins.
            columns = task.cloud_columns(image.predictions[name], rays) | columns
        columns = {axis: columns[axis] for axis in "xyz"} | columns
        if self._derives_normals:
            columns |= zip(("nx", "ny", "nz"), _normals_of(columns["y"], rays), strict=True)
        columns |= zip(("red", "green", "blue"), image.rgb.numpy(), strict=True)
        n_points = columns["y"].size if image.valid is None else int(image.valid.sum())
        with paths["cloud"].open("wb") as file:
            file.write(self._header(columns, n_points).encode())
            for window, _, valid in image.blocks(whole_rows=True):
                points = np.rec.fromarrays([window.cut(c).ravel() for c in columns.values()])
                file.write((points if image.valid is None else points[valid.ravel().numpy()]).data)

    def _header(self, columns: Mapping[str, np.ndarray], n_points: int) -> str:
        lines = ["ply", "format binary_little_endian 1.0"]
        for task, class_names in self.model.task_class_names.items():
            lines += [f"comment {task} {i} {name!a}" for i, name in enumerate(class_names)]
        lines.append(f"element vertex {n_points}")
        lines += [f"property {_TYPES[column.dtype.str]} {name}" for name, column in columns.items()]
        return "\n".join([*lines, "end_header\n"])


def _normals_of(depth: np.ndarray, rays: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Return a depth map's 3×H×W normals. A pixel at an edge takes the nearest pixel's normal."""
    normals = normals_from_depth(depth, *rays).astype(np.float32)
    if (unknown := ~normals.any(2)).all():
        normals[..., 1] = -1  # towards the camera
    else:
        nearest = ndimage.distance_transform_edt(
            unknown, return_distances=False, return_indices=True
        )
        normals = normals[tuple(nearest)]
    return normals.transpose(2, 0, 1)
