"""How a network is run on its device: precision, memory format and compilation."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from modules import UNITENet

PRECISIONS = ("auto", "float32", "bfloat16", "float16")
MEMORY_FORMATS = ("auto", "channels_first", "channels_last")


@dataclass(frozen=True)
class Speed:
    """The defaults are the settings'. docs/speed.md says what `auto` chooses, and why."""

    precision: str = "auto"
    memory_format: str = "auto"
    compile: bool = False
    recompute: bool = False

    def dtype(self, device: torch.device) -> torch.dtype:
        if self.precision != "auto":
            return getattr(torch, self.precision)
        if device.type != "cuda":
            return torch.float32
        return (
            torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
        )

    def prepare(self, net: UNITENet, device: torch.device, training: bool) -> UNITENet:
        """Move `net` to `device`. Its outputs stay in float32."""
        last = self.memory_format == "channels_last"
        if self.memory_format == "auto":
            last = device.type == "cuda" or not training  # a CPU's backward pass is slower with it
        net._memory_format = torch.channels_last if last else torch.contiguous_format
        net._autocast = None if (dtype := self.dtype(device)) == torch.float32 else dtype
        net._recompute = self.recompute
        net.to(device, memory_format=net._memory_format)  # type: ignore[call-overload]
        if last and training:  # slots warn of this, though a 1×1 kernel lies alike in both formats
            warnings.filterwarnings("ignore", r"(?s)Grad strides.*sizes\(\) = \[\d+, \d+, 1, 1\]")
        if self.compile and training:
            net.compile()  # in place, so that the checkpoint's keys stay as they are
        return net


def loss_scaler(dtype: torch.dtype, device: torch.device) -> Any:
    """It does nothing but for float16. Before torch 2.3.0 there is only CUDA's."""
    if hasattr(torch.amp, "GradScaler"):
        return torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    return torch.cuda.amp.GradScaler(enabled=dtype == torch.float16)


class Updates:
    """The backward pass and the update, with clipping, and with loss scaling for float16."""

    def __init__(self, dtype: torch.dtype, device: torch.device, max_norm: float) -> None:
        self.scaler = loss_scaler(dtype, device)
        self._max_norm = max_norm

    def run(self, context: Any, optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
        """`context` is Determined's, which updates only once enough batches have accumulated."""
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
