"""Read NumPy and EXR files, and check and rearrange arrays of pixels."""

from pathlib import Path

import numpy as np

from unite.data.sources.source import ArraySource, FileSource, Header, Source, wrong_shape
from unite.utils.errors import UserError
from unite.utils.files import MAX_PIXELS, optional, reading, too_large

ARRAY_SUFFIXES = (".npy", ".exr")

_EXR_CHANNELS = ("z", "depth", "y", "v", "rgb", "rgba", "r")  # in order of preference


class ArrayFile(FileSource):
    """This source is a NumPy file, or an EXR file that holds a label."""

    @property
    def header(self) -> Header:
        return ArraySource(self.decode()).header

    def decode(self) -> np.ndarray:
        if self.file.suffix.lower() == ".exr":
            raise UserError(f"{self} cannot be read as an image, only as a label. Save it as PNG.")
        values = channels_last(self.stored())
        if values.ndim != 2:
            three_channels(values, self)  # for its error
        return values

    def stored(self, exact: bool = True) -> np.ndarray:
        return _read_exr(self.file) if self.file.suffix.lower() == ".exr" else _read_npy(self.file)


def _read_npy(path: Path) -> np.ndarray:
    with reading(path, "a NumPy array of numbers", "Write it again with numpy.save"):
        mapped = np.lib.format.open_memmap(path, mode="r")  # reads the header; never unpickles
        if mapped.dtype.kind not in "biuf":
            raise ValueError(f"it holds {mapped.dtype}")
        if np.prod(sorted(mapped.shape)[-2:]) > MAX_PIXELS or mapped.size > 4 * MAX_PIXELS:
            raise too_large(path)
        return np.array(mapped, mapped.dtype.newbyteorder("="), order="C")


def _read_exr(path: Path) -> np.ndarray:
    library = optional("OpenEXR", path)
    with reading(path, "an EXR file", "Save it again, with the values in a channel called Z"):
        path.open("rb").close()  # gives the usual error for a missing or unreadable file
        first, last = library.File(str(path), header_only=True).header()["dataWindow"]
        if np.prod(last - first + 1.0) > MAX_PIXELS:
            raise too_large(path)
        channels = library.File(str(path)).channels()
        by_end = {name.rpartition(".")[2].lower(): channel for name, channel in channels.items()}
        if {"x", "y", "z"} <= by_end.keys():  # as a renderer writes normals
            return np.stack([by_end[axis].pixels for axis in "xyz"], -1).astype(np.float32)
        known = [by_end[name] for name in _EXR_CHANNELS if name in by_end]
        if not known and len(channels) > 1:
            raise ValueError(f"it has the channels {', '.join(channels)}")
        return (known or list(channels.values()))[0].pixels.astype(np.float32)


def upright(stored: np.ndarray, orientation: int) -> np.ndarray:
    """Rotate and flip an array by an EXIF orientation, as a viewer does with a photo."""
    values = stored.swapaxes(0, 1) if orientation > 4 else stored
    down, across = (-1 if orientation in flipped else 1 for flipped in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return np.ascontiguousarray(values[::down, ::across])


def channels_last(values: np.ndarray) -> np.ndarray:
    """Return a 3×H×W array as H×W×3, and any other as it is."""
    has_channels_first = values.ndim == 3 and values.shape[0] == 3 and values.shape[2] > 4
    return values.transpose(1, 2, 0) if has_channels_first else values


def three_channels(values: np.ndarray, source: Source) -> np.ndarray:
    """Check that `values` are 3 or 4 channels of bytes or floats, and drop a fourth."""
    is_usual = values.dtype == np.uint8 or values.dtype.kind == "f"
    if not (is_usual and values.size and values.shape[2:] in ((3,), (4,))):
        raise wrong_shape(values, source)
    return values[..., :3]


def one_channel(values: np.ndarray) -> np.ndarray | None:
    """Return H×W values from one channel, or from equal channels (ignoring alpha); else None."""
    if values.ndim == 3 and values.shape[0] == 1 and values.shape[2] > 4:
        values = values[0]
    if values.ndim == 3 and 1 <= values.shape[2] <= 4:
        if values.shape[2] > 2 and (values[..., 1:3] != values[..., :1]).any():
            return None
        values = values[..., 0]
    return values if values.ndim == 2 and values.size else None
