"""Segmentations and objects as polygons for a GIS or for QuPath: GeoJSON and GeoPackage."""

import json
import math
import os
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TextIO

import numpy as np
from torch import Tensor

from unite.data.marks.checksums import MARK, NO_CORNERS, Corners
from unite.data.sources import Source
from unite.inference.trained import Trained
from unite.inference.writers.base import PredictedImage
from unite.inference.writers.map_shapes import Degrees, Placing, Rings, cut_at_180, in_crs, placed
from unite.inference.writers.polygons import PolygonWriter
from unite.inference.writers.tracing import Outline, trace
from unite.measuring.regions import LEAST_AREA, Regions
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


class _Feature(NamedTuple):
    """A feature is a region of one class, or an object."""

    name: str  # of its class
    pieces: list[Rings]
    object_id: int = 0  # 0 for a region
    score: float = math.nan
    region_id: int = 0  # 0 for an object


class MapWriter(PolygonWriter):
    """Writes one task's regions and objects as polygons, along the edges of their pixels."""

    streams = True
    packages: ClassVar[tuple[str, ...]] = ("rasterio", "shapely")

    def __init__(self, model: Trained, task: str) -> None:
        super().__init__(model, task)
        require(*self.packages, needed_by=f"--format {self.format}")
        self.file_to_correct = f"{self.folder}/{{name}}.{self.format}"
        self._has_warned = False

    def files(self, name: str, source: Source) -> Mapping[str, str]:
        return {"polygons": self.file_to_correct.format(name=name)}

    def features(
        self, image: PredictedImage, placing: Placing, longest_edge: float = math.inf
    ) -> Iterator[_Feature]:
        """Yield each region and each object. Read its rings before you ask for the next."""
        regions = Regions(lambda: _strips(image, self._beside_objects), self.class_names)
        self._warn_of_specks(image, regions)
        # In the strips that are traced, the objects are numbered after the regions.
        strips, n_regions, areas = regions.ids(), len(regions.areas), np.append(0, regions.areas)
        if self.object_names:
            of_objects = np.zeros(len(image.objects[self.task].scores) + 1, np.int64)
            for ids in _strips(image, self.ids):
                of_objects += np.bincount(ids[ids > 0], minlength=len(of_objects))
            areas = np.append(areas, of_objects[1:])
            strips = (
                np.where(ids > 0, n_regions + ids, region_ids)
                for ids, region_ids in zip(_strips(image, self.ids), strips, strict=True)
            )
        n_pieces = np.zeros(len(areas), np.int32)
        shapes = placed(_together(trace(strips, [0]), areas, n_pieces), placing, longest_edge)
        for value, alike in groupby(shapes, itemgetter(0)):
            if n_pieces[value] == 1:  # it may be huge, so its rings are not copied
                pieces = [next(alike)[1]]
            else:
                pieces = [iter(list(rings)) for _, rings in alike]
            if value <= n_regions:
                name = self.class_names[regions.classes[value - 1]]
                yield _Feature(name, pieces, region_id=value)
            else:
                name, score = self.class_and_score(image, value - n_regions)
                yield _Feature(name, pieces, value - n_regions, score)

    def _warn_of_specks(self, image: PredictedImage, regions: Regions) -> None:
        share, name = max(zip(regions.speck_shares, self.class_names, strict=True))
        if share > _NOTABLE_LOSS and not self._has_warned:
            self._has_warned = True
            log.warning(
                "In %s, %.0f%% of the class %s is specks of under %d pixels, which get no polygon. "
                "Other images may have them too. The areas of --format csv include them.",
                *(image.source, 100 * share, name, LEAST_AREA),
            )

    def _beside_objects(self, predictions: Mapping[str, Tensor]) -> np.ndarray:
        """Return the regions, with no data where an object lies."""
        mask, ids = self.regions(predictions), self.ids(predictions)
        return mask if ids is None else np.where(ids > 0, mask.dtype.type(self.no_data), mask)


def _strips(
    image: PredictedImage, mask_of: Callable[[Mapping[str, Tensor]], Any]
) -> Iterator[np.ndarray]:
    """Yield a mask in strips of one height, whatever the height of the image's blocks."""
    height, width = image.size
    step, rows = min(_STRIP_PIXELS // width + 1, height), []
    for block in image.blocks(whole_rows=True):
        rows += list(mask_of(block.predictions))
        while len(rows) >= step:
            yield np.stack(rows[:step])
            del rows[:step]
    if rows:
        yield np.stack(rows)


def _together(
    outlines: Iterable[Outline], areas: np.ndarray, n_pieces: np.ndarray
) -> Iterator[Outline]:
    """Hold back the pieces of a value until they make up its area, so that they follow each other.

    `areas` has each value's pixels, and is used up. `n_pieces` gets each value's count of pieces.
    """
    held = defaultdict[int, list[Outline]](list)
    for outline in outlines:
        held[value := outline.value].append(outline)
        areas[value] -= outline.area
        n_pieces[value] += 1
        if not areas[value]:
            yield from held.pop(value)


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
        names = list(dict.fromkeys([*self.class_names, *self.object_names]))
        by_class: dict[str, dict[str, Any]] = {name: {"class": name} | _COVERS for name in names}
        if not georeference:  # QuPath reads these
            for entry, colour in zip(by_class.values(), class_colours(names), strict=True):
                entry["objectType"] = "annotation"
                entry["classification"] = {"name": entry["class"], "color": colour}
        most_points, corners, properties = 0, Corners(), dict[str, Any]()
        with paths["polygons"].open("w", encoding="ascii") as file:
            file.write('{"type":"FeatureCollection","features":[')
            longest_edge = degrees.longest_edge if degrees else math.inf
            features = self.features(image, placing, longest_edge)
            for number, (name, pieces, object_id, score, region_id) in enumerate(features):
                if number:  # properties come late, since the last feature's hold the mark
                    file.write(f',"properties":{_json(properties)}}},')
                properties = by_class[name]
                if object_id:
                    properties = properties | {"object_id": object_id, "score": score}
                else:
                    properties = properties | {"region_id": region_id}
                file.write('\n{"type":"Feature","geometry":')
                if degrees and degrees.passes_180:
                    pieces = [side for rings in pieces for side in cut_at_180(rings)]
                pieces = [_counted(rings, name, corners) for rings in pieces]
                most_points = max(_write_geometry(file, pieces), most_points)
            if properties:
                file.write(f',"properties":{_json(properties | {MARK: corners.checksum})}}}\n]}}\n')
            else:
                file.write(f'\n],"{MARK}":"{NO_CORNERS}"}}\n')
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


def _counted(rings: Rings, name: str, corners: Corners) -> Rings:
    """Yield the rings, and add each to the checksum of the file's mark."""
    for ring in rings:
        corners.add(name, ring[:-1])
        yield ring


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
        batches = _as_binary(self.features(image, in_crs(georeference)))
        for number, (features, polygons, checksum) in enumerate(batches):
            fields = {"class": np.array([feature.name for feature in features], object)}
            fields |= {key: np.full(len(features), text, object) for key, text in _COVERS.items()}
            if self.object_names:
                fields["object_id"] = np.array([one.object_id for one in features], np.int32)
                fields["score"] = np.array([one.score for one in features], float)
            fields["region_id"] = np.array([one.region_id for one in features], np.int32)
            fields[MARK] = np.full(len(features), None, object)
            fields[MARK][-1:] = checksum
            nulls = [column == 0 if key.endswith("_id") else None for key, column in fields.items()]
            try:
                raw.write(
                    paths["polygons"],
                    np.array(polygons, object),
                    list(fields.values()),
                    list(fields),
                    field_mask=nulls,
                    layer=self.task,
                    driver="GPKG",
                    geometry_type="MultiPolygon",
                    crs=georeference.crs,
                    append=number > 0,
                    layer_metadata=None if features else {MARK: NO_CORNERS},
                    dataset_options={"VERSION": "1.2"},  # older GDALs warn of a newer one
                )
            except (errors.DataSourceError, errors.DataLayerError) as error:
                raise RunError(
                    f"Cannot write {self.file_to_correct.format(name=image.name)}: {error}. Check "
                    "that the disk has room."
                ) from error


def _as_binary(
    features: Iterable[_Feature],
) -> Iterator[tuple[list[_Feature], list[bytes], str | None]]:
    """Yield batches of features, with their MultiPolygons as WKB. The last has the checksum."""
    batch, polygons, n_bytes, corners = list[_Feature](), list[bytes](), 0, Corners()
    for feature in features:
        if n_bytes > _BATCH_BYTES:
            yield batch, polygons, None
            batch, polygons, n_bytes = [], [], 0
        pieces = [_wkb(_counted(rings, feature.name, corners)) for rings in feature.pieces]
        polygons.append(b"".join([struct.pack("<BII", 1, 6, len(pieces)), *pieces]))
        batch.append(feature._replace(pieces=[]))
        n_bytes += len(polygons[-1])
    yield batch, polygons, corners.checksum


def _wkb(rings: Rings) -> bytes:
    """Encode a polygon. Shapely would hold three more copies of it, and it may be huge."""
    content, n_rings = bytearray(9), 0
    for ring in rings:
        content += struct.pack("<I", len(ring)) + ring.astype("<f8").tobytes()
        n_rings += 1
    struct.pack_into("<BII", content, 0, 1, 3, n_rings)  # a little-endian polygon
    return bytes(content)
