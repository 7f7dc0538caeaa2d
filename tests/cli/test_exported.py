"""Quantising a file, and using an exported file as a model."""

import json
import re
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import unite
from tests.support.commands import CONST, TINY, figures, metrics, refusal, sets
from tests.support.commands import unite as command
from tests.support.datasets import frame, save, settings, write_folder
from tests.support.oracles import seg_metrics
from unite.data.synthetic.rooms import Rooms
from unite.modules import BACKBONES
from unite.modules.trunks.dinov2 import DINOv2

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="exporting needs torch 2.9")
onnx, onnxruntime = map(pytest.importorskip, ("onnx", "onnxruntime"))

SIZE, ROOMS = ["--size", 40, 48], Rooms("val", 5, (40, 48))
TRAIN = ["train", CONST, "--batches", 20, *TINY, *sets({"MODEL.FUSION": "shared", "BASE_LR": 0.01})]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("exported")
    (root / "private").mkdir()
    data = settings(write_folder(root / "private", [(40, 48)] * 4))
    tasks = {"MTL.TASKS": ["seg", "edge"], "TASKS.edge.SOURCE": "seg"}
    command(*TRAIN, "--out", root / "run", *sets(data | tasks))
    command(
        "export", root / "run", "--out", root / "m.onnx", *SIZE, "--class-ids", "--input", "bgr8"
    )
    command("export", root / "run", "--out", root / "m.pt2", *SIZE)
    return root


@pytest.mark.parametrize("name", ["m.onnx", "m.pt2"])
def test_a_file_scores_and_predicts_as_its_run(made, tmp_path, name):
    data, trust = {"DATASET_DIR": made / "private"}, name == "m.pt2"
    found = figures(unite.evaluate(made / name, settings=data, trust=trust))
    expected = metrics(made / "run")
    assert expected.keys() - found.keys() == (
        {"seg_loss", "validation_loss"} if name == "m.onnx" else set()
    )
    del found["normal_protocol"]
    assert found == pytest.approx({key: expected[key] for key in found}, rel=2e-3, abs=0.02)
    photo = frame(0)["image"]
    ours, theirs = (
        unite.load(made / own, trust=trust).predict(photo, confidence=True) for own in (name, "run")
    )
    assert list(ours) == list(theirs)
    for key, values in theirs.items():
        assert np.isclose(ours[key], values, atol=1e-3).mean() > 0.999
    other = save(tmp_path / "wide.png", frame(1, (35, 90))["image"])
    log = command("predict", made / name, other, "--out", tmp_path / "out", "--trust").stderr
    assert "The file takes 40×48 pixels" in log
    assert Image.open(tmp_path / "out/seg/wide.png").size == (90, 35)


def test_a_file_names_no_folder_and_refuses_what_it_cannot_do(made, tmp_path):
    file = made / "m.onnx"
    assert str(made).encode() not in file.read_bytes()
    assert "DATASET_DIR" in refusal("evaluate", file)
    mirrored = sets({"DATASET_DIR": made / "private", "INFERENCE.MIRROR": True})
    assert "export it again" in refusal("evaluate", file, *mirrored)
    assert "Give the run" in refusal("report", file, "--out", tmp_path / "r.html")
    assert "Give the run" in refusal("export", file, "--out", tmp_path / "m.onnx", "--int8")
    export = ["export", made / "run", "--int8", "--out"]
    assert "needs an .onnx" in refusal(*export, tmp_path / "m.pt2")
    assert "needs the data set" in refusal(*export, tmp_path / "m.onnx", "--set", "DATASET_DIR=no")
    del (model := onnx.load(file)).metadata_props[:]
    onnx.save(model, tmp_path / "foreign.onnx")
    assert "Export it with this unite" in refusal("evaluate", tmp_path / "foreign.onnx")


@pytest.mark.parametrize("name", ["m.onnx", "m.pt2"])
def test_a_damaged_file_is_refused(made, tmp_path, name):
    whole, path = (made / name).read_bytes(), shutil.copy(made / name, tmp_path / name)
    weight = unite.load(made / "run")._trained.predictor.net.branch("seg").head.output.bias
    place = whole.index(weight.detach().numpy().tobytes())
    for content in (b"", whole[:place], whole[:place] + bytes(8) + whole[place + 8 :]):
        path.write_bytes(content)
        with pytest.raises(
            unite.UserError, match=re.escape(f"{path} ") + "(cannot be .* is damaged|does not)"
        ):
            unite.load(path, trust=True)


@pytest.mark.parametrize(
    ("own", "operator"),
    [
        ({}, "Conv"),
        ({"MTL.BACKBONE_TYPE": "DINOv2S", "MODEL.FROZEN_STAGES": -1}, "MatMul"),
    ],
    ids=["convs", "transformer"],
)
@pytest.mark.slow("transformer")
def test_int8_is_smaller_and_its_printed_score_is_the_files_own(
    tmp_path, monkeypatch, own, operator
):
    small = replace(BACKBONES["DINOv2S"], trunk=partial(DINOv2, 192, 4))
    monkeypatch.setitem(BACKBONES, "DINOv2S", small)
    run, path = tmp_path / "run", tmp_path / "out/m.onnx"
    command(*TRAIN, "--out", run, *sets(own | {"MTL.WEIGHT_PER_TASK": "random"}))
    table = command("export", run, "--out", path, "--int8", "--input", "rgb8", *SIZE).stdout
    assert list(path.parent.iterdir()) == [path]
    nodes = onnx.load(path).graph.node
    restored = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    assert operator in {
        node.op_type for node in nodes if node.input and set(node.input[:2]) <= restored
    }
    session = onnxruntime.InferenceSession(path)
    images = [np.asarray(ROOMS.image(index))[None] for index in range(5)]
    said = np.concatenate([session.run(["seg"], {"image": x})[0].argmax(1) for x in images])
    true = np.stack([ROOMS.label(index, "seg", None, None) for index in range(5)])
    full, int8 = json.loads(session.get_modelmeta().custom_metadata_map["int8"])["files"].values()
    assert int8["mIoU"] == pytest.approx(seg_metrics(said, true)["mIoU"], abs=0.02)
    assert int8["mIoU"] == pytest.approx(unite.evaluate(path)["mIoU"], abs=0.02)
    assert full["mIoU"] == pytest.approx(metrics(run)["mIoU"], abs=0.02)
    assert 0 < abs(int8["mean"] - full["mean"]) < 2
    assert int8["megabytes"] < 0.75 * full["megabytes"]
    assert re.search(rf"mIoU +{full['mIoU']:.4g} +{int8['mIoU']:.4g}\n.*milliseconds", table, re.S)
