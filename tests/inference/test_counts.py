"""Every format has a shape for each row of the table, and no other."""

import json

import numpy as np
import pytest
import shapely
from pyogrio import raw

from tests.inference.test_maps import UTM, written
from tests.inference.test_tracing import noise
from tests.support.predictions import write_masks
from unite.inference.writers import maps
from unite.measuring.rows import Measurement, Strip


def shapes_in(folder, form, mask, names):
    """Return the id, the class and the area of each shape that is not background."""
    if form in ("geojson", "gpkg"):
        grid = UTM if form == "gpkg" else (None, UTM[1])
        path = written(folder, form, mask, *grid, names=names, overwrite=True)
        _, _, polygons, (classes, ids) = raw.read(path, columns=["class", "region_id"])
        polygons = shapely.from_wkb(polygons)
        assert shapely.is_valid(polygons).all()
        return list(zip(ids, classes, shapely.area(polygons) / 0.05**2, strict=True))
    write_masks(folder, form, names, {"a": (mask, mask)})
    if form == "labelme":
        shapes = json.loads((folder / "labelme/a.json").read_text())["shapes"]
        return [(s["region_id"], s["label"], None) for s in shapes if s["label"] != "_background_"]
    content = json.loads((folder / "coco/annotations/instances_default.json").read_text())
    shapes = ((s, names[s["category_id"] - 1]) for s in content["annotations"])
    return [(s["region_id"], name, None) for s, name in shapes if name != "background"]


@pytest.mark.parametrize("form", ["coco", "labelme", "geojson", "gpkg"])
def test_the_shapes_are_the_tables_rows(tmp_path, monkeypatch, form):
    monkeypatch.setattr(maps, "_STRIP_PIXELS", 300)
    for seed in range(6):
        mask = noise(seed, (30, 40), blur=seed % 3 * 0.6)
        mask[np.arange(30), np.arange(30)] = 2  # a crack that is joined only at its corners
        names = ["background" if seed < 3 else "soil", "weed", "crack"]
        rows = [row for row, _ in Measurement([Strip(mask)], names).objects()]
        assert max(row["length"] for row in rows if row["class"] == "crack") > 30
        (folder := tmp_path / str(seed)).mkdir()
        shapes = sorted(shapes_in(folder, form, mask, names))
        assert [shape[:2] for shape in shapes] == [(row["id"], row["class"]) for row in rows]
        if form in ("geojson", "gpkg"):
            assert [area for *_, area in shapes] == pytest.approx(
                [row["area"] for row in rows], 1e-4
            )
