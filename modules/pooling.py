"""Average pooling whose gradient is right on every device."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class AveragePool(nn.Module):
    """This is `nn.AvgPool2d(3, stride, padding=1)`, with the padding as a separate step.

    Until mid 2026, CUDA's kernel for a padded pool of a channels-last map gave wrong gradients,
    and no error (pytorch/pytorch#188344).
    """

    def __init__(self, stride: int, count_padding: bool = True) -> None:
        super().__init__()
        self._stride, self._count_padding = stride, count_padding

    def forward(self, x: Tensor) -> Tensor:
        if self._count_padding:
            return self._pool(x)
        return self._pool(x) / self._pool(torch.ones_like(x[:1, :1]))

    def _pool(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 3, self._stride)
