"""Read the JSON of the VGG Image Annotator (VIA) 1 and 2: its export, or its saved project."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unite.data.files import read_text, reading
from unite.data.formats import shapes
from unite.data.formats.drawings import AGAIN, Drawing, Drawings, Project, Shape, label_files
from unite.utils.errors import UserError

_KEYS = re.compile(
    rb'"(_via_settings|_via_img_metadata|shape_attributes|file_attributes|vid_list)"\s*:'
)
_CLASS_ATTRIBUTES = ("class", "label", "category", "type", "name")  # in order of preference
_ONLY_CLASS = "object"


class Via(Drawings):
    """VIA has no classes as such, so one of the regions' attributes is taken as the class."""

    title = "VIA JSON"

    @classmethod
    def parse(cls, root: Path) -> Project:
        splits = dict(label_files(root, ".json", _KEYS.search))
        project = Project(files=list(splits))
        images = {label: _images(root / label) for label in splits}
        counts: Counter[str] = Counter()
        for label, listed in images.items():
            with reading(root / label, cls.title, AGAIN):
                counts.update(key for _, regions in listed for r in regions for key in _filled(r))
        usual = [key for name in _CLASS_ATTRIBUTES for key in counts if key.lower() == name]
        attribute = next(iter(usual or [key for key, _ in counts.most_common(1)]), None)
        if len(counts) > 1:
            project.warnings.append(
                f"The regions in {root / project.files[0]} have the attributes {', '.join(counts)}"
                f", and {attribute} is taken as the class. To choose another, rename it to class."
            )
        for label, listed in images.items():
            for image, regions in listed:
                drawing = Drawing(image, label, splits[label])
                with reading(root / label, f"{cls.title} at image {image}", AGAIN):
                    for region in regions:
                        names = (
                            [_ONLY_CLASS] if attribute is None else _filled(region).get(attribute)
                        )
                        _add_region(drawing, names or [""], region["shape_attributes"])
                project.add(drawing)
        return project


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
        closed = len(points) > 3 and math.dist(points[0], points[-1]) <= shapes.LINE_WIDTH
        form = "polygon" if form == "polygon" or closed else "line"
        drawing.add(Shape(name, form, [number for point in points for number in point]))
    elif form == "rect":
        box = (fields[key] for key in ("x", "y", "width", "height"))
        drawing.add(Shape(name, "box", shapes.box_outline(*box)))
    elif form in ("circle", "ellipse"):
        radii = [fields["r"], fields["r"]] if form == "circle" else [fields["rx"], fields["ry"]]
        degrees = math.degrees(fields.get("theta", 0))
        drawing.add(Shape(name, "ellipse", [fields["cx"], fields["cy"], *radii, degrees]))
    elif form == "point":
        drawing.unused.append("of the type point")
    else:
        drawing.unknown.append(form)
