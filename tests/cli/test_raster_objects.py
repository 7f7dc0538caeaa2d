"""Objects are whole across a raster's windows and parts, in every file that holds them."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.cli.test_predict_rasters import CPU, PLACE, files, model, read
from tests.support.fields import discs, field_for
from unite.data.sources import source_at
from unite.data.sources.inputs import InputReader
from unite.inference.evaluate.saved import read_prediction
from unite.inference.predict import arrays, parts, pipeline, rasters
from unite.inference.predict.files import predict_files
from unite.inference.predict.images import predict_image
from unite.inference.writers import geotiff
from unite.storage.selection import find_checkpoint
from unite.tasks import evaluator
from unite.tasks.instances import Instances
from unite.tasks.objects import classes
from unite.tasks.objects.decoding import decode
from unite.tasks.seg import Seg
from unite.utils.errors import RunError

rasterio = pytest.importorskip("rasterio")

NO_DATA = 2**32 - 1
NAMES = ["background", "odd", "even"]


@pytest.fixture
def trained(tiny_run, monkeypatch):
    """A model that reads its outputs from the pixels: red is the class, and the rest the flow."""

    def head_outputs(view, _):
        red = view[:, :1].float()
        logits = torch.cat([75 - red, 50 - (red - 120).abs(), red - 170], 1)
        flows = (view[:, 1:].float() - 128) / 100
        return {"seg": logits, "instances": torch.cat([(red - 75) / 10, flows], 1)}

    loaded, seg = model(tiny_run), Seg("seg", NAMES)
    monkeypatch.setattr(loaded.predictor.net, "head_outputs", head_outputs)
    return replace(
        loaded, tasks={"seg": seg, "instances": Instances("instances", segmentation=seg)}
    )


def read_in_parts(monkeypatch, scale):
    monkeypatch.setattr(parts, "_MOST_WHOLE", 0)
    monkeypatch.setattr(rasters, "TILE", 48)
    monkeypatch.setattr(rasters, "_WIDEST_LANE", 96)
    for module in (pipeline, arrays):
        monkeypatch.setattr(module, "raster_scale", lambda *_: (scale, scale))


def pixels_of(ids):
    red = np.where(ids > 0, 220 - 100 * (ids % 2), 30)
    return np.stack([red, *(128 + field_for(ids)[1:].astype(int))]).astype(np.uint8)


def write_discs(path, size, diameter, place=PLACE):
    """Write touching discs, of which the first lies in no-data. Return the ids that remain."""
    pixels = pixels_of(ids := discs(size, diameter))
    pixels[:, :diameter, :diameter] = 0
    with rasterio.open(
        path, "w", "GTiff", *size[::-1], 3, dtype="uint8", nodata=0, **place
    ) as file:
        file.write(pixels)
    return np.where(pixels.any(0), (ids - 1).clip(min=0).astype(np.uint32), NO_DATA)


def predict(trained, run, path, out, formats=()):
    predict_files(trained, find_checkpoint(run), [path], out, formats=formats)
    with (out / "instances/a.csv").open() as file:
        return read(out / "instances/a.tif")[0], list(csv.DictReader(file))


@pytest.mark.parametrize(("scale", "stride"), [(1, 1), (0.5, 2), (0.2, 4)])
def test_a_raster_has_the_objects_of_its_whole_field(
    trained, tiny_run, tmp_path, monkeypatch, scale, stride
):
    read_in_parts(monkeypatch, scale)
    monkeypatch.setattr(classes, "_AT_A_TIME", 4)
    diameter, path = 1 + 34 * min(stride, 2), tmp_path / "a.tif"
    true = write_discs(path, (3 * diameter, 5 * diameter), diameter)
    ids, table = predict(trained, tiny_run, path, tmp_path / "out")

    predictor = rasters.RasterPredictor(trained, InputReader(source_at(path)), (scale, scale))
    field = np.empty((3, *true.shape), np.int8)
    for (top, left, height, width), predictions, _ in predictor.blocks(predictor.parts):
        field[:, top : top + height, left : left + width] = predictions["instances"]
    whole = decode(field, stride)
    assert np.array_equal(ids, np.where(true == NO_DATA, NO_DATA, whole.ids.astype(np.uint32)))
    assert [row["score"] for row in table] == [f"{score:.4f}" for score in whole.scores]

    middles = np.s_[diameter // 2 :: diameter, diameter // 2 :: diameter]
    found = ids[middles].ravel()[1:]
    assert sorted(found) == list(range(1, 15))
    assert [table[i - 1]["class"] for i in found] == ["even", "odd"] * 7
    if scale == 1:
        assert np.array_equal(ids, true)

    in_python = arrays.predict_arrays(trained, source_at(path), None, False)
    assert np.array_equal(in_python["instances"].view(np.uint32), ids)
    assert np.array_equal(in_python["instances_scores"], whole.scores)
    assert list(in_python["instances_classes"]) == [row["class"] for row in table]


@pytest.mark.parametrize("is_large", [False, True])
def test_a_map_has_a_geotiff_of_ids_and_a_polygon_for_each(
    trained, tiny_run, tmp_path, monkeypatch, is_large
):
    shapely, raw = pytest.importorskip("shapely"), pytest.importorskip("pyogrio.raw")
    read_in_parts(monkeypatch, 1)
    monkeypatch.setattr(parts, "_MOST_WHOLE", 0 if is_large else 2**22)
    monkeypatch.setattr(geotiff, "TILE", 32)
    true, out = write_discs(path := tmp_path / "a.tif", (105, 140), 35), tmp_path / "out"
    ids, table = predict(trained, tiny_run, path, out, ["gpkg", "geojson", "overlay"])
    assert np.array_equal(ids, true)
    with rasterio.open(out / "instances/a.tif") as file:
        assert (file.dtypes, file.nodata, file.overviews(1)) == (("uint32",), NO_DATA, [2, 4])
        assert (file.crs, file.transform) == tuple(PLACE.values())
    label = torch.from_numpy(true.view(np.int32))
    assert read_prediction(trained.tasks["instances"], out / "instances/a.tif", label).equal(label)

    about, _, shapes, columns = raw.read(out / "gpkg/a.gpkg")
    assert len(shapes) == len(json.loads((out / "geojson/a.geojson").read_text())["features"]) == 11
    names = columns[list(about["fields"]).index("class")]
    for shape, name in zip(shapely.from_wkb(shapes), names, strict=True):
        row, column = rasterio.transform.rowcol(PLACE["transform"], *shape.centroid.coords[0])
        n_pixels = (ids == ids[row, column]).sum()
        assert shape.area == pytest.approx(n_pixels * abs(PLACE["transform"].determinant))
        assert name == table[ids[row, column] - 1]["class"]


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("is_huge", [False, True])
def test_a_plain_image_gets_a_png_unless_it_is_huge(
    trained, tiny_run, tmp_path, monkeypatch, is_huge
):
    read_in_parts(monkeypatch, 1)
    monkeypatch.setattr(geotiff, "is_huge", lambda _: is_huge)
    true = write_discs(path := tmp_path / "a.tif", (70, 140), 35, place={})
    predict_files(trained, find_checkpoint(tiny_run), [path], tmp_path / "out")
    ids = read(tmp_path / "out/instances" / ("a.tif" if is_huge else "a.png"))[0]
    assert np.array_equal(ids, true if is_huge else true % NO_DATA)


def test_a_killed_run_gives_the_same_objects(trained, tiny_run, tmp_path, monkeypatch):
    read_in_parts(monkeypatch, 1)
    write_discs(path := tmp_path / "a.tif", (105, 140), 35)
    predict(trained, tiny_run, path, tmp_path / "whole")
    store, out = parts.Parts.store, tmp_path / "resumed"

    for while_joining in (False, True):

        def store_some(self, part, arrays, stage="", while_joining=while_joining):
            if part.top and bool(stage) == while_joining:
                raise KeyboardInterrupt
            store(self, part, arrays, stage)

        with monkeypatch.context() as patch:
            patch.setattr(parts.Parts, "store", store_some)
            with pytest.raises(KeyboardInterrupt):
                predict(trained, tiny_run, path, out)
    next(out.rglob("*-groups.npz")).write_bytes(b"PK")  # which is made again in any case
    next(out.rglob("*48x96.npz")).write_bytes(b"PK")
    with pytest.raises(RunError, match="was damaged"):
        predict(trained, tiny_run, path, out)
    predict(trained, tiny_run, path, out)
    assert files(out) == files(tmp_path / "whole")
    assert not list(out.rglob("*.npz"))


def test_a_shrunk_photo_is_scored_on_the_objects_that_it_is_given(trained):
    true = torch.from_numpy(discs((280, 420), 140))
    image, tasks = torch.from_numpy(pixels_of(true.numpy())), {"instances": Instances("instances")}
    assert trained.predictor.stride(true.shape) > 1
    ids = predict_image(trained.predictor, tasks, image, CPU)["instances"]
    assert ids.max() == 6
    scoring = evaluator.Evaluator(tasks, {"instances": 1})
    stack = {"image": image[None], "instances": ids[None], "index": torch.tensor([0])}
    scoring.update_from(trained.predictor, stack)
    assert scoring.compute().metrics["PQ"] == 100
