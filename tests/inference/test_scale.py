"""Telling a photo from a raster, and reading each at the scale that the model was trained at."""

import json
from contextlib import closing
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import unite
from tests.support.commands import CONST, TINY, sets
from tests.support.commands import unite as command
from tests.support.datasets import save
from unite.data.sizes import ImageSizes, measure_sizes
from unite.data.sources import as_source
from unite.data.sources.georeference import Georeference
from unite.data.sources.source import ComputedSource
from unite.data.sources.video import Video
from unite.inference.predict import parts
from unite.inference.predict.images import predict_image
from unite.inference.scale import raster_scale
from unite.inference.trained import load_trained
from unite.inference.writers.video import VideoWriter
from unite.modules.descriptors import as_texts, described_map, descriptors, distances, from_texts
from unite.settings.layers import Layer
from unite.storage.selection import find_checkpoint

CPU = torch.device("cpu")
SIDE, SHORT_SIDE, WINDOW = 64, 48, [40, 40]
AS_TRAINED = (0.75, 0.75)


def squares(seed, rows=1, columns=1):
    """Light and dark squares of 8 pixels, and their mask. One training image has 8×8 of them."""
    light = np.random.default_rng(seed).random((8 * rows, 8 * columns)) < 0.5
    mask = light.repeat(8, 0).repeat(8, 1).astype(np.uint8)
    return np.array([[90, 50, 20], [60, 220, 120]], np.uint8)[mask], mask


def enlarged(values):
    return values.repeat(8, 0).repeat(8, 1)


MOSAIC, PHOTO = squares(50, 8, 9)[0], enlarged(squares(51)[0])


def write_split(root, pairs):
    for index, (image, mask) in enumerate(pairs):
        save(root / f"images/{index}.png", image)
        save(root / f"seg/{index}.png", mask)


def changes_by_distance(net, image, frozen=None):
    """Stand in for a pretrained trunk's map, since the tiny trunk cannot tell scales apart."""
    green = image[:, 1].float()
    changes = [(green[..., lag:] - green[..., :-lag]).abs().mean() for lag in (1, 2, 4, 8)]
    return torch.stack([*changes, torch.tensor(20.0)])[None, :, None, None]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for module in ("training.feature_summary", "inference.trained"):
            patch.setattr(f"unite.{module}.described_map", changes_by_distance)
        patch.setattr("unite.inference.trained.expose_maps", lambda net: None)  # the true maps
        yield trained_on_squares(tmp_path_factory.mktemp("scale"))


def trained_on_squares(root):
    write_split(root / "data/train", map(squares, range(8)))
    write_split(root / "data/val", [squares(9)])
    (root / "data/class_names.txt").write_text("soil\nplant\n")
    settings = {"DATASET_NAME": "folder", "DATASET_DIR": root / "data", "MTL.TASKS": ["seg"]}
    settings |= {"INPUT_SHORT_SIDE": SHORT_SIDE, "TRAIN.OUTPUT_SIZE": WINDOW, "BASE_LR": 0.02}
    settings |= {"INFERENCE.WINDOW": WINDOW, "TRAIN.RANDOM_SCALE": False, "SEED": 1}
    options = [*TINY, *sets(settings), "--batches", 16, "--batch-size", 8]
    command("train", CONST, "--out", root / "run", *options)
    return root / "run"


@pytest.fixture(scope="module")
def stored(run):
    return unite.load(run)._trained


def changed(trained, record=(), **settings):
    cfg = trained.cfg.clone()
    cfg.update(settings)
    record = trained.record | dict(record)
    record["settings"] = record["settings"] | settings
    return replace(trained, cfg=cfg, record=record, told=set())


def on_the_map(size, metres):
    """A source in UTM whose pixels have this height and width. Its pixels cannot be read."""
    crs = pytest.importorskip("rasterio").CRS.from_epsg(32632).to_wkt()

    class Placed(ComputedSource):
        georeference = Georeference(crs, (metres[1], 0, 500000, 0, -metres[0], 5e6))

    return Placed("field.tif", size, None)


@pytest.mark.slow
def test_a_checkpoint_describes_its_training_views(tmp_path, monkeypatch):
    monkeypatch.setattr("unite.training.feature_summary.described_map", described_map)
    root = tmp_path / "data"
    write_split(root / "train", map(squares, range(4)))
    write_split(root / "val", [squares(9)])
    (root / "class_names.txt").write_text("soil\nplant\n")
    settings = {"DATASET_NAME": "folder", "DATASET_DIR": root, "MTL.TASKS": ["seg"]}
    settings |= {"INPUT_SHORT_SIDE": 0, "TRAIN.OUTPUT_SIZE": [-1, -1], "TRAIN.RANDOM_SCALE": False}
    options = [*TINY, *sets(settings), "--batches", 16, "--batch-size", 4]
    command("train", CONST, "--out", tmp_path / "run", *options)
    trained = load_trained(find_checkpoint(tmp_path / "run"), CPU, fast=False)
    images = torch.from_numpy(np.stack([squares(n)[0] for n in range(4)])).permute(0, 3, 1, 2)
    vectors = descriptors(described_map(trained.predictor.net, torch.cat([images, images.flip(3)])))
    assert distances(from_texts(trained.record["features"]), vectors).max() < 1e-4


def test_the_features_tell_a_mosaic_from_a_sharp_photo(stored, caplog):
    assert stored.image_sizes == (SIDE, SIDE, None)
    assert len(stored.record["features"]) == 8
    darkest, brightest = stored.record["brightness"]
    assert 160 / 3 < darkest < brightest < 400 / 3  # the means of the squares' two colours
    caplog.set_level("INFO", "unite")
    trained = changed(stored)
    assert raster_scale(trained, as_source(MOSAIC[:120])) is None
    assert not caplog.text
    assert raster_scale(trained, as_source(PHOTO)) is None
    assert "shrunk as one photo" in caplog.text
    assert "INPUT_SCALE=0.75" in caplog.text
    assert raster_scale(trained, as_source(MOSAIC)) == AS_TRAINED
    assert "read as a mosaic" in caplog.text
    assert "INPUT_SCALE=photo" in caplog.text
    framed = np.pad(MOSAIC, ((0, 0), (1200, 0), (0, 0)))  # its middle is blank
    assert raster_scale(trained, as_source(framed[:, :1500])) == AS_TRAINED
    assert raster_scale(trained, as_source(MOSAIC[:400, :400])) == AS_TRAINED


def test_features_that_vary_more_among_the_training_images_show_nothing(stored):
    summary = from_texts(stored.record["features"])[:1]
    varied = changed(stored, {"features": as_texts(torch.cat([summary, -summary]))})
    for pixels in (MOSAIC, PHOTO):
        with pytest.raises(unite.UserError, match="not clear"):
            raster_scale(varied, as_source(pixels))


def test_a_model_that_keeps_the_size_shrinks_only_a_clear_photo(stored, caplog):
    at_three_quarters = Image.fromarray(MOSAIC).resize((432, 384), Image.Resampling.BILINEAR)
    sizes = {"image_sizes": ImageSizes(SHORT_SIDE, SHORT_SIDE, None)._asdict()}
    trained = changed(stored, sizes, INPUT_SHORT_SIDE=0)
    assert raster_scale(trained, as_source(PHOTO)) == (SHORT_SIDE / 512,) * 2
    assert raster_scale(trained, as_source(at_three_quarters)) is None
    assert raster_scale(changed(trained, {"features": []}), as_source(PHOTO)) is None
    assert "predicted at its full size" in caplog.text


def test_without_evidence_an_image_is_refused_with_both_remedies(stored, tiny_run, tmp_path):
    trained, source = changed(stored, {"features": []}), as_source(MOSAIC)
    with pytest.raises(unite.UserError, match=r"512×576.*INPUT_SCALE=photo.*INPUT_SCALE=0\.75"):
        raster_scale(trained, source)
    assert raster_scale(changed(trained, INPUT_SCALE="photo"), source) is None
    assert raster_scale(changed(trained, INPUT_SCALE=0.75), source) == AS_TRAINED
    assert raster_scale(unite.load(tiny_run)._trained, source) is None  # it predicts normals
    assert raster_scale(trained, ComputedSource("slide", (20000, 20000), None)) == AS_TRAINED

    def shot(pixels, width):
        exif = Image.Exif()
        exif[ExifTags.Base.Model] = "Phone"
        exif[ExifTags.IFD.Exif] = {0xA002: width, 0xA003: 512}
        return as_source(save(tmp_path / "shot.jpg", pixels, exif=exif))

    assert raster_scale(trained, shot(PHOTO, 512)) is None
    assert raster_scale(stored, shot(MOSAIC, 576)) == AS_TRAINED  # the features come first
    with pytest.raises(unite.UserError, match="not clear"):
        raster_scale(trained, shot(MOSAIC, 512))  # a stitcher has copied the EXIF data


def test_a_model_of_blocks_reads_every_plain_image_pixel_for_pixel(stored):
    trained = changed(stored)
    trained.cfg.BLOCKS.update(SIDE=SIDE)
    for pixels in (PHOTO, MOSAIC[:100, :100]):
        assert raster_scale(trained, as_source(pixels)) == AS_TRAINED


def test_a_record_without_sizes_takes_them_from_its_data_or_refuses(stored):
    earlier = {"image_sizes": None, "features": []}
    assert changed(stored, earlier).image_sizes == (SIDE, SIDE, None)
    lost = changed(stored, earlier, DATASET_DIR="gone")
    assert raster_scale(lost, ComputedSource("photo", (3000, 4000), None)) is None
    for source in (as_source(MOSAIC), on_the_map((200, 200), (1, 1))):
        with pytest.raises(unite.UserError, match=r"INPUT_SCALE=photo.*X is 48 over"):
            raster_scale(lost, source)
    assert raster_scale(lost, on_the_map((80, 80), (1, 1))) == (0.6, 0.6)


def test_the_size_on_the_ground_decides(stored, caplog):
    assert raster_scale(changed(stored), on_the_map((900, 70), (3, 3))) == AS_TRAINED
    assert "pixel for pixel" in caplog.text
    assert "INPUT_SCALE=0.375" in caplog.text

    class Tiles(list):
        source = list.__getitem__

    tiles = Tiles(on_the_map((side, 300), (32 / side,) * 2) for side in (32, SIDE, 128))
    sizes = measure_sizes(tiles, SHORT_SIDE)
    assert sizes == (SIDE, 128, 0.5)
    trained = changed(stored, {"image_sizes": sizes._asdict()})
    assert raster_scale(trained, on_the_map((5000, 40), (0.25, 1))) == (0.375, 1.5)
    assert raster_scale(trained, on_the_map((SIDE, SIDE), (0.505, 0.5))) == AS_TRAINED
    assert "lacks detail" not in caplog.text
    assert raster_scale(trained, on_the_map((99, 99), (2, 2))) == (3, 3)
    assert "lacks detail" in caplog.text
    for metres in (10, 0.001):
        with pytest.raises(unite.UserError, match=f"pixels of {metres} m.* of 0.5 m.*gdalinfo"):
            raster_scale(trained, on_the_map((99, 99), (metres, metres)))


def test_evaluate_and_predict_read_each_image_alike(run, tmp_path):
    pairs = [squares(50, 8, 8), tuple(map(enlarged, squares(51)))]
    write_split(tmp_path / "val", pairs)
    (tmp_path / "class_names.txt").write_text("soil\nplant\n")
    model = unite.load(run)
    right = [(model.predict(image)["seg"] == mask).mean() for image, mask in pairs]
    scores = unite.evaluate(run, settings={"DATASET_DIR": tmp_path}, split="val")
    assert scores["pixel_acc"] == pytest.approx(100 * np.mean(right), abs=0.2)
    shrunk = unite.load(run, settings={"INPUT_SCALE": "photo"}).predict(pairs[0][0])["seg"]
    assert (shrunk == pairs[0][1]).mean() < right[0] - 0.1


def test_a_web_tile_of_another_zoom_is_resampled(stored, tmp_path):
    pytest.importorskip("rasterio")
    metres = 40_075_017 / 2**21 / SIDE  # at the equator
    sizes = {"typical_side": SIDE, "largest_side": SIDE, "pixel_size": metres}
    save(path := tmp_path / f"OAM-300000-{2**18}-19.png", squares(0)[0])
    scale = raster_scale(changed(stored, {"image_sizes": sizes}), as_source(path))
    assert scale == pytest.approx(4 * np.array(AS_TRAINED), rel=0.01)


@pytest.mark.parametrize(("scale", "is_border"), [(0.75, True), ("photo", False)])
def test_a_small_mosaics_transparent_border_has_no_class(run, tmp_path, scale, is_border):
    pixels = np.dstack([squares(3, 3, 4)[0], np.full((192, 256), 255, np.uint8)])
    pixels[:20, :, 3] = 0
    save(path := tmp_path / "a.png", pixels)
    unite.predict(run, path, out=tmp_path / "out", settings={"INPUT_SCALE": scale})
    written = np.asarray(Image.open(tmp_path / "out/seg/a.png"))
    assert np.array_equal(written == 255, (pixels[..., 3] == 0) & is_border)
    model = unite.load(run, settings={"INPUT_SCALE": scale})
    assert np.array_equal(written, model.predict(path)["seg"])


def test_a_videos_frames_are_read_at_a_stated_scale(run, tmp_path):
    pytest.importorskip("av")
    with closing(VideoWriter(path := tmp_path / "a.mp4", Fraction(10))) as video:
        video.write(0, squares(3, 3, 4)[0])
    frame, settings = np.asarray(next(iter(Video(path))).decode()), {"INPUT_SCALE": 0.75}
    unite.predict(run, path, out=tmp_path / "out", frames=True, settings=settings)
    written = np.asarray(Image.open(tmp_path / "out/seg/a/000000.png"))
    assert np.array_equal(written, unite.load(run, settings=settings).predict(frame)["seg"])
    assert (written == squares(3, 3, 4)[1]).mean() > 0.7


@pytest.mark.parametrize("most_whole", [10**9, 100])
def test_the_model_gives_what_predict_writes(run, tmp_path, monkeypatch, most_whole):
    rasterio = pytest.importorskip("rasterio")
    monkeypatch.setattr(parts, "_MOST_WHOLE", most_whole)
    pixels, mask = squares(3, 2, 3)
    pixels[:20] = 0
    grid = {"crs": "EPSG:32632", "transform": rasterio.Affine(1, 0, 500000, 0, -1, 5e6)}
    path = tmp_path / "field.tif"
    with rasterio.open(path, "w", "GTiff", 192, 128, 3, dtype="uint8", nodata=0, **grid) as file:
        file.write(pixels.transpose(2, 0, 1))
    unite.predict(run, path, out=tmp_path / "out")
    predicted = unite.load(run).predict(path, confidence=True)
    with rasterio.open(tmp_path / "out/seg/field.tif") as file:
        assert np.array_equal(file.read(1), predicted["seg"])
    assert (predicted["seg"][:20] == 255).all()
    assert not predicted["seg_confidence"][:20].any()
    assert (predicted["seg"] == mask)[20:].mean() > 0.7


@pytest.mark.skipif(torch.__version__ < "2.9", reason="exporting needs torch 2.9")
@pytest.mark.parametrize("name", ["window.onnx", "window.pt2", "any.onnx"])
@pytest.mark.slow("any", "window.onnx")
def test_an_export_describes_and_predicts_as_its_checkpoint(run, stored, tmp_path, name):
    onnx = pytest.importorskip("onnx")
    path = tmp_path / name
    command("export", run, "--out", path, *(["--size", *WINDOW] if "window" in name else []))
    if path.suffix == ".onnx":
        model = onnx.load(path)
        metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
        assert (metadata["window"], metadata["scale"]) == (WINDOW, 0.75)
        assert [output.name for output in model.graph.output] == ["seg"]
    else:
        assert list(torch.export.load(path).module()(torch.zeros(1, 3, *WINDOW))) == ["seg"]
    exported = load_trained(path, CPU, [Layer({}, "")])
    assert exported.record["features"] == stored.record["features"]
    assert exported.image_sizes == stored.image_sizes
    view = torch.from_numpy(MOSAIC[:40, :40]).permute(2, 0, 1)[None].float()
    maps = exported.described_map(view), described_map(stored.predictor.net, view)
    assert (descriptors(maps[0]) * descriptors(maps[1])).sum() > 0.999

    def predicted(trained, pixels, scale):
        image = torch.from_numpy(pixels).permute(2, 0, 1)
        predictor = (
            trained.raster_predictor(pixels.shape[:2], scale) if scale else trained.predictor
        )
        return predict_image(predictor, trained.tasks, image, CPU)["seg"]

    long, raster, sliver = MOSAIC[:SIDE, :300], MOSAIC[:130, :150], MOSAIC[:20, :90]
    for pixels, scale in ((long, None), (raster, AS_TRAINED), (sliver, AS_TRAINED)):
        ours, theirs = (predicted(trained, pixels, scale) for trained in (exported, stored))
        assert 0.2 < theirs.float().mean() < 0.8
        assert (ours == theirs).float().mean() > 0.995
