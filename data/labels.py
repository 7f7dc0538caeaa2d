"""How each kind of label is stored, decoded and mirrored."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data.files import read_array, read_picture
from utils.errors import UserError

VOID = 255  # a decoded class map's invalid pixels, whatever the files use
NORMAL_PROTOCOLS = ("geometric", "nddr")


class LabelKind(ABC):
    """Labels are H×W or H×W×C arrays. Decoding is pixel by pixel, so it can follow a crop."""

    @property
    @abstractmethod
    def invalid(self) -> float:
        """The decoded value of a pixel that has no label."""

    @abstractmethod
    def read(self, path: Path) -> np.ndarray:
        """A file's values, checked but not decoded."""

    @abstractmethod
    def decode(self, stored: np.ndarray) -> np.ndarray: ...

    def mirrored(self, decoded: np.ndarray) -> np.ndarray:
        """The label of the image mirrored from left to right."""
        return decoded[:, ::-1]


@dataclass(frozen=True)
class ClassMap(LabelKind):
    """Decodes to H×W bytes: class indices, and VOID."""

    n_classes: int
    ignore_label: int | None = VOID
    invalid = VOID

    def read(self, path: Path) -> np.ndarray:
        image = read_picture(path)
        if image.format == "JPEG":
            raise UserError(f"{path} is a JPEG, which blurs class indices. Save masks as PNG.")
        stored = np.asarray(image)
        if stored.ndim == 3:
            channels = stored[..., : 3 if stored.shape[2] > 2 else 1]
            if (channels != stored[..., :1]).any():
                raise UserError(f"{path} is in colours. Save masks with one class index a pixel.")
            stored = stored[..., 0]
        wrong = ((stored < 0) | (stored >= self.n_classes)) & (stored != self.ignore_label)
        if wrong.any():
            void = "" if self.ignore_label is None else f" and IGNORE_LABEL is {self.ignore_label}"
            raise UserError(
                f"{path} holds the value {stored[wrong].max()}, but the classes are "
                f"0..{self.n_classes - 1}{void}. Renumber the file, or correct the settings."
            )
        return stored

    def decode(self, stored: np.ndarray) -> np.ndarray:
        decoded = stored.astype(np.uint8)
        decoded[stored == self.ignore_label] = VOID
        return decoded


@dataclass(frozen=True)
class NormalMap(LabelKind):
    """Decodes bytes or float vectors to H×W×3 floats, with the zero vector where invalid.

    `geometric` gives unit vectors. `nddr` does as the NDDR-CNN line of code does: it keeps the
    0..255 bytes, masks only white pixels, and mirrors without negating x.
    """

    protocol: str = "geometric"
    invalid = 0.0

    def read(self, path: Path) -> np.ndarray:
        if path.suffix.lower() == ".npy":
            stored = read_array(path)
        else:
            image = read_picture(path)
            stored = np.asarray(image.convert("RGB") if image.mode in ("P", "RGBA") else image)
        if stored.shape[2:] != (3,) or not (stored.dtype == np.uint8 or stored.dtype.kind == "f"):
            raise UserError(
                f"{path} holds {stored.dtype} of shape {stored.shape}. "
                "Save normals as 8-bit RGB, or as H×W×3 floats."
            )
        return stored

    def decode(self, stored: np.ndarray) -> np.ndarray:
        vectors = stored.astype(np.float32)
        if stored.dtype == np.uint8:
            vectors[(stored == 255).all(-1)] = 0 if self.protocol == "nddr" else 127.5
            if self.protocol == "nddr":
                return vectors
            vectors = vectors / 127.5 - 1
        length = np.sqrt(np.einsum("hwc,hwc->hw", vectors, vectors))[..., None]
        # Bytes cannot hold zero: it becomes 127 or 128, a vector of length 0.007.
        valid = np.isfinite(length) & (length > 0.02)
        unit = np.divide(vectors, length, out=np.zeros_like(vectors), where=valid)
        return np.floor((unit + 1) * 127.5) * valid if self.protocol == "nddr" else unit

    def mirrored(self, decoded: np.ndarray) -> np.ndarray:
        x_sign = 1 if self.protocol == "nddr" else -1
        return decoded[:, ::-1] * np.array([x_sign, 1, 1], dtype=np.float32)
