"""The base classes of trunks."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unite.modules.blocks import NORM_EPS
from unite.modules.precision import Precision
from unite.utils.parts import TRUNK, Option

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)
Flow = tuple[Tensor, ...]  # a stage's map, and whatever else it hands on to the next


class Stages(nn.Module):
    """A list of stages, with the channel counts and the last stride that a head is built for."""

    def __init__(self, stages: Sequence[nn.Module], channels: Sequence[int], stride: int) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.channels = tuple(channels)
        self.stride = stride


class Trunk(Stages):
    """A feature extractor, as a sequence of stages after each of which the tasks can be fused.

    A subclass's constructor takes `output_stride`, which is 8 or 16, and its options. It calls this
    one, and keeps all its parameters inside the stages, since tasks share a trunk stage by stage.

    Args:
        stages: Modules that each map a B×C×H×W tensor to the next. The first gets the image, less
            the buffer `mean` and divided by `std`, which start as ImageNet's.
        channels: Each stage's number of output channels.
        stride: How many pixels of the image lie between two cells of the last stage's map.
    """

    role = TRUNK
    options: ClassVar[tuple[Option, ...]] = ()
    default_weights: ClassVar[str] = "random"  # an entry of MTL.WEIGHT_PER_TASK
    # Whether its kernels cut the image into patches, as a ViT's and a ConvNeXt's do. Else they are
    # centred on their cells, as a 3×3 kernel with a padding of 1 is.
    tiles_image = False
    is_transformer = False  # if so, its linear layers can get low-rank updates, and be quantised
    mean: Tensor
    std: Tensor

    def __init__(self, stages: Sequence[nn.Module], channels: Sequence[int], stride: int) -> None:
        super().__init__(stages, channels, stride)
        self.fits_input = True
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN))
        self.register_buffer("std", torch.tensor(IMAGENET_STD))

    def scale_input(self, image: Tensor) -> Tensor:
        """Turn B×3×H×W RGB in 0..255, of any dtype, into what the first stage takes."""
        image = image[:, :3] if image.shape[1] > 3 else image  # further bands are the head's
        x = (image - self.mean[:, None, None]) / self.std[:, None, None]
        return self.fit(x) if self.fits_input or self.tiles_image else x

    def fit(self, x: Tensor) -> Tensor:
        """Resize the image by a few pixels, so that the last map covers exactly all of it.

        Patches need a multiple of the stride. Centred kernels need one pixel more, and the map's
        corner cells then lie on the image's corners.
        """
        if self.tiles_image:
            size = [(side + self.stride - 1) // self.stride * self.stride for side in x.shape[2:]]
        else:
            steps = [(side + self.stride // 2 - 1) // self.stride for side in x.shape[2:]]
            size = [self.stride * count + 1 for count in steps]
        if isinstance(size[0], int) and list(x.shape[2:]) == size:
            return x
        return F.interpolate(x, size, mode="bilinear", align_corners=not self.tiles_image)

    def run_stage(self, index: int, *inputs: Tensor) -> Flow:
        """Run one stage, and return its B×C×H×W map and any other tensors that it hands on."""
        outputs = self.stages[index](*inputs)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def stage_maps(self, x: Tensor) -> list[Tensor]:
        """Run all stages on what `scale_input` has given, and return each one's map."""
        flow: Flow = (x,)
        maps = []
        for index in range(len(self.stages)):
            flow = self.run_stage(index, *flow)
            maps.append(flow[0])
        return maps

    def run_frozen_in(self, precision: Precision, n_stages: int) -> torch.dtype | None:
        """Give the first `n_stages` a faster implementation, if any, and return its dtype."""
        return None

    def rename_pretrained(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the tensors of a pretrained state dict that belong here, under this one's keys."""
        return dict(state)


class TrunkWithEps(Trunk):
    """A trunk that saves its batch norms' eps in its state, as published weights differ in it."""

    norm_eps = NORM_EPS

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.norm_eps, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.norm_eps = float(state)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm):
                module.eps = self.norm_eps
