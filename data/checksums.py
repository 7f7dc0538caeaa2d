"""Telling whether a split's files hold what they held, wherever they lie now."""

import os
from pathlib import Path
from zlib import crc32

from unite.data.frames import Frames, spread

_MOST_FRAMES = 5000
_IMAGE_BYTES = 2**12


def checksums(frames: Frames) -> dict[str, int]:
    """By path: of these frames' labels, and of each image's size and middle."""
    found: dict[str, int] = {}
    for index in spread(frames, min(len(frames), _MOST_FRAMES)):
        parts = {os.path.normpath(path): own for path, own in frames.parts(index).items()}
        for place, path in enumerate(frames.files(index)):
            if (own := parts.get(os.path.normpath(path))) is not None:
                found[str(path)] = crc32(own, found.get(str(path), 0))
            elif str(path) not in found:
                found[str(path)] = _checksum(path, whole=place > 0)
    return found


def _checksum(path: Path, whole: bool) -> int:
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            file.seek(0 if whole else max(size - _IMAGE_BYTES, 0) // 2)
            return crc32(file.read(-1 if whole else _IMAGE_BYTES), size % 2**32)
    except OSError:  # which is told when the frame is read
        return 0
