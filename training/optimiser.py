"""Build the optimisers, with their learning-rate groups."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from unite.modules import UNITENet

_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm, nn.GroupNorm, nn.LayerNorm)


def _fused() -> dict[str, Any]:
    """Return the option that selects fused kernels, if this torch can use them."""
    # Before torch 2.5 they are missing, or refuse a channels-last 1×1 conv.
    return {"fused": True} if torch.__version__ >= "2.5" else {}


def _sgd(groups: list[dict[str, Any]], momentum: float) -> torch.optim.Optimizer:
    optimiser = torch.optim.SGD(groups, momentum=momentum, **_fused())
    # The fused kernel would leave the buffers uninitialised if float16's scaler skips step one.
    if momentum:
        for group in groups:
            for parameter in group["params"]:
                optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimiser


OPTIMISERS: dict[str, Callable[[list[dict[str, Any]], float], torch.optim.Optimizer]] = {
    "SGD": _sgd,
    "AdamW": lambda groups, momentum: torch.optim.AdamW(
        groups, betas=(momentum, 0.999), **_fused()
    ),
}


def grouped_optimiser(
    kind: str,
    net: UNITENet,
    peak_rates: Mapping[str, float],
    momentum: float,
    weight_decay: float,
    decay_norms_and_biases: bool = True,
    more_groups: Iterable[dict[str, Any]] = (),
) -> torch.optim.Optimizer:
    """Build an optimiser with a group for each of the network's, or two if part does not decay."""
    exempt = set() if decay_norms_and_biases else _norms_and_biases(net)
    groups = []
    for name, parameters in net.parameter_groups().items():
        for decays in (True, False):
            if chosen := [p for p in parameters if p.requires_grad and (p not in exempt) == decays]:
                decay = weight_decay if decays else 0.0
                groups.append(
                    {"params": chosen, "name": name, "lr": peak_rates[name], "weight_decay": decay}
                )
    return OPTIMISERS[kind]([*groups, *more_groups], momentum)


def current_rates(optimiser: torch.optim.Optimizer) -> dict[str, float]:
    """Return each group's learning rate, under the name that it is reported by."""
    return {f"lr_{group['name']}": float(group["lr"]) for group in optimiser.param_groups}


def fit_state(saved: dict[str, Any], optimiser: torch.optim.Optimizer) -> None:
    """Make a saved state fit `optimiser`, whose rates and kernels stay as they are.

    The fused kernels assume their parameters' strides.
    """
    for saved_group, group in zip(saved["param_groups"], optimiser.param_groups, strict=True):
        saved_group |= {"fused": None} | {
            key: value for key, value in group.items() if key != "params"
        }
        for number, parameter in zip(saved_group["params"], group["params"], strict=True):
            state = saved["state"].get(number, {})
            for key, value in state.items():
                if value is not None and value.ndim == 4:
                    state[key] = torch.empty_like(parameter, device="cpu").copy_(value)


def _norms_and_biases(net: nn.Module) -> set[nn.Parameter]:
    return {
        parameter
        for module in net.modules()
        for parameter in module.parameters(recurse=False)
        if isinstance(module, _NORMS) or parameter is getattr(module, "bias", None)
    }
