"""Videos are read as a player shows them."""

from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import pytest

from unite.data.sources import source_at
from unite.data.sources.video import Video
from unite.inference.predict.inputs import is_video
from unite.inference.writers.video import VideoWriter
from unite.utils.errors import UserError

COLOURS = np.array([[[200, 60, 40], [60, 190, 80]], [[70, 110, 160], [20, 20, 20]]], np.uint8)
PICTURE = COLOURS.repeat(16, 0).repeat(32, 1)


def write(path, frames, prepare=lambda stream: None, pixel_format="yuv420p", **options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream("mpeg4" if path.suffix == ".avi" else "h264", 30)
        stream.width, stream.height = frames[0].width, frames[0].height
        stream.pix_fmt = pixel_format
        prepare(stream)
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    return path


def rgb(pixels):
    return av.VideoFrame.from_ndarray(pixels, format="rgb24")


def quarters(path):
    """Return the first frame's size, and the colours at the centres of its quarters."""
    (pixels,) = (frame.decode() for frame in Video(path))
    height, width = pixels.shape[:2]
    return (height, width), pixels[height // 4 :: height // 2, width // 4 :: width // 2].astype(int)


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("mirrored", [False, True])
def test_turned_and_mirrored_with_wide_pixels(tmp_path, turns, mirrored):
    def prepare(stream):
        stream.set_display_rotation(90 * turns, hflip=mirrored)
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    size, colours = quarters(write(tmp_path / "a.mp4", [rgb(PICTURE)], prepare))
    assert size == ((96, 32) if turns % 2 else (32, 96))
    expected = np.rot90(COLOURS, turns)
    np.testing.assert_allclose(colours, expected[:, ::-1] if mirrored else expected, atol=6)


# BT.2408's levels for black, an 18% grey card and the white of paper; and then the peak.
@pytest.mark.parametrize(
    ("transfer", "levels"), [(18, (0, 0.38, 0.75, 1)), (16, (0, 0.38, 0.58, 1))]
)
def test_hdr_greys(tmp_path, transfer, levels):
    signal = np.reshape(levels, (2, 2, 1)).repeat(3, 2)
    black, card, paper, peak = quarters(hdr(tmp_path, signal, transfer))[1].reshape(4, 3).mean(1)
    assert (black, card) == pytest.approx((0, 101), abs=4)  # 26 nits of 203, in sRGB
    assert 235 < paper < peak


def test_hdr_colours(tmp_path):
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    light = ((COLOURS / 255 + 0.055) / 1.055) ** 2.4 @ np.transpose(to_bt2020)
    power = (light * 203 / 10_000) ** 0.1593
    signal = ((0.8359 + 18.8516 * power) / (1 + 18.6875 * power)) ** 78.84375
    np.testing.assert_allclose(quarters(hdr(tmp_path, signal, 16))[1], COLOURS, atol=8)


def hdr(folder, signal, transfer):
    def prepare(stream):
        codec = stream.codec_context
        codec.colorspace, codec.color_primaries, codec.color_trc = 9, 9, transfer
        codec.options = {"qp": "0"}

    luma = signal @ [0.2627, 0.6780, 0.0593]
    blue, red = (signal[..., 2] - luma) / 1.8814, (signal[..., 0] - luma) / 1.4746
    frame = av.VideoFrame(64, 64, "yuv444p10le")
    planes = 64 + 876 * luma, 512 + 896 * blue, 512 + 896 * red
    for plane, values in zip(frame.planes, planes, strict=True):
        plane.update(values.round().astype("<H").repeat(32, 0).repeat(32, 1))
    return write(folder / "a.mp4", [frame], prepare, "yuv444p10le")


def test_untagged_hd_is_bt709(tmp_path):
    frame = rgb(PICTURE.repeat(20, 1)).reformat(format="yuv420p", dst_colorspace="ITU709")
    untagged = av.VideoFrame.from_ndarray(frame.to_ndarray(), format="yuv420p")
    np.testing.assert_allclose(quarters(write(tmp_path / "a.mp4", [untagged]))[1], COLOURS, atol=5)


def test_what_is_written_is_tagged_with_its_colours(tmp_path):
    with closing(VideoWriter(tmp_path / "a.mp4", Fraction(30))) as writer:
        writer.write(0, PICTURE)
    with av.open(tmp_path / "a.mp4") as container:
        (frame,) = container.decode(video=0)
    assert (frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range) == (1,) * 4
    luma = 16 + 219 / 255 * COLOURS @ [0.2126, 0.7152, 0.0722]
    np.testing.assert_allclose(frame.to_ndarray()[8:32:16, 16::32], luma, atol=2)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mkv", {}),
        ("a.avi", {}),
        ("a.mp4", {"movflags": "faststart"}),
        ("a.mp4", {"movflags": "frag_keyframe+empty_moov"}),
    ],
)
def test_a_cut_file_is_an_error_after_its_frames(tmp_path, name, options):
    noise = np.random.default_rng(0).integers(0, 256, (30, 48, 64, 3), np.uint8)
    path = write(tmp_path / name, list(map(rgb, noise)), **options)
    content = path.read_bytes()
    path.write_bytes(content + b"a phone's own trailer")
    assert len(list(Video(path))) == 30
    path.write_bytes(content[: len(content) * 3 // 4])
    frames = []
    with pytest.raises(UserError, match=f"{name} is cut short"):
        frames.extend(Video(path))
    assert 15 < len(frames) < 30


def moving_bar(path, codec="h264"):
    """Twelve frames at 25 a second, with B-frames. Frame n has its bar in the nth place."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, options={"bf": "3", "b_strategy": "0"})
        stream.width, stream.height = 96, 32
        for bar in 255 * np.eye(12, dtype=np.uint8).repeat(8, 1):
            container.mux(stream.encode(rgb(np.tile(bar[:, None], (32, 1, 3)))))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    "name",
    [
        *(f"h264.{suffix}" for suffix in ("avi", "asf", "ts", "MTS", "m2ts", "flv", "3gp", "h264")),
        *("h264.mpg", "h264.mp4", "mpeg4.avi", "mpeg2video.vob", "mpeg2video.mxf"),
    ],
)
def test_frames_come_in_order_and_evenly_from_time_zero(tmp_path, name):
    path = moving_bar(tmp_path / name, name.partition(".")[0])
    assert is_video(source_at(path))
    times, frames = zip(*((frame.seconds, frame.decode()) for frame in Video(path)), strict=True)
    assert [pixels[16, 4::8, 0].argmax() for pixels in frames] == list(range(12))
    np.testing.assert_allclose(times, np.arange(12) / 25, atol=1e-6)


def test_joined_recordings_have_one_clock(tmp_path):
    path = moving_bar(tmp_path / "a.ts")
    path.write_bytes(2 * path.read_bytes())
    np.testing.assert_allclose(
        [frame.seconds for frame in Video(path)], np.arange(24) / 25, atol=1e-6
    )


def test_a_live_recording_states_no_size(tmp_path):
    path = write(tmp_path / "a.mkv", [rgb(PICTURE) for _ in range(3)], live="1")
    assert len(list(Video(path))) == 3
