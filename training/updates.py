"""Run one step's backward pass and update."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def loss_scaler(dtype: torch.dtype, device: torch.device) -> Any:
    """Return a GradScaler that is on only for float16. Before torch 2.3.0 there is only CUDA's."""
    if hasattr(torch.amp, "GradScaler"):
        return torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    return torch.cuda.amp.GradScaler(enabled=dtype == torch.float16)


class Updates:
    """This runs the backward pass and the update, with clipping, and loss scaling for float16."""

    def __init__(self, dtype: torch.dtype, device: torch.device, max_norm: float) -> None:
        self.scaler = loss_scaler(dtype, device)
        self._max_norm = max_norm

    def run(self, context: Any, optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
        """Backpropagate `loss`. Determined's `context` updates once enough batches accumulate."""
        updated = []

        def before_update(parameters: Iterable[Tensor]) -> None:
            updated.append(True)
            if self._max_norm:
                self.scaler.unscale_(optimiser)
                nn.utils.clip_grad_norm_(parameters, self._max_norm)

        context.backward(self.scaler.scale(loss))
        context.step_optimizer(optimiser, before_update, scaler=self.scaler)
        if updated:
            self.scaler.update()
