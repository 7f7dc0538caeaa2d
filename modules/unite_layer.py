"""UNITE's patch attention between the tasks' feature maps."""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor, nn

from modules.blocks import Mix
from modules.patches import PatchGrid
from modules.similarity import SIMILARITIES
from utils.errors import unknown

RECONSTRUCTIONS = ("unpool", "raw")
CONTEXT_SOURCES = ("own", "other")
INIT_METHODS = ("constant", "xavier", "kaiming")


class UNITELayer(nn.Module):
    """Maps one B×C×H×W tensor a task to as many of the same shape. docs/model.md has the formulas.

    With `context_from="own"`, as published, a task's context is made of its own patches and the
    other task decides only their weights. `"other"` is ordinary cross-attention.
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
        super().__init__()
        if n_tasks < 2:
            raise ValueError(f"expected at least 2 tasks to fuse, got {n_tasks}")
        for what, value, valid in (
            ("similarity", similarity, SIMILARITIES),
            ("reconstruct", reconstruct, RECONSTRUCTIONS),
            ("context_from", context_from, CONTEXT_SOURCES),
            ("init_method", init_method, INIT_METHODS),
        ):
            if value not in valid:
                raise unknown(what, value, valid)
        rows, columns = (n_patches, n_patches) if isinstance(n_patches, int) else n_patches
        self._counts = (rows, columns)
        self._raw_keys = SIMILARITIES[similarity].compares_raw_patches
        self._raw_values = self._raw_keys or reconstruct == "raw"
        self._own_values = context_from == "own"
        self._residual = residual
        self._pairs = list(combinations(range(n_tasks), 2))
        self.similarities = nn.ModuleDict(
            {f"{i}_{j}": SIMILARITIES[similarity](channels) for i, j in self._pairs}
        )
        mixes = [
            Mix(n_tasks * channels, channels, norm_first and not residual) for _ in range(n_tasks)
        ]
        for task, mix in enumerate(mixes):
            _initialise(mix.conv.weight, task, init_method, init_weights)
            if residual:
                nn.init.zeros_(mix.norm.weight)
        self.mixes = nn.ModuleList(mixes)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        if len(maps) != len(self.mixes):
            raise ValueError(f"expected {len(self.mixes)} maps, one a task, got {len(maps)}")
        grid = PatchGrid((maps[0].shape[2], maps[0].shape[3]), self._counts)
        keys = [grid.raw(x) if self._raw_keys else grid.tokens(x) for x in maps]
        values = keys if self._raw_values == self._raw_keys else [grid.raw(x) for x in maps]
        restore = grid.from_raw if self._raw_values else grid.from_tokens

        scores = {}
        for i, j in self._pairs:
            scores[i, j] = self.similarities[f"{i}_{j}"](keys[i], keys[j])
            scores[j, i] = scores[i, j].mT

        outputs = []
        for i, (x, mix) in enumerate(zip(maps, self.mixes, strict=True)):
            parts = [x]
            for j in range(len(maps)):
                if j != i:
                    source, asker = (i, j) if self._own_values else (j, i)
                    parts.append(restore(scores[asker, source].softmax(-1) @ values[source]))
            y = mix(torch.cat(parts, dim=1))
            outputs.append(x + y if self._residual else y)
        return outputs


@torch.no_grad()
def _initialise(weight: Tensor, task: int, method: str, weights: Sequence[float]) -> None:
    """Set a task's C×(T·C)×1×1 mixing matrix."""
    if method == "xavier":
        nn.init.xavier_uniform_(weight)
    elif method == "kaiming":
        nn.init.kaiming_normal_(weight, mode="fan_out")
    else:
        channels = weight.shape[0]
        n_tasks = weight.shape[1] // channels
        if len(weights) == 2:
            gains = [weights[0], *[weights[1] / (n_tasks - 1)] * (n_tasks - 1)]
        elif len(weights) == n_tasks:
            gains = [weights[task], *weights[:task], *weights[task + 1 :]]
        else:
            raise ValueError(f"expected 2 initial weights or one a task, got {list(weights)}")
        blocks = [gain * torch.eye(channels) for gain in gains]
        weight.copy_(torch.cat(blocks, dim=1)[..., None, None])
