import json
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.runtimes import openvino_runner
from tests.support.commands import CONST, ROOT, TINY, metrics, refusal, sets, unite
from tests.support.datasets import frame
from tests.support.models import as_if_trained
from unite import load
from unite.building import build
from unite.building.resolve import resolve
from unite.inference.export import writer as export
from unite.modules import BACKBONES
from unite.modules.trunks.dinov2 import DINOv2
from unite.settings.layers import Layer

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="exporting needs torch 2.9")
onnx, onnxruntime = map(pytest.importorskip, ("onnx", "onnxruntime"))

# Each runs where neither this project nor, for ONNX, torch can be imported.
ALONE = "import sys, numpy as np; sys.modules.update(dict.fromkeys({}))\n"
OURS = ["unite", "modules", "utils", "data", "experiments"]
RUNNERS = {
    ".onnx": ALONE.format([*OURS, "torch"])
    + """import onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
names = [output.name for output in session.get_outputs()]
run = lambda image: dict(zip(names, session.run(None, {"image": image})))
print(session.get_modelmeta().custom_metadata_map["class_names"])
""",
    ".pt2": ALONE.format(OURS)
    + """import torch
extra = {"class_names": ""}
model = torch.export.load(sys.argv[1], extra_files=extra).module()
run = lambda image: {k: v.numpy() for k, v in model(torch.from_numpy(image)).items()}
print(extra["class_names"])
""",
}
EACH_IMAGE = "for name in sys.argv[2:]: np.savez(name, **run(np.load(name)['image']))"
SHALLOW = {
    "MiniV1": replace(BACKBONES["Mini"], head="large-fov", head_options={}),
    "MiniV3": replace(BACKBONES["Mini"], head="deeplab-v3"),
    "DINOv2XS": replace(BACKBONES["DINOv2S"], trunk=partial(DINOv2, 64, 4)),
    "DINOv2XSReg": replace(BACKBONES["DINOv2S"], trunk=partial(DINOv2, 64, 4, registers=4)),
}


def run_alone(path, images):
    files = [path.with_name(f"{index}.npz") for index in range(len(images))]
    for file, image in zip(files, images, strict=True):
        np.savez(file, image=image.astype(np.float32))
    command = [sys.executable, "-I", "-c", RUNNERS[path.suffix] + EACH_IMAGE, path, *files]
    names = json.loads(subprocess.check_output(command, cwd=path.parent))
    return names, [dict(np.load(file)) for file in files]


def photos(*shapes):
    return [
        np.stack([frame(i, size)["image"].transpose(2, 0, 1) for i in range(batch)])
        for batch, *size in shapes
    ]


def model(**settings):
    settings = {"MTL.BACKBONE_TYPE": "Mini", "DATASET_NAME": "rooms"} | settings
    cfg = resolve([Layer(settings, "test")])
    return build.predictor(cfg, as_if_trained(build.network(cfg)), windows=False), build.tasks(cfg)


@pytest.mark.parametrize(
    ("suffix", "settings"),
    [
        (".onnx", {"MODEL": {"SIMILARITY": "scaled-dot", "N_PATCHES": [1, 1, 1, 1, [4, 2]]}}),
        (".onnx", {"MODEL.FUSION": "nddr", "MTL.TASKS": ["depth", "normal"]}),
        (".onnx", {"MODEL.FUSION": "cross-stitch", "MTL.BACKBONE_TYPE": "MiniV1"}),
        (".onnx", {"MTL.TASKS": ["normal"], "INFERENCE": {"MIRROR": True, "SCALES": [1, 1.5]}}),
        (".pt2", {"MODEL.RESIDUAL": True, "MTL.BACKBONE_TYPE": "MiniV3"}),
        (".onnx", {"MTL.BACKBONE_TYPE": "DINOv2XS", "MODEL.FROZEN_STAGES": -1}),
        (".onnx", {"MTL.BACKBONE_TYPE": "DINOv2XSReg", "MODEL.FROZEN_STAGES": -1}),
    ],
    ids=["raw", "nddr", "cross-stitch-v1", "averaged", "pt2-v3", "dinov2", "registers"],
)
@torch.no_grad()
@pytest.mark.slow("dinov2", "averaged", "nddr", "cross-stitch-v1", "raw", "registers")
def test_every_head_and_fusion_runs_alone_at_any_size(tmp_path, monkeypatch, suffix, settings):
    """Tracing takes a time for each layer, whatever its size. So these have few."""
    for name, backbone in SHALLOW.items():
        monkeypatch.setitem(BACKBONES, name, backbone)
    few = {"MODEL.N_ADAPTERS": 2} if "DINO" in str(settings) else {"MODEL.SHARED_STAGES": 4}
    predictor, tasks = model(**settings, **few)
    export.export_model(predictor, tasks, {"class_names": ["<é>"]}, tmp_path / f"m{suffix}")
    images = photos((1, 32, 32), (2, 71, 45))
    names, results = run_alone(tmp_path / f"m{suffix}", images)
    assert names == ["<é>"]
    for image, outputs in zip(images, results, strict=True):
        expected = predictor(torch.from_numpy(image))
        assert list(outputs) == list(tasks)
        for name, task in tasks.items():
            np.testing.assert_allclose(outputs[name], task.postprocess(expected[name]), atol=1e-3)


@pytest.fixture(scope="module")
def small_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("export") / "run"
    own = {"MODEL.FUSION": "shared", "MTL.TASKS": ["seg", "normal", "depth"], "BASE_LR": 0.01}
    unite("train", CONST, "--out", run, "--batches", 20, *TINY, *sets(own))
    return run


@pytest.mark.parametrize(
    ("fault", "task"),
    [
        (lambda run, x: run(x.flip(1)), "seg"),  # BGR
        (lambda run, x: {k: v.roll(1, 3) for k, v in run(x).items()}, "seg"),
        (lambda run, x: run(x) | {"seg": 1.05 * run(x)["seg"]}, "seg"),
        (lambda run, x: run(x) | {"normal": run(x)["normal"].roll(1, 1)}, "normal"),
        (lambda run, x: run(x) | {"depth": 1.005 * run(x)["depth"]}, "depth"),
        (lambda run, x: run(x) | {"depth": torch.nan * run(x)["depth"]}, "depth"),
        (
            lambda run, x: {k: v + 2e-3 * (torch.rand_like(v) < 0.01) for k, v in run(x).items()},
            None,
        ),
    ],
    ids=["channels", "shift", "scores", "axes", "scale", "nan", "rounding"],
)
def test_a_wrong_file_is_caught_and_rounding_is_not(small_run, tmp_path, monkeypatch, fault, task):
    def faulty(model, names, metadata, path):
        path.write_text("new")
        return partial(fault, model)

    monkeypatch.setattr(torch.export, "export", lambda model, *_, **__: model)
    monkeypatch.setattr(export, "_write_pt2", faulty)
    (tmp_path / "m.pt2").write_text("earlier")
    result = unite("export", small_run, "--out", tmp_path / "m.pt2", status=1 if task else 0)
    assert (f"exported {task} differs" if task else "on 3 validation frames") in result.output
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier" if task else "new"]


def test_the_manuals_example_with_bytes_in_and_classes_out_runs_in_openvino_too(
    small_run, tmp_path, monkeypatch, capsys
):
    page = (ROOT / "docs/deploying.md").read_text()
    monkeypatch.chdir(tmp_path)
    unite(
        *re.search(r"```sh\nunite (.*?)```", page, re.S)[1].replace("RUN", str(small_run)).split()
    )
    Image.fromarray(frame(0, (50, 70))["image"]).save("photo.jpg")
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names := {})
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()
    expected, about = load(small_run).predict("photo.jpg", confidence=True), names["about"]
    assert names["result"]["seg"].dtype == np.uint8
    assert (names["result"]["seg"][0] == expected["seg"]).mean() > 0.999
    np.testing.assert_allclose(
        names["result"]["seg_confidence"][0], expected["seg_confidence"], atol=1e-3
    )
    assert capsys.readouterr().out.split()[0] in about["class_names"]
    assert (about["input"]["channels"], about["input"]["range"]) == ("RGB", [0, 255])
    assert (about["step"], about["scores"]["mIoU"]) == (20, metrics(small_run)["mIoU"])
    assert (about["outputs"]["depth"]["unit"], about["normal_axes"][:7]) == ("m", "x right")
    assert len(about["outputs"]["seg"]["class_colors"]) == 6

    photo = np.array(Image.open("photo.jpg"))[None]
    in_openvino = openvino_runner(tmp_path / "model.onnx")(torch.from_numpy(photo))
    assert (in_openvino.pop("seg")[0].numpy() == expected["seg"]).mean() > 0.999
    assert set(in_openvino) == {"seg_confidence", "normal", "depth"}
    for name, values in in_openvino.items():
        np.testing.assert_allclose(values, names["result"][name], atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        ["--float16", "--input", "bgr8", "--task", "normal"],
        ["--opset", 18, "--set", "MTL.TASKS=[normal]"],
    ],
    ids=["float16", "opset"],
)
def test_a_fixed_size_and_some_of_the_tasks(small_run, tmp_path, options):
    path, photo = tmp_path / "m.onnx", frame(0, (33, 49))["image"]
    unite("export", small_run, "--out", path, "--size", 33, 49, *options)
    file, half = onnx.load(path), "--float16" in options
    assert (onnx.TensorProto.FLOAT16 in {own.data_type for own in file.graph.initializer}) == half
    assert half or file.opset_import[0].version == 18
    image = photo[None, ..., ::-1] if half else photo.transpose(2, 0, 1)[None].astype("f")
    session = onnxruntime.InferenceSession(path)
    assert session.get_inputs()[0].shape == list(image.shape)
    (normals,) = session.run(None, {"image": image.copy()})
    expected = load(small_run).predict(photo)["normal"]
    assert np.abs(normals[0].transpose(1, 2, 0) - expected).mean() < (5e-3 if half else 1e-5)


def test_mistakes(tiny_run, tmp_path, monkeypatch):
    assert "must end in .onnx or .pt2" in refusal("export", tiny_run, "--out", tmp_path / "m.txt")
    for suffix, options, message in (
        (".pt2", ["--opset", 18], "is ONNX's"),
        (".onnx", ["--opset", 17], "18 or later"),
        (".pth", ["--float16"], "Leave out the options"),
        (".onnx", ["--size", 8, 99], "height must be"),
        (".onnx", ["--task", "depth"], "trained with"),
    ):
        assert message in refusal("export", tiny_run, "--out", tmp_path / f"m{suffix}", *options)
    monkeypatch.setattr(export, "_ONNX_BYTES", 1000)
    assert "Export a .pt2" in refusal("export", tiny_run, "--out", tmp_path / "m.onnx")
    monkeypatch.setattr("unite.utils.extras.find_spec", lambda _: None)
    assert "pip install onnx" in refusal("export", tiny_run, "--out", tmp_path / "m.onnx")
