"""Predicting and exporting with a model that tells objects apart."""

import csv
import json

import av
import numpy as np
import pytest
import torch
from PIL import Image

import unite
from tests.support.commands import CONST, TINY_SETTINGS
from tests.support.datasets import film, frame, save
from unite.data.synthetic.rooms import CLASS_NAMES
from unite.inference.export import export_check
from unite.inference.export.deployable import Form
from unite.inference.trained import checkpoint_path, exported_predictor, load_trained
from unite.modules import UNITENet
from unite.settings.layers import Layer
from unite.tasks.colours import class_colours
from unite.tasks.instances import Instances
from unite.tasks.objects import drawing
from unite.tasks.objects.flows import flow_targets
from unite.utils.errors import RunError

COUNTABLE = list(CLASS_NAMES[3:5])
SETTINGS = TINY_SETTINGS | {"MTL.TASKS": ["seg", "instances", "depth"], "INPUT_SHORT_SIDE": 0}
SETTINGS |= {"TASKS.instances.CLASSES": COUNTABLE, "ROOMS.N_TRAIN": 2, "ROOMS.N_VAL": 2}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objects") / "run"
    return unite.train(CONST, folder, settings=SETTINGS, batches=1, batch_size=2).path


@pytest.fixture
def discs(monkeypatch):
    """Three discs' ids, and their picture. The network reads its outputs from the colours."""

    def head_outputs(self, image, frozen=None):
        classes = (image[:, :1] - 40 * torch.arange(len(CLASS_NAMES))[:, None, None]).abs()
        flows = torch.cat([image[:, :1] - 60, image[:, 1:] / 127 - 1], 1)
        return {"seg": -classes, "instances": flows, "depth": 0 * image[:, :1] + 1}

    monkeypatch.setattr(UNITENet, "head_outputs", head_outputs)
    rows, columns = np.mgrid[:120, :144]
    ids = np.zeros(rows.shape, np.int32)
    for number, (y, x) in enumerate([(20, 20), (24, 42), (70, 100)], start=1):
        ids[np.hypot(rows - y, columns - x) < 13] = number
    flows = flow_targets(torch.from_numpy(ids)[None])[0, 1:3].numpy()
    return ids, np.dstack([40 * np.array([0, 3, 4, 3])[ids], *(127 * flows + 127)]).astype("B")


def test_the_files_and_the_arrays_hold_the_same_objects(run, discs, tmp_path):
    ids, picture = discs
    photo, out, camera = save(tmp_path / "a.png", picture), tmp_path / "out", [100, 100, 72, 60]
    result = unite.load(run).predict(photo)
    assert np.array_equal(result["instances"], ids)
    assert result["instances_classes"].tolist() == [*COUNTABLE, COUNTABLE[0]]
    assert (result["instances_scores"] > 0.8).all()

    unite.predict(run, photo, out, formats=["coco", "ply"], settings={"CAMERA": camera})
    assert np.array_equal(Image.open(out / "instances/a.png"), ids)
    with (out / "instances/a.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["class"] for row in rows] == result["instances_classes"].tolist()
    coco = json.loads((out / "coco/annotations/instances_default.json").read_text())
    scores = [entry["score"] for entry in coco["annotations"] if "score" in entry]
    assert scores == [float(row["score"]) for row in rows]
    np.testing.assert_allclose(scores, result["instances_scores"], atol=1e-4)
    header, _, content = (out / "ply/a.ply").read_bytes().partition(b"end_header\n")
    lines = [line.split() for line in header.decode().splitlines() if line.startswith("property")]
    types = [(name, {"float": "<f4", "uchar": "B", "int": "<i4"}[kind]) for _, kind, name in lines]
    assert np.array_equal(np.frombuffer(content, types)["object"], ids.ravel())

    assert [path.name for path in (out / "overlay").iterdir()] == ["instances"]
    before = (out / "overlay/instances/a.jpg").read_bytes()
    unite.predict(run, photo, out, formats="overlay")
    assert (out / "overlay/instances/a.jpg").read_bytes() == before
    assert (out / "overlay/seg/a.jpg").exists()

    alone = unite.load(run, settings={"MTL.TASKS": ["instances"]}).predict(photo)
    assert alone["instances_classes"].tolist() == ["object"] * 3


def test_an_image_with_no_object_and_one_with_no_data(run, discs, tmp_path):
    import rasterio

    ids, picture = discs
    photo = save(tmp_path / "a.png", 0 * picture)
    unite.predict(run, photo, out := tmp_path / "out", formats=["coco", "labelme", "geojson"])
    assert (out / "instances/a.csv").read_text() == "id,class,score\n"
    assert not len(unite.load(run).predict(photo)["instances_classes"])

    has_data, grid = ids != 1, ("EPSG:32633", rasterio.Affine(0.05, 0, 5e5, 0, -0.05, 5e6))
    with rasterio.open(tmp_path / "b.tif", "w", "GTiff", 144, 120, 3, *grid, "uint8") as file:
        file.write(picture.transpose(2, 0, 1))
        file.write_mask(has_data)
    result = unite.load(run).predict(tmp_path / "b.tif")
    assert np.array_equal(result["instances"], np.where(has_data, (ids - 1).clip(min=0), -1))
    assert len(result["instances_scores"]) == 2


def test_a_videos_outlines_keep_their_colours_while_the_ids_change(run, discs, tmp_path):
    ids, picture = discs
    fewer = np.where(ids[..., None] == 1, picture[0, -1], picture)
    unite.predict(run, film(tmp_path / "a.mov", [picture, fewer] * 2 + [picture]), tmp_path / "out")
    with av.open(tmp_path / "out/instances/a.mp4") as container:
        shown = np.stack([one.to_ndarray(format="rgb24") for one in container.decode(video=0)])
    opacity = drawing._TINT / 255
    tints = shown[:, 64:77, 94:107].mean((1, 2)) - (1 - opacity) * picture[64:77, 94:107].mean(
        (0, 1)
    )
    expected = opacity * np.array(class_colours(COUNTABLE)[0])
    assert np.abs(tints - expected).max() < 8


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.9", reason="exporting needs torch 2.9")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.onnx", {"class_ids": True, "size": (120, 144)}),
        ("a.pt2", {}),
        ("a.onnx", {"int8": True, "size": (120, 144)}),
    ],
)
def test_an_exported_file_gives_the_flows_and_is_decoded_alike(run, tmp_path, name, options):
    shrinking, cpu = {"INFERENCE.SCALES": [0.5]}, torch.device("cpu")
    report = unite.export(run, path := tmp_path / name, settings=shrinking, **options)
    assert report["differences"]["instances"] < 0.1
    exported = load_trained(path, cpu)
    assert exported.record["outputs"]["instances"]["object_classes"] == [*COUNTABLE, "object"]
    assert exported.predictor.stride((120, 144)) == 2
    picture = frame(0, (120, 144))["image"]
    result = unite.load(path, trust=True).predict(picture)
    assert len(result["instances_classes"]) == result["instances"].max()
    if "int8" in options:
        assert "PQ" in report["files"]["int8"]
        return
    model = load_trained(checkpoint_path(run, False), cpu, [Layer(shrinking, "test")], fast=False)
    image = torch.from_numpy(picture).permute(2, 0, 1)[None]
    actual, expected = (one.predictor(image)["instances"] for one in (exported, model))
    assert (actual - expected).abs().max() < 0.001 * expected.std()


@pytest.mark.parametrize(("short_side", "scale"), [(0, 0.4), (100, 1.0), (200, 0.5), (300, 1.0)])
def test_an_exported_file_is_decoded_at_its_checkpoints_stride(run, short_side, scale):
    layer = Layer({"INPUT_SHORT_SIDE": short_side, "INFERENCE.SCALES": [scale]}, "test")
    model = load_trained(checkpoint_path(run, False), torch.device("cpu"), [layer])
    exported = exported_predictor(model.cfg, None, Form(), None)
    assert exported.stride((900, 1200)) == model.predictor.stride((900, 1200)) > 1


@pytest.mark.parametrize(("channel", "unit"), [(0, "confidence"), (1, "flow"), (2, "flow")])
def test_the_check_of_an_export_sees_each_channel(channel, unit):
    output, tasks = 1 + torch.rand(1, 3, 40, 40), {"instances": Instances("instances")}
    wrong = output + 0.02 * torch.eye(3)[channel, :, None, None]
    model, file = ((lambda _, x=x: {"instances": x}) for x in (output, wrong))
    assert export_check.disagreements(model, model, tasks, Form(), [output]) == {"instances": 0}
    with pytest.raises(RunError, match=unit):
        export_check.disagreements(model, file, tasks, Form(), [output])
