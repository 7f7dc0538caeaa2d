"""Masks as GeoJSON and GeoPackage, which GDAL reads and paints back."""

import json
import shutil
import sqlite3
import subprocess
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio
import shapely
import torch
from pyogrio import raw
from rasterio import Affine, features, warp

from tests.data.test_scenes import pasted, settings
from tests.inference.test_tracing import noise, regions_of
from unite import accept
from unite.data.sources import source_at
from unite.inference.predict.journal import Origin
from unite.inference.predict.output_folder import OutputFolder
from unite.inference.writers import map_shapes, maps, writers_for
from unite.inference.writers.base import PredictedImage
from unite.tasks.seg import Seg
from unite.utils.errors import UserError
from unite.utils.isolation import isolated

NAMES = ["background", 'wé"ed', "crop"]
UTM = "EPSG:32633", Affine(0.05, 0, 5e5, 0, -0.05, 5e6)
GRIDS = {
    "north up": UTM,
    "turned": ("EPSG:32633", Affine(1.6, -1.2, 5e5, 1.2, 1.6, 5e6)),
    "degrees": ("EPSG:4326", Affine(1e-6, 0, -115, 0, -2e-6, 36)),
    "curved": ("EPSG:3413", Affine(3000, 0, 3e5, 0, -3000, -5e5)),
}
MASK = noise(3, (12, 40), blur=0.7).repeat(3, 0).repeat(5, 1)
MASK[:3], MASK[:, :5], MASK[:, -5:], MASK[-3:] = 2, 2, 2, 2  # one region round all the others


@pytest.fixture(autouse=True)
def _small_steps(monkeypatch):
    monkeypatch.setattr(maps, "_STRIP_PIXELS", 2000)
    monkeypatch.setattr(maps, "_BATCH_BYTES", 4000)
    monkeypatch.setattr(map_shapes, "_BATCH_POINTS", 50)


def written(folder, form, mask, crs=None, transform=None, names=NAMES, overwrite=False):
    """Write a mask as if it was predicted for a raster on this grid, and return the file."""
    grid = {"height": len(mask), "width": len(mask.T), "crs": crs, "transform": transform}
    with rasterio.open(folder / "a.tif", "w", count=1, dtype="uint8", **grid) as file:
        file.write(mask, 1)
    model = SimpleNamespace(tasks={"seg": Seg("seg", names)}, task_class_names={"seg": names})
    *_, writer = writers_for(model, [form])
    writer.check(source := source_at(folder / "a.tif"))
    rgb = torch.zeros(3, *mask.shape)
    image = PredictedImage("a", source, rgb, {"seg": torch.from_numpy(mask)})
    with closing(OutputFolder(folder, [writer], overwrite, frames=False)) as output:
        output.write(writer, image, Origin("a"))
    return folder / form / f"a.{form}"


def read(path):
    meta, _, polygons, fields = raw.read(path, columns=["class"])
    return meta["crs"], shapely.from_wkb(polygons), [name for field in fields for name in field]


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("form", ["geojson", "gpkg"])
def test_the_polygons_lie_on_their_input_and_give_the_mask(tmp_path, form, grid):
    crs, transform = GRIDS[grid]
    file_crs, polygons, classes = read(path := written(tmp_path, form, MASK, crs, transform))
    assert file_crs == ("EPSG:4326" if form == "geojson" else crs)
    pieces = shapely.get_parts(polygons)
    assert len(pieces) == len(list(regions_of(MASK, (1, 2))))
    assert shapely.is_valid(polygons).all()
    holes = [hole for piece in pieces for hole in piece.interiors]
    assert {p.exterior.is_ccw for p in pieces} == {not hole.is_ccw for hole in holes} == {True}
    shapes = warp.transform_geom(file_crs, crs, list(map(shapely.geometry.mapping, polygons)))
    ids = map(NAMES.index, classes)
    painted = features.rasterize(zip(shapes, ids, strict=True), MASK.shape, transform=transform)
    assert np.array_equal(painted, np.where(MASK == 255, 0, MASK))

    # A GIS draws an edge straight in the file's CRS, and must still stay on the pixels' edges.
    ring = max(pieces, key=lambda piece: piece.envelope.area).exterior
    x, y = shapely.get_coordinates(ring.segmentize(ring.length / 200)).T
    x, y = warp.transform(file_crs, crs, x, y)
    rows, columns = np.array(rasterio.transform.rowcol(transform, x, y, op=float))
    off_the_border = np.min(np.abs([columns, rows, columns - 200, rows - 36]), axis=0)
    assert off_the_border.max() < 0.25
    if grid == "turned" and shutil.which("ogrinfo"):
        told = subprocess.run(["ogrinfo", "-al", "-so", path], capture_output=True, text=True)
        assert f"Feature Count: {len(polygons)}" in told.stdout
        assert not told.stderr


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("first_class", ["background", "soil"])
@pytest.mark.parametrize(
    ("form", "grid"),
    [
        ("geojson", GRIDS["turned"]),
        ("gpkg", UTM),
        ("geojson", (None, Affine(2, 0, 1000, 0, -2, 5000))),
        ("geojson", (None, None)),
    ],
)
def test_the_polygons_are_read_back_as_labels(tmp_path, form, grid, first_class):
    mask, names = np.where(MASK == 255, 0, MASK).repeat(4, 0), [first_class, *NAMES[1:]]
    assert accept(written(tmp_path, form, mask, *grid, names=names))
    (tmp_path / "class_names.txt").write_text("\n".join(names), encoding="utf-8")
    with isolated():
        np.testing.assert_array_equal(pasted(settings(tmp_path))["a.tif"], mask)


def test_a_polygon_across_the_180th_meridian_is_cut_there(tmp_path):
    grid = "EPSG:3832", Affine(100, 0, 3339584.7 - 5000, 0, -100, 0)
    _, [polygon], _ = read(written(tmp_path, "geojson", np.ones_like(MASK), *grid))
    east, west = sorted(polygon.geoms, key=lambda piece: piece.area)
    assert (east.bounds[2], west.bounds[0]) == (180, -180)
    assert west.area / east.area == pytest.approx(3, rel=1e-3)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_a_photo_gets_pixels_for_qupath_and_what_has_no_place_is_refused(tmp_path):
    mask = np.zeros((20, 30), np.uint8)
    mask[2:12, 5:25] = 2
    [feature] = json.loads(written(tmp_path, "geojson", mask).read_text())["features"]
    assert shapely.geometry.shape(feature["geometry"]).equals(shapely.box(5, 2, 25, 12))
    assert feature["properties"]["classification"]["name"] == "crop"
    _, [polygon], _ = read(written(tmp_path, "geojson", mask, None, Affine(2, 0, 0, 0, -2, 40)))
    assert polygon.equals(shapely.box(10, 16, 50, 36))  # as a world file alone places it
    with pytest.raises(UserError, match=r"a\.tif has no CRS.*--format geojson"):
        written(tmp_path, "gpkg", mask)
    for crs, reason in (("EPSG:3413", "a pole"), ('LOCAL_CS["site",UNIT["metre",1]]', "no place")):
        with pytest.raises(UserError, match=rf"a\.tif cannot .*{reason}.*--format gpkg"):
            written(tmp_path, "geojson", mask, crs, Affine(10, 0, -100, 0, -10, 100))


@pytest.mark.parametrize("form", ["geojson", "gpkg"])
def test_only_specks_no_data_and_a_class_named_background_get_no_polygon(tmp_path, form, caplog):
    mask = np.zeros((40, 50), np.uint8)
    for value in (0, 255):
        assert not read(written(tmp_path, form, mask + value, *UTM))[2]
    mask[5:35, 5:35], mask[10:12, 10:12], mask[1, 40:43], mask[38:] = 1, 0, 2, 255
    _, polygons, classes = read(written(tmp_path, form, mask, *UTM, names=["soil", "weed", "rare"]))
    assert classes == ["weed", "soil"]
    assert polygons[0].area / polygons[1].area == pytest.approx(896 / 997, rel=1e-3)
    assert "100% of the class rare is specks" in caplog.text


def test_a_corrected_file_is_never_replaced_and_equal_masks_give_equal_files(tmp_path):
    first = written(tmp_path, "gpkg", MASK, *UTM).read_bytes()
    path = written(tmp_path, "gpkg", MASK, *UTM, overwrite=True)
    assert path.read_bytes() == first
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("DELETE FROM seg WHERE fid > 1")
    assert len(read(written(tmp_path, "gpkg", MASK, *UTM, overwrite=True))[1]) == 1
