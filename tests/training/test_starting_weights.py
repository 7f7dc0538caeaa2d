import json
import logging

import huggingface_hub
import pytest
import torch
import torchvision
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support.commands import weights
from unite.building import build
from unite.building.resolve import resolve
from unite.modules import UNITENet, build_branch
from unite.settings.layers import Layer
from unite.training.starting_weights import StartingWeights
from unite.utils.errors import UserError

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def started(backbone, entry, n_outputs=4, task="seg", **options):
    net = UNITENet({task: build_branch(backbone, n_outputs)})
    StartingWeights({task: str(entry)}, backbone, **options).load_into(net)
    return net.eval()


def features(net, image):
    trunk = net.branch("seg").trunk
    return nn.Sequential(*trunk.stages)(trunk.scale_input(image))


@torch.no_grad()
def with_statistics(model):
    for name, tensor in model.state_dict().items():
        if name.endswith(("running_var", "running_mean", "bias")):
            tensor.uniform_(0.5, 1.5) if name.endswith("var") else tensor.normal_(0, 0.1)
    return model.eval()


def torchvision_features(model, image):
    return nn.Sequential(*list(model.children())[:-2])(
        (image / 255 - MEAN[:, None, None]) / STD[:, None, None]
    )


def assert_near(actual, expected):
    assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("depth", [18, 50])
@torch.no_grad()
def test_imagenet_weights_from_the_hub_give_torchvisions_features(depth):
    repository = f"timm/resnet{depth}.tv_in1k"
    try:
        path = huggingface_hub.hf_hub_download(repository, "model.safetensors")
    except OSError:
        pytest.skip("needs the Hugging Face hub")
    theirs = torchvision.models.get_model(f"resnet{depth}").eval()
    theirs.load_state_dict(load_file(path))
    image = 255 * torch.rand(1, 3, 65, 65)
    expected = torchvision_features(theirs, image)
    for entry in ("imagenet", f"hf:{repository}"):
        assert_near(features(started(f"R{depth}V3", entry), image)[..., ::4, ::4], expected)


@torch.no_grad()
def test_a_wrapped_resnet_101_file_and_its_eps_survive_a_state_dict(tmp_path, caplog):
    theirs = with_statistics(torchvision.models.resnet101())
    state = {f"module.{key}": value for key, value in theirs.state_dict().items()}
    torch.save({"state_dict": state, "epoch": 3}, tmp_path / "r101.pth")
    logging.getLogger("unite").addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, "unite"):
        net = started("R101V1", "r101.pth", folder=str(tmp_path))
    logging.getLogger("unite").removeHandler(caplog.handler)
    assert f"took {len(state) - 2} tensors" in caplog.text
    copy = started("R101V1", "random")
    copy.load_state_dict(net.state_dict())
    image = 255 * torch.rand(1, 3, 33, 33)
    assert_near(features(copy, image)[..., ::4, ::4], torchvision_features(theirs, image))


@torch.no_grad()
def test_torchvisions_vgg_with_its_biases_folded(tmp_path):
    layers = with_statistics(
        torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"], True)
    )
    save_file(
        {f"features.{k}": v for k, v in layers.state_dict().items()}, tmp_path / "v.safetensors"
    )
    trunk = started("VGG16V1", tmp_path / "v.safetensors").branch("seg").trunk
    ours = [block for stage in trunk.stages for block in stage if hasattr(block, "conv")]
    starts = [i for i, layer in enumerate(layers) if isinstance(layer, nn.Conv2d)]
    for block, start in zip(ours, starts, strict=True):  # the pools differ, so block by block
        x = torch.randn(1, block.conv.in_channels, 1, 1)
        assert_near(block(x), layers[start : start + 3](x))


def mtl_nas_network(n_outputs):
    """DeepLab-LargeFOV as one flat sequence, which is how the MTL-NAS files number it."""

    def block(inputs, outputs, kernel, dilation=1):
        conv = nn.Conv2d(inputs, outputs, kernel, 1, dilation * (kernel // 2), dilation, bias=False)
        nn.init.kaiming_normal_(conv.weight)
        return [conv, nn.BatchNorm2d(outputs, eps=1e-3), nn.ReLU()]

    layers, inputs = [], 3
    for stage, (depth, width) in enumerate([(2, 64), (2, 128), (3, 256), (3, 512), (3, 512)]):
        for _ in range(depth):
            layers += block(inputs, width, 3, 2 if stage == 4 else 1)
            inputs = width
        halve = [nn.ConstantPad2d((0, 1, 0, 1), 0), nn.MaxPool2d(3, 2)]
        layers += halve if stage < 3 else [nn.MaxPool2d(3, 1, 1)]
    layers.append(nn.AvgPool2d(3, 1, 1, count_include_pad=False))
    head = [*block(512, 1024, 3, 12), nn.Dropout(), *block(1024, 1024, 1), nn.Dropout()]
    net = nn.Sequential()
    net.features, net.head = (
        nn.Sequential(*layers),
        nn.Sequential(*head, nn.Conv2d(1024, n_outputs, 1)),
    )
    return with_statistics(net)


@torch.no_grad()
def test_mtl_nas_files(tmp_path):
    theirs = mtl_nas_network(4)
    state = theirs.state_dict() | {"stages.0.0.weight": torch.zeros(1)}
    for name in ("vgg_deeplab_lfov/tf_deeplab", "nyud/tf_finetune_seg", "nyud/tf_finetune_normal"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        torch.save(state, tmp_path / f"{name}.pth")
    image = 255 * torch.rand(1, 3, 41, 113)
    expected = theirs(image - torch.tensor([122.679, 116.669, 104.007])[:, None, None])
    for entry in ("Seg", "Normal"):
        net = started("VGG16V1", entry, folder=str(tmp_path))
        net.first_trunk().fits_input = False
        assert_near(net(image, expected.shape[2:])["seg"], expected)

    head = started("VGG16V1", "DeepLab", n_outputs=7, folder=str(tmp_path)).branch("seg").head
    assert torch.equal(head.fc7.conv.weight, theirs.head[4].weight)
    with pytest.raises(UserError, match=r"tf_finetune_seg.pth.*fc8.weight is \[4, 1024, 1, 1\]"):
        started("VGG16V1", "Seg", n_outputs=7, folder=str(tmp_path))


def test_a_hub_repository_brings_its_own_input_scaling(tmp_path, monkeypatch):
    save_file(torchvision.models.resnet18().state_dict(), tmp_path / "model.safetensors")
    stated = {"pretrained_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3}}
    (tmp_path / "config.json").write_text(json.dumps(stated))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: tmp_path / name)
    trunk = started("R18V1", "hf:owner/name").branch("seg").trunk
    assert trunk.scale_input(torch.full((1, 3, 1, 1), 255)).flatten().tolist() == [2, 2, 2]


def test_a_run_gives_the_tasks_branch(tiny_run):
    saved = weights(tiny_run)
    state = started("Mini", tiny_run, n_outputs=3, task="normal").state_dict()
    assert all(torch.equal(tensor, saved[key]) for key, tensor in state.items())

    more_classes = started("Mini", tiny_run, n_outputs=9).state_dict()
    left = [k for k, v in more_classes.items() if not torch.equal(v, saved[k])]
    assert left == ["branches.seg.head.output.weight", "branches.seg.head.output.bias"]
    with pytest.raises(UserError, match="has no depth branch"):
        started("Mini", tiny_run, task="depth")
    with pytest.raises(UserError, match="does not fit"):
        started("R50V3P", tiny_run)


def test_weights_that_would_leave_part_of_a_trunk_random_or_unused_are_refused(tmp_path):
    state = torchvision.models.resnet18().state_dict()
    del state["layer4.1.bn2.running_var"]
    torch.save(state, tmp_path / "short.pth")
    with pytest.raises(UserError, match=r"short.pth.*running_var is missing"):
        started("R18V1", tmp_path / "short.pth")
    torch.save(torchvision.models.resnet34().state_dict(), tmp_path / "deeper.pth")
    with pytest.raises(UserError, match=r"deeper.pth.*has no place"):
        started("R18V1", tmp_path / "deeper.pth")


@pytest.mark.parametrize("name", ["w.pth", "w.safetensors"])
@pytest.mark.parametrize(
    "content", [b"", b"hello, world", b"PK\x03\x04cut", b"<html>404</html>", b"\x80\x02J1"]
)
def test_a_damaged_file_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name} cannot be read"):
        started("R18V1", tmp_path / name)


def test_a_pickled_model_is_not_unpickled(tmp_path):
    torch.save(nn.Linear(1, 1), tmp_path / "whole.pth")
    with pytest.raises(UserError, match="more than tensors"):
        started("R18V1", tmp_path / "whole.pth")


@pytest.mark.parametrize(
    ("backbone", "entry", "message"),
    [
        *[
            ("R18V3", e, "never released. Give a path")
            for e in ("DeepLabV3", "DeepLabV3Plus", "Seg")
        ],
        ("VGG16V1", "Seg", "nyud/tf_finetune_seg.pth under MTL.WEIGHT_DIR"),
        ("Mini", "imagenet", "Mini has no ImageNet weights"),
        ("R18V3", "imagnet", "'imagnet' is no path"),
        ("R18V3", "hf:not a name", "cannot fetch"),
    ],
)
def test_entries_that_lead_nowhere(backbone, entry, message):
    with pytest.raises(UserError, match=message):
        started(backbone, entry)


def test_a_network_error_is_a_clear_one(monkeypatch):
    def refuse(*_):
        raise ConnectionError("proxy")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(UserError, match=r"cannot fetch .* \(ConnectionError\)"):
        started("R18V3", "imagenet")


@pytest.mark.parametrize(("optimiser", "tag"), [("SGD", "tv_in1k"), ("AdamW", "a1_in1k")])
def test_imagenet_gives_a_resnet_the_weights_that_suit_its_optimiser(optimiser, tag, monkeypatch):
    def refuse(repository):
        raise LookupError(repository)

    monkeypatch.setattr("unite.training.starting_weights._hub_weights", refuse)
    cfg = resolve([Layer({"MTL.BACKBONE_TYPE": "R18V3", "OPTIMIZER": optimiser}, "test")])
    with torch.device("meta"), pytest.raises(LookupError, match=f"timm/resnet18.{tag}"):
        StartingWeights.of(cfg).load_into(build.network(cfg))
