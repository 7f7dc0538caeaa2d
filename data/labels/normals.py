"""Maps of surface normals."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data.files import read_channels
from data.labels.kind import LabelKind

NORMAL_PROTOCOLS = ("geometric", "nddr")

_ZERO_LENGTH = 0.02  # bytes cannot hold zero: it becomes 127 or 128, a vector of length 0.007


@dataclass(frozen=True)
class NormalMap(LabelKind):
    """Decodes bytes or float vectors to H×W×3 floats, with the zero vector where invalid.

    `geometric` gives unit vectors. `nddr` does as the NDDR-CNN line of code does: it keeps the
    0..255 bytes, masks only white pixels, and mirrors without negating x.
    """

    protocol: str = "geometric"
    x_channel: int = 0

    invalid = np.zeros(3, np.float32)

    @property
    def mirror_signs(self) -> list[float]:
        flips = self.protocol != "nddr"
        return [-1.0 if flips and channel == self.x_channel else 1.0 for channel in range(3)]

    def read(self, path: Path) -> np.ndarray:
        return read_channels(path)

    def decode(self, stored: np.ndarray) -> np.ndarray:
        if self.protocol == "nddr" and stored.dtype == np.uint8:
            return np.where(_brightness(stored)[..., None] == 3 * 255, self.invalid, stored)
        vectors, length = _vectors(stored)
        unit = vectors / np.where(length > 0, length, np.inf)[..., None]
        if self.protocol == "nddr":
            return np.floor((unit + 1) * 127.5) * (length > 0)[..., None]
        return unit

    def masked(self, stored: np.ndarray, valid: np.ndarray) -> np.ndarray:
        blank = np.array(255 if stored.dtype == np.uint8 else 0, stored.dtype)
        return np.where(valid[..., None], stored, blank)

    def mirrored(self, decoded: np.ndarray) -> np.ndarray:
        return decoded[:, ::-1] * np.array(self.mirror_signs, np.float32)

    def count(self, stored: np.ndarray) -> np.ndarray:
        if self.protocol == "nddr":
            return super().count(stored)
        return np.array([np.count_nonzero(_vectors(stored)[1])])

    def doubt(self, stored: np.ndarray) -> str | None:
        _, length = _vectors(stored[::4, ::4])
        if (np.abs(length[length > 0] - 1) > 0.1).sum() > 0.25 * np.count_nonzero(length):
            return (
                "over a quarter of the normals are far from unit length. "
                "Bytes should be 127.5 × (n + 1), and floats n itself"
            )
        return None


def _brightness(stored: np.ndarray) -> np.ndarray:
    return stored[..., 0].astype(np.uint16) + stored[..., 1] + stored[..., 2]


def _vectors(stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Finite vectors, and their lengths, which are 0 where the pixel is invalid."""
    vectors = stored.astype(np.float32)
    if stored.dtype == np.uint8:
        vectors = vectors / 127.5 - 1
    length = np.sqrt(np.einsum("hwc,hwc->hw", vectors, vectors))
    if stored.dtype == np.uint8:
        valid = _brightness(stored) % (3 * 255) != 0  # neither white nor black is a direction
    else:
        valid = np.isfinite(length)
        vectors[~valid] = 0
    return vectors, np.where(valid & (length > _ZERO_LENGTH), length, np.float32(0))
