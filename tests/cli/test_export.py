import json
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.commands import CONST, TINY, refusal, unite
from tests.support.datasets import frame
from tests.support.models import as_if_trained
from unite.inference import export
from unite.modules import BACKBONES
from unite.modules.heads.deeplab import DeepLabV3, LargeFOV
from unite.modules.trunks.dinov2 import DINOv2
from unite.settings import build
from unite.settings.layers import Layer, resolve
from unite.utils.errors import RunError

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="exporting needs torch 2.9")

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
    "MiniV1": replace(BACKBONES["Mini"], head=LargeFOV),
    "MiniV3": replace(BACKBONES["Mini"], head=DeepLabV3),
    "DINOv2XS": replace(BACKBONES["DINOv2S"], trunk=partial(DINOv2, 64, 4)),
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
    ],
    ids=["raw", "nddr", "cross-stitch-v1", "averaged", "pt2-v3", "dinov2"],
)
@torch.no_grad()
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
            np.testing.assert_allclose(outputs[name], task.finish(expected[name]), atol=1e-3)


def test_the_commands_file_predicts_what_predict_does(tmp_path):
    run, few = tmp_path / "run", ["--set", "MODEL.SHARED_STAGES=4"]
    unite("train", CONST, "--out", run, "--batches", 2, *TINY, *few)
    unite("export", run, "--out", tmp_path / "m.onnx")
    assert b"site-packages" not in (tmp_path / "m.onnx").read_bytes()
    images = photos((1, 120, 161), (1, 50, 37))
    names, results = run_alone(tmp_path / "m.onnx", images)
    assert names[-1] == "column"
    for index, image in enumerate(images):
        Image.fromarray(image[0].transpose(1, 2, 0)).save(tmp_path / f"{index}.png")
    unite("predict", run, *tmp_path.glob("*.png"), "--out", tmp_path / "out")
    for index, outputs in enumerate(results):
        normal = np.load(tmp_path / f"out/normal/{index}.npy").transpose(2, 0, 1)
        np.testing.assert_allclose(outputs["normal"][0], normal, atol=1e-3)
        mask = np.asarray(Image.open(tmp_path / f"out/seg/{index}.png"))
        assert (outputs["seg"][0].argmax(0) == mask).mean() > 0.999


def test_a_file_that_differs_from_the_model_is_not_kept(tmp_path, monkeypatch):
    predictor, tasks = model(**{"MTL.TASKS": "seg"})

    def faulty(program, names, metadata, path):
        path.write_text("faulty")
        return lambda image: {"seg": 1.01 * program.module()(image)["seg"]}

    monkeypatch.setitem(export._WRITERS, ".pt2", faulty)
    (tmp_path / "m.pt2").write_text("earlier")
    with pytest.raises(RunError, match="exported seg differs"):
        export.export_model(predictor, tasks, {}, tmp_path / "m.pt2")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_mistakes(tiny_run, tmp_path, monkeypatch):
    assert "must end in .onnx or .pt2" in refusal("export", tiny_run, "--out", tmp_path / "m.pth")
    monkeypatch.setattr(export, "_ONNX_BYTES", 1000)
    assert "Export a .pt2" in refusal("export", tiny_run, "--out", tmp_path / "m.onnx")
    monkeypatch.setattr(export, "find_spec", lambda _: None)
    assert "pip install onnx" in refusal("export", tiny_run, "--out", tmp_path / "m.onnx")
