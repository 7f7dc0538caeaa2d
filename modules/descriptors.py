"""Describing a view by one vector of a trunk's features, so that views can be compared."""

from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unite.modules.trunks.base import IMAGENET_MEAN, Flow
from unite.modules.unite_net import UNITENet

_SAMPLED_SIDE, _CELL = 256, 4  # a view's contrast is that of cells of samples, which hide noise
_NOTED: ContextVar[list[Tensor] | None] = ContextVar("noted maps", default=None)


class ViewSummary(NamedTuple):
    """This is what is kept of a view that the network has seen. The tensors are on its device."""

    descriptor: Tensor | None  # None if the network hides its features
    shown: Tensor  # the share of the view that has data
    contrast: Tensor  # the levels between its darkest and its brightest place
    brightness: Tensor  # its mean level


def described_stage(net: UNITENet) -> int:
    """Return the index of the stage whose map describes a view.

    It is the last but one, which tells scales apart better than the last. Where tasks are fused
    before that, it is an earlier one, so that the trunk alone computes it.
    """
    stage = len(net.first_trunk().stages) - 2
    return max(min(stage, net.shared_stages - 1) if net.fusions else stage, 0)


def described_map(net: UNITENet, image: Tensor, frozen: Sequence[Tensor] | None = None) -> Tensor:
    """Return the map of `described_stage`. `frozen` is `net.frozen_features(image)`, if known."""
    stage, trunk = described_stage(net), net.first_trunk()
    if frozen and stage in net.kept_stages:
        return frozen[net.kept_stages.index(stage)]
    with net.execution.autocast(image.device):
        flow: Flow = (trunk.scale_input(net.execution.in_format(image)),)
        for index in range(stage + 1):
            flow = trunk.run_stage(index, *flow)
    return flow[0]


def expose_maps(net: UNITENet) -> None:
    """Let `noting_maps` see the maps of this network's `described_stage`."""
    net.first_trunk().stages[described_stage(net)].register_forward_hook(_note)


def _note(stage: nn.Module, inputs: object, output: Tensor | Flow) -> None:
    if (maps := _NOTED.get()) is not None:
        maps.append(output[0] if isinstance(output, tuple) else output)


@contextmanager
def noting_maps() -> Iterator[list[Tensor]]:
    """Yield a list that gets the exposed maps which this thread, and no other, computes."""
    token = _NOTED.set(maps := list[Tensor]())
    try:
        yield maps
    finally:
        _NOTED.reset(token)


def descriptors(maps: Tensor, views: Tensor | None = None) -> Tensor:
    """Reduce B×C×H×W maps to B×C unit vectors, in which every cell counts alike.

    With the `views` that the maps are of, the cells that have no data are left out.
    """
    cells = maps.float().flatten(2).transpose(1, 2)
    cells = F.layer_norm(cells, cells.shape[2:])
    if views is not None:
        shown = F.adaptive_avg_pool2d(_has_data(_sampled(views)), (maps.shape[2], maps.shape[3]))
        cells = cells * shown.flatten(1)[..., None]
    return F.normalize(cells.mean(1), dim=1)


def summarise_views(views: Tensor, maps: Tensor | None) -> list[ViewSummary]:
    """Return a summary of each view of a batch, from its pixels and its described map."""
    shown = _has_data(pixels := _sampled(views))
    cells = F.avg_pool2d(torch.cat([shown, pixels], 1), _CELL, ceil_mode=True).flatten(2)
    has_gaps, colours = cells[:, :1] < 1, cells[:, 1:]
    ranges = colours.masked_fill(has_gaps, 0).amax(2) - colours.masked_fill(has_gaps, 255).amin(2)
    vectors = [None] * len(views) if maps is None else descriptors(maps, views)
    shares, contrasts = shown.mean((1, 2, 3)), ranges.amax(1).clamp(min=0)
    levels = (pixels * shown).mean((1, 2, 3)) / shares.clamp(min=1e-9)
    return list(map(ViewSummary, vectors, shares, contrasts, levels))


def _sampled(views: Tensor) -> Tensor:
    step = max(views.shape[2:]) // _SAMPLED_SIDE + 1
    return views[:, :3, ::step, ::step].float()


def _has_data(pixels: Tensor) -> Tensor:
    """Return B×1×H×W ones, and zeros where pixels have the colour of padding and of no data."""
    neutral = pixels.new_tensor(IMAGENET_MEAN).round()[:, None, None]
    return ((pixels - neutral).abs().amax(1, keepdim=True) > 0.5).float()


def distances(vectors: Tensor, known: Tensor) -> Tensor:
    """Return the cosine distance from each of B×C descriptors to the nearest of the `known`."""
    return (1 - vectors @ known.T).amin(1).clamp(min=1e-6)


def usual_distance(known: Tensor) -> float:
    """Return the distance within which nine in ten of the `known` descriptors have a neighbour."""
    similarities = (known @ known.T).fill_diagonal_(-1)
    return float((1 - similarities.amax(1)).quantile(0.9))


def as_texts(vectors: Tensor) -> list[str]:
    """Return each descriptor as float16 in base64, which is how a record holds it."""
    return [b64encode(row.tobytes()).decode() for row in vectors.numpy().astype("<f2")]


def from_texts(texts: Sequence[str]) -> Tensor:
    """Return the descriptors that `as_texts` has stored."""
    rows = np.stack([np.frombuffer(b64decode(text), "<f2") for text in texts])
    return F.normalize(torch.from_numpy(rows.astype(np.float32)), dim=1)
