"""The training step and evaluation, beside the plain formulation. This needs no Determined."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.plain import PlainNet
from benchmarks.timing import Row, Work, peak_megabytes, race, seconds
from unite.modules import UNITELayer, UNITENet, build_branch
from unite.modules.folding import fold_batch_norms
from unite.modules.predictor import Predictor
from unite.modules.speed import Speed
from unite.tasks import Normal, Seg, Task
from unite.tasks.losses import mean_losses
from unite.training.optimiser import OPTIMISERS
from unite.training.updates import loss_scaler
from unite.utils.devices import default_device

OUTPUTS = {"seg": 40, "normal": 3}
REHEARSAL = bool(os.environ.get("UNITE_REHEARSAL"))  # of make gpu-check, at sizes for a CPU
CROP, FRAME = ((33, 33), (48, 64)) if REHEARSAL else ((321, 321), (480, 640))
ON_GPU = default_device().type == "cuda"
BATCH = 8 if ON_GPU else 2
OWN_TASKS: dict[str, Task] = {
    "seg": Seg("seg", list(map(str, range(40)))),
    "normal": Normal("normal"),
}


def network(backbone: str) -> UNITENet:
    branches = {task: build_branch(backbone, n) for task, n in OUTPUTS.items()}
    return UNITENet(branches, [UNITELayer(c, 2) for c in branches["seg"].trunk.channels])


class Peer(nn.ModuleDict):
    """Two DeepLabV3+ ResNet-50s from segmentation_models.pytorch, which takes multiples of 8."""

    def __init__(self) -> None:
        from segmentation_models_pytorch import DeepLabV3Plus

        make = partial(DeepLabV3Plus, "resnet50", encoder_weights=None, encoder_output_stride=8)
        super().__init__({task: make(classes=n) for task, n in OUTPUTS.items()})

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        scaled = (image[..., :320, :320] - 120) / 60
        return {task: F.pad(net(scaled), (0, 1, 0, 1)) for task, net in self.items()}


def _batch(size: int) -> dict[str, Tensor]:
    return {
        "image": torch.randint(256, (size, 3, *CROP), dtype=torch.uint8),
        "seg": torch.randint(40, (size, *CROP), dtype=torch.uint8),
        "normal": F.normalize(torch.randn(size, 3, *CROP)),
    }


def plain_step(backbone: str | None, size: int = BATCH, recompute: bool = False) -> Work:
    """With no backbone, the peer's."""
    device, batch = default_device(), _batch(size)
    net = (PlainNet(network(backbone), recompute) if backbone else Peer()).to(device)
    sgd = torch.optim.SGD(net.parameters(), 1e-6, momentum=0.9, weight_decay=2.5e-4)
    for parameter in net.parameters():  # so that a first step takes the memory of any other
        sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    batch |= {"image": batch["image"].float(), "seg": batch["seg"].long()}

    def step() -> None:
        image, seg, normal = (values.to(device) for values in batch.values())
        outputs = net(image)
        cosines = F.cosine_similarity(outputs["normal"], normal)
        (F.cross_entropy(outputs["seg"], seg, ignore_index=255) + (1 - cosines).mean()).backward()
        sgd.step()
        sgd.zero_grad()

    return step


def own_step(backbone: str, size: int = BATCH, speed: Speed | None = None) -> Callable[..., None]:
    """It takes a batch, or else has a random one."""
    device, batch, speed = default_device(), _batch(size), speed or Speed()
    net = speed.prepare(network(backbone), device, training=True)
    groups = [{"params": list(net.parameters()), "lr": 1e-6, "weight_decay": 2.5e-4}]
    sgd = OPTIMISERS["SGD"](groups, 0.9)
    scaler = loss_scaler(speed.precision_on(device).dtype, device)
    batch = {key: values.pin_memory() if ON_GPU else values for key, values in batch.items()}

    def step(batch: dict[str, Tensor] = batch) -> None:
        stack = {key: values.to(device, non_blocking=True) for key, values in batch.items()}
        losses = mean_losses(OWN_TASKS, net(stack["image"], coarse=True), stack)
        scaler.scale(losses.sum()).backward()
        scaler.step(sgd)
        scaler.update()
        sgd.zero_grad()

    return step


def evaluation(backbone: str, plain: bool) -> Work:
    """From a frame to both tasks' predictions."""
    device, net = default_device(), network(backbone).eval()
    image = torch.randint(256, (BATCH // 2, 3, *FRAME), dtype=torch.uint8, device=device)
    if plain:
        model = PlainNet(net).to(device).eval()

        def predict() -> object:
            outputs = model(image.float())
            return outputs["seg"].argmax(1), F.normalize(outputs["normal"])
    else:
        fold_batch_norms(net)
        predictor = Predictor(Speed().prepare(net, device, training=False))

        def predict() -> object:
            strips = predictor.strips(image)
            return [task.predict(strip[k]) for _, strip in strips for k, task in OWN_TASKS.items()]

    return torch.no_grad()(predict)


def limit() -> Iterator[Row]:
    side, dtype = 8192 if ON_GPU else 2048, Speed().precision_on(default_device()).dtype
    a = torch.randn(side, side, dtype=dtype, device=default_device())
    best = min(seconds(lambda: a @ a) for _ in range(10))
    yield Row(
        "The machine's limit", f"matrix product, {dtype}", 2 * side**3 / best / 1e9, "GFLOP/s"
    )


def flops() -> Iterator[Row]:
    for backbone in ("R50V3P", "VGG16V1"):
        counts = {}
        with torch.device("meta"):
            net = network(backbone)
            for name, model in (("plain", PlainNet(net)), ("unite", net)):
                with FlopCounterMode(display=False) as counter:
                    model(torch.zeros(1, 3, *CROP))
                counts[name] = counter.get_total_flops() / 1e9
        for name, count in counts.items():
            yield Row(f"{backbone} forward", name, count, "GFLOP", counts["plain"] / count)


def steps(rounds: int) -> Iterator[Row]:
    torch.backends.cudnn.benchmark = True
    rivals: dict[str, Any] = {
        "plain": partial(plain_step, "R50V3P"),
        "unite": partial(own_step, "R50V3P", speed=Speed(cpu="auto")),
        "plain, recomputing": partial(plain_step, "R50V3P", recompute=True),
        "unite, recomputing": partial(own_step, "R50V3P", speed=Speed(recompute=True)),
    }
    if find_spec("segmentation_models_pytorch") and not REHEARSAL:
        rivals["two smp DeepLabV3+"] = partial(plain_step, None)
    yield from race(f"R50V3P step, batch {BATCH}", rivals, rounds)
    rivals = {"plain": partial(plain_step, "VGG16V1"), "unite": partial(own_step, "VGG16V1")}
    yield from race(f"VGG16V1 step, batch {BATCH}", rivals, rounds)


def compiled(rounds: int) -> Iterator[Row]:
    torch.backends.cudnn.benchmark = True
    rivals: dict[str, Any] = {
        "plain": partial(plain_step, "R50V3P"),
        "unite, compiled": partial(own_step, "R50V3P", speed=Speed(compile=True)),
    }
    yield from race(f"R50V3P step, batch {BATCH}", rivals, rounds)


def evaluations(rounds: int) -> Iterator[Row]:
    rivals = {name: partial(evaluation, "R50V3P", name == "plain") for name in ("plain", "unite")}
    yield from race(
        f"R50V3P evaluation, a {FRAME[0]}×{FRAME[1]} frame", rivals, rounds, BATCH // 2, memory=True
    )


def memory() -> Iterator[Row]:
    peaks = {
        "plain": peak_megabytes(partial(plain_step, "R50V3P", 4)),
        "unite": peak_megabytes(partial(own_step, "R50V3P", 4), reuse=True),
        "unite, recomputing": peak_megabytes(partial(own_step, "R50V3P", 4, Speed(recompute=True))),
    }
    for name, peak in peaks.items():
        yield Row("R50V3P step's memory, batch 4", name, peak, "MB", peaks["plain"] / peak)
