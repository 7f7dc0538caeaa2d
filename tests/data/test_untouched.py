"""A prediction is no label until somebody corrects or accepts it, wherever it is copied to."""

import json
import shutil
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pyogrio import raw

import unite as api
from tests.support.commands import refusal, unite
from tests.support.datasets import save
from tests.support.photos import add, photo, sides
from tests.support.scenes import texture, write_map
from unite.data.labels import ClassMap
from unite.data.layouts.folder import Folder
from unite.data.marks import UNTOUCHED, fits_its_mark
from unite.data.marks.checksums import Rows
from unite.data.marks.pixels import mark
from unite.data.marks.polygons import are_nudged, nudged
from unite.data.scenes.frames import SceneOptions
from unite.data.sources import source_at
from unite.inference.predict.journal import Origin
from unite.inference.predict.output_folder import OutputFolder
from unite.inference.writers import writers_for
from unite.inference.writers.base import PredictedImage
from unite.tasks.seg import Seg
from unite.utils.errors import UserError
from unite.utils.isolation import isolated

NAMES = ["background", "wéed", "crop"]
STEMS = ["a", "b", "c", "empty"]
FORMS = ["png", "labelme", "coco", "tif", "geojson", "gpkg"]
ON_A_MAP = FORMS[3:]
COCO = "annotations/instances_default.json"


def mask_of(stem):
    mask = np.zeros((64, 96), np.uint8)
    if stem != "empty":
        mask[5:30, 0 : 20 + 9 * STEMS.index(stem)], mask[40:, 50:90] = 1, 2
        mask[10:15, 5:12] = 0
    return mask


def predicted(folder, form):
    """Return a data set of predictions. It is a copy, without the journal and the records."""
    data, out = folder / "data", folder / "out"
    model = SimpleNamespace(tasks={"seg": Seg("seg", NAMES)}, task_class_names={"seg": NAMES})
    writer = writers_for(model, [] if form == "tif" else [form])[
        0 if form in ("png", "tif") else -1
    ]
    with closing(OutputFolder(out, [writer], overwrite=False, frames=False)) as output:
        for number, stem in enumerate(STEMS):
            path = folder / "images" / f"{stem}.{'tif' if form in ON_A_MAP else 'png'}"
            if form in ON_A_MAP:
                write_map(path, texture(64, 96, number), corner=(100 * number, 0))
            else:
                save(path, np.asarray(photo(number)))
            classes = {"seg": torch.from_numpy(mask_of(stem))}
            output.write(writer, PredictedImage(stem, source_at(path), None, classes), Origin(stem))
    if form in ("labelme", "coco"):
        return shutil.copytree(out / form, data)
    shutil.copytree(folder / "images", data / "images")
    shutil.copytree(out / ("seg" if form in ("png", "tif") else form), data / "seg")
    (data / "class_names.txt").write_text("\n".join(NAMES), "utf-8")
    return data


def file_of(data, form, stem):
    return data / {"coco": COCO, "labelme": f"{stem}.json"}.get(form, f"seg/{stem}.{form}")


@isolated()
def opened(data):
    """Return the masks that train by their images' stems, and all that is said of the folder."""
    try:
        frames = Folder(data, scenes=SceneOptions(side=96)).open("train", ["seg"])
    except UserError as error:
        return {}, str(error)
    masks = {
        frames.source(i).name.split("/")[-1].split(".")[0]: frames.label(
            i, "seg", ClassMap(3), None
        )
        for i in range(len(frames))
    }
    return masks, "\n".join([*frames.problems, *frames.warnings])


def edit_json(path, edit):
    content = json.loads(path.read_text("utf-8-sig"))
    content = edit(content) or content
    text = json.dumps(content, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    path.write_bytes(text.encode("utf-8-sig"))


def as_labelme_saves(content):
    """It embeds the photo, fills in every field of a shape, and puts unknown keys last."""
    shapes = [{"description": "", "mask": None} | shape for shape in content["shapes"]]
    known = {"version": "5.8.1", "flags": content["flags"], "shapes": shapes}
    known["imageData"] = "A" * 10_000
    return known | {key: value for key, value in content.items() if key not in known}


def as_cvat_exports(content):
    """It keeps only the classes and the corners, in single precision, and numbers all anew."""
    images = [
        {"id": one["id"] + 7, **{key: one[key] for key in ("file_name", "height", "width")}}
        for one in content["images"]
        if "empty" not in one["file_name"]
    ]
    annotations = [
        {
            "id": number,
            "image_id": one["image_id"] + 7,
            "category_id": one["category_id"],
            "segmentation": [
                np.float32(ring).astype(float).round(2).tolist() for ring in one["segmentation"]
            ],
        }
        for number, one in enumerate(content["annotations"][::-1])
    ]
    return {"categories": content["categories"], "images": images, "annotations": annotations}


def rewrite_shapes(path, kept=slice(None), new_path=None):
    about, _, polygons, columns = raw.read(path)
    path.unlink()
    columns = [column[kept] for column in columns]
    more = {"crs": about["crs"], "geometry_type": "Unknown", "encoding": "UTF-8"}
    raw.write(new_path or path, polygons[kept], columns, about["fields"], **more)


def save_again(path, form):
    if form == "png":
        Image.open(path).copy().save(path)
    elif form == "tif":
        rasterio.shutil.copy(path, path.with_name("copy"), driver="GTiff", compress="lzw")
        path.with_name("copy").replace(path)
    elif form in ON_A_MAP:
        rewrite_shapes(path)
    else:
        edit_json(path, {"labelme": as_labelme_saves, "coco": as_cvat_exports}[form])


def correct(path, form):
    """Make the least change to the image `a`."""
    if form == "png":
        image = Image.open(path).copy()
        image.putpixel((0, 0), 2)
        image.save(path)
    elif form == "tif":
        with rasterio.open(path, "r+") as file:
            file.write(np.full((1, 1), 2, np.uint8), 1, window=((0, 1), (0, 1)))
    elif form == "gpkg":
        rewrite_shapes(path, slice(1, None))
    elif form == "geojson":
        edit_json(path, lambda c: c["features"][0]["properties"].update({"class": "background"}))
    elif form == "labelme":
        edit_json(path, lambda content: content["shapes"][0]["points"][0].__setitem__(0, 51))
    else:
        content = json.loads(path.read_text("utf-8-sig"))
        (image,) = (one["id"] for one in content["images"] if one["file_name"] == "a.png")
        annotation = next(one for one in content["annotations"] if one["image_id"] == image)
        annotation["segmentation"][0][0] += 1
        path.write_text(json.dumps(content))


@pytest.mark.parametrize("form", FORMS)
def test_only_what_is_corrected_or_accepted_is_a_label(tmp_path, form):
    masks, said = opened(data := predicted(tmp_path, form))
    assert not masks
    assert said.startswith(f"Left out {UNTOUCHED}: 4, as in {file_of(data, form, 'a')}. No other")

    for path in {file_of(data, form, stem) for stem in "abc"}:
        before = path.read_bytes()
        save_again(path, form)
        assert form == "png" or path.read_bytes() != before
    assert not opened(data)[0]

    correct(file_of(data, form, "a"), form)
    masks, said = opened(data)
    assert list(masks) == ["a"]
    assert f"{UNTOUCHED}: {2 if form == 'coco' else 3}" in said

    assert f"Accepted b, in {file_of(data, form, 'b')}" in unite("accept", data, "b.png").stdout
    masks, _ = opened(data)
    assert list(masks) == ["a", "b"]
    is_right = masks["b"][:64] == mask_of("b")  # since a map's block is padded to a square
    assert is_right.mean() > 0.98 if form in ("labelme", "coco") else is_right.all()


@pytest.mark.parametrize("form", FORMS)
def test_all_are_accepted_only_on_request(tmp_path, form):
    data = predicted(tmp_path, form)
    assert "4 images, such as a. Name those that are right, or give --all" in refusal(
        "accept", data
    )
    assert "no untouched prediction of d, so nothing" in refusal("accept", data, "a", "d")
    assert [one["image"] for one in api.accept(data, everything=True)] == STEMS
    masks, said = opened(data)
    assert list(masks) == STEMS
    assert UNTOUCHED not in said
    assert "holds no untouched predictions" in unite("accept", data, "--all").stdout
    if form == "gpkg":
        with closing(sqlite3.connect(file_of(data, form, "a"))) as database:
            assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_tick_in_labelme_accepts_a_file_and_so_does_emptying_it(tmp_path):
    data = predicted(tmp_path, "labelme")
    edit_json(data / "b.json", lambda content: content["flags"].update(accepted=True))
    edit_json(data / "c.json", lambda content: content["shapes"].clear())
    assert list(opened(data)[0]) == ["b", "c"]


def test_polygons_keep_their_mark_as_a_shapefile(tmp_path):
    data = predicted(tmp_path, "geojson")
    for stem in "ab":
        rewrite_shapes(data / f"seg/{stem}.geojson", new_path=data / f"seg/{stem}.shp")
    assert api.accept(data / "seg/b.shp") == [{"image": "b", "file": str(data / "seg/b.shp")}]
    assert list(opened(data)[0]) == ["b"]


def test_neither_training_nor_validation_gets_a_prediction(tmp_path):
    data, root = predicted(tmp_path, "png"), tmp_path / "mine"
    for number, split in enumerate(["train", "train", "val"], start=10):
        add(root, f"{number}.png", photo(number), split, names=NAMES)
    for stem, split in (("a", "train"), ("b", "val")):
        for part in ("images", "seg"):
            shutil.copy(data / part / f"{stem}.png", root / split / part)
    mark(save(root / "train/depth/a.npy", np.ones((64, 96), np.float32)))
    assert sides(root) == [["10.png", "11.png"], ["12.png"]]
    found = api.check(root)
    assert f"{UNTOUCHED}: 1, as in {root / 'val/seg/b.png'}" in str(found["warnings"])
    assert found["files"]["unused"][UNTOUCHED] == [
        "train/depth/a.npy",
        "train/seg/a.png",
        "val/seg/b.png",
    ]


def test_a_name_that_two_images_have_needs_its_folder(tmp_path):
    for name in ("monday/seg/a.png", "monday/instances/a.png", "friday/seg/a.png"):
        mark(save(tmp_path / name, mask_of("a")))
    assert "Give its folder too" in refusal("accept", tmp_path, "a")
    assert len(api.accept(tmp_path / "monday", "a")) == 2
    assert len(api.accept(tmp_path, "friday/seg/a.png")) == 1


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("edge.png", (9, 7), np.uint8),
        ("ids.png", (9, 7), np.uint16),
        ("normal.png", (9, 7, 3), np.uint8),
        ("normal.npy", (9, 7, 3), np.float32),
    ],
)
def test_a_mark_changes_no_value(tmp_path, name, shape, dtype):
    values = np.random.default_rng(0).integers(60_000, size=shape).astype(dtype)
    read = np.load if name.endswith(".npy") else Image.open
    path = save(tmp_path / name, values)
    assert fits_its_mark(path) is None
    mark(path)
    assert fits_its_mark(path)
    assert np.array_equal(read(path), values)
    api.accept(path)
    assert fits_its_mark(path) is None
    assert np.array_equal(read(path), values)


@given(st.integers(0, 2**32), st.integers(1, 6))
def test_nudged_corners_stay_near_and_show_any_change(seed, n_rings):
    random = np.random.default_rng(seed)
    rings = [("a", random.integers(0, 60, (random.integers(3, 9), 2)) / 2) for _ in range(n_rings)]
    moved = [("a", points) for points in nudged(rings)]
    for (_, before), (_, after) in zip(rings, moved, strict=True):
        assert abs(after - before).max() < 0.045
        assert 0 <= after.min() <= after.max() <= 29.5
    assert are_nudged([(name, np.roll(points, 1, 0)[::-1]) for name, points in moved[::-1]])
    assert not are_nudged(rings)
    assert not are_nudged([("a", points + random.random(points.shape)) for _, points in rings])
    assert not are_nudged([("b", moved[0][1]), *moved[1:]])
    assert not are_nudged(moved[1:])


@given(st.integers(1, 8), st.integers(1, 10))
def test_a_rasters_checksum_ignores_its_blocks(row, column):
    values, whole, in_blocks = texture(9, 11), Rows(9), Rows(9)
    whole.add(0, values)
    for top, rows in ((0, values[:row]), (row, values[row:])):
        in_blocks.add(top, rows[:, :column])
        assert in_blocks.checksum != whole.checksum
        in_blocks.add(top, rows[:, column:])
    assert in_blocks.checksum == whole.checksum
