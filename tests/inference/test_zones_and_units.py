import json

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import unite
from tests.support.scenes import write_map
from unite.inference.measure import subjects
from unite.inference.predict import parts, rasters
from unite.measuring.tables import read_rows
from unite.storage.checkpoint import RECORD_KEY

pytest.importorskip("shapely")
pytest.importorskip("pyogrio")


def halves(path, border=20.5, size=(48, 64)):
    spans = {"007": (0, border), "=right": (border, size[1])}
    shapes = [
        {"label": name, "shape_type": "rectangle", "points": [[left, 0], [right, size[0]]]}
        for name, (left, right) in spans.items()
    ]
    path.write_text(json.dumps({"shapes": shapes, "imageHeight": size[0], "imageWidth": size[1]}))
    return path


@pytest.fixture
def photos(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (48, 64, 3), np.uint8)
    (tmp_path / "photos").mkdir()
    Image.fromarray(pixels).save(tmp_path / "photos/a.png", dpi=(72, 72))
    sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25}
    tifffile.imwrite(tmp_path / "photos/b.tif", pixels, ome=True, metadata=sizes)
    return tmp_path / "photos"


def areas_by(rows, *keys):
    areas = {}
    for row in rows:
        group = tuple(row[key] for key in keys)
        areas[group] = areas.get(group, 0) + row["area"]
    return areas


def test_predict_and_measure_give_rows_for_zones_in_each_images_unit(tiny_run, photos, tmp_path):
    out, zones = tmp_path / "out", halves(tmp_path / "zones.json")
    unite.predict(tiny_run, photos, out, zones=zones)
    rows = list(read_rows(out / "zones.csv"))
    expected = {("007", "px"): 48 * 20.5, ("=right", "px"): 48 * 43.5}
    expected |= {(zone, "um"): area / 8 for (zone, _), area in expected.items()}
    assert areas_by(rows, "zone", "unit") == pytest.approx(expected, rel=1e-5)
    totals = areas_by(read_rows(out / "totals.csv"), "class", "unit")
    assert areas_by(rows, "class", "unit") == pytest.approx(totals, rel=1e-5)
    assert {row["zone"] for row in read_rows(out / "objects.csv")} <= {"007", "=right"}
    assert unite.measure(out, zones=zones).zones == rows

    moved = unite.measure(out, out, zones=halves(zones, border=32)).zones
    assert areas_by(moved, "zone", "unit")["007", "px"] == pytest.approx(48 * 32)
    assert list(read_rows(out / "zones.csv")) == moved
    assert unite.measure(out, out).zones == []
    assert not (out / "zones.csv").exists()


def test_zones_that_miss_are_refused_before_anything_is_written(tiny_run, photos, tmp_path):
    out, zones = tmp_path / "out", halves(tmp_path / "zones.json", size=(96, 128))
    with pytest.raises(unite.UserError, match="drawn on an image of 96×128"):
        unite.predict(tiny_run, photos, out, zones=zones)
    with pytest.raises(unite.UserError, match="drawn on an image of 96×128"):
        unite.measure(np.ones((48, 64), bool), out, zones=zones)
    assert not out.exists()


def test_objects_with_no_classes_have_areas_in_zones(tmp_path):
    ids = np.zeros((48, 64), np.int32)
    ids[10:20, 18:28], ids[30:34, 2:6] = 1, 2
    measures = unite.measure({"instances": ids}, zones=halves(tmp_path / "zones.json"))
    objects, zones = measures.objects, measures.zones
    assert [(r["area"], r["count"]) for r in zones if r["class"] == "object"] == [(41, 1), (75, 1)]
    assert [(r["zone"], r["zone_number"]) for r in objects] == [("=right", 2), ("007", 1)]


def test_zones_split_a_raster_that_is_predicted_in_parts(tiny_run, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_MOST_WHOLE", 0)
    monkeypatch.setattr(rasters, "TILE", 48)
    monkeypatch.setattr(subjects, "_TILE", 16)
    pixels = np.random.default_rng(0).integers(1, 255, (110, 64, 3), np.uint8)
    pixels[:11] = 0
    write_map(tmp_path / "map.tif", pixels, nodata=0)
    out, zones = tmp_path / "out", halves(tmp_path / "zones.json", 20, (110, 64))
    unite.predict(tiny_run, tmp_path / "map.tif", out, zones=zones)
    rows, mask = list(read_rows(out / "zones.csv")), tifffile.imread(out / "seg/map.tif")[11:]
    counts = [np.bincount(h.ravel(), minlength=len(rows) // 2) for h in np.hsplit(mask, [20])]
    assert [row["area"] for row in rows] == pytest.approx(np.concatenate(counts) / 4)
    assert {row["seen"] for row in rows} == {0.9}


def test_zones_split_the_true_surface_of_a_wall(tmp_path):
    mask, depth = np.ones((48, 64), bool), np.full((48, 64), 2.0)
    settings, zones = {"CAMERA": [50, 50, 31.5, 23.5]}, halves(tmp_path / "zones.json")
    rows = unite.measure(mask, depth=depth, settings=settings, zones=zones).zones
    expected = np.array([0, 20.5, 0, 43.5]) * 48 * (2 / 50) ** 2
    assert [row["surface_m2"] for row in rows] == pytest.approx(expected, rel=1e-3)
    assert {row["depth"] for row in rows} == {"sensor"}


def test_a_pixel_size_that_a_model_has_stored_is_only_mentioned(tiny_run, photos, tmp_path, caplog):
    unite.export(tiny_run, path := tmp_path / "model.pth")
    content = torch.load(path)
    content[RECORD_KEY]["settings"]["PIXEL_SIZE"] = "3mm"
    torch.save(content, path)
    assert {row["unit"] for row in unite.load(path).measure(photos / "a.png").images} == {"px"}
    assert "add --set PIXEL_SIZE=3mm" in caplog.text
    model = unite.load(path, settings={"PIXEL_SIZE": "2cm"})
    assert areas_by(model.measure(photos / "a.png").images, "unit") == {("cm",): 4 * 48 * 64}
