"""Define what a label file says about one image, and collect that for a whole split."""

import pickle
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from unite.data.formats.class_names import IGNORED
from unite.data.formats.shapes import LINE_WIDTH, Polygon, Shape
from unite.data.index import FileIndex
from unite.utils.errors import UserError

_LOWEST_LAYER = -(2**31)
_USUAL_CROWDS = 0.2  # of the shapes, at most


@dataclass
class Drawing:
    """A drawing is what a label file says about one image.

    Args:
        image: The image as the file names it: by a path, a URL, its name or its stem.
        shapes: Its shapes. With none, the whole image is background.
        size: Its height and width, if the file states them. An image of another size is refused.
        split: Its split, such as `train` or `val`, if the file states it.
        unused: For each annotation that covers no area, what it is, in the plural, such as "tags".
            A warning counts them.
        unknown: The types of the annotations that may cover an area but cannot be drawn. A split
            that has any is refused.
        label: The path under the root of the file that holds the shapes, if that is not the file
            that is being read. It is "" if nobody has labelled the image.
        is_prediction: Whether it began as a prediction of unite. A plug-in leaves this out.
        is_untouched: Whether nobody has corrected that prediction, so that it is no label.
    """

    image: str
    shapes: list[Shape] = field(default_factory=list)
    size: tuple[Any, Any] | None = None
    split: str | None = None
    unused: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    label: str | None = None
    is_prediction: bool = False
    is_untouched: bool = False

    def tidied(self) -> "Drawing":
        """Drop the shapes with too few points. Make those with no class void, under the rest."""
        shapes, unused = [], list(self.unused)
        for shape in self.shapes:
            if not str(shape.name).strip():
                unused.append("shapes with no class, whose pixels are left unlabelled")
                shape = replace(shape, name=IGNORED, layer=_LOWEST_LAYER)
            if isinstance(shape, Polygon) and np.size(shape.points) < 2 * shape.least_points:
                unused.append(f"{shape.form}s with too few points")
            else:
                shapes.append(shape)
        return replace(self, shapes=shapes, unused=unused)

    def refuse_unknown_shapes(self, path: Path) -> None:
        if self.unknown:
            raise UserError(
                f"{path} has shapes of the type {self.unknown[0]}, which unite cannot draw, first "
                f"on {self.image}. Convert them to polygons or masks, or delete them if their area "
                "is background."
            )


class Listing:
    """A listing keeps a drawing packed into bytes, since objects take ten times the memory."""

    __slots__ = (
        "_packed",
        "image",
        "is_empty",
        "is_prediction",
        "is_untouched",
        "key",
        "label",
        "stated",
    )

    def __init__(self, drawing: Drawing, label: str) -> None:
        self.stated, self.label = drawing.image, label
        self.image = self.key = ""  # as in an Entry, once the image has been looked for
        self.is_empty = not any(shape.form for shape in drawing.shapes)
        self.is_prediction, self.is_untouched = drawing.is_prediction, drawing.is_untouched
        self._packed = pickle.dumps(drawing)

    def drawing(self) -> Drawing:
        return pickle.loads(self._packed)


class SplitDrawings:
    """This holds the drawings of one split, and the counts that its warnings need."""

    def __init__(self) -> None:
        self.listings: dict[str, list[Listing]] = {}  # by the file that was read
        self.class_names: set[str] = set()
        self.first_unknown: Listing | None = None
        self._n_crowds = 0
        self._forms, self._unused = Counter[str](), Counter[str]()
        self._first_unused: dict[str, str] = {}  # an image for each sort of unused annotation

    def add(self, file: str, drawing: Drawing) -> None:
        listing = Listing(drawing, file if drawing.label is None else drawing.label)
        self.listings.setdefault(file, []).append(listing)
        self.class_names.update(shape.name for shape in drawing.shapes)
        self._forms.update(shape.form for shape in drawing.shapes if shape.form)
        self._n_crowds += sum(shape.is_crowd for shape in drawing.shapes if shape.form)
        self._unused.update(drawing.unused)
        for what in drawing.unused:
            self._first_unused.setdefault(what, drawing.image)
        if drawing.unknown and not self.first_unknown:
            self.first_unknown = listing

    @property
    def has_outlines(self) -> bool:
        """Return whether any shape is more than a box."""
        return self._forms.total() > self._forms["box"]

    def report(self, index: FileIndex, source: Path, allow_boxes: bool) -> None:
        """Warn about boxes, lines and unused annotations. `source` is where they are."""
        n_shapes = self._forms.total()
        report_boxes(index, source, self._forms["box"], n_shapes, allow_boxes)
        if lines := self._forms["line"]:
            index.warnings.append(
                f"{lines} shapes in {source} are lines, and are drawn {LINE_WIDTH} pixels wide. "
                "Draw a polygon for a filled shape."
            )
        for what, count in self._unused.items():
            index.warnings.append(
                f"{count} of {n_shapes + self._unused.total()} annotations in {source} are {what}, "
                f"and are not used. The first is on {self._first_unused[what]}."
            )

    def report_crowds(self, index: FileIndex, source: Path) -> None:
        """Warn if so many shapes are crowds that a tool may have marked single objects so."""
        if self._n_crowds > _USUAL_CROWDS * self._forms.total():
            index.warnings.append(
                f"{self._n_crowds} of {self._forms.total()} shapes in {source} are crowds, which "
                "count for their class and for no object. If each is one object, set its iscrowd "
                "to 0."
            )


def report_boxes(index: FileIndex, source: Path, boxes: int, total: int, allowed: bool) -> None:
    """Warn about the boxes among `total` shapes, or refuse them if they are not `allowed`."""
    if boxes and not allowed:
        raise UserError(
            f"{source} holds boxes alone, which are for detection. Export polygons or masks."
        )
    if boxes:
        index.warnings.append(
            f"{boxes} of {total} shapes in {source} are only boxes, and are filled."
        )
