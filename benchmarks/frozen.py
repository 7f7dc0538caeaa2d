"""A frozen DINOv2-base in each precision that this CPU has, beside timm's own model."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.timing import Row, Work, race
from unite.modules import UNITENet, build_branch
from unite.modules.precision import capabilities
from unite.modules.speed import Speed

_VIEW = (336, 448)


def with_timm() -> Work:
    import timm

    model = timm.create_model("vit_base_patch14_dinov2", img_size=_VIEW).eval()
    image = torch.randn(1, 3, *_VIEW)
    return torch.no_grad()(lambda: model.forward_features(image))  # type: ignore[operator]


def with_unite(cpu: str) -> Work:
    net = UNITENet({"seg": build_branch("DINOv2B", 2)}, frozen_stages=4).eval()
    Speed(cpu=cpu).prepare(net, torch.device("cpu"), training=False)
    image = torch.randint(256, (1, 3, *_VIEW), dtype=torch.uint8)
    return torch.no_grad()(lambda: net.frozen_features(image))


def frozen(rounds: int) -> Iterator[Row]:
    choices = ["float32", "auto", *(["int8"] if capabilities().get("avx512_vnni") else [])]
    rivals = {"timm": with_timm} | {f"unite, {cpu}": partial(with_unite, cpu) for cpu in choices}
    yield from race("Frozen DINOv2-base, 336×448", rivals, 3 * rounds)
