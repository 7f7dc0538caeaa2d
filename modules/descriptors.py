"""Describing a view by one vector of a trunk's features, so that views can be compared."""

from base64 import b64decode, b64encode
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unite.modules.trunks.base import Flow
from unite.modules.unite_net import UNITENet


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


def descriptors(maps: Tensor) -> Tensor:
    """Reduce B×C×H×W maps to B×C unit vectors on the CPU, in which every cell counts alike."""
    cells = maps.float().flatten(2).transpose(1, 2)
    return F.normalize(F.layer_norm(cells, cells.shape[2:]).mean(1), dim=1).cpu()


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
