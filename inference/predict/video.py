"""Reading a video frame by frame, and writing one."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from unite.data.files import optional, reading

VIDEO_SUFFIXES = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm"})

_TICK = Fraction(1, 90_000)  # of a second


class Video:
    """A video file that is read frame by frame."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._av = optional("av", path)
        with self._opened() as (container, stream):
            self.rate: Fraction = stream.average_rate or stream.guessed_rate or Fraction(30)
            seconds = (container.duration or 0) / self._av.time_base
            self.length = stream.frames or round(seconds * self.rate)  # an estimate

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        """Open the video stream. Only this file is read, even if it is a playlist of others."""
        with (
            reading(self.path, "a video", "Save it again as MP4"),
            self.path.open("rb") as file,
            self._av.open(file, options={"protocol_whitelist": "none"}) as container,
        ):
            if not container.streams.video:
                raise ValueError("it has no pictures")
            yield container, container.streams.video[0]

    def __iter__(self) -> Iterator[tuple[float, np.ndarray]]:
        """Yield each frame's time in seconds and RGB pixels, upright as a player shows them."""
        with self._opened() as (container, stream):
            for number, frame in enumerate(container.decode(stream)):
                pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                yield float(number / self.rate) if frame.time is None else frame.time, pixels


class VideoWriter:
    """Writes H.264, which every player supports.

    Frames keep their timestamps, so a phone's variable frame rate is preserved.
    """

    def __init__(self, path: Path, rate: Fraction) -> None:
        self._av = optional("av", path)
        self._file = path.open("wb")
        self._container = self._av.open(self._file, "w", "mp4")
        self._stream = self._container.add_stream("h264", rate, options={"preset": "veryfast"})
        self._stream.codec_context.time_base = _TICK
        self._tick = -1

    def write(self, seconds: float, pixels: np.ndarray) -> None:
        height, width = pixels.shape[:2]
        even = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
        if self._tick < 0:
            self._stream.height, self._stream.width = even.shape[:2]
        frame = self._av.VideoFrame.from_ndarray(even, format="rgb24")
        self._tick = max(round(seconds / _TICK), self._tick + 1)
        frame.pts, frame.time_base = self._tick, _TICK
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._file, self._container:
            if self._tick >= 0:
                self._container.mux(self._stream.encode())
