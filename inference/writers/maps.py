"""Segmentations as polygons for a GIS or for QuPath: GeoJSON and GeoPackage."""

import json
import math
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, TextIO

import numpy as np

from unite.data.formats.class_names import BACKGROUND
from unite.data.sources import Source
from unite.inference.trained import Trained
from unite.inference.writers.base import PredictedImage
from unite.inference.writers.map_shapes import Degrees, Placing, Rings, cut_at_180, in_crs, placed
from unite.inference.writers.polygons import PolygonWriter
from unite.inference.writers.specks import Specks
from unite.inference.writers.tracing import Outline, trace
from unite.tasks.colours import class_colours
from unite.utils.errors import RunError, UserError
from unite.utils.extras import require
from unite.utils.logs import log
from unite.utils.parts import register

_STRIP_PIXELS = 2**23  # in lower strips, more regions have pieces to join
_NOTABLE_LOSS = 0.05  # of a class's area
_MOST_POINTS = 500_000  # of a GeoJSON polygon that GDAL is sure to read
_BATCH_BYTES = 2**24
# As a label, such a file covers all of its image, so what has no polygon is background.
_COVERS = {"covers": "scene"}


class MapWriter(PolygonWriter):
    """Writes one segmentation's regions as polygons, along the edges of their pixels."""

    streams = True
    packages: ClassVar[tuple[str, ...]] = ("rasterio", "shapely")

    def __init__(self, model: Trained, task: str) -> None:
        super().__init__(model, task)
        require(*self.packages, needed_by=f"--format {self.format}")
        self.file_to_correct = f"{self.folder}/{{name}}.{self.format}"
        self._has_warned = False

    def files(self, name: str, source: Source) -> Mapping[str, str]:
        return {"polygons": self.file_to_correct.format(name=name)}

    def outlines(self, image: PredictedImage) -> Iterator[Outline]:
        """Return the outlines of the regions, but not of specks, the background and no-data."""
        no_data = int(self.tasks[self.task].label_kind.invalid)
        names = {n: name for n, name in enumerate(self.class_names) if name.lower() != BACKGROUND}
        specks = Specks(self._strips(image), no_data)
        losses = [(share, names[n]) for n, share in enumerate(specks.shares) if n in names]
        share, name = max(losses, default=(0, ""))
        if share > _NOTABLE_LOSS and not self._has_warned:
            self._has_warned = True
            log.warning(
                "In %s, %.0f%% of the class %s is specks, which get no polygon. Other images may "
                "have them too. Take areas and counts from the masks in %s.",
                *(image.source, 100 * share, name, f"{self.task}/"),
            )
        left_out = {no_data, *range(len(self.class_names))} - names.keys()
        return trace(specks.removed_from(self._strips(image)), left_out)

    def _strips(self, image: PredictedImage) -> Iterator[np.ndarray]:
        """Yield the mask in strips of one height, whatever the height of its blocks."""
        height, width = image.size
        step, rows = min(_STRIP_PIXELS // width + 1, height), []
        for block in image.blocks(whole_rows=True):
            rows += list(self.tasks[self.task].as_array(block.predictions[self.task]))
            while len(rows) >= step:
                yield np.stack(rows[:step])
                del rows[:step]
        if rows:
            yield np.stack(rows)


@register("geojson")
class GeoJsonWriter(MapWriter):
    """Writes geojson/NAME.geojson, in longitude and latitude if the image has a CRS.

    Otherwise it is in the image's own coordinates, which for a photo are pixels.
    """

    format = "geojson"

    def check(self, source: Source) -> None:
        _degrees(source)

    def write(self, image: PredictedImage, paths: Mapping[str, Path]) -> None:
        degrees, georeference = _degrees(image.source), image.source.georeference
        placing: Placing = degrees or (in_crs(georeference) if georeference else np.asarray)
        properties: list[dict[str, Any]] = [{"class": name} | _COVERS for name in self.class_names]
        if not georeference:  # QuPath reads these
            for entry, colour in zip(properties, class_colours(self.class_names), strict=True):
                entry["objectType"] = "annotation"
                entry["classification"] = {"name": entry["class"], "color": colour}
        most_points = 0
        with paths["polygons"].open("w", encoding="ascii") as file:
            file.write('{"type":"FeatureCollection","features":[')
            longest_edge = degrees.longest_edge if degrees else math.inf
            shapes = placed(self.outlines(image), placing, longest_edge)
            for number, (value, rings) in enumerate(shapes):
                file.write(f'{"," if number else ""}\n{{"type":"Feature",')
                file.write(f'"properties":{_json(properties[value])},"geometry":')
                pieces = cut_at_180(rings) if degrees and degrees.passes_180 else [rings]
                most_points = max(_write_geometry(file, pieces), most_points)
                file.write("}")
            file.write("\n]}\n")
        if most_points > _MOST_POINTS:
            log.warning(
                "A polygon of %s has %d points. If QGIS or GDAL calls it too complex, use --format "
                "gpkg, or set the environment variable OGR_GEOJSON_MAX_OBJ_SIZE to 0.",
                *(image.source, most_points),
            )


def _degrees(source: Source) -> Degrees | None:
    """Return what gives the pixels' longitudes and latitudes, or None if there is no CRS."""
    if not (source.georeference and source.georeference.crs):
        return None
    try:
        return Degrees(source.georeference, source.size)
    except ValueError as error:
        raise UserError(
            f"{source} cannot be outlined in longitude and latitude, since {error}. Use --format "
            "gpkg in place of geojson."
        ) from None


def _write_geometry(file: TextIO, pieces: list[Rings]) -> int:
    """Write a polygon, or its pieces, ring by ring. Return the number of points."""
    kind, start, end = ("Polygon", "", "") if len(pieces) == 1 else ("MultiPolygon", "[", "]")
    file.write(f'{{"type":"{kind}","coordinates":{start}')
    n_points = 0
    for number, rings in enumerate(pieces):
        file.write(",[" if number else "[")
        for place, ring in enumerate(rings):
            file.write(("," if place else "") + _json(ring.tolist()))
            n_points += len(ring)
        file.write("]")
    file.write(end + "}")
    return n_points


_json = json.JSONEncoder(separators=(",", ":")).encode


@register("gpkg")
class GeoPackageWriter(MapWriter):
    """Writes gpkg/NAME.gpkg, with one layer in the raster's CRS."""

    format = "gpkg"
    packages = (*MapWriter.packages, "pyogrio")

    def __init__(self, model: Trained, task: str) -> None:
        super().__init__(model, task)
        # A GeoPackage holds its date, and equal predictions should give equal files.
        os.environ.setdefault("OGR_CURRENT_DATE", "2000-01-01T00:00:00.000Z")

    def check(self, source: Source) -> None:
        if not (source.georeference and source.georeference.crs):
            raise UserError(
                f"{source} has no CRS, which --format gpkg needs. Give it one, or use --format "
                "geojson, which does without."
            )

    def write(self, image: PredictedImage, paths: Mapping[str, Path]) -> None:
        from pyogrio import errors, raw

        georeference = image.source.georeference
        assert georeference  # see `check`
        shapes = placed(self.outlines(image), in_crs(georeference))
        for number, (values, polygons) in enumerate(_as_binary(shapes)):
            fields = {"class": [self.class_names[value] for value in values]}
            fields |= {key: [text] * len(values) for key, text in _COVERS.items()}
            try:
                raw.write(
                    paths["polygons"],
                    np.array(polygons, object),
                    [np.array(column, object) for column in fields.values()],
                    list(fields),
                    layer=self.task,
                    driver="GPKG",
                    geometry_type="Polygon",
                    crs=georeference.crs,
                    append=number > 0,
                    dataset_options={"VERSION": "1.2"},  # older GDALs warn of a newer one
                )
            except (errors.DataSourceError, errors.DataLayerError) as error:
                raise RunError(
                    f"Cannot write {self.file_to_correct.format(name=image.name)}: {error}. Check "
                    "that the disk has room."
                ) from error


def _as_binary(shapes: Iterable[tuple[int, Rings]]) -> Iterator[tuple[list[int], list[bytes]]]:
    """Yield batches of values and of polygons as WKB. The last batch may be empty."""
    values, polygons, n_bytes = list[int](), list[bytes](), 0
    for value, rings in shapes:
        values.append(value)
        polygons.append(_wkb(rings))
        if (n_bytes := n_bytes + len(polygons[-1])) > _BATCH_BYTES:
            yield values, polygons
            values, polygons, n_bytes = [], [], 0
    yield values, polygons


def _wkb(rings: Rings) -> bytes:
    """Encode a polygon. Shapely would hold three more copies of it, and it may be huge."""
    content, n_rings = bytearray(9), 0
    for ring in rings:
        content += struct.pack("<I", len(ring)) + ring.astype("<f8").tobytes()
        n_rings += 1
    struct.pack_into("<BII", content, 0, 1, 3, n_rings)  # a little-endian polygon
    return bytes(content)
