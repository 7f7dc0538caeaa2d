"""Detect whether the contents of a split's files have changed, even if the files have moved."""

import os
from pathlib import Path
from zlib import crc32

from unite.data.frames import Frames, spread

_MOST_FRAMES = 5000
_IMAGE_BYTES = 2**12


def checksums(frames: Frames) -> dict[str, int]:
    """Return checksums by path: of each label, and of each image's file size and middle bytes."""
    by_path: dict[str, int] = {}
    for index in spread(frames, min(len(frames), _MOST_FRAMES)):
        parts = {os.path.normpath(path): part for path, part in frames.parts(index).items()}
        for place, path in enumerate(frames.files(index)):
            if (part := parts.get(os.path.normpath(path))) is not None:
                by_path[str(path)] = crc32(part, by_path.get(str(path), 0))
            elif str(path) not in by_path:
                by_path[str(path)] = _checksum(path, whole=place > 0)
    return by_path


def _checksum(path: Path, whole: bool) -> int:
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            file.seek(0 if whole else max(size - _IMAGE_BYTES, 0) // 2)
            return crc32(file.read(-1 if whole else _IMAGE_BYTES), size % 2**32)
    except OSError:  # reported later, when the frame is read
        return 0
