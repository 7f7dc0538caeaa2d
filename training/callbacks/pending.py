"""Save the training state that Determined does not save by itself."""

from typing import Any

import torch
from determined.pytorch import PyTorchCallback
from torch import nn


class PendingState(PyTorchCallback):
    """This saves the loss weighting and scaling, and accumulated gradients not yet applied.

    So a checkpoint can fall between two updates. All are the same on every slot.
    """

    def __init__(self, net: nn.Module, weighting: nn.Module, scaler: Any) -> None:
        self._weighting, self._scaler = weighting, scaler
        self._parameters = dict(
            nn.ModuleDict({"net": net, "weighting": weighting}).named_parameters()
        )

    def state_dict(self) -> dict[str, Any]:
        scale = self._scaler.get_scale()  # a power of two, or 1 with no float16
        return {
            "gradients": {
                k: p.grad / scale for k, p in self._parameters.items() if p.grad is not None
            },
            "weighting": self._weighting.state_dict(),
            "scaler": self._scaler.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not state_dict:  # the checkpoint is another trial's
            return
        self._weighting.load_state_dict(state_dict["weighting"])
        if state_dict["scaler"]:
            self._scaler.load_state_dict(state_dict["scaler"])
        for name, gradient in state_dict["gradients"].items():
            parameter = self._parameters[name]
            parameter.grad = torch.empty_like(parameter).copy_(gradient) * self._scaler.get_scale()
