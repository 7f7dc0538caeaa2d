"""How alike two tasks' patches are. Each maps a pair of B×P×D tensors to B×P×P scores."""

import math

import torch
from torch import Tensor, nn


class Similarity(nn.Module):
    """The base class of the modules that score each pair of two tasks' patches."""

    compares_raw_patches = False  # rather than tokens

    def __init__(self, channels: int) -> None:
        super().__init__()

    def swapped(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the state that gives the same scores with the two tasks in the other order."""
        return state


class Additive(Similarity):
    """Computes S[p, q] = v · tanh(A t_i[p] + B t_j[q]) from the tokens t."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.A = nn.Linear(channels, channels, bias=False)
        self.B = nn.Linear(channels, channels, bias=False)
        self.v = nn.Parameter(torch.randn(channels))

    def forward(self, t_i: Tensor, t_j: Tensor) -> Tensor:
        return torch.tanh(self.A(t_i)[:, :, None] + self.B(t_j)[:, None]) @ self.v

    def swapped(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return {key.translate(str.maketrans("AB", "BA")): value for key, value in state.items()}


class ScaledDot(Similarity):
    """Computes S[p, q] = r_i[p] · r_j[q] / √D from the raw patches r."""

    compares_raw_patches = True

    def forward(self, r_i: Tensor, r_j: Tensor) -> Tensor:
        return r_i @ r_j.mT * r_i.shape[-1] ** -0.5


class Bilinear(Similarity):
    """Computes S[p, q] = t_i[p]ᵀ M t_j[q] / √C from the tokens t."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.M = nn.Parameter(torch.eye(channels))

    def forward(self, t_i: Tensor, t_j: Tensor) -> Tensor:
        return t_i @ self.M @ t_j.mT / math.sqrt(t_i.shape[-1])

    def swapped(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return {key: value.t() for key, value in state.items()}


SIMILARITIES: dict[str, type[Similarity]] = {
    "additive": Additive,
    "scaled-dot": ScaledDot,
    "bilinear": Bilinear,
}
