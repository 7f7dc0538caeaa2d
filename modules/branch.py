"""One task's own network."""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor, nn

from unite.modules.heads.base import Head
from unite.modules.trunks.adapters import Adapters, standardised
from unite.modules.trunks.base import Trunk


class Branch(nn.Module):
    """A trunk, perhaps adapters, and a head. UNITENet runs several side by side, stage by stage."""

    def __init__(self, trunk: Trunk, head: Head, adapters: Adapters | None = None) -> None:
        super().__init__()
        self.trunk = trunk
        self.adapters = adapters
        self.head = head

    def forward(self, image: Tensor) -> Tensor:
        """B×3×H×W RGB in 0..255 to B×n_outputs×H×W, with no fusion."""
        flow, maps = [self.trunk.scale_input(image)], list[Tensor]()
        for index in range(len(self.trunk.stages)):
            flow[:] = self.trunk.run_stage(index, *flow)
            maps.append(flow[0])
        if self.adapters:
            shared, maps = maps[-len(self.adapters.stages) :], []
            for adapter, x in zip(reversed(self.adapters.stages), shared, strict=True):
                maps.append(adapter(standardised(x), maps[-1] if maps else None))
        output = self.run_head(maps[-1], dict(enumerate(maps)), image)
        return F.interpolate(output, image.shape[2:], mode="bilinear", align_corners=True)

    def run_head(self, x: Tensor, stages: Mapping[int, Tensor], image: Tensor) -> Tensor:
        """Run the head, and return points that run from one corner of the image to the other.

        A trunk's cells either lie on such points or tile the image between them. The mean of each
        2×2 cells converts one grid to the other, so that any head fits any trunk without a shift.
        """
        if self.head.upsamples_tiles and not self.trunk.tiles_image:
            x = F.avg_pool2d(x, 2, stride=1)
        output = self.head(x, stages, image)
        if self.trunk.tiles_image and not self.head.upsamples_tiles:
            output = F.avg_pool2d(F.pad(output, (1, 1, 1, 1), mode="replicate"), 2, stride=1)
        return output
