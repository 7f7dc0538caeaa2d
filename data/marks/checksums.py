"""Compute the checksums that marks hold, and find them in files."""

import re
from typing import Any
from unicodedata import normalize
from zlib import crc32

import numpy as np

# Both keys are equally long, so that accepting a file moves none of its bytes.
MARK, ACCEPTED_MARK = "unite_mark", "unite_okay"

_STATED = re.compile(MARK.encode() + rb"\W{1,20}(c[0-9a-f]{8})")
_BATCH_POINTS = 100_000
_ODD = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9], np.uint64)


def as_text(checksum: int) -> str:
    """Return a checksum with a letter in front, so that no tool takes it for a number."""
    return f"c{checksum % 2**32:08x}"


def stated_in(content: bytes) -> str:
    """Return the checksum that follows the mark's key in JSON, XML or plain text, or ""."""
    return match[1].decode() if (match := _STATED.search(content)) else ""


class Corners:
    """This is a checksum of polygons' corners and names. It ignores their order."""

    def __init__(self) -> None:
        self._total = self._n_waiting = 0
        self._names, self._points = list[int](), list[np.ndarray]()

    def add(self, name: str, points: Any) -> None:
        """Add some x, y pairs. They are summed in batches, since a map may have a million rings."""
        self._names.append(crc32(normalize("NFC", name).strip("_ ").encode(errors="replace")))
        self._points.append(np.asarray(points, float).reshape(-1, 2))
        self._n_waiting += len(self._points[-1])
        if self._n_waiting > _BATCH_POINTS:
            self._sum()

    def _sum(self) -> None:
        if self._points:
            # In degrees, a step is a centimetre. The offset keeps short decimals off the ties.
            steps = np.floor(np.concatenate(self._points) * 1e7 + 0.4321).astype(np.int64)
            mixed = np.array(self._names, np.uint64).repeat(list(map(len, self._points)))
            for column, factor in zip(steps.view(np.uint64).T, _ODD, strict=True):
                mixed = (mixed + column) * factor
                mixed ^= mixed >> np.uint64(31)
            self._total += int(mixed.sum())
        self._names, self._points, self._n_waiting = [], [], 0

    @property
    def checksum(self) -> str:
        self._sum()
        return as_text(self._total)


NO_CORNERS = Corners().checksum


class Rows:
    """This is a checksum of a raster, which may come in any blocks, from left to right."""

    def __init__(self, height: int) -> None:
        self._rows = [0] * height

    def add(self, top: int, values: np.ndarray) -> None:
        """Add H×W or H×W×C values."""
        for number, row in enumerate(np.ascontiguousarray(values), start=top):
            self._rows[number] = crc32(row.data, self._rows[number])

    @property
    def checksum(self) -> str:
        return as_text(crc32(np.array(self._rows, "<u4").data))
