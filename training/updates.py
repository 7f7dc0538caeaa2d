"""Run one step's backward pass and update."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from unite.utils.errors import UserError


def loss_scaler(dtype: torch.dtype, device: torch.device) -> Any:
    """Return a GradScaler that is on only for float16. Before torch 2.3.0 there is only CUDA's."""
    if hasattr(torch.amp, "GradScaler"):
        return torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    return torch.cuda.amp.GradScaler(enabled=dtype == torch.float16)


def refuse_missing_gradients(net: nn.Module) -> None:
    """Raise a UserError if the backward pass did not reach every parameter that is to train.

    A gradient of zeros counts, as that of a task with no label in the batch does.
    """
    if names := [n for n, p in net.named_parameters() if p.requires_grad and p.grad is None]:
        more = f" and {len(names) - 1} more parameters" if len(names) > 1 else ""
        raise UserError(
            f"{names[0].removeprefix('module.')}{more} got no gradient in the first step, and so "
            "would never train. Use each parameter in every step, or freeze it with "
            "requires_grad_(False)."
        )


class Updates:
    """This runs the backward pass and the update, with clipping, and loss scaling for float16."""

    def __init__(self, dtype: torch.dtype, device: torch.device, max_norm: float) -> None:
        self.scaler = loss_scaler(dtype, device)
        self._max_norm = max_norm
        self._has_run = False

    def run(self, context: Any, optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
        """Backpropagate `loss`. Determined's `context` updates once enough batches accumulate."""
        updated = []

        def before_update(parameters: Iterable[Tensor]) -> None:
            updated.append(True)
            if self._max_norm:
                self.scaler.unscale_(optimiser)
                nn.utils.clip_grad_norm_(parameters, self._max_norm)

        context.backward(self.scaler.scale(loss))
        if not self._has_run and context.get_initial_batch() == 0:
            refuse_missing_gradients(context.models[0])
        self._has_run = True
        context.step_optimizer(optimiser, before_update, scaler=self.scaler)
        if updated:
            self.scaler.update()
