"""The model as docs/model.md states it: plain, eager, float32, with no shortcut taken.

It is the benchmark's baseline and the tests' oracle. It shares only parameters with `modules`.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from unite.modules import UNITELayer, UNITENet


class PlainLayer(nn.Module):
    """Each context is spread over the whole map and joined to it before the mix."""

    def __init__(self, layer: UNITELayer) -> None:
        super().__init__()
        self.mixes: Any = layer.mixes
        self.similarities = layer.similarities
        self.counts, self.residual = layer._counts, layer._residual
        self.raw_keys, self.raw_values = layer._raw_keys, layer._raw_values
        self.own_values = layer._own_values

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        height, width = maps[0].shape[2:]
        patch = (math.ceil(height / self.counts[0]), math.ceil(width / self.counts[1]))
        padded = (patch[0] * math.ceil(height / patch[0]), patch[1] * math.ceil(width / patch[1]))

        def cut(x: Tensor, raw: bool) -> Tensor:
            if not raw:
                return F.avg_pool2d(x, patch, ceil_mode=True).flatten(2).mT
            x = F.pad(x, (0, padded[1] - width, 0, padded[0] - height))
            return F.unfold(x, patch, stride=patch).mT

        def restore(values: Tensor) -> Tensor:
            if not self.raw_values:
                values = values[..., None].expand(-1, -1, -1, patch[0] * patch[1]).flatten(2)
            return F.fold(values.mT, padded, patch, stride=patch)[..., :height, :width]

        keys = [cut(x, self.raw_keys) for x in maps]
        values = keys if self.raw_keys == self.raw_values else [cut(x, True) for x in maps]
        scores = {}
        for pair, similarity in self.similarities.items():
            i, j = map(int, pair.split("_"))
            scores[i, j] = similarity(keys[i], keys[j])
            scores[j, i] = scores[i, j].mT
        outputs = []
        for i, x in enumerate(maps):
            contexts = [
                scores[i, j].softmax(1).mT @ values[i]
                if self.own_values
                else scores[i, j].softmax(2) @ values[j]
                for j in range(len(maps))
                if j != i
            ]
            y = self.mixes[i](torch.cat([x, *map(restore, contexts)], dim=1))
            outputs.append(x + y if self.residual else y)
        return outputs


class PlainNet(nn.Module):
    """A copy of `net`, under the same keys. The published ResNets always `recompute` stages."""

    def __init__(self, net: UNITENet, recompute: bool = False) -> None:
        super().__init__()
        own: Any = copy.deepcopy(net)
        for module in own.modules():
            if isinstance(module, nn.Conv2d):
                module.__class__ = nn.Conv2d
        self.branches = own.branches
        self.fusions = nn.ModuleList(map(PlainLayer, own.fusions))
        self.shortcuts, self.recompute = own.shortcuts, recompute

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        branches = list(self.branches.values())
        maps = [branch.trunk.scale_input(image) for branch in branches]
        unfused, fused = [], []
        for index, fusion in enumerate(self.fusions):
            stages = [branch.trunk.stages[index] for branch in branches]
            maps = [
                checkpoint(stage, x, use_reentrant=False) if self.recompute else stage(x)
                for stage, x in zip(stages, maps, strict=True)
            ]
            unfused.append(maps)
            maps = fusion(maps)
            fused.append(maps)
        outputs = {}
        for i, (task, branch) in enumerate(self.branches.items()):
            x = maps[i]
            if self.shortcuts:
                joined = [_resize(stage[i], x.shape[2:]) for stage in fused]
                x = self.shortcuts[task](torch.cat(joined, dim=1))
            outputs[task] = _resize(
                branch.head(x, dict(enumerate(s[i] for s in unfused)), image), image.shape[2:]
            )
        return outputs


def _resize(x: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(x, tuple(size), mode="bilinear", align_corners=True)
