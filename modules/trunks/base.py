"""What every trunk offers to the network around it."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unite.modules.blocks import NORM_EPS
from unite.modules.precision import Precision

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)


class Stages(nn.Module):
    """What a head is built for: stages, their channel counts, and the last one's stride."""

    def __init__(self, stages: Sequence[nn.Module], channels: Sequence[int], stride: int) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.channels = tuple(channels)
        self.stride = stride


class Trunk(Stages):
    """A sequence of stages, with the input scaling and norm eps that its weights expect.

    Both belong to the weights, so both are part of the state dict.
    """

    mean: Tensor
    std: Tensor
    is_transformer = False

    def __init__(self, stages: Sequence[nn.Module], channels: Sequence[int], stride: int) -> None:
        super().__init__(stages, channels, stride)
        self.norm_eps, self.fits_input = NORM_EPS, True
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN))
        self.register_buffer("std", torch.tensor(IMAGENET_STD))

    def scale_input(self, image: Tensor) -> Tensor:
        """B×3×H×W RGB in 0..255, of any dtype, to what the first stage takes."""
        x = (image - self.mean[:, None, None]) / self.std[:, None, None]
        return self.fit(x) if self.fits_input else x

    def fit(self, x: Tensor) -> Tensor:
        """Resize by a few pixels, so that every map's corner cells lie on the image's corners.

        That is where outputs are taken to lie. With centred kernels, it holds at k·stride + 1.
        """
        steps = [(side + self.stride // 2 - 1) // self.stride for side in x.shape[2:]]
        size = [self.stride * count + 1 for count in steps]
        if isinstance(size[0], int) and list(x.shape[2:]) == size:
            return x
        return F.interpolate(x, size, mode="bilinear", align_corners=True)

    def run_stage(self, index: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        """From and to a B×C×H×W map, followed by whatever else the stages hand on."""
        return (self.stages[index](*inputs),)

    def run_frozen_in(self, how: Precision, n_stages: int) -> None:
        """A trunk may have a faster way for its first stages, which do not train."""

    def rename_pretrained(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The tensors of the published model that belong to the trunk, under our keys."""
        return {}

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.norm_eps, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.norm_eps = float(state)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm):
                module.eps = self.norm_eps
