"""Read a video frame by frame, as a player shows it."""

import heapq
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from unite.data.sources.source import ArraySource
from unite.utils.errors import UserError
from unite.utils.files import optional, reading

_LONGEST_PAUSE = 10  # in seconds. In an MPEG stream, a longer one is a jump of its clock

# The numbers that H.273 gives to colour tags.
_BT709, _UNSPECIFIED, _BT2020, _PQ, _HLG = 1, 2, 9, 16, 18

_WHITE, _HLG_PEAK = 203, 1000  # in nits: BT.2408's white of paper, and its reference display
_KNEE = 0.75  # the share of white above which highlights are compressed
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)  # of BT.2020's primaries
_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


class VideoFrame(ArraySource):
    """This source is frame `number` of a video, which is shown `seconds` after the first."""

    def __init__(self, pixels: np.ndarray, file: Path, number: int, seconds: float) -> None:
        super().__init__(pixels, f"{file}, frame {number}", file)
        self.number, self.seconds = number, seconds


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

    def __iter__(self) -> Iterator[VideoFrame]:
        """Yield each frame, in 8-bit RGB.

        Raises:
            UserError: If the file is damaged or cut short, after the frames that it has.
        """
        with self._opened() as (container, stream):
            matrix, seconds, offset = None, float(-1 / self.rate), None
            may_jump = container.format.name in ("mpegts", "mpeg")  # where recordings are joined
            for number, frame in enumerate(self._frames(container, stream)):
                if not number:
                    matrix = frame.side_data.get("DISPLAYMATRIX")
                expected = seconds + float(1 / self.rate)
                if frame.time is None:
                    seconds = expected
                elif offset is None or (
                    may_jump and not 0 < frame.time + offset - seconds < _LONGEST_PAUSE
                ):
                    seconds, offset = expected, expected - frame.time
                else:
                    seconds = frame.time + offset
                yield VideoFrame(
                    _displayed(_rgb(frame, stream), matrix), self.path, number, seconds
                )

    def _frames(self, container: Any, stream: Any) -> Iterator[Any]:
        with self.path.open("rb") as file:
            stated, size = _stated_size(file), self.path.stat().st_size
        # These containers stamp packets in the order of decoding, which B-frames are not shown in.
        unordered = container.format.name in ("avi", "asf")
        stamps: list[int] = []

        def shown(frames: list[Any]) -> Iterator[Any]:
            for frame in frames:
                frame.time_base = stream.time_base
                if stamps:
                    frame.pts = heapq.heappop(stamps)
                yield frame

        try:
            for packet in container.demux(stream):
                if unordered and packet.size and packet.pts is not None:
                    heapq.heappush(stamps, packet.pts)
                yield from shown(packet.decode())
        except self._av.FFmpegError:
            if size >= stated:
                raise
            yield from shown(stream.codec_context.decode(None))  # which it held back to reorder
        if size < stated:
            raise UserError(
                f"{self.path} is cut short: it has {size:,} of its {stated:,} bytes. "
                "Copy or download it again."
            )


def _stated_size(file: BinaryIO) -> int:
    """Return the least size in bytes that a Matroska, AVI or MP4 file says it has, or else 0.

    FFmpeg takes a cut for the end, and durations cannot show one: sound may outlast the pictures.
    """
    start = file.read(256)
    if start.startswith(b"\x1a\x45\xdf\xa3"):
        _, _, segment = start.partition(b"\x18\x53\x80\x67")
        width = 9 - segment[0].bit_length() if segment else 0
        unknown = 2 ** (7 * width) - 1  # as a live recording has it
        size = int.from_bytes(segment[:width], "big") & unknown
        return 0 if size == unknown else len(start) - len(segment) + width + size
    end = stated = 0
    file.seek(0)
    while len(header := file.read(16)) == 16:
        if header.startswith(b"RIFF"):
            size = 8 + int.from_bytes(header[4:8], "little")
            if size >= 2**32:  # unknown
                break
        elif header[4:8].isalnum() and not start.startswith(b"RIFF"):
            size = int.from_bytes(header[:4], "big")
            size = int.from_bytes(header[8:], "big") if size == 1 else size
        else:
            break
        if size < 8:
            break
        end += size
        if header.startswith(b"RIFF") or header[4:8] in (b"mdat", b"moof"):  # not a phone's trailer
            stated = end
        file.seek(min(end, 2**40))
    return stated


def _rgb(frame: Any, stream: Any) -> np.ndarray:
    """Return a frame as 8-bit sRGB with square pixels."""
    options = {"width": max(round(frame.width * (stream.sample_aspect_ratio or 1)), 1)}
    transfer = stream.codec_context.color_trc
    if transfer in (_PQ, _HLG):
        signal = frame.to_ndarray(format="rgb48le", **options)
        wide = stream.codec_context.color_primaries in (_BT2020, _UNSPECIFIED)
        return _tone_mapped(signal, transfer, wide)
    if frame.colorspace == _UNSPECIFIED and (frame.width >= 1280 or frame.height > 576):
        frame.colorspace = _BT709  # players assume it for HD, where FFmpeg assumes BT.601
    return frame.to_ndarray(format="rgb24", **options)


def _tone_mapped(signal: np.ndarray, transfer: int, wide_gamut: bool) -> np.ndarray:
    """Convert 16-bit HLG or PQ to 8-bit sRGB. Only highlights are compressed, keeping their hue."""
    light = _linear_levels(transfer)[signal]
    if transfer == _HLG:  # the display's gamma of 1.2 applies to the luminance
        light *= (_HLG_PEAK / _WHITE * (light @ _LUMINANCE) ** 0.2)[..., None]
    if wide_gamut:
        light = (light @ _TO_BT709.T).clip(min=0)
    peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), light[..., 2]).clip(min=_KNEE)
    excess, room = peak - _KNEE, 1 - _KNEE
    light *= (65535 * (_KNEE + room * excess / (excess + room)) / peak)[..., None]
    return _srgb_levels()[light.astype(np.uint16)]


@cache
def _linear_levels(transfer: int) -> np.ndarray:
    """Return the light of each 16-bit level by BT.2100: the scene's for HLG, in whites for PQ."""
    signal = np.linspace(0, 1, 65536)
    if transfer == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, bright).astype(np.float32)
    root = signal ** (1 / 78.84375)
    share = ((root - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
    return (10_000 / _WHITE * share).astype(np.float32)


@cache
def _srgb_levels() -> np.ndarray:
    """Return the sRGB byte of each 16-bit level of linear light."""
    light = np.linspace(0, 1, 65536)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return (255 * signal).round().astype(np.uint8)


def _displayed(pixels: np.ndarray, matrix: Any) -> np.ndarray:
    """Turn and mirror pixels by a display matrix, which takes (x, y) to (ax + cy, bx + dy)."""
    if matrix is None:
        return pixels
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])
