"""Which depth and camera give an image its true sizes, and when it gets none."""

import json

import numpy as np
import pytest
from PIL import ExifTags, Image

import unite
from tests.support.commands import CONST, TINY_SETTINGS
from tests.support.datasets import save
from unite.data.sources import as_source
from unite.inference.measure.cameras import DepthCondition, camera_beside
from unite.measuring.tables import read_rows

SIZE = 40, 48
CAMERA = [38.4, 38.4, 23.5, 19.5]  # that of the rooms, on which the run was trained
WALL = 40 * 48 * (2 / 38.4) ** 2  # square metres that fill the view at 2 m


def write_camera(path, focal=38.4, size=SIZE, **more):
    centre = {"cx": (size[1] - 1) / 2, "cy": (size[0] - 1) / 2, "height": size[0], "width": size[1]}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"fx": focal, "fy": focal, **centre, **more}))


def write_photo(path, size=SIZE, millimetres=None, orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    if millimetres:
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = millimetres
    pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, exif=exif)
    return path


def write_wall(path, steps=2000):
    save(path, np.full(SIZE, steps, np.uint16))


def seen(rows):
    """Return the depth that some class rows name, and the sum of their surfaces."""
    (depth,) = {row.get("depth") for row in rows}
    return depth, sum(row.get("surface_m2") or 0 for row in rows)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A model of classes, normals and depth, whose settings hold its training camera."""
    settings = TINY_SETTINGS | {"MTL.TASKS": ["seg", "normal", "depth"], "CAMERA": CAMERA}
    folder = tmp_path_factory.mktemp("sizes") / "run"
    unite.train(CONST, folder, settings=settings, batches=1, batch_size=2)
    return folder


@pytest.fixture(scope="module")
def model(run):
    return unite.load(run)


def test_a_sensors_depth_wins_and_follows_its_file(run, tmp_path, caplog):
    photos, out = tmp_path / "photos", tmp_path  # so that predicted depth lies beside the photos
    for name in "ab":
        write_photo(photos / f"{name}.jpg")
    write_camera(tmp_path / "camera.json")
    write_wall(tmp_path / "depth/a.png")

    def by_image(rows):
        rows = list(rows)
        return [seen([row for row in rows if row["image"] == name]) for name in ("a.jpg", "b.jpg")]

    unite.predict(run, [photos], out, formats=["csv"])
    sensed, predicted = by_image(read_rows(out / "images.csv"))
    assert sensed == ("sensor", pytest.approx(WALL, rel=1e-3))
    assert predicted[0] == "predicted"
    assert predicted[1] > 0
    assert "from a sensor's depth" in caplog.text
    assert "from the model's predicted" in caplog.text
    assert {row["depth"] for row in read_rows(out / "totals.csv")} == {"predicted, sensor"}

    write_wall(tmp_path / "depth/a.png", 4000)
    for _ in range(2):  # the second time, both images are measured again from their files
        sensed, again = by_image(unite.measure(out).images)
        assert sensed == ("sensor", pytest.approx(4 * WALL, rel=1e-3))
        assert again == ("predicted", pytest.approx(predicted[1], rel=1e-4))
        write_camera(tmp_path / "camera.json", depth_scale=0.001)
    unite.predict(run, [photos], out, formats=["csv"])
    assert by_image(read_rows(out / "images.csv"))[0][1] == pytest.approx(4 * WALL, rel=1e-3)


@pytest.mark.parametrize(
    ("photo", "camera", "words"),
    [
        ({}, None, "Its camera is not known"),  # though the run stores one
        ({}, {"focal": 45}, "Its field of view is 56° across"),
        ({"size": (40, 40)}, {"size": (40, 40)}, "Its field of view is 55° across and 55° down"),
        ({"size": (48, 40)}, {"size": (48, 40)}, "Its field of view is 55° across and 64° down"),
        ({"size": (30, 36)}, {}, "only resized, that is --set 'CAMERA=[28.8, 28.8, 17.5, 14.5]'"),
        ({"size": (80, 96)}, {"width": 0}, "has its centre at x=23.5"),
        ({"millimetres": 50}, {}, "EXIF data gives a focal length of 72 pixels"),
        ({}, {"fx": "wide"}, "camera.json"),
    ],
)
def test_predicted_depth_is_refused_for_another_camera(
    model, tmp_path, caplog, photo, camera, words
):
    if camera is not None:
        write_camera(tmp_path / "camera.json", **camera)
    tables = model.measure(write_photo(tmp_path / "a.jpg", **photo))
    assert seen(tables.images) == ("refused", 0)
    assert words in caplog.text
    assert sum(row["area"] for row in tables.images) == np.prod(photo.get("size", SIZE))
    assert {(row["surface_m2"], row["distance_m"]) for row in tables.objects} == {(None, None)}


def test_predicted_depth_holds_for_the_training_view_at_any_resolution(model, tmp_path):
    write_camera(tmp_path / "camera.json", focal=60)
    write_camera(tmp_path / "camera/a.json", focal=57.6, size=(60, 72))
    photo = write_photo(tmp_path / "photos/a.jpg", (60, 72), millimetres=27)
    depth, surface = seen(model.measure(photo).images)
    assert depth == "predicted"
    assert surface > 0


def test_a_stated_camera_counts_but_not_at_another_scale(run, tmp_path, caplog):
    photo = write_photo(tmp_path / "a.jpg")
    for more, depth in (({}, "predicted"), ({"INPUT_SHORT_SIDE": 66}, "refused")):
        model = unite.load(run, settings={"CAMERA": CAMERA, **more})
        assert seen(model.measure(photo).images)[0] == depth
    assert "only at the training images' scale" in caplog.text


def test_a_model_must_know_its_camera_and_see_its_size(tmp_path):
    with pytest.raises(unite.UserError, match="not known for this model"):
        DepthCondition().check_model()
    write_camera(tmp_path / "camera.json")
    image = as_source(write_photo(tmp_path / "a.jpg"))
    with pytest.raises(unite.UserError, match="shorter side of 80 pixels"):
        DepthCondition(fields_of_view=[[64, 55]], short_side=80).check(camera_beside(image), image)


def test_a_sensors_depth_holds_for_any_camera_and_in_its_unit(model, tmp_path):
    write_camera(tmp_path / "camera.json", focal=76.8, depth_scale=0.0001)
    depth = np.full(SIZE, 20000, np.uint16)
    depth[:4] = 65535
    tables = model.measure(write_photo(tmp_path / "a.jpg"), depth=depth)
    assert seen(tables.images) == ("sensor", pytest.approx(WALL / 4, rel=0.02))


@pytest.mark.parametrize(
    ("depth", "orientation", "words"),
    [
        (np.ones((20, 24)), 1, "its depth has the shape (20, 24)"),
        (np.ones(SIZE, np.uint8), 1, "has 8 bits"),
        (np.ones(SIZE), 3, "EXIF rotation"),
    ],
)
def test_bad_depth_is_not_replaced_by_the_predicted(
    model, tmp_path, caplog, depth, orientation, words
):
    write_camera(tmp_path / "camera.json")
    tables = model.measure(write_photo(tmp_path / "a.jpg", orientation=orientation), depth=depth)
    assert seen(tables.images) == ("refused", 0)
    assert words in caplog.text


def test_arrays_have_true_sizes_only_with_depth_and_a_camera(caplog):
    caplog.set_level("INFO", "unite")
    mask = np.zeros(SIZE, bool)
    mask[4:16, 30:42] = True
    (row,) = unite.measure(mask, depth=np.full(SIZE, 2.0), settings={"CAMERA": CAMERA}).objects
    place = [12 * 2 / 38.4, 2, 10 * 2 / 38.4]
    assert row["surface_m2"] == pytest.approx((12 * 2 / 38.4) ** 2, rel=1e-3)
    assert [row["right_m"], row["ahead_m"], row["up_m"]] == pytest.approx(place, abs=1e-3)
    assert (row["area"], row["unit"], row["depth"]) == (144, "px", "sensor")
    assert "PIXEL_SIZE" not in caplog.text
    assert "depth" not in unite.measure(mask).objects[0]
    assert "PIXEL_SIZE" in caplog.text
    assert seen(unite.measure(mask, depth=np.full(SIZE, 2.0)).images) == ("refused", 0)
    assert "its camera is not known. Add --set CAMERA" in caplog.text


def test_a_data_sets_labels_are_measured_with_its_depth(tmp_path):
    for name in "abc":
        write_photo(tmp_path / f"images/{name}.jpg")
        save(tmp_path / f"seg/{name}.png", np.eye(*SIZE, dtype=np.uint8).cumsum(1, np.uint8))
    for name in "ab":
        write_wall(tmp_path / f"depth/{name}_depth.png")
    (tmp_path / "class_names.txt").write_text("wall\ndoor\n")
    write_camera(tmp_path / "camera.json")
    tables = unite.measure(tmp_path, settings={"MTL.TASKS": ["seg", "depth"]})
    assert seen(tables.images[:4]) == ("sensor", pytest.approx(2 * WALL, rel=1e-3))
    assert seen(tables.images[4:]) == (None, 0)
    assert [row["surface_m2"] for row in tables.totals] == [None, None]
