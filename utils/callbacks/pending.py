"""The state of training that Determined does not save by itself."""

from typing import Any

import torch
from determined.pytorch import PyTorchCallback
from torch import nn


class PendingState(PyTorchCallback):
    """The loss weighting, and gradients that were accumulated but not yet applied.

    So a checkpoint can fall between two updates. Both are the same on every slot.
    """

    def __init__(self, net: nn.Module, weighting: nn.Module) -> None:
        self._weighting = weighting
        self._parameters = dict(
            nn.ModuleDict({"net": net, "weighting": weighting}).named_parameters()
        )

    def state_dict(self) -> dict[str, Any]:
        gradients = {name: p.grad for name, p in self._parameters.items() if p.grad is not None}
        return {"gradients": gradients, "weighting": self._weighting.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict:  # empty if the checkpoint is another trial's
            self._weighting.load_state_dict(state_dict["weighting"])
            for name, gradient in state_dict["gradients"].items():
                parameter = self._parameters[name]
                parameter.grad = torch.empty_like(parameter).copy_(gradient)
