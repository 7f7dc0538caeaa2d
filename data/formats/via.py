"""Read the JSON of the VGG Image Annotator (VIA) 1 and 2: its export, or its saved project."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from unite.data.formats.base import Entry
from unite.data.formats.drawings import Drawing
from unite.data.formats.label_format import AGAIN, LabelFormat, label_files
from unite.data.formats.shapes import LINE_WIDTH, Box, Ellipse, Line, Polygon, box_outline
from unite.data.index import FileIndex
from unite.utils.errors import UserError
from unite.utils.files import read_text, reading
from unite.utils.parts import register

_KEYS = re.compile(
    rb'"(_via_settings|_via_img_metadata|shape_attributes|file_attributes|vid_list)"\s*:'
)
_CLASS_ATTRIBUTES = ("class", "label", "category", "type", "name")  # in order of preference
_ONLY_CLASS = "object"


@register("via")
class Via(LabelFormat):
    """VIA has no classes as such, so one of the regions' attributes is taken as the class."""

    title = "VIA JSON"
    last_drawing_wins = True

    def find_files(self) -> Iterable[Path]:
        return label_files(self.root, ".json", _KEYS.search)

    @cached_property
    def _attributes(self) -> list[str]:
        """Return the attributes that any file's regions have. The first is taken as the class."""
        counts: Counter[str] = Counter()
        for path in self.find_files():
            with reading(path, self.title, AGAIN):
                regions = (region for _, regions in _images(path) for region in regions)
                counts.update(key for region in regions for key in _filled(region))
        usual = [key for name in _CLASS_ATTRIBUTES for key in counts if key.lower() == name]
        return list(dict.fromkeys([*usual, *(key for key, _ in counts.most_common())]))

    def read(self, path: Path) -> Iterator[Drawing]:
        attributes = self._attributes
        for image, regions in _images(path):
            drawing = Drawing(image)
            with reading(path, f"{self.title} at image {image}", AGAIN):
                for region in regions:
                    names = _filled(region).get(attributes[0]) if attributes else [_ONLY_CLASS]
                    _add_region(drawing, names or [""], region["shape_attributes"])
            yield drawing

    def entries(self, split: str, index: FileIndex) -> Iterable[Entry]:
        if self._attributes[1:]:
            index.warnings.append(
                f"The regions in {self.root} have the attributes {', '.join(self._attributes)}, "
                f"and {self._attributes[0]} is taken as the class. To choose another, rename it "
                "to class."
            )
        return super().entries(split, index)


def _images(path: Path) -> list[tuple[str, list[Any]]]:
    """Return each image's name and regions. VIA 1 numbers the regions in a dictionary."""
    with reading(path, "VIA JSON", "Export it again"):
        content = json.loads(read_text(path))
        if isinstance(content, dict):
            if "project" in content and "metadata" in content:
                raise UserError(f"{path} is a project of VIA 3. Export it in VIA 2's format.")
            content = content.get("_via_img_metadata", content).values()
        pairs = [(str(image["filename"]), image["regions"]) for image in content]
        return [(name, list(r.values() if isinstance(r, dict) else r)) for name, r in pairs]


def _filled(region: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the values of each attribute that has any. Check boxes may give several."""
    filled = {}
    for key, value in (region.get("region_attributes") or {}).items():
        chosen = [name for name in value if value[name]] if isinstance(value, dict) else [value]
        if names := [str(name) for name in chosen if name is not None and str(name).strip()]:
            filled[key] = names
    return filled


def _add_region(drawing: Drawing, names: list[str], fields: Mapping[str, Any]) -> None:
    name, form = names[0], fields["name"]
    drawing.unused += ["further classes of one shape"] * (len(names) - 1)
    if form in ("polygon", "polyline"):
        points = list(zip(fields["all_points_x"], fields["all_points_y"], strict=True))
        # People outline objects with a polyline too, and end it near its start.
        closed = len(points) > 3 and math.dist(points[0], points[-1]) <= LINE_WIDTH
        flat = [number for point in points for number in point]
        drawing.shapes.append((Polygon if form == "polygon" or closed else Line)(name, flat))
    elif form == "rect":
        box = (fields[key] for key in ("x", "y", "width", "height"))
        drawing.shapes.append(Box(name, box_outline(*box)))
    elif form in ("circle", "ellipse"):
        across, down = (fields[key] for key in (("r", "r") if form == "circle" else ("rx", "ry")))
        degrees = math.degrees(fields.get("theta", 0))
        drawing.shapes.append(Ellipse(name, fields["cx"], fields["cy"], across, down, degrees))
    elif form == "point":
        drawing.unused.append("of the type point")
    else:
        drawing.unknown.append(form)
