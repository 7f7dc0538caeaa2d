"""Cutting a map into patches, and putting values back in their place."""

import torch.nn.functional as F
from torch import Tensor


class PatchGrid:
    """At most `counts` patches over a map of `size`; the last row and column may be partial.

    The published layer rounds the patch size down, which leaves border pixels without context
    and fails on small maps. Rounding up is the same wherever the count divides the size.
    """

    def __init__(self, size: tuple[int, int], counts: tuple[int, int]) -> None:
        self.height, self.width = size
        self.patch = (_ceil_div(self.height, counts[0]), _ceil_div(self.width, counts[1]))
        self.rows = _ceil_div(self.height, self.patch[0])
        self.columns = _ceil_div(self.width, self.patch[1])

    def tokens(self, x: Tensor) -> Tensor:
        """B×C×H×W to B×P×C: the mean over each patch's real pixels."""
        return F.avg_pool2d(x, self.patch, ceil_mode=True).flatten(2).transpose(1, 2)

    def raw(self, x: Tensor) -> Tensor:
        """B×C×H×W to B×P×(C·h·w): each patch flattened, with zeros where it is partial."""
        h, w = self.patch
        x = F.pad(x, (0, self.columns * w - self.width, 0, self.rows * h - self.height))
        x = x.unflatten(3, (self.columns, w)).unflatten(2, (self.rows, h))
        return x.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)

    def from_tokens(self, tokens: Tensor) -> Tensor:
        """B×P×C to B×C×H×W: each token fills its patch."""
        return self._tile(tokens[..., None, None].expand(-1, -1, -1, *self.patch))

    def from_raw(self, raw: Tensor) -> Tensor:
        """The inverse of `raw`."""
        return self._tile(raw.unflatten(2, (-1, *self.patch)))

    def _tile(self, patches: Tensor) -> Tensor:
        x = patches.unflatten(1, (self.rows, self.columns)).permute(0, 3, 1, 4, 2, 5)
        return x.flatten(4).flatten(2, 3)[..., : self.height, : self.width]


def _ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b
