"""Gradients that have been accumulated but not yet applied."""

from typing import Any

from determined.pytorch import PyTorchCallback
from torch import nn


class PendingGradients(PyTorchCallback):
    """Lets a checkpoint fall between two updates. The slots' gradients are already averaged."""

    def __init__(self, net: nn.Module) -> None:
        self._parameters = dict(net.named_parameters())

    def state_dict(self) -> dict[str, Any]:
        return {name: p.grad for name, p in self._parameters.items() if p.grad is not None}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, gradient in state_dict.items():
            self._parameters[name].grad = gradient.to(self._parameters[name].device)
