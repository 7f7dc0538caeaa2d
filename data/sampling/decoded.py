"""Decode a large frame once, however many views are taken of it."""

import math
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image

from unite.data.frames import Frames, Subset
from unite.data.labels import LabelKind
from unite.data.sampling.augment import nearest_pixels
from unite.data.sources import Size
from unite.utils.atomic import replacing

LARGE = 2**22  # pixels, from which decoding a frame costs more than training on a view of it


class DecodedOnce(Subset):
    """Keep decoded frames in temporary files, from which any process reads only what it needs.

    The files take at most half of the disk's free space. Frames beyond that are decoded each time.

    Args:
        frames: The frames to read.
        least_pixels: The size from which a frame is kept. A smaller one is passed on as it is.
        short_side: The shorter side to which a kept frame is shrunk. 0 keeps its size.
    """

    def __init__(self, frames: Frames, least_pixels: int = LARGE, short_side: int = 0) -> None:
        super().__init__(frames)
        self._least_pixels, self._short_side = least_pixels, short_side
        self._scratch = tempfile.TemporaryDirectory(prefix="unite-")
        self._bytes_to_leave = shutil.disk_usage(self._scratch.name).free // 2
        self._sizes: dict[int, Size] = {}

    def image(self, index: int) -> Image.Image:
        """Return the image. A kept one is RGBX, which Pillow reads from the file without a copy."""
        if not (size := self._kept_size(index)):
            return self.frames.image(index)

        def decode() -> np.ndarray:
            image = self.frames.image(index).resize(size[::-1], Image.Resampling.BOX)
            return np.asarray(image.convert("RGBX"))

        pixels = self._kept(f"{index}", decode)
        return Image.frombuffer("RGBX", size[::-1], pixels, "raw", "RGBX", 0, 1)

    def label(self, index: int, task: str, kind: LabelKind, size: Size | None) -> np.ndarray:
        if not (kept_size := self._kept_size(index)):
            return self.frames.label(index, task, kind, size)

        def decode() -> np.ndarray:
            label = self.frames.label(index, task, kind, self._sizes[index])
            if label.shape[:2] == kept_size:
                return label
            rows, columns = map(nearest_pixels, label.shape, kept_size)
            return label[rows][:, columns]

        return self._kept(f"{index}-{task}", decode)

    def _kept_size(self, index: int) -> Size | None:
        """Return the size at which a frame is kept, or None if it is too small to be kept."""
        if index not in self._sizes:
            self._sizes[index] = self.source(index).size
        if math.prod(size := self._sizes[index]) < self._least_pixels:
            return None
        scale = min(self._short_side / min(size), 1) or 1
        return round(scale * size[0]), round(scale * size[1])

    def _kept(self, name: str, decode: Callable[[], np.ndarray]) -> np.ndarray:
        if (path := Path(self._scratch.name, f"{name}.npy")).exists():
            return np.asarray(np.load(path, mmap_mode="r"))
        values = decode()
        if shutil.disk_usage(path.parent).free - values.nbytes > self._bytes_to_leave:
            with replacing(path) as partial:
                np.save(partial, values)
        return values

    def __getstate__(self) -> Mapping[str, object]:
        """Pickle only the temporary folder's name, so that a spawned worker cannot remove it."""
        return vars(self) | {"_scratch": SimpleNamespace(name=self._scratch.name)}
