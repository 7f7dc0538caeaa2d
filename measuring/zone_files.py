"""Reading zones and their names from GeoJSON, a GeoPackage, a shapefile or a LabelMe file."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unite.data.scenes.blocks import reprojected
from unite.data.scenes.files import SHAPE_SUFFIXES
from unite.data.scenes.shapes import ShapeLayer, as_text, read_layers, simple_parts
from unite.data.sources import Size
from unite.utils.errors import UserError
from unite.utils.files import optional, read_text, reading
from unite.utils.logs import log

_ENDING = r"[\W_]?(name|label|id|no|nr|num|number|code)?"
_USUAL_NAMES = [f"zone{_ENDING}", f"plot{_ENDING}", "name", "label"]
_USUAL_NAMES += [f"(field|parcel|region){_ENDING}", "classification"]  # the last is QuPath's


class ZoneFile(NamedTuple):
    """This is what a file of zones holds."""

    polygons: np.ndarray  # a valid MultiPolygon for each zone
    names: list[str]
    numbers: list[int]  # each zone's position among the file's shapes, from 1
    crs: str  # is empty if the file names none
    is_labelme: bool = False
    size: Size | None = None  # of the image that they were drawn on, if the file says


def read_zones(path: Path) -> ZoneFile:
    """Read a file's polygons. Each feature is one zone, also if another has the same name.

    Raises:
        UserError: If the file cannot be read, or holds no polygon.
    """
    if path.suffix.lower() not in (*SHAPE_SUFFIXES, ".json") or path.is_dir():
        raise UserError(
            f"{path} is no file of zones. Give a .geojson, .gpkg or .shp file, or LabelMe's .json."
        )
    shapely = optional("shapely", path)
    with reading(path, "zones", "Export it again, as GeoJSON or from LabelMe"):
        content = json.loads(read_text(path)) if path.suffix.lower() == ".json" else {}
        shapes = _from_labelme(content) if "shapes" in content else _from_map(path)
        parts, features = simple_parts(shapes.polygons)
    is_polygon = shapely.get_dimensions(parts) == 2
    parts, features = parts[is_polygon], features[is_polygon]
    if not len(parts):
        raise UserError(f"{path} holds no polygon. Draw zones as polygons, or buffer its shapes.")
    order = features.argsort(kind="stable")
    kept, indices = np.unique(features[order], return_inverse=True)
    polygons = shapely.multipolygons(parts[order], indices=indices)
    for index in np.flatnonzero(~shapely.is_valid(polygons)):  # whose parts overlap
        polygons[index] = shapely.union_all(polygons[index].geoms)
    if left_out := sorted(set(range(len(shapes.names))) - set(kept.tolist())):
        log.warning(
            "%d of the shapes in %s have no area, such as %s, and are left out. Draw polygons.",
            *(len(left_out), path, shapes.names[left_out[0]]),
        )
    names, numbers = [shapes.names[n] for n in kept], [shapes.numbers[n] for n in kept]
    if n_repeats := len(names) - len(set(names)):
        log.info("%d zones repeat a name. The column zone_number tells them apart.", n_repeats)
    return shapes._replace(polygons=polygons, names=names, numbers=numbers)


def _from_map(path: Path) -> ZoneFile:
    import shapely

    layers = list(read_layers(path.parent, path.name))
    crs, names, geometries = layers[0].crs if layers else "", list[str](), list[Any]()
    for layer in layers:
        prefix = f"{layer.name}/" if len(layers) > 1 else ""
        names += [f"{prefix}{name or n}" for n, name in enumerate(_names(layer), start=1)]
        convert = partial(reprojected, crs=layer.crs, new_crs=crs)
        geometries += list(shapely.transform(layer.geometries, convert))
    return ZoneFile(np.array(geometries, object), names, [*range(1, len(names) + 1)], crs)


def _names(layer: ShapeLayer) -> list[str]:
    """Return each feature's name, from the attribute that best tells the features apart."""
    count = len(layer.geometries)
    texts = {key: list(map(as_text, column.tolist())) for key, column in layer.columns.items()}
    usual = [key for name in _USUAL_NAMES for key in texts if re.fullmatch(name, key)]
    telling = [key for key in usual if len(set(texts[key])) > 1]
    unique = [
        key
        for key, column in layer.columns.items()
        if (column.dtype == object or key.endswith("id")) and len(set(texts[key]) - {""}) == count
    ]
    # With one zone, any attribute would count as unique.
    ranked = [*telling, *unique, *usual] if count > 1 else [*usual, *unique]
    key = next((key for key in ranked if any(texts[key])), None)
    by = f"their attribute {key}" if key else "their position in the file"
    log.info("The zones of %s are named by %s.", layer.name or layer.file, by)
    return texts[key] if key else [""] * count


def _from_labelme(content: Mapping[str, Any]) -> ZoneFile:
    """Read LabelMe's shapes. Those with the same label and group are one zone."""
    import shapely

    groups: dict[object, list[Any]] = {}
    names, numbers = [], []
    for number, shape in enumerate(content["shapes"], start=1):
        name = as_text(shape.get("label")) or str(number)
        key = number if shape.get("group_id") is None else (name, shape["group_id"])
        if key not in groups:
            names.append(name)
            numbers.append(number)
        groups.setdefault(key, []).append(_outline(shape.get("shape_type"), shape["points"]))
    polygons = np.array([shapely.GeometryCollection(parts) for parts in groups.values()], object)
    size = content.get("imageHeight"), content.get("imageWidth")
    stated = (int(size[0]), int(size[1])) if size[0] and size[1] else None
    return ZoneFile(polygons, names, numbers, "", is_labelme=True, size=stated)


def _outline(form: str | None, corners: Sequence[Any]) -> Any:
    """Return a LabelMe shape as a polygon, which is empty for a line, a point or a mask."""
    import shapely

    if not np.isfinite(points := np.array(corners, float).reshape(-1, 2)).all():
        raise ValueError("a coordinate is no number")
    if form == "rectangle":
        return shapely.box(*points.min(0), *points.max(0))
    if form == "circle":
        return shapely.Point(points[0]).buffer(math.dist(*points), quad_segs=90)
    is_closed = form in (None, "polygon", "rotation", "oriented_rectangle") and len(points) > 2
    return shapely.Polygon(points if is_closed else None)
