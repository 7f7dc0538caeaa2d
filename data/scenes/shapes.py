"""Read shapes on a map, from GeoJSON, GeoPackages and shapefiles, and find those of a scene."""

import json
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from unite.data.formats import painting
from unite.data.formats.class_names import IGNORED, tidy_name
from unite.data.formats.paths import role_of, split_suffix
from unite.data.formats.shapes import Shape
from unite.data.scenes.blocks import Scene, outline, reprojected
from unite.data.scenes.files import is_area, is_area_name, words
from unite.data.sources import Size
from unite.utils.errors import UserError
from unite.utils.files import optional, reading
from unite.utils.progress import track

_ATTRIBUTES = ["class", "class_name", "classname", "classification", "label", "category"]
_ATTRIBUTES += ["class_id", "classid"]
_UNNAMED = "object"
_NO_CLASS = re.compile(
    r"labels?|annotations?|geo|geojson\w*|json|gpkg|shp|shapes?|polygons?|vectors?|data|layer"
    r"|export|tier|aoi|osm|gt|seg|masks?|.*\d.*|input|source|raw|images|chips|tiles|part"
    r"|north|south|(north|south)?(east|west)"
)
_MOST_NAMED_FILES = 12  # with more names than these, files are not named after classes
_FEW_CLASSES = 20
_SAME_GROUND = 0.1  # of the smaller of two files' areas, from which they label one place
_REACH = 64  # pixels outside a scene, from which a line's width may reach into it


@dataclass
class Geometry(Shape):
    """This shape is a Shapely polygon in pixels. It covers the pixels whose centres it holds."""

    form: ClassVar[str] = "polygon"

    polygon: Any

    def draw(self, size: Size) -> painting.Patch:
        return painting.from_pixels(0, 0, burn([(self.polygon, 1)], np.zeros(size, "B")) > 0, size)


class _WidenedLine(Geometry):
    form = "line"


def burn(polygons: Sequence[tuple[Any, int]], mask: np.ndarray) -> np.ndarray:
    """Paint polygons in pixels into `mask`, each with its value and the last on top."""
    from rasterio.features import rasterize

    polygons = [(polygon, value) for polygon, value in polygons if not polygon.is_empty]
    return rasterize(polygons, out=mask) if polygons else mask


class ShapeLayer(NamedTuple):
    """This holds the features of one layer of a file."""

    file: str
    name: str  # empty if the file has only this layer
    crs: str
    geometries: np.ndarray
    columns: dict[str, np.ndarray]  # by their names in lower case


class MapShapes:
    """This holds the polygons and lines of some files, as arrays with an entry for each.

    Args:
        root: The data set's folder.
        files: The files' paths under it.
        images: The image that a file is named after, by file.
        attribute: The attribute that holds the class, or "" for one with a usual name.
        listed: The classes of class_names.txt, if there is one.

    Attributes:
        files: Each shape's file.
        classes: Each shape's class.
        features: Each shape's feature. The parts of one feature are one object.
        widths: A line's attribute `width`, or 0.
        is_area: Whether a shape is an area of interest, and no label.
        complete: The files that state that they label all of their scene, as predictions do.
    """

    def __init__(
        self,
        root: Path,
        files: Sequence[str],
        images: Mapping[str, str],
        attribute: str,
        listed: Sequence[str],
    ) -> None:
        shapely = optional("shapely", root / files[0])
        self.root, self.warnings = root, list[str]()
        tracked = track(files, "reading labels", "file") if len(files) > 100 else files
        layers = [layer for file in tracked for layer in read_layers(root, file)]
        of_areas = [is_area(layer.file) or is_area_name(layer.name) for layer in layers]
        labels = [layer for layer, area in zip(layers, of_areas, strict=True) if not area]
        by_layer = iter(self._classes(labels, images, attribute, listed))
        self.complete = {
            one.file for one in labels if "scene" in list(one.columns.get("covers", ()))
        }

        rows: list[tuple[Any, ...]] = []
        for layer, area in zip(layers, of_areas, strict=True):
            count = len(layer.geometries)
            classes = ["aoi"] * count if area else next(by_layer)
            widths = map(_metres, layer.columns.get("width", [0] * count))
            cells = zip(layer.geometries, classes, widths, strict=True)
            rows += [(*cell, layer.file, layer.crs) for cell in cells]
        table = np.array(rows, object).reshape(-1, 5)
        parts, features = simple_parts(table[:, 0])
        is_point = shapely.get_dimensions(parts) == 0
        if is_point.any():
            self.warnings.append(
                f"{is_point.sum()} points are left out, such as in "
                f"{root / table[features[is_point][0], 3]}. Draw polygons or lines, or buffer them."
            )
        self._geometries, self.features = parts[~is_point], features[~is_point]
        _, self.classes, widths_of, self.files, self._systems = table[self.features].T
        self.widths = widths_of.astype(float)
        self.is_line = shapely.get_dimensions(self._geometries) == 1
        self.is_area = np.isin(self.classes, list(filter(is_area_name, set(self.classes))))

    def _classes(
        self,
        layers: Sequence[ShapeLayer],
        images: Mapping[str, str],
        attribute: str,
        listed: Sequence[str],
    ) -> list[list[str]]:
        """Return the class of each feature of each layer."""
        wanted = [attribute.lower()] if attribute else _ATTRIBUTES
        values = defaultdict[str, set[str]](set)
        for layer in layers:
            for key, column in layer.columns.items():
                if key in wanted or len(values[key]) <= _MOST_NAMED_FILES:
                    values[key] |= set(map(as_text, column.tolist())) - {""}
        if attribute and not values.get(wanted[0]):
            raise UserError(
                f"No shape in {self.root} has the attribute {attribute!r}. Set LABELS.ATTRIBUTE to "
                f"one of these: {', '.join(key for key in values if values[key]) or 'none'}."
            )
        if not attribute:  # a `label` may be each shape's own name or number
            most = max(sum(len(layer.geometries) for layer in layers) // 2, _FEW_CLASSES)
            wanted = [key for key in wanted if len(values[key]) <= max(most, len(listed))]
        keys = [next((k for k in wanted if k in one.columns and values[k]), "") for one in layers]
        names = [_name_of(layer, images.get(layer.file, "")) for layer in layers]
        if len(set(names) - set(listed)) > _MOST_NAMED_FILES:
            names = [_UNNAMED] * len(names)
        if len(listed) == 2:  # so the only class needs no name in the files
            names = [name if name in listed else listed[1] for name in names]
        if not listed:
            rows = zip(layers, names, keys, strict=True)
            self._refuse_places([(layer, name) for layer, name, key in rows if not key])
        classes, unnamed, lacking = [], set(), []
        for layer, key, name in zip(layers, keys, names, strict=True):
            if key:
                classes.append([_class(value, listed) for value in layer.columns[key].tolist()])
                lacking += [layer.file] * classes[-1].count("")
                classes[-1] = [name or IGNORED for name in classes[-1]]
            else:
                classes.append([name] * len(layer.geometries))
                unnamed.update(classes[-1][:1])
        if lacking:
            self.warnings.append(
                f"{len(lacking)} shapes have no class, such as in {self.root / lacking[0]}, so "
                "their pixels are unlabelled. Fill in their attribute."
            )
        if unnamed:
            others = [key for key in values if 1 < len(values[key]) <= _MOST_NAMED_FILES]
            warning = (
                "Shapes with no attribute `class` take their class from their file's name: "
                f"{', '.join(sorted(unnamed))}."
            )
            if unnamed == {_UNNAMED}:
                warning = (
                    f"Shapes with no attribute `class` have the class {_UNNAMED}. To name it, list "
                    "background and it in class_names.txt."
                )
            elif len(unnamed) > 1:
                warning += " If they are one class, list background and it in class_names.txt."
            if others:
                warning += f" LABELS.ATTRIBUTE may name another attribute: {', '.join(others)}."
            self.warnings.append(warning)
        return classes

    def _refuse_places(self, layers: Sequence[tuple[ShapeLayer, str]]) -> None:
        """Refuse layers' names as classes if each has its own ground, as those of places do."""
        import shapely

        if len({name for _, name in layers}) < 2:
            return
        corners = defaultdict(list)
        for layer, name in layers:
            hull = shapely.convex_hull(shapely.geometrycollections(layer.geometries))
            if len(points := shapely.get_coordinates(hull)):
                with reading(self.root / layer.file, "a map", "Correct its CRS"):
                    corners[name].append(reprojected(points, layer.crs, layers[0][0].crs))
        hulls = [shapely.multipoints(np.concatenate(of)).convex_hull for of in corners.values()]
        if len(hulls) > 1 and not any(
            a.intersects(b) and a.intersection(b).area >= _SAME_GROUND * min(a.area, b.area)
            for a, b in combinations(hulls, 2)
        ):
            raise UserError(
                f"The shapes of {', '.join(sorted(corners))} have no attribute `class` and lie "
                "apart, so those names may be of classes or of places. In "
                f"{self.root / 'class_names.txt'}, list background and then either those names, or "
                "one name for all the shapes."
            )

    def with_polygon(self, index: int, polygon: Any) -> Geometry:
        """Return a shape, given the polygon that it covers on some scene."""
        sort = _WidenedLine if self.is_line[index] else Geometry
        return sort(self.classes[index], polygon, object_id=int(self.features[index]))

    def on_scenes(self, scenes: Sequence[Scene]) -> Iterator[tuple[Scene, np.ndarray, np.ndarray]]:
        """Yield each scene with the indices of the shapes near it, and those in its CRS."""
        import shapely

        by_crs = defaultdict(list)
        for scene in scenes:
            by_crs[scene.georeference.crs].append(scene)
        for crs, members in by_crs.items():
            rings = np.stack([outline(s.georeference, s.size, _REACH) for s in members])
            geometries = np.full(len(self._geometries), None, object)
            for system in set(self._systems):
                # Only nearby shapes are converted, since a CRS may not reach the others.
                indices = np.flatnonzero(self._systems == system)
                with reading(self.root / self.files[indices[0]], "a map", "Correct its CRS"):
                    around = shapely.multipoints(reprojected(rings, crs, system).reshape(-1, 2))
                    indices = indices[shapely.STRtree(self._geometries[indices]).query(around)]
                    convert = partial(reprojected, crs=system, new_crs=crs)
                    geometries[indices] = shapely.transform(self._geometries[indices], convert)
            tree = shapely.STRtree(geometries)
            for scene, ring in zip(members, shapely.polygons(rings), strict=True):
                near = np.sort(tree.query(ring))
                yield scene, near, geometries[near]


def read_layers(root: Path, file: str) -> Iterable[ShapeLayer]:
    """Read those layers of a file that have shapes."""
    path, layers = root / file, []
    pyogrio, shapely = optional("pyogrio", path), optional("shapely", path)
    with reading(path, "shapes on a map", "Check it with ogrinfo, or export it again"):
        warnings.simplefilter("ignore")  # such as of repeated ids, and of heights
        names = [None] if path.stat().st_size else []  # a tile with nothing on it
        if names and split_suffix(file)[1] == ".gpkg":
            names = [name for name, kind in pyogrio.list_layers(path) if kind]
        for name in names:
            about, _, stored, columns = pyogrio.raw.read(
                path, layer=name, force_2d=True, datetime_as_string=True
            )
            geometries = shapely.from_wkb(stored, on_invalid="fix")
            points, crs = shapely.get_coordinates(geometries), about["crs"] or ""
            if not np.isfinite(points).all():
                raise ValueError("a coordinate is no number")
            # GeoJSON with no `crs` claims degrees, whatever its writer used.
            if crs in ("EPSG:4326", "EPSG:4979") and (np.abs(points) > (360, 90)).any():
                crs = ""
            table = dict(zip(map(str.lower, about["fields"]), columns, strict=True))
            is_named = name and (len(names) > 1 or is_area_name(name))
            layers.append(ShapeLayer(file, str(name) if is_named else "", crs, geometries, table))
    return layers


def simple_parts(geometries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the valid polygons, lines and points of features, and the index of each one's."""
    import shapely

    features = np.arange(len(geometries))
    while True:
        geometries, parents = shapely.get_parts(geometries, return_index=True)
        features, is_broken = features[parents], ~shapely.is_valid(geometries)
        geometries[is_broken] = shapely.make_valid(
            geometries[is_broken], method="structure", keep_collapsed=False
        )
        if (shapely.get_type_id(geometries) < shapely.GeometryType.MULTIPOINT).all():
            is_kept = ~shapely.is_empty(geometries)
            return geometries[is_kept], features[is_kept]


def as_text(value: Any) -> str:
    """Return an attribute's value as text. Null is empty, and QuPath's class is its name."""
    if isinstance(value, float):
        return "" if np.isnan(value) else f"{value:.15g}"
    if isinstance(value, str) and re.match(r'\{.*"name".*\}$', value, re.S):
        try:
            value = json.loads(value).get("name")
        except ValueError:
            return value
    return "" if value is None else tidy_name(value)


def _class(value: Any, listed: Sequence[str]) -> str:
    """Return the class of an attribute's value. A number is a place in any list of classes."""
    text = as_text(value)
    if text in listed or not text.isdecimal():
        return text
    if listed:
        return listed[int(text)] if int(text) < len(listed) else text
    return f"class_{text}"


def _metres(value: Any) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?m?", as_text(value))
    return float(match[1]) if match else 0.0


def _name_of(layer: ShapeLayer, image: str) -> str:
    """Return the class that a layer's name or its file's path tells, apart from its image's."""
    of_image = set(words(image))
    for part in (
        f"{layer.name}.",
        *(f"{p}." for p in split_suffix(layer.file)[0].split("/")[::-1]),
    ):
        telling = [
            word
            for word in words(part)
            if not (word in of_image or _NO_CLASS.fullmatch(word) or role_of(word))
        ]
        if telling:
            return "_".join(telling)
    return _UNNAMED
