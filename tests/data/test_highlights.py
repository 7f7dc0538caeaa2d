"""A few extreme pixels never change how the rest of an image is read."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st

from unite.data.sources import source_at
from unite.data.sources.bands import Bands, extra_band_numbers
from unite.data.sources.photos import NEUTRAL, as_rgb, is_narrow, read_rgb, stretched
from unite.utils.errors import UserError

RGB = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
EXTREMES = [1.2, 3, 100, 300, 65504, 3e38, np.inf, np.nan, -0.3, -9999, -np.inf]


def seen(values, stretch=False):
    return np.asarray(as_rgb(values, "a.tif", stretch)).astype(int)


@pytest.mark.parametrize("white", [1, 255])
@pytest.mark.parametrize("extreme", EXTREMES)
def test_one_float_pixel(white, extreme):
    for levels in (RGB, RGB[..., :1]):
        values = (levels * np.float32(white / 255)).squeeze()
        plain = seen(values, stretch=True)
        values[0, 0] = extreme * white if abs(extreme) < 1e30 else extreme
        assert (seen(values)[1:] == levels[1:]).all()
        assert (seen(values)[0, 0] == (NEUTRAL if np.isnan(extreme) else 255 * (extreme > 0))).all()
        if not -1 < extreme < 4:  # which a stretch takes for part of the picture
            assert np.corrcoef(seen(values, True)[1:].ravel(), plain[1:].ravel())[0, 1] > 0.999
        assert seen(values, True)[1:].std() > plain.std() / 2


@given(rows=st.integers(1, 14), level=st.floats(1.01, 30), noise=st.floats(0, 0.05))
def test_a_bright_sky_and_noise_below_zero(rows, level, noise):
    values = RGB / 255 + np.random.default_rng(1).normal(0, noise, RGB.shape)
    values[:rows] = level
    assert np.abs(seen(values) - 255 * values.clip(0, 1)).max() < 0.501


def test_dark_and_sparse_images_in_0_to_255_stay_so():
    sparse = RGB / np.float32(255)
    sparse[:1] = 200
    for values in (RGB // 32, RGB / 20, sparse, np.where(sparse > 1, 200, RGB % 2)):
        assert np.abs(seen(values.astype("f")) - values).max() < 0.501


@pytest.mark.parametrize(
    "values", [RGB / 127.5 - 1, RGB * 16.0, RGB / 10 + 290, np.full((4, 4), np.inf)]
)
def test_floats_of_another_range_are_refused(values):
    with pytest.raises(UserError, match=r"a\.tif holds"):
        seen(values)


@pytest.mark.parametrize("bands", [0, slice(None)])
def test_a_hot_pixel_in_32_bits(tmp_path, bands):
    values = RGB[..., bands].astype(np.int32) * 257
    values[0, 0] = 2**31 - 1
    tifffile.imwrite(path := tmp_path / "a.tif", values, photometric="rgb" if bands else None)
    assert (np.asarray(read_rgb(source_at(path)))[1:, :, bands] == RGB[1:, :, bands]).all()


def test_the_stretch_that_is_exported_clips_a_hot_pixel_too():
    values = torch.tensor(RGB / 255).permute(2, 0, 1)[None].float().contiguous()
    values[..., 0, 0] = 65504
    assert stretched(values).std() > 40
    dot = torch.zeros_like(values)
    dot[..., 0, 0] = 1
    torch.testing.assert_close(stretched(dot + 7000), 255 * dot)


def test_a_hot_column_does_not_hide_a_narrow_range():
    values = RGB[..., 0].astype(np.uint16) + 7000
    values[:, 5] = 65535
    assert is_narrow(values)
    assert not is_narrow(np.array([0, 30000, 65535], np.uint16)[RGB[..., 0] % 3])


def test_a_further_band_keeps_its_scale(tmp_path):
    values = np.dstack([RGB, RGB[..., 0]]) / np.float32(255)
    values[0, 0, 0], values[0, 1, 3], values[0, 2, 3] = 1.2, np.nan, 3e38
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, values, photometric="minisblack", planarconfig="contig")
    assert extra_band_numbers(source_at(path)) == {4}
    band = Bands(("4",)).read(source_at(path))
    assert np.isfinite(band).all()
    np.testing.assert_allclose(band[1:], RGB[1:, :, :1], atol=1e-3)


def test_a_png_with_12_bit_colours_keeps_its_low_bytes(tmp_path):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + zlib.crc32(content).to_bytes(4, "big")
        )

    values = RGB.astype(np.uint16) * 16 + 3
    rows = zlib.compress(b"".join(b"\0" + row.astype(">H").tobytes() for row in values))
    chunks = b"IHDR" + struct.pack(">IIBBBBB", 64, 48, 16, 2, 0, 0, 0), b"IDAT" + rows, b"IEND"
    (path := tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))
    np.testing.assert_array_equal(source_at(path).decode(), values)
    assert source_at(path).header.deep
    assert (
        np.asarray(read_rgb(source_at(path), stretch=is_narrow(source_at(path).decode()))) == RGB
    ).all()
