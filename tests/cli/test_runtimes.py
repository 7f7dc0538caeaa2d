"""An exported file gives what `predict` does in each runtime, and TensorRT's list allows it."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import unite
from tests.support.commands import CONST, TINY_SETTINGS
from unite.data.sources.photos import stretched
from unite.inference.export import export_check
from unite.inference.export.deployable import Form
from unite.inference.export.exported import onnx_runner
from unite.modules import BACKBONES
from unite.modules.resampling import filter_matrix, mixed_rows
from unite.modules.trunks.dinov2 import DINOv2

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="exporting needs torch 2.9")
pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from benchmarks.runtimes import openvino_runner  # noqa: E402
from tests.support.tensorrt import objections  # noqa: E402
from tests.support.web_runtime import web_runner  # noqa: E402

FROZEN = {"MODEL.FROZEN_STAGES": -1, "MODEL.N_ADAPTERS": 2, "MODEL.FUSION": "cross-stitch"}
BYTES = {"input": "bgr8", "class_ids": True, "size": (90, 120)}
CONVNEXT = "timm:convnext_atto.d2_in1k"
CASES = {  # the trunk, further settings, and the export's options
    "dinov2-int8": ("DINOv2S", FROZEN | {"MTL.TASKS": ["seg"]}, BYTES | {"int8": True}),
    "convs-int8": ("Mini", {"MODEL.FUSION": "shared"}, BYTES | {"int8": True}),
    "convs-resnet-int8": ("R18V3P", {"MODEL.SHARED_STAGES": 3}, BYTES | {"int8": True}),
    "convs-convnext-int8": (CONVNEXT, {"MODEL.FUSION": "shared"}, BYTES | {"int8": True}),
    "free-dinov2": ("DINOv2S", FROZEN | {"MTL.TASKS": ["seg", "normal", "depth"]}, {}),
    "free-registers": ("DINOv2SReg", FROZEN | {"MTL.TASKS": ["seg"], "MODEL.HEAD": "detail"}, {}),
    "free-mini": ("Mini", {"MODEL.SHARED_STAGES": 3, "INPUT_STRETCH": True}, {}),
    "fixed-resnet": ("R18V3P", {"INFERENCE.MIRROR": True, "MODEL.SHARED_STAGES": 3}, BYTES),
    "fixed-vgg": ("VGG16V1", {"MTL.TASKS": ["seg"]}, BYTES | {"input": "rgb8"}),
    "fixed-convnext": (CONVNEXT, {"MODEL.FUSION": "shared"}, BYTES),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow("free", "fixed", "convs")
def test_each_runtime_gives_what_predict_does(tmp_path, monkeypatch, page, case):
    for name, registers in (("DINOv2S", 0), ("DINOv2SReg", 4)):
        trunk = partial(DINOv2, 64, 4, registers=registers)
        monkeypatch.setitem(BACKBONES, name, replace(BACKBONES[name], trunk=trunk))
    trunk, settings, options = CASES[case]
    settings = settings | {"MTL.BACKBONE_TYPE": trunk, "MTL.WEIGHT_PER_TASK": "random"}
    run = unite.train(
        CONST,
        tmp_path / "run",
        settings=TINY_SETTINGS | settings,
        batches=30 if "int8" in case else 8,
        batch_size=2,
    )
    unite.export(run, path := tmp_path / "m.onnx", **options)
    assert objections(path) == []

    trained, form = unite.load(run)._trained, Form(**options)
    batches = export_check.as_batches(export_check.rendered_frames(), form.size)

    def model(image):
        return trained.predictor(stretched(image) if trained.cfg.INPUT_STRETCH else image)

    def classes_of(runner, flipped_bits=0):
        return torch.cat([runner(form.encoded(x) ^ flipped_bits)["seg"] for x in batches])

    if form.int8:
        predicted = model(torch.cat(batches))["seg"].argmax(1)
        standard = classes_of(literal := literal_runner(path))
        # Rounding grows with depth. Flipping the input's lowest bit shows about how much.
        noise = share_changed(classes_of(literal, flipped_bits=1), standard)

    with web_runner(page, path) as in_chromium:
        for runner in (onnx_runner(path), openvino_runner(path), in_chromium):
            if not form.int8:  # this raises if a difference is over the export's own limits
                print(export_check.disagreements(model, runner, trained.tasks, form, batches))
                continue
            said = classes_of(runner)
            from_predict = share_changed(said, predicted)
            from_standard = share_changed(said, standard)
            print(f"{from_predict=:.2%} {from_standard=:.2%} {noise=:.2%}")
            assert from_standard < 1.5 * noise + 0.01
            # The ResNet is so deep that its input's lowest bit alone changes over 4% of the pixels.
            assert from_predict < (0.1 if trunk == "R18V3P" else 0.02)


def share_changed(classes, others):
    return float((classes != others).float().mean())


def literal_runner(path):
    """Computes each operator as ONNX defines it, with no int8 kernels and no rewriting."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    return lambda x: {"seg": torch.from_numpy(session.run(["seg"], {"image": x.numpy()})[0])}


@given(
    st.integers(1, 60), st.integers(1, 60), st.sampled_from(["bilinear", "bicubic"]), st.booleans()
)
def test_the_matrices_are_torchs_filters(old, new, mode, antialias):
    lines = torch.eye(old).double()[None, None]
    expected = F.interpolate(lines, (new, old), mode=mode, antialias=antialias)[0, 0]
    found = filter_matrix(old, new, mode, antialias, torch.device("cpu"))
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    "sizes", [(480, 224), (65, 480), (33, 720), (1080, 336), (200, 199), (97, 96)]
)
def test_blocks_give_the_whole_product(sizes):
    (old, new), x = sizes, torch.rand(1, 2, sizes[0], 3)
    centred = filter_matrix(old, new, "bilinear", True, torch.device("cpu"))
    cornered = F.interpolate(torch.eye(old)[None], new, mode="linear", align_corners=True)[0].T
    for matrix in (centred, cornered):
        torch.testing.assert_close(mixed_rows(matrix, x), matrix @ x)


def test_the_list_rules_out_an_antialiased_resize(tmp_path):
    class Shrink(torch.nn.Module):
        def forward(self, image):
            return F.interpolate(image, (3, 3), mode="bicubic", antialias=True)

    torch.onnx.export(Shrink().eval(), (torch.rand(1, 3, 9, 9),), tmp_path / "m.onnx")
    assert objections(tmp_path / "m.onnx") == ["Resize antialias", "Resize mode"]
