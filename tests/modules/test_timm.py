"""timm's models as trunks, against timm's own features."""

import json
from dataclasses import replace
from functools import partial

import huggingface_hub
import pytest
import timm
import torch
import transformers

from tests.support.commands import CONST, TINY, figures, metrics, refusal, sets, unite
from tests.support.models import last_map
from unite import UserError
from unite.building.resolve import resolve
from unite.modules import BACKBONES, UNITENet, build_branch, weights
from unite.modules.backbones import HEADS
from unite.modules.blocks import sync_batch_norms
from unite.modules.trunks.timm_models import TimmTrunk, describe
from unite.plugins import check_part
from unite.settings.layers import Layer
from unite.training.starting_weights import StartingWeights
from unite.utils.errors import TemporaryError

FAMILIES = {
    "resnet18": {"output_stride": 16},
    "convnext_atto": {},
    "test_efficientnet": {"output_stride": 16},
    "mobilenetv3_small_050": {},
    "swin_tiny_patch4_window7_224": {"strict_img_size": False},
    "test_vit": {"dynamic_img_size": True},
    "vit_small_patch16_dinov3": {"dynamic_img_size": True},
}
QUICK = ("test_vit",)


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_the_stages_give_timms_features_from_its_state_dict(name):
    reference = timm.create_model(name, **FAMILIES[name]).eval()
    for parameter in reference.parameters():  # so that no residual branch is zero
        parameter.add_(0.02 * torch.randn_like(parameter))
    trunk, x = TimmTrunk(name, 16).eval(), torch.randn(2, 3, 96, 160)
    weights.load_trunk(trunk, reference.state_dict(), name)
    is_vit = "vit" in name
    (expected,) = reference.forward_intermediates(
        x, indices=1, norm=is_vit, intermediates_only=True
    )
    torch.testing.assert_close(last_map(trunk, x), expected, atol=1e-4, rtol=1e-4)
    assert (trunk.std / 255).tolist() == pytest.approx(reference.pretrained_cfg["std"])


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in FAMILIES]
)
def test_every_family_keeps_the_contract(name):
    bands = {"INPUT_BANDS": [4]} if name in QUICK else {}
    assert check_part(f"timm:{name}", settings=bands)[-1] == "export"


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("name", ["test_efficientnet", "test_convnext", "test_vit"])
def test_any_head_fits_any_trunk(name, head):
    branch = build_branch(f"timm:{name}", 5, 16)
    branch.head = HEADS[head](branch.trunk, 5)
    assert branch(255 * torch.rand(2, 3, 47, 70)).shape == (2, 5, 47, 70)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mobilenetv3_small_050", {"MODEL.SHARED_STAGES": 2}),
        ("test_vit", {"MODEL.FROZEN_STAGES": 2, "MODEL.LORA_RANK": 2, "CACHE.ENABLED": True}),
        ("test_convnext", {"MODEL.FROZEN_STAGES": -1, "CACHE.ENABLED": True}),
    ],
)
def test_a_reloaded_model_repeats_its_score(tmp_path, name, changes):
    changes |= {"MTL.BACKBONE_TYPE": f"timm:{name}", "TRAIN.VIEWS": 1, "CACHE.DIR": tmp_path / "c"}
    unite("train", CONST, "--out", run := tmp_path / "run", "--batches", 4, *TINY, *sets(changes))
    scores = figures(json.loads(unite("evaluate", run, "--json").stdout))
    assert scores == pytest.approx(metrics(run), abs=0.05)
    if name == "test_vit":
        assert "--size" in refusal("export", run, "--out", tmp_path / "model.onnx")


@torch.no_grad()
def test_the_pretrained_weights_and_their_scaling_come_from_the_hub():
    name = "convnext_atto.d2_in1k"
    try:
        huggingface_hub.hf_hub_download(f"timm/{name}", "model.safetensors")
    except OSError:
        pytest.skip("needs the Hugging Face hub")
    branch, image = build_branch(f"timm:{name}", 2, 16).eval(), 255 * torch.rand(1, 3, 64, 96)
    StartingWeights({"seg": "imagenet"}, f"timm:{name}").load_into(UNITENet({"seg": branch}))
    reference = timm.create_model(name, pretrained=True).eval()
    mean, std = (torch.tensor(reference.pretrained_cfg[k])[:, None, None] for k in ("mean", "std"))
    expected = reference.forward_features((image / 255 - mean) / std)
    features = last_map(branch.trunk, branch.trunk.scale_input(image))
    torch.testing.assert_close(features, expected, atol=1e-3, rtol=1e-3)


def test_weights_at_a_url_are_loaded_by_default_or_the_run_stops(tmp_path, monkeypatch):
    name, file = "test_byobnet", tmp_path / "published.pth"
    at_a_url = replace(timm.get_pretrained_cfg(name), hf_hub_id=None, url=file.as_uri())
    monkeypatch.setitem(timm.models._registry._model_pretrained_cfgs, name, at_a_url)
    monkeypatch.setattr("unite.modules.trunks.timm_models.describe", describe.__wrapped__)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    cfg = resolve([Layer({"MTL.BACKBONE_TYPE": f"timm:{name}"}, "test")])
    start = StartingWeights({"seg": cfg.MTL.WEIGHT_PER_TASK[0]}, f"timm:{name}")
    net = UNITENet({"seg": build_branch(f"timm:{name}", 2)})
    with pytest.raises(TemporaryError, match=f"cannot load the weights .* from {file.as_uri()}"):
        start.load_into(net)

    reference = timm.create_model(name)
    torch.save(reference.state_dict(), file)
    start.load_into(net)
    for ours, theirs in zip(net.first_trunk().parameters(), reference.parameters(), strict=False):
        assert torch.equal(ours, theirs)
    (tmp_path / "torch/hub/checkpoints/published.pth").write_text("<html>Sign in</html>")
    with pytest.raises(UserError, match="timm's cache"):
        start.load_into(net)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("convnext_tin", "Did you mean convnext_tiny"),
        ("resnet18.no_such_tag", "has no model"),
        ("mixer_s32_224", "mixer_s32_224 cannot be run in stages"),
        ("hrnet_w18_small", "hrnet_w18_small cannot be run in stages"),
    ],
)
def test_what_cannot_work_is_refused_by_name(name, message):
    with pytest.raises(UserError, match=message):
        build_branch(f"timm:{name}", 2)


def test_synchronised_norms_keep_timms_activations():
    trunk, x = TimmTrunk("test_efficientnet", 16).eval(), torch.randn(1, 3, 65, 65)
    before = last_map(trunk, x)
    sync_batch_norms(trunk)
    assert any(isinstance(module, torch.nn.SyncBatchNorm) for module in trunk.modules())
    torch.testing.assert_close(last_map(trunk.eval(), x), before)


@pytest.mark.parametrize("source", ["timm", "timm with registers", "transformers"])
@torch.no_grad()
def test_dinov2_takes_timms_and_transformers_own_state_dicts(monkeypatch, source):
    """The blocks are alike, so four stand for the twelve."""
    x, has_registers = torch.randn(1, 3, 518, 518), "registers" in source
    if source == "transformers":
        config = transformers.Dinov2Config(
            hidden_size=384, num_hidden_layers=4, num_attention_heads=6, image_size=518
        )
        reference = transformers.Dinov2Model(config).eval()
        tokens = reference(x).last_hidden_state
    else:
        name = f"vit_small_patch14_{'reg4_' if has_registers else ''}dinov2"
        reference = timm.create_model(name, init_values=1, depth=4).eval()
        tokens = reference.forward_features(x)
    name = "DINOv2SReg" if has_registers else "DINOv2S"
    whole = BACKBONES[name].trunk
    shallow = partial(whole.func, whole.args[0], 4, **whole.keywords)
    monkeypatch.setitem(BACKBONES, name, replace(BACKBONES[name], trunk=shallow))
    trunk = build_branch(name, 2).trunk.eval()
    weights.load_trunk(trunk, reference.state_dict(), source)
    features = last_map(trunk, x).flatten(2).mT
    torch.testing.assert_close(features, tokens[:, -(37**2) :], atol=1e-3, rtol=1e-3)
