"""Render the built-in data set: rooms with exact labels, normals and depth.

Colours and patterns are drawn without regard to class, so a model has to learn shape and place.
Normals are in the axes of NYUv2's: x to the right, y away from the camera, z up.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
from PIL import Image

from unite.data.frames import Frames
from unite.data.geometry.camera import Camera
from unite.data.labels import LabelKind
from unite.data.labels.object_map import renumbered
from unite.data.sources.source import ComputedSource, Size, Source
from unite.data.synthetic.raycast import Box, Cylinder, Plane, Shape, Sphere, cast, turn

CLASS_NAMES = ("floor", "wall", "ceiling", "box", "ball", "column")
COUNTABLE = ("box", "ball", "column")
TASKS = ("seg", "instances", "normal", "depth")
FOCAL_LENGTH = 0.8  # in image widths

_FLOOR, _WALL, _CEILING, _BOX, _BALL, _COLUMN = range(len(CLASS_NAMES))
_STREAMS = {"train": 0, "val": 1}


@dataclass(frozen=True)
class Scene:
    shapes: list[Shape]
    classes: list[int]
    camera: np.ndarray
    axes: np.ndarray  # columns: the camera's right, forward and up, in the world
    lamp: np.ndarray
    texture_seed: int


def random_scene(rng: np.random.Generator) -> Scene:
    """Return a room with three to six objects, and a camera near the origin that looks along y."""
    left, right = rng.uniform(1.8, 3.2, 2)
    far, top = rng.uniform(4.0, 6.0), rng.uniform(2.3, 2.9)
    x, y, z = np.eye(3)
    shapes: list[Shape] = [Plane(z, 0), Plane(-z, -top)]
    shapes += [Plane(x, -left), Plane(-x, -right), Plane(-y, -far), Plane(y, -1)]
    classes = [_FLOOR, _CEILING, _WALL, _WALL, _WALL, _WALL]
    for kind in rng.choice([_BOX, _BALL, _COLUMN], rng.integers(3, 7)).tolist():
        foot = np.array([rng.uniform(0.4 - left, right - 0.4), rng.uniform(2.2, far - 0.4), 0])
        if kind == _BOX:
            half = rng.uniform(0.3, 0.6, 3)
            shapes.append(Box(foot + half * z, half, rng.uniform(0, np.pi)))
        elif kind == _BALL:
            radius = rng.uniform(0.3, 0.6)
            shapes.append(Sphere(foot + radius * z, radius))
        else:
            shapes.append(Cylinder(foot, rng.uniform(0.15, 0.3), rng.uniform(1.3, top)))
        classes.append(kind)

    pitch = rng.uniform(-0.3, 0.1)
    c, s = np.cos(pitch), np.sin(pitch)
    axes = turn(rng.uniform(-0.45, 0.45)) @ np.array([[1, 0, 0], [0, c, -s], [0, s, c]])
    camera = rng.uniform([-0.6, -0.3, 1.1], [0.6, 0.3, 1.7])
    lamp = rng.uniform([-1.2, 0.0, 1.7], [1.2, 1.8, 2.1])
    return Scene(shapes, classes, camera, axes, lamp, int(rng.integers(2**32)))


def render(scene: Scene, size: tuple[int, int]) -> dict[str, np.ndarray]:
    """Return `image` (H×W×3 bytes), `seg`, `instances`, `normal` (H×W×3) and `depth`.

    The objects are the boxes, balls and columns. Depth is in metres along the view.
    """
    height, width = size
    rows, columns = np.mgrid[:height, :width].reshape(2, -1) + 0.5
    focal = FOCAL_LENGTH * width
    view = np.stack(
        [(columns - width / 2) / focal, np.ones_like(rows), (height / 2 - rows) / focal]
    )
    rays = scene.axes @ view
    owner, depth = cast(scene.shapes, scene.camera, rays)
    points = scene.camera[:, None] + depth * rays

    rng = np.random.default_rng(scene.texture_seed)
    normals, albedo = np.empty_like(points), np.empty_like(points)
    for index, shape in enumerate(scene.shapes):
        seen = owner == index
        normals[:, seen] = shape.normal(points[:, seen])
        albedo[:, seen] = _texture(points[:, seen], rng)

    to_lamp = scene.lamp[:, None] - points
    distance = np.linalg.norm(to_lamp, axis=0)
    light = 0.25 + 1.1 * ((normals * to_lamp).sum(0) / distance).clip(0) / (1 + 0.04 * distance**2)
    image = 255 * (albedo * light).clip(0, 1) ** 0.7
    classes = np.array(scene.classes, np.uint8)[owner]
    return {
        "image": image.T.reshape(height, width, 3).round().astype(np.uint8),
        "seg": classes.reshape(size),
        "instances": renumbered(np.where(classes >= _BOX, owner, 0)).reshape(size),
        "normal": (normals.T @ scene.axes).reshape(height, width, 3).astype(np.float32),
        "depth": depth.reshape(size).astype(np.float32),
    }


def _texture(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return 3×N albedo: a random colour under a solid checker pattern."""
    colour, contrast = rng.uniform(0.35, 1.0, (3, 1)), rng.uniform(0.03, 0.2)
    cells = np.floor(points * rng.uniform(1, 4, (3, 1)) + rng.uniform(0.1, 0.9, (3, 1)))
    return colour * (1 - contrast * (cells.sum(0) % 2))


class Rooms(Frames):
    """Render the frames of a split on demand. A scene depends only on its split and index."""

    def __init__(self, split: str, n_images: int, size: tuple[int, int]) -> None:
        self.split, self.n_images, self.size = split, n_images, size

    def __len__(self) -> int:
        return self.n_images

    def name(self, index: int) -> str:
        return f"{self.split}_{index:05d}.png"

    def labelled(self, index: int) -> Mapping[str, str]:
        return dict.fromkeys(TASKS, self.name(index))

    def scene(self, index: int) -> Scene:
        return _scene(self.split, index)

    def camera(self, index: int) -> Camera:
        (height, width), length = self.size, FOCAL_LENGTH * self.size[1]
        return Camera(length, length, (width - 1) / 2, (height - 1) / 2)

    def source(self, index: int) -> Source:
        maps = partial(_maps, self.split, index, self.size)
        return ComputedSource(self.name(index), self.size, lambda: Image.fromarray(maps()["image"]))

    def label(self, index: int, task: str, kind: LabelKind, size: Size | None) -> np.ndarray:
        return _maps(self.split, index, self.size)[task]


def _scene(split: str, index: int) -> Scene:
    return random_scene(np.random.default_rng([_STREAMS[split], index]))


@lru_cache(maxsize=1)  # a frame's labels are asked for right after its image
def _maps(split: str, index: int, size: Size) -> dict[str, np.ndarray]:
    return render(_scene(split, index), size)
