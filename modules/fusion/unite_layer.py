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
    """Fuses the tasks' maps by attention between their patches. docs/model.md has the formulas.

    It mixes as NDDR-CNN does, with attention contexts in place of the other tasks' maps.

    Args:
        channels: The number of channels of each task's map.
        n_tasks: The number of tasks.
        n_patches: The number of patches along each side, or (rows, columns).
        similarity: How patches are compared: "additive", "scaled-dot" or "bilinear".
        reconstruct: What a context is made of: the patches' means ("unpool") or their pixels
            ("raw"). "scaled-dot" always uses the pixels.
        context_from: With "own", as published, a task's context is made of its own patches, and the
            other task decides only their weights. "other" is ordinary cross-attention.
        norm_first: Whether the norm comes before the ReLU. `residual` always puts it last.
        residual: Whether the mix is added to the input. The layer then starts as the identity.
        init_method: "constant", "xavier" or "kaiming".
        init_weights: The starting weights for "constant": one for the task's map and one that its
            contexts divide, or, with more than two tasks, one for each task.

    Raises:
        ValueError: If `n_tasks` is below 2, a choice is unknown, or `init_weights` is invalid.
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
        """Fuse the tasks' maps.

        Args:
            maps: One B×C×H×W tensor for each task.

        Returns:
            The fused maps, in the same order and shapes.

        Raises:
            ValueError: If the number of maps is not `n_tasks`.
        """
        if len(maps) != len(self.mixes):
            raise ValueError(f"expected {len(self.mixes)} maps, one per task, got {len(maps)}")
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
                map_weight, context_weight = mix.conv.weight.split(
                    [channels, len(contexts) * channels], dim=1
                )
                tokens = F.linear(torch.cat(contexts, dim=2), context_weight.flatten(1))
                z = F.conv2d(x, map_weight, mix.conv.bias).add_(grid.from_tokens(tokens))
            mixed.append(mix.after_conv(z))
        return self._add_inputs(maps, mixed)

    def attended(self, maps: Sequence[Tensor]) -> dict[tuple[int, int], Tensor]:
        grid = PatchGrid(maps[0], self._counts)
        return {
            pair: grid.from_tokens(weights.sum(1)[..., None])[:, 0]
            for pair, weights in self._attention(self._keys(maps, grid), grid).items()
        }

    def regrouped(self, state: State, places: Sequence[int | None]) -> State:
        new_state = dict(super().regrouped(state, places))
        for i, j in self._pairs:
            if (first := places[i]) is not None and (second := places[j]) is not None:
                start = f"similarities.{min(first, second)}_{max(first, second)}."
                pair = {k.removeprefix(start): v for k, v in state.items() if k.startswith(start)}
                if first > second:
                    pair = cast(Similarity, self.similarities[f"{i}_{j}"]).swapped(pair)
                new_state |= {f"similarities.{i}_{j}.{key}": value for key, value in pair.items()}
        return new_state

    def _keys(self, maps: Sequence[Tensor], grid: PatchGrid) -> list[Tensor]:
        return [grid.raw(x) if self._raw_keys else grid.tokens(x) for x in maps]

    def _attention(self, keys: Sequence[Tensor], grid: PatchGrid) -> dict[tuple[int, int], Tensor]:
        """Return by (i, j) the B×P×P attention weights of task i's context from task j."""
        attention = {}
        for i, j in self._pairs:
            scores = self.similarities[f"{i}_{j}"](keys[i], keys[j])
            scores = scores.mT if self._own_values else scores
            for pair, logits in (((i, j), scores), ((j, i), scores.mT)):
                attention[pair] = logits.masked_fill(grid.areas == 0, -torch.inf).softmax(-1)
        return attention
