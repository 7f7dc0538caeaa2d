"""Inference at the resolution that a network was trained for."""

import torch.nn.functional as F
from torch import Tensor, nn

from modules.unite_net import UNITENet

MIN_SIDE = 32


class Predictor(nn.Module):
    """Shows `net` each image with its shorter side at `short_side` pixels (0 leaves it as it is).

    Takes B×3×H×W RGB in 0..255, and gives a B×n_outputs×H×W tensor a task.
    """

    def __init__(self, net: UNITENet, short_side: int = 0) -> None:
        super().__init__()
        self.net = net
        self.short_side = short_side

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        size = image.shape[-2:]
        scale = max(self.short_side or min(size), MIN_SIDE) / min(size)
        if scale != 1:
            working = [round(side * scale) for side in size]
            image = F.interpolate(image.float(), working, mode="bilinear", antialias=True)
        return self.net(image, size)
