"""How a network is run on its device: precision, memory format and compilation."""

import warnings
from dataclasses import dataclass

import torch

from unite.modules.execution import Execution
from unite.modules.precision import Precision, cpu_precision
from unite.modules.unite_net import UNITENet

PRECISIONS = ("auto", "float32", "bfloat16", "float16")
MEMORY_FORMATS = ("auto", "channels_first", "channels_last")


@dataclass(frozen=True)
class Speed:
    """The settings that affect speed, with their defaults. docs/speed.md explains `auto`."""

    precision: str = "auto"
    memory_format: str = "auto"
    compile: bool = False
    recompute: bool = False
    cpu: str = "float32"

    def precision_on(self, device: torch.device) -> Precision:
        """Return the number types in which a network computes on `device`."""
        if self.precision != "auto":
            return Precision(getattr(torch, self.precision))
        if device.type == "cuda":
            recent = torch.cuda.get_device_capability(device) >= (8, 0)
            return Precision(torch.bfloat16 if recent else torch.float16)
        precision = cpu_precision(self.cpu) if device.type == "cpu" else Precision()
        return precision._replace(frozen=None) if self.compile else precision

    def prepare(self, net: UNITENet, device: torch.device, training: bool) -> UNITENet:
        """Move `net` to `device`. Its weights and outputs stay in float32."""
        channels_last = self.memory_format == "channels_last"
        precision = self.precision_on(device)
        if self.memory_format == "auto":  # a CPU's float32 backward pass is slower in channels-last
            in_half = self.precision == "auto" and precision.dtype != torch.float32
            channels_last = device.type == "cuda" or in_half or not training
        layout = torch.channels_last if channels_last else torch.contiguous_format
        net.set_execution(Execution(precision, layout, self.recompute))
        net.to(device, memory_format=layout)  # type: ignore[call-overload]
        if channels_last and training:
            # DDP warns of these strides, though a 1×1 kernel is the same in both memory formats.
            warnings.filterwarnings("ignore", r"(?s)Grad strides.*sizes\(\) = \[\d+, \d+, 1, 1\]")
        if self.compile and training:
            net.compile()  # in place, so that the checkpoint's keys stay as they are
        return net
