"""Cutting a map into patches, and putting values back in their place."""

import torch
import torch.nn.functional as F
from torch import Tensor


class _Axis:
    def __init__(self, length: int, count: int, like: Tensor) -> None:
        self.length, self.patch = length, (length + count - 1) // count
        # An export's sizes are symbols. It keeps every patch that was asked for, empty or not.
        self.count = (length + self.patch - 1) // self.patch if isinstance(length, int) else count
        self.pixels = torch.arange(length, device=like.device)
        starts = torch.arange(self.count, device=like.device)[:, None] * self.patch
        members = (starts <= self.pixels) & (self.pixels < starts + self.patch)
        self.members, self.sizes = members.to(like.dtype), members.sum(1)


class PatchGrid:
    """A grid of at most `counts` patches over a map. The last row and column may be partial.

    The published layer rounds the patch size down, which leaves border pixels without context
    and fails on small maps. Rounding up is the same wherever the count divides the size.

    Pooling is a product with a matrix of zeros and ones, so that one graph serves every size.
    """

    def __init__(self, like: Tensor, counts: tuple[int, int]) -> None:
        self._rows = _Axis(like.shape[2], counts[0], like)
        self._columns = _Axis(like.shape[3], counts[1], like)
        # Products are ordered so that no map is copied into the other memory format.
        self._channels_last = isinstance(like.shape[2], int) and like.stride(1) == 1
        self.shape = (self._rows.count, self._columns.count)
        self.areas = (self._rows.sizes[:, None] * self._columns.sizes).flatten()  # real pixels

    def tokens(self, x: Tensor) -> Tensor:
        """Pool B×C×H×W into B×P×C tokens: the mean over each patch's real pixels."""
        rows, columns = (
            axis.members / axis.sizes.clamp(min=1)[:, None] for axis in (self._rows, self._columns)
        )
        if self._channels_last:
            strips = torch.bmm(rows.expand(len(x), -1, -1), x.permute(0, 2, 3, 1).flatten(2))
            return (columns @ strips.unflatten(2, (x.shape[3], -1))).flatten(1, 2)
        return (rows @ (x @ columns.mT)).flatten(2).transpose(1, 2)

    def from_tokens(self, tokens: Tensor) -> Tensor:
        """Turn B×P×C tokens into a B×C×H×W map, in which each token fills its patch."""
        if self._channels_last:
            strips = (self._columns.members.mT @ tokens.unflatten(1, self.shape)).flatten(2)
            x = torch.bmm(self._rows.members.mT.expand(len(tokens), -1, -1), strips)
            return x.unflatten(2, (self._columns.length, -1)).permute(0, 3, 1, 2)
        grid = tokens.transpose(1, 2).unflatten(2, self.shape)
        return self._rows.members.mT @ grid @ self._columns.members

    def raw(self, x: Tensor) -> Tensor:
        """Flatten each patch of B×C×H×W, giving B×P×(C·h·w). Partial patches get zeros."""
        (rows, columns), h, w = self.shape, self._rows.patch, self._columns.patch
        x = F.pad(x, (0, columns * w - self._columns.length, 0, rows * h - self._rows.length))
        x = x.unflatten(3, (columns, w)).unflatten(2, (rows, h))
        return x.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)

    def from_raw(self, raw: Tensor) -> Tensor:
        """Put the flattened patches from `raw` back into a B×C×H×W map."""
        x = raw.unflatten(2, (-1, self._rows.patch, self._columns.patch)).unflatten(1, self.shape)
        x = x.permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
        return x.index_select(2, self._rows.pixels).index_select(3, self._columns.pixels)
