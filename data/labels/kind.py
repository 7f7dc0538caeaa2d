"""What the data pipeline needs to know about a kind of label."""

from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np


class LabelKind(ABC):
    """Labels are H×W or H×W×C arrays. Decoding follows the resize and the crop."""

    invalid: np.ndarray  # one decoded pixel that has no label

    @property
    def stored_as(self) -> "LabelKind":
        """The kind whose files it reads. Another, if `decode` derives this label from that one."""
        return self

    @abstractmethod
    def read(self, path: Path) -> np.ndarray:
        """A file's values, checked."""

    def decode(self, stored: np.ndarray) -> np.ndarray:
        """Whatever `read` left undone because it is cheaper on a crop."""
        return stored

    def masked(self, stored: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """`stored`, with no label outside the H×W mask."""
        return np.where(valid if stored.ndim == 2 else valid[..., None], stored, self.invalid)

    def mirrored(self, decoded: np.ndarray) -> np.ndarray:
        """The label of the image mirrored from left to right."""
        return decoded[:, ::-1]

    def zoomed(self, decoded: np.ndarray, scale: float) -> np.ndarray:
        """The values once the image is `scale` times as large, before a camera that is the same."""
        return decoded

    def count(self, stored: np.ndarray) -> np.ndarray:
        """The valid pixels: of each class if there are classes, and else as one entry."""
        valid = self.decode(stored) != self.invalid
        return np.array([np.count_nonzero(valid if valid.ndim == 2 else valid.any(-1))])

    def doubt(self, stored: np.ndarray) -> str | None:
        """A likely mistake in one file, and its remedy, in words that fit any such file."""
        return None
