"""Define what the data pipeline needs to know about a kind of label."""

from abc import ABC, abstractmethod

import numpy as np

from unite.data.sources import FileSource
from unite.data.sources.tiff import TiffPage


class LabelKind(ABC):
    """A kind reads and transforms H×W or H×W×C labels. Decoding follows the resize and crop."""

    invalid: np.ndarray  # one decoded pixel that has no label

    @property
    def stored_as(self) -> "LabelKind":
        """Return the kind whose files are read: this one, unless `decode` derives from another."""
        return self

    @abstractmethod
    def read(self, source: FileSource) -> np.ndarray:
        """Read a label file and check its values."""

    def decode(self, stored: np.ndarray) -> np.ndarray:
        """Finish the decoding that `read` left undone because it is cheaper on a crop."""
        return stored

    def masked(self, stored: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """Return `stored`, with every pixel outside the H×W mask `valid` made invalid."""
        return np.where(valid if stored.ndim == 2 else valid[..., None], stored, self.invalid)

    def mirrored(self, decoded: np.ndarray) -> np.ndarray:
        """Return the label for the image mirrored from left to right."""
        return decoded[:, ::-1]

    def turned(self, decoded: np.ndarray) -> np.ndarray:
        """Return the label for the image after a quarter turn anticlockwise."""
        return np.rot90(decoded)

    def zoomed(self, decoded: np.ndarray, scale: float) -> np.ndarray:
        """Return the label's values for an image `scale` times as large, from the same camera."""
        return decoded

    def count(self, stored: np.ndarray) -> np.ndarray:
        """Count the valid pixels: per class if there are classes, or else as one entry."""
        valid = self.decode(stored) != self.invalid
        return np.array([np.count_nonzero(valid if valid.ndim == 2 else valid.any(-1))])

    def doubt(self, stored: np.ndarray) -> str | None:
        """Return a likely mistake in a file and its remedy, worded to fit any file; or None."""
        return None


def stored_values(source: FileSource, palette_mode: str = "RGBA", exact: bool = True) -> np.ndarray:
    """Return a label file's values, with 0 where it marks no data.

    A picture with a palette is converted to `palette_mode`.
    """
    stored, valid = source.stored_masked(exact)
    if not isinstance(stored, np.ndarray):
        mode = {"P": palette_mode, "1": "L"}.get(stored.mode)
        stored = np.asarray(stored.convert(mode) if mode else stored)
    if valid is not None:
        stored = stored.copy()
        stored[~valid] = 0
    return stored


def without_no_data(kind: LabelKind, label: np.ndarray, source: FileSource) -> np.ndarray:
    """Return a label that was read from `source`, with the pixels that it marks made invalid."""
    is_masked = isinstance(source, TiffPage) and source.header.masked
    valid = source.stored_masked(exact=False)[1] if is_masked else None
    return label if valid is None or valid.shape != label.shape[:2] else kind.masked(label, valid)
