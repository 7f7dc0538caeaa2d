"""The network of one task."""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor, nn

from unite.modules.heads.base import Head
from unite.modules.trunks.adapters import Adapters, standardised
from unite.modules.trunks.base import Trunk


class Branch(nn.Module):
    """One task's network: a trunk, optional adapters, and a head.

    `UNITENet` runs several branches side by side, stage by stage.

    Args:
        trunk: The feature extractor.
        head: The module that turns the features into the task's output.
        adapters: Small stages for this task, between a shared trunk and the head.
    """

    def __init__(self, trunk: Trunk, head: Head, adapters: Adapters | None = None) -> None:
        super().__init__()
        self.trunk = trunk
        self.adapters = adapters
        self.head = head
        head.keep_output_in_float32()

    def forward(self, image: Tensor) -> Tensor:
        """Run this branch alone, with no fusion.

        Args:
            image: B×3×H×W RGB in 0..255.

        Returns:
            The B×n_outputs×H×W output.
        """
        maps = self.trunk.stage_maps(self.trunk.scale_input(image))
        if self.adapters:
            shared, maps = maps[-len(self.adapters.stages) :], []
            for adapter, x in zip(reversed(self.adapters.stages), shared, strict=True):
                maps.append(adapter(standardised(x), maps[-1] if maps else None))
        output = self.run_head(maps[-1], dict(enumerate(maps)), image)
        return F.interpolate(output, image.shape[2:], mode="bilinear", align_corners=True)

    def run_head(self, x: Tensor, stages: Mapping[int, Tensor], image: Tensor) -> Tensor:
        """Run the head, and return its output on a grid whose corners are the image's corners.

        A trunk's cells either lie on such points or tile the image between them. The mean of each
        2×2 cells converts one grid to the other, so that any head fits any trunk without a shift.
        """
        if self.head.upsamples_tiles and not self.trunk.tiles_image:
            x = F.avg_pool2d(x, 2, stride=1)
        output = self.head(x, stages, image)
        if self.trunk.tiles_image and not self.head.upsamples_tiles:
            output = F.avg_pool2d(F.pad(output, (1, 1, 1, 1), mode="replicate"), 2, stride=1)
        return output
