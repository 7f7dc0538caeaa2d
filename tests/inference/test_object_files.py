"""Objects in each format of `predict`, read by other libraries and again as labels."""

import csv
import json
import re
import shutil
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO
from pyogrio import raw
from rasterio import Affine, features
from scipy import ndimage

from tests.data.test_scenes import settings
from tests.support.commands import ROOT
from tests.support.datasets import save, validation_set
from tests.support.fields import wedges
from unite import accept
from unite.building import build, splits
from unite.data.sources import source_at
from unite.inference.objects import ObjectTable
from unite.inference.predict.journal import Origin
from unite.inference.predict.output_folder import OutputFolder
from unite.inference.writers import maps, writers_for
from unite.inference.writers.base import PredictedImage
from unite.inference.writers.outlines import polygons
from unite.tasks.instances import Instances
from unite.tasks.objects.decoding import decode, field_of
from unite.tasks.objects.flows import flow_targets
from unite.tasks.seg import Seg
from unite.utils.isolation import isolated

UTM = "EPSG:32633", Affine(0.05, 0, 5e5, 0, -0.05, 5e6)
COUNTABLE = ["=stone", "shell"]


def beach():
    """Return the ids and the classes of discs that touch, of a ring, and of two pieces."""
    rows, columns = np.mgrid[:120, :160]
    ids = np.zeros(rows.shape, np.int32)
    for number, (y, x) in enumerate([(20, 20), (20, 44), (41, 32), (60, 84), (112, 130)], start=1):
        ids[np.hypot(rows - y, columns - x) < 13] = number
    ids[np.abs(np.hypot(rows - 90, columns - 35) - 16) < 6] = 6
    ids[5:20, 100:115] = ids[30:45, 120:140] = 7
    classes = np.array([0, 2, 3, 2, 3, 2, 2, 3], np.uint8)
    seg = np.where(ids > 0, classes[ids], columns > 80).astype(np.uint8)
    seg[65:85, 120:140] = 2  # a countable class, but no object
    return ids, seg


def written(folder, form, ids, seg=None, first_class="background", grid=None):
    """Write ids as if they were predicted. Return each object's class and score."""
    folder.mkdir(exist_ok=True)
    names = [first_class, "water", *COUNTABLE]
    tasks = {} if seg is None else {"seg": Seg("seg", names)}
    tasks["instances"] = task = Instances("instances", COUNTABLE, segmentation=tasks.get("seg"))
    model = SimpleNamespace(
        tasks=tasks, task_class_names={"seg": names} if tasks.get("seg") else {}
    )
    table = ObjectTable(task.object_classes.of(ids, seg), np.linspace(0.25, 1, ids.max()))
    maps = {"seg": seg, "instances": ids}
    predictions = {name: torch.from_numpy(maps[name]) for name in tasks}
    with closing(OutputFolder(folder, writers := writers_for(model, [form]), False, False)) as out:
        for name, level in (("a", 0), ("b", 200)):
            pixels = np.full(ids.shape, level, np.uint8)
            if grid:
                path = folder / f"{name}.tif"
                with rasterio.open(path, "w", "GTiff", *ids.shape[::-1], 1, *grid, "uint8") as file:
                    file.write(pixels, 1)
            else:
                path = save(folder / f"{name}.png", pixels)
            rgb = torch.from_numpy(pixels).expand(3, -1, -1)
            image = PredictedImage(
                name, source_at(path), rgb, predictions, None, {"instances": table}
            )
            for writer in writers:
                out.write(writer, image, Origin(name))
    return [task.object_classes.names[c] for c in table.classes], table.scores.round(4).tolist()


def iou(this, that):
    return (this & that).sum() / (this | that).sum()


def test_coco_has_an_annotation_for_each_object_and_keeps_the_other_classes(tmp_path):
    ids, seg = beach()
    classes, scores = written(tmp_path, "coco", ids, seg)
    assert Counter(classes) == {"=stone": 4, "shell": 3}
    coco = COCO(path := tmp_path / "coco/annotations/instances_default.json")
    water, *objects = coco.imgToAnns[1]
    assert coco.cats[water["category_id"]]["name"] == "water"
    assert "score" not in water
    assert iou(coco.annToMask(water) > 0, seg == 1) > 0.98
    assert [coco.cats[one["category_id"]]["name"] for one in objects] == classes
    assert [one["score"] for one in objects] == scores
    for number, one in enumerate(objects, start=1):
        assert (one["object_id"], one["area"]) == (number, (ids == number).sum())
        assert iou(coco.annToMask(one) > 0, ids == number) > 0.9

    with (tmp_path / "instances/a.csv").open() as file:
        rows = [(int(r["id"]), r["class"], float(r["score"])) for r in csv.DictReader(file)]
    as_text = [name.replace("=", "'=") for name in classes]
    assert rows == list(zip(range(1, 8), as_text, scores, strict=True))

    # Without their records, the images that the file holds keep their scores.
    before = json.loads(path.read_text())["annotations"]
    model = SimpleNamespace(tasks={"seg": Seg("seg", ["x"])}, task_class_names={"seg": ["x"]})
    after = json.loads(writers_for(model, ["coco"])[-1].summarise({}, tmp_path)[0])["annotations"]
    assert [one.get("score") for one in after] == [one.get("score") for one in before]


def test_labelme_has_a_group_for_each_object_and_background_only_in_holes(tmp_path):
    ids, seg = beach()
    classes, scores = written(tmp_path, "labelme", ids, seg)
    shapes = json.loads((tmp_path / "labelme/a.json").read_text())["shapes"]
    groups = sorted((s["group_id"], s["label"], s["score"]) for s in shapes if s["group_id"])
    assert groups == [(n, classes[n - 1], scores[n - 1]) for n in [*range(1, 8), 7]]
    others = Counter(shape["label"] for shape in shapes if not shape["group_id"])
    assert others == {"water": 1, "_background_": 2}


@pytest.mark.parametrize("first_class", ["background", "sand", None])
@pytest.mark.parametrize("form", ["coco", "labelme"])
def test_polygons_are_read_back_as_the_same_objects(tmp_path, form, first_class):
    ids, seg = beach()
    written(tmp_path, form, ids, seg if first_class else None, first_class)
    assert accept(tmp_path / form, everything=True)
    countable = {"TASKS__instances__CLASSES": COUNTABLE} if first_class else {}
    sample = validation_set(tmp_path / form, tasks=["seg", "instances"], **countable).load(0)
    read = sample["instances"].numpy()
    assert read.max() == ids.max()
    for number in range(1, ids.max() + 1):
        match = np.bincount(read[ids == number].clip(min=0)).argmax()
        assert iou(read == match, ids == number) > 0.88
    if first_class:
        assert (sample["seg"].numpy() == seg).mean() > 0.96


@given(seed=st.integers(0, 999), holes=st.booleans())
def test_every_object_gets_a_polygon_however_small(seed, holes):
    noise = np.random.default_rng(seed).integers(0, 12, (7, 9))
    ids = np.unique(np.append(0, noise), return_inverse=True)[1][1:].reshape(noise.shape)
    outlines = polygons(np.zeros(ids.shape, "B"), ["background"], 0.5 * (not holes), holes, ids)
    assert {p.number for p in outlines if p.is_object} == set(range(1, ids.max() + 1))


@pytest.mark.parametrize("with_seg", [True, False])
@pytest.mark.parametrize("form", ["geojson", "gpkg"])
def test_a_feature_has_exactly_its_objects_pixels(tmp_path, monkeypatch, form, with_seg):
    monkeypatch.setattr(maps, "_STRIP_PIXELS", 1000)
    monkeypatch.setattr(maps, "_BATCH_BYTES", 2000)
    ids, seg = beach()
    ids[3, 60] = ids[4, 61] = ids[117, 70] = 8
    grid = UTM if form == "gpkg" else None
    classes, scores = written(tmp_path, form, ids, seg if with_seg else None, grid=grid)
    path = tmp_path / form / f"a.{form}"
    about, _, stored, columns = raw.read(path, columns=["class", "object_id", "score"])
    table, shapes = dict(zip(about["fields"], columns, strict=True)), shapely.from_wkb(stored)
    assert shapely.is_valid(shapes).all()
    order = table["object_id"].argsort()  # the region has none, and comes last
    assert table["class"][order].tolist() == classes + ["water"] * with_seg
    assert table["score"][order][:8].tolist() == scores
    transform = UTM[1] if grid else Affine.identity()
    numbered = zip(shapes[order], range(1, 10), strict=False)
    painted = features.rasterize(numbered, ids.shape, transform=transform)
    assert np.array_equal(painted, np.where((seg == 1) & with_seg, 9, ids))


@pytest.mark.parametrize("form", ["geojson", "gpkg"])
def test_features_are_read_back_as_the_same_objects(tmp_path, form):
    ids, seg = beach()
    written(tmp_path / "out", form, ids, seg, grid=UTM)
    for file in ("a.tif", f"{form}/a.{form}"):
        (tmp_path / "out" / file).rename(tmp_path / file.rpartition("/")[2])
    shutil.rmtree(tmp_path / "out")
    assert accept(tmp_path, "a.tif")
    with isolated():
        cfg = settings(
            tmp_path, MTL__TASKS=["seg", "instances"], TASKS__instances__CLASSES=COUNTABLE
        )
        frames, kind = (
            splits.training_as_labelled(cfg).frames,
            build.tasks(cfg)["instances"].label_kind,
        )
        seen = set()
        for index in range(len(frames)):
            block, read = frames.source(index), frames.label(index, "instances", kind, None)
            read = Image.fromarray(read[: block.filled[0], : block.filled[1]])
            read = read.resize(block.window[:1:-1], Image.Resampling.NEAREST)
            pairs = np.unique([block.window.cut(ids).ravel(), np.ravel(read)], axis=1)
            assert len(set(pairs[0])) == len(set(pairs[1])) == len(pairs.T)
            seen.update(pairs[0])
    assert seen == set(range(8))


def test_a_huge_photos_outlines_are_drawn_shrunk(tmp_path, monkeypatch):
    monkeypatch.setattr("unite.inference.writers.overlay._MOST_OUTLINED", 60 * 80)
    written(tmp_path, "overlay", *beach())
    sizes = [Image.open(tmp_path / f"overlay/{task}/a.jpg").size for task in ("instances", "seg")]
    assert sizes == [(80, 60), (160, 120)]


@pytest.mark.parametrize("count", [65535, 65536, 200_000])
def test_ids_never_wrap(tmp_path, count, caplog):
    ids = np.arange(-1, 500 * 402 - 1, dtype=np.int32).reshape(500, 402)
    ids[ids > count] = 0
    (task := Instances("instances")).write(torch.from_numpy(ids), path := tmp_path / "a.png")
    stored = np.asarray(Image.open(path))
    assert (stored.dtype == np.uint16) == (count < 2**16) == (not caplog.text)
    assert np.array_equal(stored @ [1, 256, 65536] if stored.ndim == 3 else stored, ids.clip(min=0))
    assert np.array_equal(task.read(path), ids.clip(min=0))


@pytest.mark.parametrize("seed", range(3))
def test_the_manuals_recipe_decodes_as_unite_does(seed):
    recipe = {}
    exec(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs/exported-models.md").read_text(), re.S)[0],
        recipe,
    )
    output = flow_targets(torch.from_numpy(beach()[0])[None])[0, :3].numpy()
    output[0] = 8 * output[0] - 4
    noise = np.random.default_rng(seed).normal(size=output.shape) * [[[20]], [[1]], [[1]]]
    output = ndimage.gaussian_filter(output + noise, (0, 1.5, 1.5))
    ids, scores = recipe["decode"](output)
    expected = decode(field_of(torch.from_numpy(output)[None])[0].numpy())
    assert len(scores) == len(expected.scores) >= 5  # the discs
    assert (ids != expected.ids).sum() < 0.01 * (ids > 0).sum()
    np.testing.assert_allclose(scores, expected.scores, atol=0.01)
    disc = np.hypot(*np.indices((96, 96)) - 48) < 45
    assert np.array_equal(recipe["decode"](wedges(disc, (48, 48), 7, 4 + seed)[0].numpy())[0], disc)
    assert not recipe["decode"](-np.ones((3, 5, 6)))[0].any()
