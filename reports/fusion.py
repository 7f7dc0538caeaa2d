"""What a model's fusion layers take from the other tasks, and what they attend to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from unite.building import build
from unite.inference.trained import load_trained
from unite.modules import UNITENet
from unite.modules.fusion.mixing import FusionLayer
from unite.reports.pictures import Picture, heat, jpeg_url
from unite.tasks.overlays import photo_tile
from unite.utils.devices import default_device

_HEIGHT = 360  # of the attention pictures, in pixels
_MOST_SIDE = 1024  # larger views are cropped to this

Percents = Mapping[str, Mapping[int, float]]  # by task and stage
FusionInputs = Sequence[tuple[int, FusionLayer, Sequence[Tensor]]]  # a stage, its layer, the maps


@dataclass(frozen=True)
class Fusion:
    """The figures and pictures that a report shows of one model's fusion layers."""

    shares: Percents = field(default_factory=dict)  # see `mixing_shares`
    first_shares: Percents = field(default_factory=dict)  # before training
    influence: Percents = field(default_factory=dict)
    attention: Mapping[str, list[Picture]] = field(default_factory=dict)  # by pair of tasks


@torch.no_grad()
def describe_fusion(checkpoint: Path, view: Tensor | None = None) -> Fusion:
    """Describe a model's mixing weights, and what its layers do with a 1×C×H×W `view`, if any."""
    trained = load_trained(checkpoint, default_device(), fast=False)  # with no norm folded in
    shares = mixing_shares(net := trained.predictor.net)
    has_known_start = shares and trained.cfg.MODEL.INIT_METHOD == "constant"
    first_shares = mixing_shares(build.network(trained.cfg)) if has_known_start else {}
    if view is None:
        return Fusion(shares, first_shares)
    inputs = fusion_inputs(net, view := view[..., :_MOST_SIDE, :_MOST_SIDE])
    tasks = list(net.branches)
    return Fusion(shares, first_shares, influence(tasks, inputs), _attention(tasks, inputs, view))


def mixing_shares(net: UNITENet) -> Percents:
    """Return, by task and stage, the percent of the mixing weight on the other tasks' maps."""
    shares: dict[str, dict[int, float]] = {}
    for stage, layer in enumerate(net.fusions, start=net.own_stages.start + 1):
        if isinstance(layer, FusionLayer) and (weights := layer.mixing_weights()) is not None:
            foreign = 100 * (1 - weights.diag() / weights.sum(1))
            for task, share in zip(net.branches, foreign.tolist(), strict=True):
                shares.setdefault(task, {})[stage] = share
    return shares


def fusion_inputs(net: UNITENet, view: Tensor) -> FusionInputs:
    """Run the network, and return each fusion layer with its stage and the maps that it got."""
    calls: list[tuple[FusionLayer, Sequence[Tensor]]] = []
    hooks = [
        layer.register_forward_pre_hook(lambda layer, maps: calls.append((layer, maps[0])))
        for layer in net.fusions
    ]
    net.head_outputs(view)
    for hook in hooks:
        hook.remove()
    return [(stage, *call) for stage, call in enumerate(calls, start=net.own_stages.start + 1)]


def influence(tasks: Sequence[str], inputs: FusionInputs) -> Percents:
    """Return, by task and stage, how much the fused map depends on the other tasks.

    It is the percent by which the map changes when the other tasks' maps are turned upside down.
    Weights alone do not show this, since the maps differ in scale and a norm may shut the mix off.
    """
    percents: dict[str, dict[int, float]] = {}
    for stage, layer, maps in inputs:
        for i, (task, fused) in enumerate(zip(tasks, layer(maps), strict=True)):
            moved = layer([x if j == i else x.flip(2) for j, x in enumerate(maps)])[i] - fused
            percents.setdefault(task, {})[stage] = (100 * moved.norm() / fused.norm()).item()
    return percents


def _attention(
    tasks: Sequence[str], inputs: FusionInputs, view: Tensor
) -> dict[str, list[Picture]]:
    """Return, by pair of tasks, a picture of what each fusion stage attends to."""
    photo = photo_tile(view[0, :3].round().byte(), _HEIGHT).convert("L").convert("RGB")
    low, high = map(tuple, heat(torch.tensor([0.0, 1]), "RdBu_r").tolist())
    legend = {"a quarter of an even share": low, "four times that share": high}
    by_pair: dict[str, list[Picture]] = {}
    for stage, layer, maps in inputs:
        for (i, j), attention in sorted(layer.attended(maps).items()):
            tint = Image.fromarray(heat(0.5 + attention[0].log2().cpu() / 4, "RdBu_r"))
            picture = Image.blend(photo, tint.resize(photo.size, Image.Resampling.NEAREST), 0.6)
            title = f"Stage {stage}, peak {attention.max().item():.1f}×"
            row = by_pair.setdefault(f"{tasks[i]}, with {tasks[j]}", [])
            row.append(Picture(title, jpeg_url(picture), legend))
    return by_pair
