"""Allocate tensors that may be larger than the free memory."""

import math
import tempfile
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from unite.utils.errors import RunError

_BLOCK = 2**20  # bytes
_IN_MEMORY = 2**26  # bytes


def empty_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate a tensor. A large one maps a temporary file, so the system can page it out."""
    if (size := math.prod(shape) * dtype.itemsize) < _IN_MEMORY:
        return torch.empty(*shape, dtype=dtype)
    with tempfile.TemporaryFile() as file:
        try:
            for _ in range(0, size, _BLOCK):  # a full disk under a mapped file kills the process
                file.write(bytes(_BLOCK))
            file.flush()
        except OSError as error:
            raise RunError(
                f"Cannot write to {tempfile.gettempdir()}: {error.strerror}. A large image needs "
                "room there. Make some, or set TMPDIR."
            ) from None
        return (
            torch.from_numpy(np.memmap(file, np.uint8, "r+", shape=size)).view(dtype).view(*shape)
        )
