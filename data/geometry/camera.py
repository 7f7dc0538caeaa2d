"""Read a pinhole camera's intrinsics from the files that camera tools write."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from unite.data.sources import Size
from unite.utils.errors import UserError
from unite.utils.files import read_text, reading
from unite.utils.yaml_files import MAX_CHARACTERS, load_yaml

CAMERA_SUFFIXES = (".json", ".yaml", ".yml")

# A file's keys are compared in lower case, without underscores.
_MATRIX_KEYS = ("intrinsicmatrix", "cameramatrix", "k", "camk")
_SCALE_KEYS = ("depthscale", "depthunits", "depthunit")
_WIDEST_VIEW = 150  # degrees. The widest lenses that keep lines straight see about 135
_MOST_SQUEEZE = 2.5  # of one focal length over the other. An anamorphic lens has 2


@dataclass(frozen=True)
class Camera:
    """The intrinsics are in pixels, with the first pixel's centre at 0, as in OpenCV."""

    fx: float
    fy: float
    cx: float
    cy: float
    size: Size | None = None  # of the image that the intrinsics are for, if stated
    source: str = "CAMERA"  # names the camera in error messages
    depth_unit: float = 0.0  # the metres in one step of an integer depth file, if stated

    def focal_length(self, size: Size, short_side: int = 0) -> float:
        """Return the focal length in pixels for an image of `size`, rotated or not.

        With `short_side`, it is for that image after its shorter side is resized to this length.
        """
        return math.sqrt(self.fx * self.fy) * (short_side or min(size)) / min(self.size or size)

    def field_of_view(self, size: Size, image: object) -> tuple[float, float]:
        """Return the degrees that an image of `size` spans, across and then down."""
        right, up = self.rays(size, image)
        across, down = (
            math.degrees(2 * math.atan(np.ptp(rays) * rays.size / max(rays.size - 1, 1) / 2))
            for rays in (right, up)
        )
        return round(across, 2), round(down, 2)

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
    return _checked(Camera(fx, fy, cx, cy))


def read_camera(path: Path) -> Camera:
    """Read a camera from JSON or YAML, in one of the forms that docs/sensors.md lists.

    Raises:
        UserError: If the file holds no camera, or one that no lens could have.
    """
    with reading(path, "a camera", 'Write it as {"fx": 525, "fy": 525, "cx": 319.5, "cy": 239.5}'):
        content = json.loads(read_text(path)) if path.suffix.lower() == ".json" else _yaml(path)
        if not isinstance(content, Mapping):
            raise ValueError("it has no keys")
        fields = {str(key).lower().replace("_", ""): value for key, value in content.items()}
        fx, fy, cx, cy = map(float, _intrinsics(fields))
        height, width = (
            int(_first(fields, (side, f"image{side}", side[0])) or 0)
            for side in ("height", "width")
        )
        unit = _depth_unit(float(_first(fields, _SCALE_KEYS) or 0))
    size = (height, width) if height and width else None
    return _checked(Camera(fx, fy, cx, cy, size, str(path), unit))


def _yaml(path: Path) -> Any:
    """Return the first document of a YAML file, without what only OpenCV can parse."""
    text = read_text(path, MAX_CHARACTERS + 1)
    if len(text) <= MAX_CHARACTERS:  # a longer one is left for `load_yaml` to refuse
        text = re.sub(r"(?m)^%YAML.*|^#.*|!!opencv-[\w-]+", "", text)
        text = next(filter(str.strip, re.split(r"(?m)^---", text)), "")  # ROS ends a message so
    return load_yaml(text, str(path))


def _first(fields: Mapping[str, Any], keys: Sequence[str]) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def _intrinsics(fields: Mapping[str, Any]) -> list[Any]:
    """Return fx, fy, cx and cy. A matrix's zeros show whether it is stored by rows or columns."""
    if stored := _first(fields, _MATRIX_KEYS):
        numbers = np.array(stored["data"] if isinstance(stored, Mapping) else stored, float)
        if numbers.size != 9:
            raise ValueError(f"its matrix has {numbers.size} numbers, not 9")
        for matrix in (numbers.reshape(3, 3), numbers.reshape(3, 3).T):
            if np.allclose([matrix[1, 0], *matrix[2]], [0, 0, 0, 1], atol=1e-6):
                return [matrix[0, 0], matrix[1, 1], matrix[0, 2], matrix[1, 2]]
        raise ValueError("neither its matrix's last row nor its last column is 0, 0, 1")
    keys = ("fx", "fy", "ppx", "ppy") if "ppx" in fields else ("fx", "fy", "cx", "cy")
    if lacking := [key for key in keys if key not in fields]:
        raise ValueError(f"it has no {lacking[0]}")
    return [fields[key] for key in keys]


def _depth_unit(scale: float) -> float:
    """Return a step's length in metres. Tools mean three things by a scale, and its size tells."""
    if not 0 <= scale < math.inf:
        raise ValueError(f"its depth scale is {scale:g}")
    if scale <= 0.01:  # RealSense gives metres a step
        return scale
    return 1 / scale if scale >= 100 else scale / 1000  # Open3D steps a metre; BOP millimetres


def _checked(camera: Camera) -> Camera:
    """Return the camera, or raise a UserError if no lens could have its intrinsics."""
    fx, fy, cx, cy = numbers = camera.fx, camera.fy, camera.cx, camera.cy
    height, width = camera.size or (2 * cy + 1, 2 * cx + 1)
    view = 2 * math.degrees(max(math.atan2(width / 2, fx), math.atan2(height / 2, fy)))
    if not (fx > 1 and fy > 1 and all(map(math.isfinite, numbers))) or view > _WIDEST_VIEW:
        raise UserError(
            f"{camera.source} has the focal lengths {fx:g} and {fy:g}, which are not in pixels: no "
            "lens sees so wide. Multiply millimetres by the image's width in pixels, and divide by "
            "the sensor's width in millimetres."
        )
    if max(fx / fy, fy / fx) > _MOST_SQUEEZE:
        raise UserError(
            f"{camera.source} has the focal lengths {fx:g} and {fy:g}, and no lens has two so "
            "unlike. Give fx, fy, cx and cy in pixels, in that order."
        )
    if not (max(1, 0.02 * width) <= cx < width and max(1, 0.02 * height) <= cy < height):
        raise UserError(
            f"{camera.source} has its centre at x={cx:g}, y={cy:g}, which is at the image's edge "
            "or beyond it. Give cx and cy in pixels from the top left corner."
        )
    return camera
