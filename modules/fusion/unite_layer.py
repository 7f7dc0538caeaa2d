"""UNITE's patch attention between the tasks' feature maps."""

from collections.abc import Sequence
from itertools import combinations
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unite.modules.blocks import Mix
from unite.modules.fusion.mixing import NDDRLayer, State
from unite.modules.fusion.patches import PatchGrid
from unite.modules.fusion.similarity import SIMILARITIES, Similarity
from unite.utils.errors import unknown

RECONSTRUCTIONS = ("unpool", "raw")
CONTEXT_SOURCES = ("own", "other")


class UNITELayer(NDDRLayer):
    """Maps one B×C×H×W tensor a task to as many of the same shape. docs/model.md has the formulas.

    It mixes as NDDR-CNN does, with contexts in place of the other tasks' maps. With
    `context_from="own"`, as published, a task's context is made of its own patches and the other
    task decides only their weights. `"other"` is ordinary cross-attention.
    """

    def __init__(
        self,
        channels: int,
        n_tasks: int,
        n_patches: int | Sequence[int] = 4,
        *,
        similarity: str = "additive",
        reconstruct: str = "unpool",
        context_from: str = "own",
        norm_first: bool = False,
        residual: bool = False,
        init_method: str = "constant",
        init_weights: Sequence[float] = (0.9, 0.1),
    ) -> None:
        for what, value, valid in (
            ("similarity", similarity, SIMILARITIES),
            ("reconstruct", reconstruct, RECONSTRUCTIONS),
            ("context_from", context_from, CONTEXT_SOURCES),
        ):
            if value not in valid:
                raise unknown(what, value, valid)
        pairs = list(combinations(range(n_tasks), 2))
        similarities = {f"{i}_{j}": SIMILARITIES[similarity](channels) for i, j in pairs}
        super().__init__(
            channels,
            n_tasks,
            norm_first=norm_first,
            residual=residual,
            init_method=init_method,
            init_weights=init_weights,
        )
        self.similarities, self._pairs = nn.ModuleDict(similarities), pairs
        rows, columns = (n_patches, n_patches) if isinstance(n_patches, int) else n_patches
        self._counts = (rows, columns)
        self._raw_keys = SIMILARITIES[similarity].compares_raw_patches
        self._raw_values = self._raw_keys or reconstruct == "raw"
        self._own_values = context_from == "own"

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        if len(maps) != len(self.mixes):
            raise ValueError(f"expected {len(self.mixes)} maps, one a task, got {len(maps)}")
        grid = PatchGrid(maps[0], self._counts)
        keys = self._keys(maps, grid)
        values = keys if self._raw_values == self._raw_keys else [grid.raw(x) for x in maps]
        attention = self._attention(keys, grid)

        mixed = []
        for i, x in enumerate(maps):
            mix, channels = cast(Mix, self.mixes[i]), x.shape[1]
            contexts = [
                attention[i, j] @ values[i if self._own_values else j]
                for j in range(len(maps))
                if j != i
            ]
            if self._raw_values:
                z = mix.conv(torch.cat([x, *map(grid.from_raw, contexts)], dim=1))
            else:  # a context is constant on each patch, so its half of the mix acts on tokens
                own, others = mix.conv.weight.split([channels, len(contexts) * channels], dim=1)
                tokens = F.linear(torch.cat(contexts, dim=2), others.flatten(1))
                z = F.conv2d(x, own, mix.conv.bias).add_(grid.from_tokens(tokens))
            mixed.append(mix.after_conv(z))
        return self._add_inputs(maps, mixed)

    def attended(self, maps: Sequence[Tensor]) -> dict[tuple[int, int], Tensor]:
        grid = PatchGrid(maps[0], self._counts)
        return {
            pair: grid.from_tokens(weights.sum(1)[..., None])[:, 0]
            for pair, weights in self._attention(self._keys(maps, grid), grid).items()
        }

    def regrouped(self, state: State, places: Sequence[int | None]) -> State:
        own = dict(super().regrouped(state, places))
        for i, j in self._pairs:
            if (first := places[i]) is not None and (second := places[j]) is not None:
                start = f"similarities.{min(first, second)}_{max(first, second)}."
                pair = {k.removeprefix(start): v for k, v in state.items() if k.startswith(start)}
                if first > second:
                    pair = cast(Similarity, self.similarities[f"{i}_{j}"]).swapped(pair)
                own |= {f"similarities.{i}_{j}.{key}": value for key, value in pair.items()}
        return own

    def _keys(self, maps: Sequence[Tensor], grid: PatchGrid) -> list[Tensor]:
        return [grid.raw(x) if self._raw_keys else grid.tokens(x) for x in maps]

    def _attention(self, keys: Sequence[Tensor], grid: PatchGrid) -> dict[tuple[int, int], Tensor]:
        """For task i's context from task j, B×P×P: each patch's weights over the values."""
        attention = {}
        for i, j in self._pairs:
            scores = self.similarities[f"{i}_{j}"](keys[i], keys[j])
            scores = scores.mT if self._own_values else scores
            for pair, own in (((i, j), scores), ((j, i), scores.mT)):
                attention[pair] = own.masked_fill(grid.areas == 0, -torch.inf).softmax(-1)
        return attention
