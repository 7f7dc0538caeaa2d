"""Pictures of a model's best and worst images, and of what its fusion layers attend to."""

from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from unite.data.sources.bands import network_input
from unite.inference.predict.images import predict_image
from unite.modules import Predictor, UNITENet
from unite.modules.fusion.mixing import FusionLayer
from unite.reports.changes import Contender
from unite.reports.pictures import FramePictures, Picture, as_address, heat
from unite.tasks.overlays import photo_tile

_HEIGHT = 360  # of the attention pictures, in pixels
_ATTENTION_SIDE = 1024  # larger views are cropped to this


@dataclass(frozen=True)
class Examples:
    """The pictures and fusion statistics that the report shows for one run."""

    shares: dict[str, dict[int, float]] = field(default_factory=dict)  # see `mixing_shares`
    extremes: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # by task
    attention: dict[str, list[Picture]] = field(default_factory=dict)  # by pair of tasks
    first_shares: dict[str, dict[int, float]] = field(default_factory=dict)  # before training
    influence: dict[str, dict[int, float]] = field(default_factory=dict)  # see `influence`


def mixing_shares(net: UNITENet) -> dict[str, dict[int, float]]:
    """Return, by task and stage, the percent of the mixing weight on the other tasks' maps."""
    shares: dict[str, dict[int, float]] = {}
    for stage, layer in enumerate(net.fusions, start=net.own_stages.start + 1):
        if isinstance(layer, FusionLayer) and (weights := layer.mixing_weights()) is not None:
            foreign = 100 * (1 - weights.diag() / weights.sum(1))
            for task, share in zip(net.branches, foreign.tolist(), strict=True):
                shares.setdefault(task, {})[stage] = share
    return shares


@torch.no_grad()
def influence(predictor: Predictor, image: Tensor) -> dict[str, dict[int, float]]:
    """Return, by task and stage, how much the fused map depends on the other tasks.

    It is the percent by which the map changes when the other tasks' maps are turned upside down.
    Weights alone do not show this, since the maps differ in scale and a norm may shut the mix off.
    """
    net = predictor.net
    inputs: list[Any] = []
    hooks = [
        layer.register_forward_pre_hook(lambda _, x: inputs.append(*x)) for layer in net.fusions
    ]
    net.head_outputs(predictor.view(image[None])[..., :_ATTENTION_SIDE, :_ATTENTION_SIDE])
    for hook in hooks:
        hook.remove()
    percents: dict[str, dict[int, float]] = {}
    for stage, layer, maps in zip(net.own_stages, net.fusions, inputs, strict=False):
        for i, (task, fused) in enumerate(zip(net.branches, layer(maps), strict=True)):
            moved = layer([x if j == i else x.flip(2) for j, x in enumerate(maps)])[i] - fused
            percents.setdefault(task, {})[stage + 1] = (100 * moved.norm() / fused.norm()).item()
    return percents


def best_and_worst(contender: Contender, name: str) -> list[dict[str, Any]]:
    """Return the pictures of the images with the least and the most error in a task."""
    _, trained, samples, scored = contender
    task, details, rows = trained.tasks[name], scored.scores.details[name], []
    for index in dict.fromkeys([*details["best"], *details["worst"]]):
        sample = samples.load(index)
        image, label = network_input(sample), sample[name]
        prediction = predict_image(trained.predictor, {name: task}, image, trained.device)[name]
        frame = FramePictures(task, sample["image"], label)
        pictures = [frame.photo(), frame.label(), frame.values("prediction", prediction)]
        row = {"name": samples.frames.name(index), "error": scored.errors[name][index]}
        row["pictures"] = [*pictures, frame.error("error", prediction)]
        if "class_iou" in details:  # count each class's pixels that were missed or falsely marked
            wrong = task.valid(label[None])[0] & (prediction != label)
            classes = torch.cat([label[wrong], prediction[wrong]]).long()
            row["confused"] = classes.bincount(minlength=task.n_outputs).tolist()
        rows.append(row)
    return _ranked(rows, task.error_scale[0])


def _ranked(rows: list[dict[str, Any]], top: float) -> list[dict[str, Any]]:
    """Sort the rows, and call the better half best, unless their errors are at the scale's top."""
    rows = sorted(rows, key=lambda row: row["error"])
    for place, row in enumerate(rows):
        is_best = place < len(rows) // 2 and row["error"] < min(top, rows[-1]["error"])
        is_worst = place >= len(rows) // 2 and row["error"] > rows[0]["error"]
        row["rank"] = "Best" if is_best else "Worst" if is_worst else "Image"
    return rows


@torch.no_grad()
def attention_pictures(predictor: Predictor, image: Tensor) -> dict[str, list[Picture]]:
    """Return, by pair of tasks, a picture of what each fusion stage attends to."""
    net = predictor.net
    seen = []
    view = predictor.view(image[None])[..., :_ATTENTION_SIDE, :_ATTENTION_SIDE]
    hooks = [
        layer.register_forward_pre_hook(lambda layer, maps: seen.append(layer.attended(*maps)))
        for layer in net.fusions
    ]
    net.head_outputs(view)
    for hook in hooks:
        hook.remove()
    photo = photo_tile(view[0, :3].round().byte(), _HEIGHT).convert("L").convert("RGB")
    tasks = list(net.branches)
    by_pair: dict[str, Any] = {}
    ends = map(tuple, heat(torch.tensor([0.0, 1]), "RdBu_r").tolist())
    legend = dict(zip(("a quarter of an even share", "four times that share"), ends, strict=True))
    for stage, pairs in enumerate(seen, start=net.own_stages.start + 1):
        for (i, j), attention in sorted(pairs.items()):
            tint = Image.fromarray(heat(0.5 + attention[0].log2().cpu() / 4, "RdBu_r"))
            picture = Image.blend(photo, tint.resize(photo.size, Image.Resampling.NEAREST), 0.6)
            title = f"Stage {stage}, peak {attention.max().item():.1f}×"
            row = by_pair.setdefault(f"{tasks[i]}, with {tasks[j]}", [])
            row.append(Picture(title, as_address(picture), legend))
    return by_pair
