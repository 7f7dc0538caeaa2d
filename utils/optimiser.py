"""The optimisers, in learning-rate groups."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from modules import UNITENet

_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm, nn.GroupNorm, nn.LayerNorm)


def _adamw(groups: list[dict[str, Any]], momentum: float) -> torch.optim.Optimizer:
    fused = torch.__version__ >= "2.4" or None  # from then on a CPU has the fused kernel too
    return torch.optim.AdamW(groups, betas=(momentum, 0.999), fused=fused)


OPTIMISERS: dict[str, Callable[[list[dict[str, Any]], float], torch.optim.Optimizer]] = {
    "SGD": lambda groups, momentum: torch.optim.SGD(groups, momentum=momentum),
    "AdamW": _adamw,
}


def grouped_optimiser(
    kind: str,
    net: UNITENet,
    peak_rates: Mapping[str, float],
    momentum: float,
    weight_decay: float,
    decay_norms_and_biases: bool = True,
) -> torch.optim.Optimizer:
    """Each of the network's groups becomes one of torch's, or two if some of it does not decay."""
    exempt = set() if decay_norms_and_biases else _norms_and_biases(net)
    groups = []
    for name, parameters in net.parameter_groups().items():
        for decays in (True, False):
            if chosen := [p for p in parameters if p.requires_grad and (p not in exempt) == decays]:
                decay = weight_decay if decays else 0.0
                groups.append(
                    {"params": chosen, "name": name, "lr": peak_rates[name], "weight_decay": decay}
                )
    return OPTIMISERS[kind](groups, momentum)


def current_rates(optimiser: torch.optim.Optimizer) -> dict[str, float]:
    """Each group's rate, under the name that it is reported by."""
    return {f"lr_{group['name']}": float(group["lr"]) for group in optimiser.param_groups}


def _norms_and_biases(net: nn.Module) -> set[nn.Parameter]:
    return {
        parameter
        for module in net.modules()
        for parameter in module.parameters(recurse=False)
        if isinstance(module, _NORMS) or parameter is getattr(module, "bias", None)
    }
