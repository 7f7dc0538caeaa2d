"""Read a pinhole camera's intrinsics from the files that camera tools write."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML

from unite.data.files import read_text, reading
from unite.data.photos import Size
from unite.utils.errors import UserError

CAMERA_SUFFIXES = (".json", ".yaml", ".yml")


@dataclass(frozen=True)
class Camera:
    """The intrinsics are in pixels, with the first pixel's centre at 0, as in OpenCV."""

    fx: float
    fy: float
    cx: float
    cy: float
    size: Size | None = None  # of the image that the intrinsics are for, if stated
    source: str = "CAMERA"  # names the camera in error messages

    def focal_length(self, size: Size, short_side: int = 0) -> float:
        """Return the focal length in pixels for an image of `size`, rotated or not.

        With `short_side`, it is for that image after its shorter side is resized to this length.
        """
        return math.sqrt(self.fx * self.fy) * (short_side or min(size)) / min(self.size or size)

    def rays(self, size: Size, image: object) -> tuple[np.ndarray, np.ndarray]:
        """Return how far right each column is (W) and how far up each row is (H×1), at depth 1."""
        down, across = np.divide(size, self.size or size)
        central = 0.2 < self.cx * across / size[1] < 0.8 and 0.2 < self.cy * down / size[0] < 0.8
        if abs(down / across - 1) > 0.01 or not (self.size or central):
            stated = f"is for {self.size[0]}×{self.size[1]} pixels" if self.size else ""
            raise UserError(
                f"{self.source} {stated or f'has its centre at x={self.cx:g}, y={self.cy:g}'}, but "
                f"{image} is {size[0]}×{size[1]}. Give that frame's own camera, with its width "
                "and height; in a data set, as camera/STEM.json beside its depth folder."
            )
        columns = (np.arange(size[1]) + 0.5) / across - 0.5
        rows = (np.arange(size[0])[:, None] + 0.5) / down - 0.5
        return (columns - self.cx) / self.fx, (self.cy - rows) / self.fy


def given_camera(setting: str | Sequence[float]) -> Camera | None:
    """Return the camera in the setting CAMERA, which is a file, four numbers, or empty."""
    if not setting:
        return None
    if isinstance(setting, str):
        return read_camera(Path(setting))
    fx, fy, cx, cy = setting
    return Camera(fx, fy, cx, cy)


def read_camera(path: Path) -> Camera:
    with reading(path, "a camera", 'Write it as {"fx": 525, "fy": 525, "cx": 319.5, "cy": 239.5}'):
        text, yaml = read_text(path), YAML(typ="safe", pure=True)
        content = json.loads(text) if path.suffix.lower() == ".json" else next(yaml.load_all(text))
        fields = {str(key).lower(): value for key, value in content.items()}
        fx, fy, cx, cy = numbers = [float(number) for number in _intrinsics(fields)]
        if not (fx > 1 and fy > 1 and all(map(math.isfinite, numbers))):
            raise ValueError("its focal lengths are not in pixels")
        height, width = (
            int(fields.get(k, fields.get(f"image_{k}", 0))) for k in ("height", "width")
        )
    return Camera(fx, fy, cx, cy, (height, width) if height and width else None, str(path))


def _intrinsics(fields: Mapping[str, Any]) -> list[Any]:
    if "intrinsic_matrix" in fields:  # Open3D stores it column by column
        return np.ravel(fields["intrinsic_matrix"])[[0, 4, 6, 7]].tolist()
    if matrix := fields.get("camera_matrix", fields.get("k")):  # ROS's file, or its message
        by_row = matrix["data"] if isinstance(matrix, Mapping) else matrix
        return np.ravel(by_row)[[0, 4, 2, 5]].tolist()
    keys = (
        "fx",
        "fy",
        *(("ppx", "ppy") if "ppx" in fields else ("cx", "cy")),
    )  # RealSense: ppx, ppy
    if lacking := [key for key in keys if key not in fields]:
        raise ValueError(f"it has no {lacking[0]}")
    return [fields[key] for key in keys]
