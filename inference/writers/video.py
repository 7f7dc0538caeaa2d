"""Writing a video."""

from fractions import Fraction
from pathlib import Path

import numpy as np

from unite.utils.files import optional

_TICK = Fraction(1, 90_000)  # of a second
_BT709 = 1  # H.273's number for these colours
_LIMITED_RANGE = 1  # FFmpeg's number for the range 16..235


class VideoWriter:
    """Writes H.264, which every player supports, in BT.709 colours and tagged so.

    Frames keep their timestamps, so a phone's variable frame rate is preserved.
    """

    def __init__(self, path: Path, rate: Fraction) -> None:
        self._av = optional("av", path)
        self._file = path.open("wb")
        self._container = self._av.open(self._file, "w", "mp4")
        self._stream = self._container.add_stream("h264", rate, options={"preset": "veryfast"})
        codec = self._stream.codec_context
        codec.time_base, codec.color_range = _TICK, _LIMITED_RANGE
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        self._tick = -1

    def write(self, seconds: float, pixels: np.ndarray) -> None:
        height, width = pixels.shape[:2]
        even = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
        if self._tick < 0:
            self._stream.height, self._stream.width = even.shape[:2]
        frame = self._av.VideoFrame.from_ndarray(even, format="rgb24").reformat(
            format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"
        )
        self._tick = max(round(seconds / _TICK), self._tick + 1)
        frame.pts, frame.time_base = self._tick, _TICK
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._file, self._container:
            if self._tick >= 0:
                self._container.mux(self._stream.encode())
