"""Videos, point clouds, and polygons for annotation tools."""

import json

import av
import hypothesis
import numpy as np
import pytest
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO
from scipy import ndimage

import unite
from tests.support.commands import CONST, TINY_SETTINGS, refusal
from tests.support.commands import unite as command
from tests.support.datasets import TIMES, film, frame, save, settings, validation_set
from tests.support.oracles import seg_metrics
from tests.support.predictions import write_masks
from unite.inference.writers.outlines import polygons

POLYGON_FORMATS = ("coco", "labelme")


@pytest.mark.parametrize("turn", [0, -90])
def test_a_video_gives_overlays_and_on_request_each_frames_files(tiny_run, tmp_path, turn):
    pictures, out = [frame(index, (45, 64))["image"] for index in range(5)], tmp_path / "out"
    path = film(tmp_path / "my walk.MOV", [np.rot90(p, -turn // 90) for p in pictures], turn)
    assert "Predicted 1 video" in command("predict", tiny_run, path, "--out", out).stdout
    assert sorted(p.relative_to(out).as_posix() for p in out.glob("*/*")) == [
        "normal/my walk.mp4",
        "seg/my walk.mp4",
    ]
    assert "predictions already" in command("predict", tiny_run, path, "--out", out).stderr
    unite.predict(tiny_run, path, out, frames=True)
    model = unite.load(tiny_run)
    with av.open(out / "normal/my walk.mp4") as container:
        shown = list(container.decode(video=0))
    assert [round(1000 * own.time) for own in shown] == TIMES
    for index, picture in enumerate(pictures):
        expected = model.predict(picture)
        assert (
            np.asarray(Image.open(out / f"seg/my walk/{index:06d}.png")) == expected["seg"]
        ).all()
        grey = np.asarray(Image.fromarray(picture).convert("L"))[..., None]
        blend = 0.4 * grey + 0.6 * 127.5 * (expected["normal"] + 1)
        assert np.abs(shown[index].to_ndarray(format="rgb24")[:45] - blend).mean() < 8


def test_a_damaged_video_is_named_and_the_other_inputs_are_predicted(tiny_run, tmp_path):
    (tmp_path / "a.mp4").write_text("no film")
    photo, out = save(tmp_path / "b.png", frame(0)["image"]), tmp_path / "out"
    message = refusal("predict", tiny_run, tmp_path / "a.mp4", photo, "--out", out)
    assert "a.mp4 cannot be read as a video" in message
    assert {path.stem for path in out.glob("*/*")} == {"b"}


def test_a_point_cloud(tiny_run, tmp_path):
    own = TINY_SETTINGS | {"MTL.TASKS": ["seg", "normal", "depth"], "BASE_LR": 0.01}
    run = unite.train(CONST, tmp_path / "run", settings=own, batches=6, batch_size=2)
    photo, camera = save(tmp_path / "a.png", frame(0)["image"]), {"CAMERA": [50, 60, 20, 22]}
    for model, given_camera in ((run, {}), (tiny_run, camera)):
        with pytest.raises(
            unite.UserError, match="needs a model with a depth task, and the camera"
        ):
            unite.predict(model, photo, tmp_path / "out", formats="ply", settings=given_camera)
    unite.predict(run, photo, tmp_path / "out", formats="ply", settings=camera)
    header, _, content = (tmp_path / "out/ply/a.ply").read_bytes().partition(b"end_header\n")
    lines = [line.split() for line in header.decode().splitlines()]
    types = [(w[2], {"float": "<f4", "uchar": "B"}[w[1]]) for w in lines if w[0] == "property"]
    points, expected = (
        np.frombuffer(content, types).reshape(40, 48),
        unite.load(run, settings=camera).predict(photo),
    )
    assert ["element", "vertex", "1920"] in lines
    assert ["comment", "seg", "5", "'column'"] in lines
    rows, columns = np.mgrid[:40, :48]
    np.testing.assert_allclose(50 * points["x"] / points["y"] + 20, columns, atol=1e-3)
    np.testing.assert_allclose(22 - 60 * points["z"] / points["y"], rows, atol=1e-3)
    for names, values in (
        (["y"], expected["depth"][..., None]),
        (["class"], expected["seg"][..., None]),
        (["nx", "ny", "nz"], expected["normal"]),
        (["red", "green", "blue"], frame(0)["image"]),
    ):
        assert (np.dstack([points[name] for name in names]) == values).all()

    # A model whose labels had other axes gives normals that are square to the points' surface.
    unite.export(run, model := tmp_path / "model.pth")
    (state := torch.load(model, weights_only=True))["unite"]["normal_axes"] = "those of the labels"
    torch.save(state, model)
    unite.predict(model, photo, tmp_path / "other", formats="ply", settings=camera)
    content = (tmp_path / "other/ply/a.ply").read_bytes().partition(b"end_header\n")[2]
    points = np.frombuffer(content, types).reshape(40, 48)
    places, normals = (np.dstack([points[start + axis] for axis in "xyz"]) for start in ("", "n"))
    square = np.cross(np.gradient(places, axis=0), np.gradient(places, axis=1))
    assert np.median((square * normals).sum(2) / np.linalg.norm(square, axis=2)) > 0.98


@pytest.mark.parametrize("form", POLYGON_FORMATS)
@hypothesis.settings(max_examples=3)
@given(seed=st.integers(0, 999), first=st.sampled_from(["background", "wall"]))
@hypothesis.example(seed=141, first="background")
def test_polygons_are_read_back_within_a_few_points(tmp_path_factory, form, seed, first):
    """Blobs, with holes, and islands in the holes."""
    noise = np.random.default_rng(seed).normal(size=(4, 240, 320))
    mask = ndimage.gaussian_filter(noise, (0, 14, 14)).argmax(0).astype("B")
    for reach, number in ((60, 1), (40, 0), (20, 1)):
        mask[np.hypot(*(np.mgrid[:240, :320] - 120)) < reach] = number

    def written_and_read():
        root = tmp_path_factory.mktemp(form)
        images = {"x": (mask * 60, mask), "y": (255 - mask * 60, mask)}
        write_masks(root, form, [first, "a", "b", "c"], images)
        assert len(unite.accept(root / form, everything=True)) == 2
        return validation_set(root / form, tasks=["seg"]).load(0)["seg"].numpy()

    with pytest.MonkeyPatch.context() as patch:  # move no border
        patch.setattr("unite.inference.writers.outlines._OF_THE_WIDTH", 0)
        assert seg_metrics(mask, written_and_read())["mIoU"] > 98

    # As shipped, they are simplified to be corrected by hand. That leaves an mIoU of about 95.
    read = written_and_read()
    assert (read == 255).mean() < 0.01
    assert (read == mask).mean() > 0.96  # since a border may move by two pixels
    areas = [np.bincount(ids.ravel(), minlength=4)[:4] for ids in (read, mask)]
    assert areas[0] == pytest.approx(areas[1], rel=0.04)


def test_polygons_are_few_and_simple_but_small_things_stay():
    rng, (rows, columns) = np.random.default_rng(0), np.mgrid[:480, :640]
    rough = ndimage.gaussian_filter(rng.normal(size=rows.shape), 1.5)
    scene = (np.hypot(rows - 240, columns - 320) + 6 * rough < 150).astype("B")
    for row, column in rng.integers(20, 80, (8, 2)):
        scene[row, 7 * column : 7 * column + 5] = 2
    (disc,) = polygons(scene, ["background", "disc", "speck"])
    assert len(disc.points) <= 32
    assert np.abs(np.hypot(*(disc.points - [320.5, 240.5]).T) - 150).max() < 4

    thirds = np.digitize(columns + 20 * rough + 30 * np.sin(rows / 40), [200, 400]).astype("B")
    shapes = shapely.make_valid([shapely.Polygon(p.points) for p in polygons(thirds, "abc")])
    assert shapely.union_all(shapes).area == pytest.approx(thirds.size, abs=1)  # so no gap opens

    cells = (np.hypot(rows % 60 - 30, columns % 80 - 40) < 5).astype("B")
    found = [p.points.T for p in polygons(cells, ["background", "cell"])]
    assert len(found) == 64
    areas = [abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 for x, y in found]
    assert sum(areas) == pytest.approx(cells.sum(), rel=0.03)


def test_the_commands_polygons_open_in_cocos_library_and_train_the_next_run(tiny_run, tmp_path):
    exif, out = Image.Exif(), tmp_path / "out"
    exif[0x112] = 6
    photos = [
        save(tmp_path / "a.jpg", frame(0, (120, 160))["image"]),
        save(tmp_path / "b.jpg", frame(1, (120, 160))["image"], exif=exif),
    ]
    command("predict", tiny_run, *photos, "--out", out, "--format", "coco", "--format", "labelme")
    export = COCO(out / "coco/annotations/instances_default.json")
    assert [own["height"] for own in export.imgs.values()] == [120, 160]
    assert all(export.annToMask(own).any() for own in export.anns.values())
    assert (out / "labelme/a.jpg").read_bytes() == photos[0].read_bytes()
    content = json.loads((out / "labelme/b.json").read_text())
    assert Image.open(out / "labelme" / content["imagePath"]).size == (120, 160)
    for form in POLYGON_FORMATS:
        assert len(unite.accept(out / form, everything=True)) == 2
        own = settings(out / form, tasks=["seg"])
        assert unite.score(CONST, out, settings=own)["pixel_acc"] > 97


def test_a_large_images_arrays_lie_in_files_and_give_the_same(tiny_run, monkeypatch):
    model, photo = unite.load(tiny_run), frame(0, (90, 70))["image"]
    expected = model.predict(photo)
    monkeypatch.setattr("unite.utils.paging._IN_MEMORY", 1)
    monkeypatch.setattr("unite.data.sources.inputs._STRIP", 1000)
    np.testing.assert_equal(model.predict(photo), expected)
