"""Low-rank fine-tuning (LoRA, by Hu et al., 2022)."""

from collections.abc import Mapping
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_PARTS = ("lora_down", "lora_up")


class LowRankLinear(nn.Linear):
    """Computes x (W + up · down)ᵀ + b. It keeps the keys of `layer`, and starts equal to it."""

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        nn.Module.__init__(self)  # nn.Linear's would make and fill a weight of its own
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self._parameters.update(weight=cast(nn.Parameter, layer.weight), bias=layer.bias)
        self.lora_down = nn.Parameter(torch.randn(rank, self.in_features) / self.in_features**0.5)
        self.lora_up = nn.Parameter(torch.zeros(self.out_features, rank))

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Return W with its update, for a model that reads this in place of calling the layer."""
        return cast(Tensor, self._parameters["weight"]) + self.lora_up @ self.lora_down

    def forward(self, x: Tensor) -> Tensor:
        frozen = F.linear(x, cast(Tensor, self._parameters["weight"]), self.bias)
        return frozen + F.linear(F.linear(x, self.lora_down), self.lora_up)


def train_low_rank_only(stage: nn.Module, rank: int) -> None:
    """Freeze all that `stage` has, and give each of its linear layers an update that trains."""
    stage.requires_grad_(False)
    for parent in list(stage.modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear:
                setattr(parent, name, LowRankLinear(layer, rank))


@torch.no_grad()
def merge_low_rank(net: nn.Module) -> None:
    """Merge the low-rank updates into their weights in place, so they cost nothing at inference."""
    for parent in list(net.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, LowRankLinear):
                merged = nn.Linear(layer.in_features, layer.out_features, device="meta")
                merged.weight, merged.bias = nn.Parameter(layer.weight, False), layer.bias
                setattr(parent, name, merged)


def fitted_to(state: Mapping[str, Tensor], target: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `state`, with each low-rank update that does not fit `target` added to its weight."""
    state = dict(state)
    for layer in [key.removesuffix(_PARTS[0]) for key in state if key.endswith(_PARTS[0])]:
        down, up = (layer + part for part in _PARTS)
        if down not in target or target[down].shape != state[down].shape:
            state[f"{layer}weight"] = state[f"{layer}weight"] + state.pop(up) @ state.pop(down)
    return state


def is_low_rank(key: str) -> bool:
    """Return whether a state-dict key belongs to a low-rank update."""
    return key.endswith(_PARTS)
