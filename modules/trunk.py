"""What every trunk offers to the network around it."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from modules.blocks import NORM_EPS

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)


class Trunk(nn.Module):
    """A sequence of stages, with the input scaling and norm eps that its weights expect.

    Both belong to the weights, so both are part of the state dict.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, stages: Sequence[nn.Module], channels: Sequence[int], stride: int) -> None:
        super().__init__()
        if stride not in (8, 16):
            raise ValueError(f"expected an output stride of 8 or 16, got {stride}")
        self.stages = nn.ModuleList(stages)
        self.channels = tuple(channels)
        self.stride = stride
        self.norm_eps = NORM_EPS
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN))
        self.register_buffer("std", torch.tensor(IMAGENET_STD))

    def scale_input(self, image: Tensor) -> Tensor:
        """B×3×H×W RGB in 0..255, of any dtype, to what the first stage takes."""
        return (image - self.mean[:, None, None]) / self.std[:, None, None]

    def rename_torchvision(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The tensors of torchvision's classifier that belong to the trunk, under our keys."""
        return {}

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.norm_eps, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.norm_eps = float(state)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm):
                module.eps = self.norm_eps
