"""Run the checks of `unite.plugins.check_part`, on a small model that has the part."""

import copy
import io
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from yacs.config import CfgNode

from unite.building import build
from unite.building.augmentation import transforms
from unite.building.resolve import resolve
from unite.data.sampling.transforms import Transform, checked_result
from unite.inference.export.deployable import Form
from unite.inference.export.writer import export_model
from unite.inference.trained import prepare_for_inference
from unite.modules import UNITENet
from unite.modules.backbones import TIMM_PREFIX
from unite.settings.layers import Layer
from unite.tasks import CROSS_TASK_LOSSES, KINDS, LOSSES, WEIGHTINGS, Task
from unite.training.objective import Objective
from unite.utils import parts
from unite.utils.errors import UserError, unknown

_SMALL_MODEL = {
    "DATASET_NAME": "folder",
    "CLASS_NAMES": ["a", "b", "c"],
    "MTL.BACKBONE_TYPE": "Mini",
    "MTL.WEIGHT_PER_TASK": "random",
    "MODEL.OUTPUT_STRIDE": 16,
}
_CHOSEN_BY = {
    parts.TRUNK: "MTL.BACKBONE_TYPE",
    parts.HEAD: "MODEL.HEAD",
    parts.FUSION: "MODEL.FUSION",
    parts.KIND: "MTL.TASKS",
    parts.TRANSFORM: "TRAIN.AUGMENT",
}
_SIZES = ((2, 64, 64), (1, 33, 97), (2, 75, 50))  # images in a batch, height and width
_STEPS = 3
_CPU = torch.device("cpu")


def check_contract(name: str, settings: Mapping[str, Any]) -> list[str]:
    """Run every check on the part `name`, and return the checks' names."""
    layer = Layer(settings, "settings", Path.cwd())
    parts.load_plugins(layer.parsed().get("PLUGINS", []))
    torch.manual_seed(0)
    cfg = resolve([Layer(_SMALL_MODEL | _choosing(name), "check_part"), layer])
    net, tasks, passed = build.network(cfg), build.tasks(cfg), list[str]()
    channels = 3 + len(cfg.INPUT_BANDS)

    @contextmanager
    def checking(check: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise UserError(f"{name} fails the check of {check}: {error}") from error
        passed.append(check)

    if name in parts.PARTS[parts.TRANSFORM]:
        with checking("repeatable images"):
            _check_transform(transforms(cfg)[0])
        return passed
    with checking("shapes"):
        _check_shapes(net, tasks, _SIZES[:1], channels)
    with checking("odd sizes"):
        _check_shapes(net, tasks, _SIZES[1:], channels)
    with checking("gradients"):
        _check_gradients(net, objective := Objective(cfg, net, _CPU), tasks, channels)
    if name == cfg.MTL.WEIGHTING:
        with checking("resuming"):
            _check_resuming(net, objective, Objective(cfg, net, _CPU), tasks, channels)
    if name in (cfg.MTL.WEIGHTING, *objective.across_tasks):  # neither is a part of the network
        return passed
    with checking("no shift"):
        _check_no_shift(net)
    with checking("save and load"):
        reloaded = _check_reloading(cfg, net, channels)
    with tempfile.TemporaryDirectory() as folder:
        with checking("scores and files"):
            _check_tasks(net, tasks, Path(folder), channels)
        with checking("export"):
            predictor = build.predictor(cfg, reloaded, windows=False)
            metadata = {"input_bands": cfg.INPUT_BANDS}
            export_model(predictor, tasks, metadata, Path(folder, "model.pt2"), Form(size=(65, 97)))
    return passed


def _choosing(name: str) -> dict[str, Any]:
    """Return the settings that put the part into the model."""
    if name in LOSSES:
        kind = (*LOSSES[name].kinds, "seg")[0]
        return {"MTL.TASKS": [kind], f"TASKS.{kind}.LOSS": name}
    if name in CROSS_TASK_LOSSES:
        tasks = [task for task in getattr(CROSS_TASK_LOSSES[name], "tasks", ()) if task in KINDS]
        more = [task for task in ("seg", "normal") if task not in tasks]
        return {"MTL.TASKS": [*tasks, *more][: max(len(tasks), 2)], "LOSS.ACROSS_TASKS": name}
    if name.startswith(TIMM_PREFIX):
        return {"MTL.BACKBONE_TYPE": name}
    keys = {known: key for role, key in _CHOSEN_BY.items() for known in parts.PARTS[role]}
    keys = dict.fromkeys(WEIGHTINGS, "MTL.WEIGHTING") | keys
    if name not in keys:
        raise unknown("The part", name, [*keys, *LOSSES, *CROSS_TASK_LOSSES])
    return {keys[name]: name}


def _require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _images(count: int, height: int, width: int, channels: int = 3) -> Tensor:
    return 255 * torch.rand(count, channels, height, width)


def _labels(task: Task, count: int, height: int, width: int) -> Tensor:
    """Make up labels from a random prediction, and leave their first row unlabelled."""
    label = task.predict(torch.randn(count, task.n_outputs, height, width)).clone()
    label[..., 0, :] = torch.as_tensor(task.label_kind.invalid)[..., None]
    return label


def _check_transform(transform: Transform) -> None:
    for _, height, width in _SIZES:
        image, results = _images(1, height, width)[0].byte(), []
        for _ in range(2):
            torch.manual_seed(height)
            results.append(checked_result(transform, image.clone()))
        _require(
            torch.equal(*results),
            "one seed gives two results. Draw random numbers from torch's default generator.",
        )


@torch.no_grad()
def _check_shapes(net: UNITENet, tasks: Mapping[str, Task], sizes: Any, channels: int) -> None:
    trunk = net.eval().first_trunk()
    for count, height, width in sizes:
        maps = trunk.stage_maps(trunk.scale_input(image := _images(count, height, width, channels)))
        for index, (x, declared) in enumerate(zip(maps, trunk.channels, strict=True)):
            _require(
                x.ndim == 4 and x.shape[1] == declared,
                f"stage {index} gives {list(x.shape)}, but declares {declared} channels.",
            )
        for name, output in net(image).items():
            expected = [count, tasks[name].n_outputs, height, width]
            _require(list(output.shape) == expected, f"{name} is {output.shape}, not {expected}.")
            _require(output.isfinite().all(), f"the output of {name} is not finite.")
            label = _labels(task := tasks[name], count, height, width)
            losses = task.training_losses(output, task.training_target(label), task.valid(label))
            _require(losses.shape == (count, height, width), f"the losses are {losses.shape}.")


def _check_gradients(
    net: UNITENet, objective: Objective, tasks: Mapping[str, Task], channels: int
) -> None:
    """Train for a few steps, which also moves the weights and statistics from where they start.

    In the second step, the last task has no label.
    """
    trained = {name: p for name, p in net.train().named_parameters() if p.requires_grad}
    optimiser = torch.optim.AdamW([*trained.values(), *objective.weighting.parameters()], lr=1e-3)
    for step in range(_STEPS):
        labels = {name: _labels(task, *_SIZES[0]) for name, task in tasks.items()}
        if step == 1 and len(tasks) > 1:
            *_, last = tasks
            labels[last][:] = labels[last][..., :1, :].clone()
        optimiser.zero_grad()
        outputs = net(_images(*_SIZES[0], channels), coarse=True)
        results = objective(outputs, labels, epoch=step, step=step)
        _require(
            results.weights.isfinite().all(),
            "a weight is not finite. Allow for a loss of zero, where a task has no label.",
        )
        results.total.backward()
        for name, parameter in trained.items():
            _require(
                parameter.grad is not None and parameter.grad.isfinite().all(),
                f"{name} gets no finite gradient, on which several slots would stop. Use it in "
                "every step, also in one where a task has no label, or freeze it.",
            )
        optimiser.step()


def _check_resuming(
    net: UNITENet, trained: Objective, resumed: Objective, tasks: Mapping[str, Task], channels: int
) -> None:
    """Check that a new weighting with the trained one's state gives the same gradient."""
    torch.save(trained.weighting.state_dict(), file := io.BytesIO())
    file.seek(0)
    resumed.weighting.load_state_dict(torch.load(file, weights_only=True))
    labels = {name: _labels(task, *_SIZES[0]) for name, task in tasks.items()}
    outputs = net(_images(*_SIZES[0], channels), coarse=True)
    parameters = [p for p in net.parameters() if p.requires_grad]
    totals = (one(outputs, labels, _STEPS, _STEPS).total for one in (trained, resumed))
    first, second = (torch.autograd.grad(total, parameters, retain_graph=True) for total in totals)
    _require(
        all(torch.allclose(a, b, 1e-4, 1e-6) for a, b in zip(first, second, strict=True)),
        "a new one with the saved state gives another gradient. Keep all state in parameters or "
        "persistent buffers, and draw random numbers from torch's default generator.",
    )


def _check_no_shift(net: UNITENet) -> None:
    """Check that the trunk's last map covers the image, and that its middle looks at the middle.

    With mirrored kernels and a mirrored image, only a shift can move the gradient off the middle.
    """
    trunk = copy.deepcopy(net.first_trunk()).eval()
    for conv in (module for module in trunk.modules() if isinstance(module, nn.Conv2d)):
        conv.weight.data = _mirrored(conv.weight.data)
    cells = 4 if trunk.tiles_image else 5
    side = 4 * trunk.stride + (not trunk.tiles_image)
    image = _mirrored(_images(4, side, side)).requires_grad_()
    last = trunk.stage_maps(trunk.scale_input(image))[-1]
    _require(
        last.shape[2:] == (cells, cells),
        f"the last map of a {side}×{side} image is {list(last.shape[2:])}, not {cells}×{cells}. "
        "Correct the trunk's `stride`, or its `tiles_image`, or pad each kernel by half its size.",
    )
    middle = last[..., (cells - 1) // 2 : cells // 2 + 1, (cells - 1) // 2 : cells // 2 + 1]
    (gradient,) = torch.autograd.grad((middle * torch.randn(4, middle.shape[1], 1, 1)).sum(), image)
    places = torch.arange(side) - (side - 1) / 2
    for weights in (gradient.abs().sum((0, 1, 2)), gradient.abs().sum((0, 1, 3))):
        shift = float((weights * places).sum() / weights.sum())
        _require(
            abs(shift) <= trunk.stride / 4,
            f"the trunk's map is shifted by {shift:.1f} pixels. Pad each kernel alike on both "
            "sides, or override `fit`.",
        )


def _mirrored(x: Tensor) -> Tensor:
    return (x + x.flip(2) + x.flip(3) + x.flip(2, 3)) / 4


@torch.no_grad()
def _check_reloading(cfg: CfgNode, net: UNITENet, channels: int) -> UNITENet:
    """Load the state into a new network, as every command does, and return that one."""
    reloaded, image = build.network(cfg), _images(*_SIZES[2], channels)
    reloaded.load_state_dict(net.state_dict())
    prepare_for_inference(reloaded, cfg, _CPU, fast=True)
    outputs = reloaded.eval()(image)
    for name, expected in net.eval()(image).items():
        gap = float((outputs[name] - expected).norm() / expected.norm())
        _require(
            gap < 1e-3,
            f"the reloaded {name} differs by {gap:.1%}. Keep all that is random or learned in "
            "parameters or persistent buffers.",
        )
    return reloaded


@torch.no_grad()
def _check_tasks(net: UNITENet, tasks: Mapping[str, Task], folder: Path, channels: int) -> None:
    count, height, width = _SIZES[2]
    for name, output in net.eval()(_images(count, height, width, channels)).items():
        task = tasks[name]
        prediction, label = task.predict(output), _labels(task, count, height, width)
        valid = task.valid(label)
        _require(not valid[:, 0].any(), "`valid` takes a pixel that is `void` as labelled.")
        _require(task.errors(prediction, label).shape == valid.shape, "`errors` is not B×H×W.")
        metrics = task.metrics(task.metric_state(prediction, label))
        _require(set(metrics) == set(task.metric_names), "`metrics` does not give `metric_names`.")
        _require(task.picture(label[0]).shape == (height, width, 3), "`picture` is not H×W×3.")
        task.write(prediction[0], path := folder / f"{name}{task.suffix}")
        _require(
            torch.allclose(task.read(path).float(), prediction[0].float(), atol=0.01),
            "`read` does not give back what `write` has saved.",
        )
