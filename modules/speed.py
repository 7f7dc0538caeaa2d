"""How a network is run on its device: precision, memory format and compilation."""

import warnings
from dataclasses import dataclass

import torch

from unite.modules.unite_net import UNITENet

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
        layout = torch.channels_last if last else torch.contiguous_format
        net.move_to(device, self.dtype(device), layout, self.recompute)
        if last and training:  # slots warn of this, though a 1×1 kernel lies alike in both formats
            warnings.filterwarnings("ignore", r"(?s)Grad strides.*sizes\(\) = \[\d+, \d+, 1, 1\]")
        if self.compile and training:
            net.compile()  # in place, so that the checkpoint's keys stay as they are
        return net
