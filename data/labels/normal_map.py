"""Read maps of surface normals."""

from dataclasses import dataclass

import numpy as np

from unite.data.labels.kind import LabelKind, stored_values, without_no_data
from unite.data.sources import FileSource
from unite.data.sources.arrays import channels_last, three_channels
from unite.data.sources.tiff import TiffPage

NORMAL_PROTOCOLS = ("geometric", "nddr")

_ZERO_LENGTH = 0.02  # bytes cannot hold zero: it becomes 127 or 128, a vector of length 0.007
_CORNER = 1.73  # √3 is a corner, such as white or black, which is no direction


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

    def read(self, source: FileSource) -> np.ndarray:
        stored = read_channels(source)
        if stored.dtype != np.uint16:
            # To nddr, the black that stands for no data is a direction.
            return without_no_data(self, stored, source) if self.protocol == "nddr" else stored
        vectors = stored / np.float32(32767.5) - 1
        return self.masked(vectors, np.linalg.norm(vectors, axis=-1) < _CORNER)

    def decode(self, stored: np.ndarray) -> np.ndarray:
        if self.protocol == "nddr" and stored.dtype == np.uint8:
            return np.where((stored == 255).all(-1, keepdims=True), self.invalid, stored)
        unit, length = _vectors(stored)
        unit *= ((length > 0) / np.maximum(length, _ZERO_LENGTH))[..., None]
        if self.protocol == "nddr":
            return np.floor((unit + 1) * 127.5) * (length > 0)[..., None]
        return unit

    def masked(self, stored: np.ndarray, valid: np.ndarray) -> np.ndarray:
        blank = np.array(255 if stored.dtype == np.uint8 else 0, stored.dtype)
        return np.where(valid[..., None], stored, blank)

    def mirrored(self, decoded: np.ndarray) -> np.ndarray:
        planes = decoded.transpose(2, 0, 1)[..., ::-1]
        return (planes * np.array(self.mirror_signs, np.float32)[:, None, None]).transpose(1, 2, 0)

    def turned(self, decoded: np.ndarray) -> np.ndarray:
        """Turn vectors whose x is right and whose z is up: what pointed right then points up."""
        right, away, up = np.rot90(decoded).transpose(2, 0, 1)
        return np.stack([-up, away, right]).transpose(1, 2, 0)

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


def read_channels(source: FileSource) -> np.ndarray:
    """Return H×W×3 bytes or floats, or 16-bit integers from a TIFF file."""
    values = stored_values(source, exact=False)
    if isinstance(source, TiffPage) and values.dtype == "H" and values.shape[2:] in ((3,), (4,)):
        return values[..., :3]
    return three_channels(channels_last(values), source)


def _vectors(stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return finite vectors and their lengths. The length is 0 where the pixel is invalid."""
    planes = stored.transpose(2, 0, 1).astype(np.float32, order="C")
    if stored.dtype == np.uint8:
        planes -= 127.5
        planes *= 1 / 127.5
    length = np.sqrt(np.einsum("chw,chw->hw", planes, planes))
    if stored.dtype == np.uint8:
        valid = length < _CORNER
    elif not (valid := np.isfinite(length)).all():
        planes[:, ~valid] = length[~valid] = 0
    return planes.transpose(1, 2, 0), length * (valid & (length > _ZERO_LENGTH))
