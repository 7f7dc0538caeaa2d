"""Rasters are predicted part by part, and written as GeoTIFFs that lie on them."""

import json
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import unite
from tests.support.commands import refusal
from tests.support.photos import photo
from unite.data.sources import ArraySource, source_at
from unite.data.sources.inputs import InputReader
from unite.data.sources.source import Window
from unite.inference.evaluate.saved import read_prediction
from unite.inference.predict import parts, pipeline, rasters
from unite.inference.predict.images import predict_image
from unite.inference.predict.names import locate_predictions
from unite.inference.trained import load_trained
from unite.inference.writers import geotiff
from unite.inference.writers.base import PredictedImage
from unite.inference.writers.point_cloud import PointCloudWriter
from unite.modules import Predictor
from unite.plugins import Writer, register
from unite.settings.layers import Layer
from unite.storage.selection import find_checkpoint
from unite.tasks.depth import Depth
from unite.utils.errors import RunError, UserError

rasterio = pytest.importorskip("rasterio")

CPU, SIZE = torch.device("cpu"), (100, 130)
PLACE = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0.1, 4e5, 0.1, -0.5, 5e6)}


def write_map(path, size=SIZE, seed=0, border=(40, 60), place=PLACE):
    """Write a striped GeoTIFF whose upper left corner has no data, and return what is valid."""
    pixels = np.array(photo(seed, size[::-1])).clip(min=1)
    pixels[: border[0], : border[1]] = 0
    options = {"dtype": "uint8", "nodata": 0, **place}
    with rasterio.open(path, "w", "GTiff", *size[::-1], 3, **options) as file:
        file.write(pixels.transpose(2, 0, 1))
    return pixels.any(2)


def read(path):
    with rasterio.open(path) as file:
        return file.read()


def files(out):
    return {p.relative_to(out).as_posix(): p.read_bytes() for p in out.glob("[a-z]*/**/*.*")}


@pytest.fixture
def in_parts(monkeypatch):
    """Makes small rasters take the path of large ones, at the scale 1: in 3 rows of 2 parts."""
    monkeypatch.setattr(parts, "_MOST_WHOLE", 0)
    monkeypatch.setattr(rasters, "TILE", 48)
    monkeypatch.setattr(rasters, "_WIDEST_LANE", 96)
    monkeypatch.setattr(pipeline, "raster_scale", lambda *_: (1.0, 1.0))


@pytest.fixture
def windows(monkeypatch):
    """Lists each window that the network sees of a raster in parts."""
    seen, outputs = [], Predictor.window_outputs
    monkeypatch.setattr(Predictor, "window_outputs", lambda p, x: seen.extend(x) or outputs(p, x))
    return seen


def model(run, **settings):
    return load_trained(find_checkpoint(run), CPU, [Layer(settings, "test")])


def joined(predictor, size):
    whole = {}
    for (top, left, height, width), predictions, _ in predictor.blocks(predictor.parts):
        for name, values in predictions.items():
            whole.setdefault(name, torch.full((*values.shape[:-2], *size), torch.nan))
            whole[name][..., top : top + height, left : left + width] = values
    return whole


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_parts_give_what_the_whole_image_does(
    tiny_run, tmp_path, in_parts, monkeypatch, as_on_a_gpu
):
    size = (70, 110) if as_on_a_gpu else SIZE
    valid = write_map(path := tmp_path / "a.tif", size)
    trained = model(tiny_run, **{"INFERENCE.MIRROR": as_on_a_gpu})
    monkeypatch.setattr(rasters, "_ON_CPU", rasters._ON_GPU if as_on_a_gpu else (0, 0))
    monkeypatch.setattr(trained.tasks["normal"], "needs_whole_image", as_on_a_gpu)
    monkeypatch.setattr(rasters, "_MARGIN", 5)
    reader = InputReader(source_at(path))
    streamed = joined(rasters.RasterPredictor(trained, reader, (1, 1), confidence=True), size)
    predictor, pixels = trained.raster_predictor(size), reader.read().tensor()
    whole = predict_image(predictor, trained.tasks, pixels, CPU, True, torch.tensor(valid))
    assert streamed.keys() == whole.keys()
    assert (streamed.pop("seg") != whole["seg"]).sum() <= 2  # where two classes tie
    assert whole["normal"][0, valid].std() > 1e-3
    for name, values in streamed.items():
        torch.testing.assert_close(values, whole[name], atol=1e-4, rtol=0)


@pytest.mark.parametrize("scale", [(0.37, 0.61), (1.3, 0.8)])
def test_predictions_lie_on_their_pixels_at_any_scale(tiny_run, in_parts, monkeypatch, scale):
    """The network is one whose normals are its input, with a blue that is always 100."""
    rows, columns = np.mgrid[:100, :130]
    ramps = np.dstack([20 + 2 * rows, 20 + columns, 100 + 0 * rows]).astype(np.uint8)
    monkeypatch.setattr(
        Predictor, "_head_outputs", lambda _, x: {"normal": x.float(), "seg": x.float()}
    )
    predictor = rasters.RasterPredictor(model(tiny_run), InputReader(ArraySource(ramps)), scale)
    normals = joined(predictor, SIZE)["normal"].numpy()
    for errors in 100 * normals[:2] / normals[2] - ramps.transpose(2, 0, 1)[:2]:
        assert np.abs(errors)[3:-3, 3:-3].max() < 2
        assert abs(errors.mean()) < 0.3


def test_empty_windows_are_skipped_and_few_run_twice(tiny_run, tmp_path, in_parts, windows):
    trained, counts = model(tiny_run), []
    for border in ((0, 0), (100, 100), SIZE):
        write_map(path := tmp_path / f"{border}.tif", border=border)
        predictor = rasters.RasterPredictor(trained, InputReader(source_at(path)), (1, 1))
        windows.clear()
        assert (joined(predictor, SIZE)["seg"] == 255).sum() == border[0] * border[1]
        counts.append(len(windows))
    # Windows of 33 start at the columns 0, 24, 48, 72 and 97, in 4 rows. The lanes meet at 96.
    assert counts == [4 * (5 + 1), 4 * 2, 0]


@pytest.mark.parametrize("is_large", [False, True])
def test_geotiffs_lie_on_their_input(tiny_run, tmp_path, request, monkeypatch, is_large):
    if is_large:
        request.getfixturevalue("in_parts")
    monkeypatch.setattr(geotiff, "TILE", 16)
    valid, out = write_map(path := tmp_path / "a.tif"), tmp_path / "out"
    settings = {} if is_large else {"INFERENCE.OVERLAP": 0}
    unite.predict(tiny_run, path, out, formats=["confidence", "overlay"], settings=settings)
    for folder, no_data in {
        "seg": "255.0",
        "normal": "nan",
        "confidence/seg": "0.0",
    }.items():
        with rasterio.open(out / folder / "a.tif") as file:
            assert (file.crs, file.transform, file.shape) == (*PLACE.values(), SIZE)
            assert (str(file.nodata), file.overviews(1)) == (no_data, [2, 4, 8])
            assert (file.block_shapes[0], file.compression.name) == ((16, 16), "deflate")
            assert (file.read_masks().astype(bool) == valid).all()
    np.testing.assert_allclose(np.linalg.norm(read(out / "normal/a.tif"), axis=0)[valid], 1, 1e-5)
    assert Image.open(out / "overlay/seg/a.jpg").size == SIZE[::-1]
    assert not (out / ".unite-records").exists()
    if not shutil.which("gdalinfo"):
        pytest.skip("needs gdalinfo")
    command = ["gdalinfo", "-json", "-stats", out / "seg/a.tif"]  # which rewrites the sidecar
    (band,) = json.loads(subprocess.check_output(command))["bands"]
    seg = model(tiny_run).tasks["seg"].describe()
    assert band["categories"] == seg["class_names"]
    colours = [entry[:3] for entry in band["colorTable"]["entries"]]
    assert colours[: len(seg["class_names"])] == seg["class_colors"]
    before = files(out)
    unite.predict(tiny_run, path, out, formats=["confidence", "overlay"], settings=settings)
    assert files(out) == before


def test_a_killed_run_goes_on_with_its_own_parts_only(
    tiny_run, tmp_path, in_parts, windows, monkeypatch
):
    path, killed, save = tmp_path / "a.tif", tmp_path / "killed", parts.Parts._save
    write_map(path, (100, 60), border=(0, 0))

    def save_two(self, block):
        if block.window.top > 48:
            raise KeyboardInterrupt
        save(self, block)

    def n_windows(out, **settings):
        if out != "whole":
            shutil.copytree(killed, tmp_path / out)
        windows.clear()
        unite.predict(tiny_run, path, tmp_path / out, settings=settings)
        assert not list((tmp_path / out).rglob(".unite-*/"))
        return len(windows) - 1  # one tells the outputs' shapes

    with monkeypatch.context() as patch:
        patch.setattr(parts.Parts, "_save", save_two)
        with pytest.raises(KeyboardInterrupt):
            unite.predict(tiny_run, path, killed)
    assert not files(killed)
    (half := killed / "seg/.unite-killed/a.tif").parent.mkdir(parents=True)
    half.write_bytes(b"II")
    assert (n_windows("whole"), n_windows("resumed")) == (12, 3)
    assert files(tmp_path / "resumed") == files(tmp_path / "whole")
    assert n_windows("other settings", **{"INFERENCE.OVERLAP": 0.26}) == 12
    damaged = shutil.copytree(killed, tmp_path / "damaged")
    next(damaged.rglob("*.npz")).write_bytes(b"PK")
    with pytest.raises(RunError, match="was damaged"):
        unite.predict(tiny_run, path, damaged)
    unite.predict(tiny_run, path, damaged)
    assert files(damaged) == files(tmp_path / "whole")
    write_map(path, (100, 60), seed=1, border=(0, 0))
    assert n_windows("changed input") == 12


def test_a_format_gets_a_raster_whole_or_in_strips_or_refuses(
    tiny_run, tmp_path, in_parts, monkeypatch, no_plugins
):
    got = {}

    @register("whole")
    class Whole(Writer):
        def files(self, name, source):
            return {"empty": f"{type(self).__name__}/{name}"}

        def write(self, image, paths):
            paths["empty"].touch()
            strips = list(image.strips())
            rgb = torch.cat([strip.rgb for strip in strips], 1)
            got[self.streams] = rgb, torch.cat([s.predictions["normal"] for s in strips], 1)

    register("strips")(type("Strips", (Whole,), {"streams": True}))
    valid = write_map(path := tmp_path / "a.tif", (60, 100))
    unite.predict(tiny_run, path, tmp_path / "out", formats=["whole", "strips"])
    for rgb, normals in (got[False], got[True]):
        assert (rgb.numpy() == read(path))[:, valid].all()
        assert (normals.numpy() == np.nan_to_num(read(tmp_path / "out/normal/a.tif"))).all()
    monkeypatch.setattr(geotiff, "MAX_PIXELS", 5999)
    with pytest.raises(UserError, match=r"too many for --format whole\."):
        unite.predict(tiny_run, path, tmp_path / "huge", formats=["whole", "strips"])
    assert "--format coco" in refusal(
        "predict", tiny_run, path, "--out", tmp_path / "huge", "--format", "coco"
    )
    assert not (tmp_path / "huge").exists()


def test_a_photo_has_no_prediction_where_it_has_no_data(tiny_run, tmp_path):
    pixels, out = np.array(photo(0, (48, 40)), np.float32), tmp_path / "out"
    pixels[:10, :20] = np.nan
    np.save(tmp_path / "a.npy", pixels)
    formats = ["confidence", "overlay", "labelme", "coco"]
    unite.predict(tiny_run, tmp_path / "a.npy", out, formats=formats)
    invalid = np.isnan(pixels[..., 0])
    assert ((np.array(Image.open(out / "seg/a.png")) == 255) == invalid).all()
    assert ((np.array(Image.open(out / "confidence/seg/a.png")) == 0) == invalid).all()
    assert (np.load(out / "normal/a.npy").any(2) != invalid).all()
    for shape in json.loads((out / "labelme/a.json").read_text())["shapes"]:
        assert not any(x < 18 and y < 8 for x, y in shape["points"])


def test_a_cloud_has_no_point_where_the_image_has_no_data(tmp_path):
    cfg, valid = SimpleNamespace(CAMERA=[4, 4, 2, 2]), torch.eye(4, dtype=torch.bool)
    trained = SimpleNamespace(cfg=cfg, tasks={"depth": Depth("depth")}, task_class_names={})
    rgb = torch.zeros(3, 4, 4, dtype=torch.uint8)
    image = PredictedImage("a", ArraySource(np.zeros((4, 4))), rgb, {"depth": 2.0 * valid}, valid)
    PointCloudWriter(trained).write(image, {"cloud": tmp_path / "a.ply"})
    header, points = (tmp_path / "a.ply").read_bytes().split(b"end_header\n")
    assert b"element vertex 4\n" in header
    assert np.frombuffer(points, "f4,f4,f4,u1,u1,u1")["f1"].tolist() == [2, 2, 2, 2]


@pytest.mark.parametrize("kept", [0, 0.3, 0.74, 0.9, 0.999])
def test_a_geotiff_that_the_disk_cuts_short_is_an_error(tmp_path, kept):
    resource, path = pytest.importorskip("resource"), tmp_path / "a.tif"
    classes = np.random.default_rng(0).integers(0, 3, (600, 600), dtype=np.uint8)

    def write():
        with geotiff.GeoTiff({"seg": path}, "seg", ArraySource(classes), "seg", 255) as file:
            file.write(Window(0, 0, 600, 600), classes, classes < 3)

    write()
    limits, size = resource.getrlimit(resource.RLIMIT_FSIZE), path.stat().st_size
    path.unlink()
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(kept * size), limits[1]))
    try:
        with pytest.raises(RunError, match="disk has room"):
            write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_crs_that_no_tag_can_hold_is_kept(tiny_run, tmp_path):
    crs = rasterio.CRS.from_string("+proj=eqearth +lon_0=20 +datum=WGS84")
    write_map(path := tmp_path / "a.tif", (40, 40), border=(0, 0), place=PLACE | {"crs": crs})
    unite.predict(tiny_run, path, tmp_path / "out", formats=["confidence"])
    for folder in ("seg", "normal", "confidence/seg"):
        with rasterio.open(tmp_path / "out" / folder / "a.tif") as file:
            assert file.crs == crs


def test_geotiffs_are_read_back_for_scoring(tiny_run, tmp_path):
    valid = torch.tensor(write_map(path := tmp_path / "a.tif", (48, 70)))
    unite.predict(tiny_run, path, tmp_path / "out")
    for name, task in model(tiny_run).tasks.items():
        (file,) = locate_predictions(tmp_path / "out" / name, task.suffix, ["images/a.tif"])
        label = torch.from_numpy(np.nan_to_num(read(file))).squeeze(0)
        assert task.valid(label[None])[0].equal(valid)
        assert read_prediction(task, file, label).equal(label)
        with pytest.raises(UserError, match="at pixels that have a label"):
            read_prediction(task, file, label.flip(-1))


@pytest.mark.parametrize("is_large", [False, True])
def test_a_png_with_a_world_file_is_a_map(tiny_run, tmp_path, request, is_large):
    if is_large:
        request.getfixturevalue("in_parts")
    pixels = np.array(photo(0, (60, 40)).convert("RGBA"))
    pixels[:10, :20, 3] = 0
    Image.fromarray(pixels).save(tmp_path / "a.png")
    (tmp_path / "a.pgw").write_text("2\n0\n0\n-2\n101\n499\n")
    unite.predict(tiny_run, tmp_path / "a.png", tmp_path / "out")
    with rasterio.open(tmp_path / "out/seg/a.tif") as file:
        assert file.transform == rasterio.Affine(2, 0, 100, 0, -2, 500)
        assert ((file.read(1) == 255) == (pixels[..., 3] == 0)).all()


def test_a_vrt_is_predicted_again_when_its_tile_changes(tiny_run, tmp_path):
    from rasterio.shutil import copy

    write_map(tile := tmp_path / "tile.tif")
    copy(tile, vrt := tmp_path / "all.vrt", "VRT")
    for border in ((40, 60), (10, 20)):
        valid = write_map(tile, border=border)
        unite.predict(tiny_run, vrt, tmp_path / "out", overwrite=True)
        np.testing.assert_array_equal(read(tmp_path / "out/seg/all.tif")[0] != 255, valid)
    (broken := tmp_path / "broken.vrt").write_text(vrt.read_text().replace("tile.tif", "lost.tif"))
    with pytest.raises(UserError, match=r"broken\.vrt.*lost\.tif"):
        source_at(broken).read()
