"""Cast rays at boxes, spheres and upright cylinders. The world's z axis points up.

Rays are 3×N: a camera position plus t times each direction. `hit` gives each ray's least t > 0,
or infinity, and `normal` gives the unit normals at 3×N points on the surface.
"""

from dataclasses import dataclass

import numpy as np


def turn(yaw: float) -> np.ndarray:
    """Return the matrix of a rotation about the z axis."""
    c, s = np.cos(yaw), np.sin(yaw)
    return np.array([[c, -s, 0], [s, c, 0], [0, 0, 1]])


@dataclass(frozen=True)
class Plane:
    """A plane is the points p with facing · p = offset, seen from the side that it faces."""

    facing: np.ndarray
    offset: float

    def hit(self, origin: np.ndarray, rays: np.ndarray) -> np.ndarray:
        slope = self.facing @ rays
        return np.where(slope < 0, (self.offset - self.facing @ origin) / slope, np.inf)

    def normal(self, points: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self.facing[:, None], points.shape)


@dataclass(frozen=True)
class Box:
    centre: np.ndarray
    half: np.ndarray
    yaw: float

    def hit(self, origin: np.ndarray, rays: np.ndarray) -> np.ndarray:
        inward = turn(-self.yaw)
        start, rays = inward @ (origin - self.centre), inward @ rays
        a, b = (-self.half - start)[:, None] / rays, (self.half - start)[:, None] / rays
        return _entry(np.minimum(a, b).max(0), np.maximum(a, b).min(0))

    def normal(self, points: np.ndarray) -> np.ndarray:
        local = turn(-self.yaw) @ (points - self.centre[:, None]) / self.half[:, None]
        face = np.arange(3)[:, None] == np.abs(local).argmax(0)
        return turn(self.yaw) @ (np.sign(local) * face)


@dataclass(frozen=True)
class Sphere:
    centre: np.ndarray
    radius: float

    def hit(self, origin: np.ndarray, rays: np.ndarray) -> np.ndarray:
        return _entry(*_crossings(origin - self.centre, rays, self.radius))

    def normal(self, points: np.ndarray) -> np.ndarray:
        return (points - self.centre[:, None]) / self.radius


@dataclass(frozen=True)
class Cylinder:
    """A cylinder stands upright on z = 0."""

    foot: np.ndarray
    radius: float
    height: float

    def hit(self, origin: np.ndarray, rays: np.ndarray) -> np.ndarray:
        near, far = _crossings((origin - self.foot)[:2], rays[:2], self.radius)
        a, b = -origin[2] / rays[2], (self.height - origin[2]) / rays[2]
        return _entry(np.maximum(near, np.minimum(a, b)), np.minimum(far, np.maximum(a, b)))

    def normal(self, points: np.ndarray) -> np.ndarray:
        side = (points - self.foot[:, None]) * np.array([[1], [1], [0]]) / self.radius
        return np.where(points[2] > self.height - 1e-9, np.array([[0], [0], [1]]), side)


Shape = Plane | Box | Sphere | Cylinder


def _crossings(start: np.ndarray, rays: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Return both t for which |start + t·ray| = radius, or NaN for a miss."""
    a, b = (rays * rays).sum(0), start @ rays
    root = np.sqrt(b * b - a * (start @ start - radius**2))
    return (-b - root) / a, (-b + root) / a


def _entry(near: np.ndarray, far: np.ndarray) -> np.ndarray:
    return np.where((near > 0) & (near <= far), near, np.inf)


def cast(
    shapes: list[Shape], origin: np.ndarray, rays: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of the nearest shape along each ray, and its t."""
    with np.errstate(divide="ignore", invalid="ignore"):
        distances = np.stack([shape.hit(origin, rays) for shape in shapes])
    return distances.argmin(0), distances.min(0)
