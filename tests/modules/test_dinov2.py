import math
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from tests.support.commands import CONST, refusal
from tests.support.models import as_if_trained, network
from unite.modules import BACKBONES, UNITENet, build_branch
from unite.modules.heads.guided import GuidedUpsampling
from unite.modules.unite_net import resize
from unite.training.starting_weights import StartingWeights
from unite.utils.errors import UserError

REPOSITORY = "facebook/dinov2-small"


@pytest.fixture(scope="module")
def hub_file():
    try:
        return hf_hub_download(REPOSITORY, "model.safetensors")
    except OSError:
        pytest.skip("needs the Hugging Face hub")


def started(entry, backbone="DINOv2S"):
    net = UNITENet({"seg": build_branch(backbone, 2)}, frozen_stages=4)
    StartingWeights({"seg": str(entry)}, backbone).load_into(net)
    return net


@pytest.mark.skipif(torch.__version__ < "2.6", reason="transformers needs a later torch")
@pytest.mark.parametrize("backbone", ["DINOv2S", "DINOv2SReg"])
@torch.no_grad()
def test_the_hubs_weights_give_the_features_of_transformers(hub_file, backbone):
    from transformers import AutoModel

    entry = BACKBONES[backbone].default_weights
    try:
        theirs = AutoModel.from_pretrained(entry.removeprefix("hf:")).eval()
    except OSError:
        pytest.skip(f"needs {entry}")
    trunk = started(entry, backbone).first_trunk()
    image = 255 * torch.rand(2, 3, 70, 112)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    result = theirs((image / 255 - mean) / std, output_hidden_states=True)
    flow = (trunk.scale_input(image),)
    for index, expected in enumerate([*result.hidden_states[3:12:3], result.last_hidden_state]):
        flow = trunk.run_stage(index, *flow)
        assert flow[0].shape == (2, 384, 5, 8)
        tokens = torch.cat([flow[1], flow[0].flatten(2).mT], dim=1)
        assert (tokens - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    ("backbone", "published"),
    [("DINOv2S", 22_056_576), ("DINOv2B", 86_580_480), ("DINOv2L", 304_368_640)],
)
def test_the_sizes_are_those_on_the_hub_less_the_mask_token(backbone, published):
    with torch.device("meta"):
        trunk = build_branch(backbone, 1).trunk
    assert sum(p.numel() for p in trunk.parameters()) == published - trunk.channels[0]


def test_weights_of_another_model_are_refused(hub_file, tmp_path):
    state = load_file(hub_file)
    state["embeddings.register_tokens"] = torch.zeros(1, 4, 384)
    save_file(state, tmp_path / "registers.safetensors")
    with pytest.raises(UserError, match=r"has registers\. .* ends in Reg"):
        started(tmp_path / "registers.safetensors")
    with pytest.raises(UserError, match=f"no ImageNet weights. Use hf:{REPOSITORY}"):
        started("imagenet")


@torch.no_grad()
def test_any_size_works_and_no_edge_is_cut_off():
    net = network("DINOv2S", **{"MODEL.FROZEN_STAGES": -1}).eval()
    for size in ((32, 32), (41, 97), (55, 33)):
        image = 255 * torch.rand(1, 3, *size)
        seg = net(image)["seg"]
        assert seg.shape == (1, 40, *size)
        for axis in (2, 3):
            assert not torch.equal(net(image.index_fill(axis, torch.tensor(-1), 0))["seg"], seg)


@pytest.mark.parametrize("padding", ["replicate", "zeros"])
@torch.no_grad()
def test_only_zeros_let_a_tasks_own_layers_tell_the_images_edge(padding):
    own = {"MTL.TASKS": ["normal"], "MODEL.FROZEN_STAGES": -1, "MODEL.PADDING": padding}
    net = as_if_trained(network("DINOv2S", **own))
    flat = [torch.randn(1, 384, 1, 1).expand(-1, -1, 6, 9) for _ in range(4)]
    output = net.head_outputs(torch.full((1, 3, 84, 126), 90.0), flat)["normal"]
    assert (output.flatten(2).std(2).max() < 1e-4 * output.abs().max()) == (padding == "replicate")


@torch.no_grad()
def test_upsampled_values_lie_on_their_cells():
    """A ramp over the image, sampled at the cells' centres, comes back as that ramp."""
    cells = ((torch.arange(32) + 0.5) / 32).expand(1, 1, 2, -1)
    fine = GuidedUpsampling(1).eval()(cells, cells, torch.full((1, 3, 28, 448), 128))
    errors = 32 * (resize(fine, (2, 449)) - torch.linspace(0, 1, 449))[..., 14:-14]  # in cells
    assert errors.abs().max() < 0.05
    assert errors.mean().abs() < 0.01


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("unite.utils.extras.find_spec", lambda _: None)
    choice = ["--set", "MTL.BACKBONE_TYPE=DINOv2S"]
    assert "pip install timm" in refusal("train", CONST, "--out", tmp_path, *choice)


@torch.no_grad()
def test_guided_upsampling_follows_its_formula():
    module = GuidedUpsampling(5).double().eval()
    for parameter in (*module.keys.parameters(), *module.scores.parameters()):
        parameter.normal_(0, 0.3)
    values, features = torch.randn(1, 2, 3, 4).double(), torch.randn(1, 5, 3, 4).double()
    image = 255 * torch.rand(1, 3, 24, 32).double()
    guide = module.guide(F.avg_pool2d(F.pad(image / 64 - 2, (1, 0, 1, 0), "replicate"), 2))[0]
    keys = F.avg_pool2d(guide, 4) + module.keys(features)[0]
    scores, result = (
        module.scores(features)[0].unflatten(0, (4, 4, 9)),
        module(values, features, image),
    )
    for y, x in product(range(12), range(16)):
        logits, around = [], []
        for n, (i, j) in enumerate(product((-1, 0, 1), repeat=2)):
            row, column = min(max(y // 4 + i, 0), 2), min(max(x // 4 + j, 0), 3)
            distance = math.dist((y / 4, x / 4), (y // 4 + i + 0.5, x // 4 + j + 0.5))
            unlike = (guide[:, y, x] - keys[:, row, column]).square().sum() / 2
            logits.append(scores[y % 4, x % 4, n, y // 4, x // 4] - 2 * distance**2 - unlike)
            around.append(values[0, :, row, column])
        expected = torch.stack(logits).softmax(0) @ torch.stack(around)
        torch.testing.assert_close(result[0, :, y, x], expected)
