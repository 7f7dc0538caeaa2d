"""Choose the candidate points to ask about: typical ones among those of uncertain class."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_PENALTY = 20.0  # on the probe's squared weights, against the sum of its losses
_ROUNDS = 4
_CHUNK = 4096


def fit_probe(known: Tensor, classes: Tensor, n_classes: int) -> Callable[[Tensor], Tensor]:
    """Fit a linear classifier to N×C `known` features. It maps other features to probabilities."""
    weight = torch.zeros(n_classes, known.shape[1], requires_grad=True)
    bias = torch.zeros(n_classes, requires_grad=True)
    balance = (classes.bincount(minlength=n_classes) + 1.0) ** -0.5
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=30, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        total = F.cross_entropy(F.linear(known, weight, bias), classes, balance)
        (total := total + _PENALTY / len(known) * weight.square().sum()).backward()
        return total

    optimiser.step(loss)
    return lambda asked: F.linear(asked, weight.detach(), bias.detach()).softmax(1)


def directions(features: Tensor) -> Tensor:
    """Return the features as unit vectors, after subtracting their mean."""
    return F.normalize(features - features.mean(0), dim=1)


def choose(
    unit: Tensor,
    probabilities: Tensor | None,
    count: int,
    rng: torch.Generator,
    groups: Tensor | None = None,
) -> Tensor:
    """Return up to `count` indices: the candidate nearest to each centre of a weighted k-means.

    A candidate weighs more the less sure its class is, and the rarer. The least sure ones alone
    would be outliers, and similar to each other. `groups` gives each candidate a group, or -1 for
    none. Each group then gets a choice before any other candidate is taken.
    """
    weights = torch.ones(len(unit))
    if probabilities is not None and probabilities.shape[1] > 1:
        top = probabilities.topk(2)
        first, second = top.values.T
        classes = top.indices[:, 0]
        weights = (1 - first + second).square() * (classes.bincount() + 20.0)[classes] ** -0.5
    weights = weights.clamp(min=1e-9)
    centres = unit[torch.multinomial(weights, min(count, len(unit)), generator=rng)]
    for _ in range(_ROUNDS):
        nearest = torch.cat([(part @ centres.T).max(1).indices for part in unit.split(_CHUNK)])
        sums = (1e-12 * centres).index_add_(0, nearest, unit * weights[:, None])
        centres = sums / sums.norm(dim=1, keepdim=True).clamp(min=1e-30)
    free, chosen = torch.ones(len(unit), dtype=torch.bool), []
    groups = torch.full((len(unit),), -1) if groups is None else groups
    waiting = groups >= 0
    for alike in (row for part in centres.split(_CHUNK // 16) for row in part @ unit.T):
        allowed = waiting if waiting.any() else free
        chosen.append(int(alike.masked_fill(~allowed, -2).max(0).indices))
        free[chosen[-1]] = False
        waiting &= groups != groups[chosen[-1]]
    return torch.tensor(sorted(chosen))
