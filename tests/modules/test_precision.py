"""Each fast path on a CPU, held to float32."""

import copy
import json
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.support.commands import (
    CONST,
    TINY,
    assert_same_weights,
    metrics,
    rewound,
    sets,
    unite,
)
from tests.support.models import as_if_trained, network
from unite.modules import BACKBONES, precision
from unite.modules.speed import Speed
from unite.modules.trunks.dinov2 import DINOv2
from unite.modules.trunks.frozen_blocks import _Int8, _UInt8
from unite.training.feature_cache import FeatureCache
from unite.utils.errors import UserError

CPU, F32, BF16, INT8 = torch.device("cpu"), torch.float32, torch.bfloat16, torch.int8
CPUS = {
    "avx2": ["avx2"],
    "zen 1": ["avx2", "sse4a"],
    "vnni": ["avx2", "avx512_vnni"],
    "bf16": ["avx2", "avx512_bf16"],
    "both": ["avx2", "avx512_vnni", "avx512_bf16"],
}
REAL = precision.capabilities()
pytestmark = pytest.mark.skipif(not REAL.get("avx2"), reason="needs AVX2, and a recent torch")


@pytest.fixture(autouse=True)
def _small_trunk(monkeypatch):
    small = replace(BACKBONES["DINOv2S"], trunk=partial(DINOv2, 128, 4), default_weights="random")
    monkeypatch.setitem(BACKBONES, "DINOv2S", small)


def pretend(monkeypatch, cpu):
    """torch emulates what the real one lacks, but for bfloat16 without AVX-512."""
    if "avx512_bf16" in CPUS[cpu] and not REAL.get("avx512_bw"):
        pytest.skip("oneDNN cannot compute in bfloat16 on this CPU")
    monkeypatch.setattr(precision, "capabilities", lambda: dict.fromkeys(CPUS[cpu], True))


def speed_on(monkeypatch, cpu):
    """With both kinds of instruction, only a choice gives int8."""
    pretend(monkeypatch, cpu)
    return Speed(cpu="int8" if cpu == "both" else "auto")


def frozen_net(**settings):
    net = as_if_trained(network("DINOv2S", **{"MODEL.FROZEN_STAGES": -1} | settings))
    for name, parameter in net.named_parameters():
        if name.endswith("gamma"):
            parameter.data.uniform_(0.3, 2)
    return net


def off(ours, theirs):
    return float((ours.double() - theirs).norm() / theirs.norm())


@pytest.mark.parametrize(
    ("cpu", "chosen"),
    [
        ("avx2", (F32, torch.uint8)),
        ("zen 1", (F32, F32)),
        ("vnni", (F32, INT8)),
        ("bf16", (BF16, BF16)),
        ("both", (BF16, BF16)),
    ],
)
def test_auto_follows_the_cpu_and_nothing_else_does(monkeypatch, cpu, chosen):
    pretend(monkeypatch, cpu)
    assert Speed(cpu="auto").precision_on(CPU) == chosen
    assert (
        Speed().precision_on(CPU) == Speed("float32", cpu="auto").precision_on(CPU) == (F32, None)
    )


@pytest.mark.parametrize(
    ("cpu", "within"),
    [("zen 1", 1e-5), ("avx2", 0.06), ("vnni", 0.04), ("bf16", 0.04), ("both", 0.05)],
)
@torch.no_grad()
def test_frozen_features_are_near_float64s_whatever_the_batch(monkeypatch, cpu, within):
    speed = speed_on(monkeypatch, cpu)
    net, image = frozen_net(), 255 * torch.rand(2, 3, 45, 70)
    expected = copy.deepcopy(net).double().frozen_features(image.double())
    found = speed.prepare(net, CPU, training=False).frozen_features(image)
    alone = copy.deepcopy(net).frozen_features(image[1:])
    for ours, one, theirs in zip(found, alone, expected, strict=True):
        assert within / 100 < off(ours, theirs) + 1e-7 < within
        assert off(one, theirs[1:]) < within


@pytest.mark.parametrize("kind", [_Int8, _UInt8])
@torch.no_grad()
def test_int8_sums_do_not_overflow_and_a_large_token_spoils_no_other(kind):
    signs = torch.randint(2, (64, 3072)) * 2.0 - 1
    x = torch.cat([signs[:8], torch.ones(1, 3072), torch.zeros(1, 3072), 1e4 * signs[:1]])
    weight, bias = torch.cat([signs, torch.ones(8, 3072)]), torch.randn(72)
    expected = F.linear(x.double(), weight.double(), bias.double())
    torch.testing.assert_close(kind(weight, bias, INT8)(x).double(), expected, rtol=1e-5, atol=1e-3)


@torch.no_grad()
def test_the_copies_follow_new_weights(monkeypatch):
    pretend(monkeypatch, "zen 1")
    net, other = Speed(cpu="auto").prepare(frozen_net(), CPU, False), frozen_net()
    before = net(image := 255 * torch.rand(1, 3, 33, 33))["seg"]
    net.load_state_dict(other.state_dict())
    assert off(net(image)["seg"], other(image)["seg"]) < 1e-4 < off(before, other(image)["seg"])


def test_the_caches_probe_does_not_depend_on_int8s_rounding(monkeypatch, tmp_path):
    plain = FeatureCache(net := frozen_net(), tmp_path, CPU).folder
    in_int8 = FeatureCache(speed_on(monkeypatch, "avx2").prepare(net, CPU, True), tmp_path, CPU)
    assert net.execution.precision.frozen == torch.uint8
    probes = (folder / "probe.safetensors" for folder in (plain, in_int8.folder))
    for expected, found in zip(*(load_file(path).values() for path in probes), strict=True):
        assert off(found, expected.double()) < 2e-3


def test_the_cache_keeps_each_precision_apart(monkeypatch, tmp_path):
    net = frozen_net()
    folders = {FeatureCache(net, tmp_path, CPU).folder}
    cpus = [cpu for cpu, has in CPUS.items() if REAL.get("avx512_bw") or "avx512_bf16" not in has]
    for cpu in cpus:
        speed_on(monkeypatch, cpu).prepare(net, CPU, True)
        folders.add(FeatureCache(net, tmp_path, CPU).folder)
    assert len({folder.name.rpartition("-")[0] for folder in folders}) == 1 + len(cpus)


@pytest.mark.parametrize(
    ("cpu", "words"),
    [
        ("avx2", "float32, with uint8"),
        ("zen 1", "float32, with float32"),
        ("both", "bfloat16, with int8"),
    ],
)
def test_a_run_resumes_exactly_and_scores_alike_in_float32(monkeypatch, tmp_path, cpu, words):
    choice = speed_on(monkeypatch, cpu).cpu
    own = {"MTL.BACKBONE_TYPE": "DINOv2S", "MTL.WEIGHT_PER_TASK": "random", "SPEED.CPU": choice}
    own |= {"MODEL.FROZEN_STAGES": 3, "TRAIN.VIEWS": 1, "MODEL.SHORTCUT": False}
    own |= {"CACHE.ENABLED": True, "CACHE.DIR": tmp_path / "cache"}
    run = rewound(CONST, tmp_path, 3, "--epochs", 2, *TINY, *sets(own))
    unite("cache", tmp_path / "cache", "--clear")
    assert f"The precision is {words} " in unite("train", CONST, "--out", run, "--resume").stderr
    assert_same_weights(run, tmp_path / "whole")
    plain = unite("evaluate", run, "--json", "--set", "SPEED.CPU=float32")
    assert "The precision is" not in plain.stderr
    loss = json.loads(plain.stdout)["validation_loss"]
    assert loss == pytest.approx(metrics(run)["validation_loss"], rel=0.02)


@torch.no_grad()
def test_bfloat16_works_on_this_cpu_or_is_refused_by_name():
    net, image = frozen_net(), 255 * torch.rand(1, 3, 33, 33)
    expected = net(image)["seg"]
    if REAL.get("avx512_bw") or REAL.get("avx_ne_convert"):
        assert off(Speed(cpu="bfloat16").prepare(net, CPU, False)(image)["seg"], expected) < 0.1
    else:
        with pytest.raises(UserError, match=r"SPEED\.CPU is bfloat16, but this CPU"):
            Speed(cpu="bfloat16").prepare(net, CPU, False)


def test_an_old_torch_refuses_int8_and_takes_float32_for_auto(monkeypatch):
    monkeypatch.delattr(torch.cpu, "get_capabilities")
    assert Speed(cpu="auto").precision_on(CPU) == (F32, None)
    with pytest.raises(UserError, match=r"SPEED\.CPU is int8, but torch"):
        Speed(cpu="int8").precision_on(CPU)
