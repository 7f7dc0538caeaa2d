"""Define the shapes that annotation tools store.

Coordinates are in pixels, from the image's upper left corner. x runs to the right, and y down.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar

import numpy as np
from PIL import Image, ImageDraw

from unite.data.formats import painting
from unite.data.formats.class_names import BACKGROUND, IGNORED, tidy_name
from unite.data.formats.painting import Patch
from unite.data.sources import Size

LINE_WIDTH = 10  # in pixels, as LabelMe draws a line

_ELLIPSE_CORNERS = 360


@dataclass
class Shape(ABC):
    """A shape is one annotation: an area of an image, with its class and its object.

    Args:
        name: The name of its class. With an empty name, its pixels are unlabelled.
        object_id: Shapes of one image that have the same class and the same id are parts of one
            object. With None, the shape is an object of its own.
        is_crowd: Whether it covers many objects that are not told apart.
        layer: A shape in a higher layer lies on top. Within a layer, the smaller shape does.
    """

    form: ClassVar[str]  # what sort of shape it is, or "" if it covers no area
    least_points: ClassVar[int] = 0

    name: str
    _: KW_ONLY
    object_id: Any = None
    is_crowd: bool = False
    layer: int = 0

    @property
    def is_line(self) -> bool:
        """Return whether it was drawn as a line, and got its area from a width."""
        return self.form == "line"

    @property
    def object_key(self) -> tuple[str, str] | None:
        """Return what it shares with the other parts of its object, or None if it has none."""
        has_id = self.object_id is not None and self.object_id != ""
        return (tidy_name(self.name), str(self.object_id)) if has_id else None

    @abstractmethod
    def draw(self, size: Size) -> Patch:
        """Return the pixels that it covers in an image of this height and width."""

    def outlines(self, size: Size) -> Iterable[Any]:
        """Return lists of x, y points that show where it lies, without drawing it."""
        return ()

    def place(self, position: int) -> str:
        """Say where the user finds it in the label file. `position` counts the image's shapes."""
        return f"shape {position}"

    def fingerprint(self) -> Any:
        """Return what the label's checksum covers. Runs store that, so it must never change."""
        values = [getattr(self, field.name) for field in fields(self)[1:] if not field.kw_only]
        return self.name, self.form, values if values[1:] else values[0], self.layer


@dataclass
class Polygon(Shape):
    """A polygon is filled. Its `points` are x, y pairs, or one flat list of x, y, x, y."""

    form: ClassVar[str] = "polygon"
    least_points = 3

    points: Any

    def outlines(self, size: Size) -> Iterable[Any]:
        return [np.ravel(self.points)]

    def draw(self, size: Size) -> Patch:
        return painting.from_polygons(list(self.outlines(size)), size)


class Box(Polygon):
    """A box is a polygon of four corners that only bounds its object. Boxes alone are refused."""

    form = "box"


class Line(Polygon):
    """A line is drawn through its `points`, 10 pixels wide."""

    form = "line"
    least_points = 2

    def draw(self, size: Size) -> Patch:
        painting.check_outline(np.reshape(self.points, (-1, 2)), size)
        canvas = Image.new("1", size[::-1])
        ImageDraw.Draw(canvas).line(np.ravel(self.points).tolist(), 1, LINE_WIDTH, joint="curve")
        return painting.from_canvas(canvas)


@dataclass
class Ellipse(Shape):
    """An ellipse is filled. It is turned clockwise by `degrees` about its centre, at `x`, `y`."""

    form = "ellipse"

    x: float
    y: float
    radius_x: float
    radius_y: float
    degrees: float = 0

    def outlines(self, size: Size) -> Iterable[Any]:
        return [(self.x, self.y)]

    def draw(self, size: Size) -> Patch:
        if min(self.radius_x, self.radius_y) < 0:
            raise ValueError("an ellipse has a negative radius")
        angles = np.linspace(0, math.tau, _ELLIPSE_CORNERS, endpoint=False)
        offsets = np.stack([self.radius_x * np.cos(angles), self.radius_y * np.sin(angles)], 1)
        outline = turned(np.add(offsets, (self.x, self.y)), self.degrees, self.x, self.y)
        return painting.from_polygons([outline], size)


@dataclass
class Bitmap(Shape):
    """A bitmap covers the true `pixels` of an H×W array, whose first pixel is at `left`, `top`.

    Data sets hold their shapes in memory, so cut the array to the object.
    """

    form = "bitmap"

    left: int
    top: int
    pixels: Any

    def outlines(self, size: Size) -> Iterable[Any]:
        return [(self.left, self.top)]

    def draw(self, size: Size) -> Patch:
        return painting.from_pixels(self.top, self.left, np.asarray(self.pixels, bool), size)


def object_numbers(shapes: Sequence[Shape]) -> list[int]:
    """Return the number that each of an image's shapes has in a mask of objects.

    Crowds and unlabelled shapes get −1. A shape of the class `background` cuts a hole, and gets 0.
    """
    numbers, by_object = [], dict[object, int]()
    for position, shape in enumerate(shapes):
        if (name := tidy_name(shape.name)).lower() == BACKGROUND:
            numbers.append(0)
        elif shape.is_crowd or name == IGNORED:
            numbers.append(-1)
        else:
            numbers.append(by_object.setdefault(shape.object_key or position, len(by_object) + 1))
    return numbers


def box_outline(left: float, top: float, width: float, height: float) -> list[float]:
    return [left, top, left + width, top, left + width, top + height, left, top + height]


def turned(outline: Any, degrees: float, x: float, y: float) -> list[float]:
    """Turn points clockwise about (x, y), as seen in the image. Return x, y, x, y and so on."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = np.reshape(outline, (-1, 2)) - (x, y)
    return (offsets @ np.array([[cos, sin], [-sin, cos]]) + (x, y)).ravel().tolist()
