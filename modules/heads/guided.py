"""Upsampling that follows the image's edges."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unite.modules.blocks import ConvNormReLU

_FACTOR = 4
_GUIDE_WIDTH, _KEY_WIDTH = 16, 8


class GuidedUpsampling(nn.Module):
    """Upsamples each cell to 4×4 points, each a weighted mean of the 3×3 cells around it.

    The weights start out favouring near cells. They learn from the cell's features, and from how
    alike the image is at the two places. The points run from the image's one corner to the other,
    as `resize` expects, so the last row and column are repeated.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.guide = nn.Sequential(
            ConvNormReLU(3, _GUIDE_WIDTH, 3),
            ConvNormReLU(_GUIDE_WIDTH, _GUIDE_WIDTH, 3),
            nn.Conv2d(_GUIDE_WIDTH, _KEY_WIDTH, 1),
        )
        self.keys = nn.Conv2d(width, _KEY_WIDTH, 1)
        self.scores = nn.Conv2d(width, _FACTOR**2 * 9, 1)
        for parameter in (*self.keys.parameters(), *self.scores.parameters()):
            nn.init.zeros_(parameter)
        offsets = torch.arange(_FACTOR)[:, None] / _FACTOR - 0.5 - torch.arange(-1, 2)
        squares = offsets[:, None, :, None] ** 2 + offsets[None, :, None, :] ** 2
        self.nearness = nn.Parameter(-2 * squares.reshape(_FACTOR**2, 9))

    def forward(self, values: Tensor, features: Tensor, image: Tensor) -> Tensor:
        """Upsample B×C×h×w `values` to B×C×(4h+1)×(4w+1).

        `features` is B×width×h×w, and `image` is RGB in 0..255.
        """
        size = [_FACTOR * side for side in values.shape[2:]]
        # Resize to 8h×8w, then pad and pool to 4h×4w, which shifts the guide towards the
        # corner-aligned points. The image's 0..255 becomes about -2..2.
        small = F.interpolate(image.to(self.nearness), [2 * side for side in size], mode="bilinear")
        guide = self.guide(F.avg_pool2d(F.pad(small, (1, 0, 1, 0), mode="replicate"), 2) / 64 - 2)
        keys = _neighbours(F.avg_pool2d(guide, _FACTOR) + self.keys(features))
        queries = guide.unflatten(3, (-1, _FACTOR)).unflatten(2, (-1, _FACTOR))
        queries = queries.permute(0, 2, 4, 1, 3, 5).flatten(4)
        # This is −‖query − key‖² / 2, but for a term that the softmax ignores.
        similarity = keys @ queries - keys.square().sum(4, keepdim=True) / 2
        prior = self.scores(features).permute(0, 2, 3, 1).unflatten(3, (-1, 9)) + self.nearness
        # B×h×w×9×16. The neighbours are not last, since a softmax over nine vectorises badly.
        weights = (similarity + prior.mT).softmax(3)
        fine = (_neighbours(values).mT @ weights).unflatten(4, (_FACTOR, _FACTOR))
        fine = fine.permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
        return F.pad(fine, (0, 1, 0, 1), mode="replicate")


def _neighbours(x: Tensor) -> Tensor:
    """Stack each cell's 3×3 neighbours: B×C×h×w to B×h×w×9×C. The border is replicated."""
    height, width = x.shape[2:]
    x = F.pad(x, (1, 1, 1, 1), mode="replicate").permute(0, 2, 3, 1)
    return torch.stack([x[:, i : i + height, j : j + width] for i in range(3) for j in range(3)], 3)
