"""TIFF files: bits, bands, compression and stacks."""

import sys

import numpy as np
import pytest
import tifffile
from PIL import Image

from unite.data.labels import ClassMap, DepthMap, NormalMap
from unite.data.sources import source_at, sources_in
from unite.data.sources.photos import examine_rgb, is_narrow, read_rgb
from unite.data.sources.tiff import TiffPage
from unite.utils.errors import UserError

BANDS = np.random.default_rng(0).integers(0, 256, (32, 48, 6), np.uint8)
RGB, PAGES = BANDS[..., :3], BANDS.transpose(2, 0, 1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


@pytest.fixture
def no_codecs(monkeypatch):
    monkeypatch.setattr(tifffile.TIFF, "DECOMPRESSORS", {1: None})
    monkeypatch.setitem(sys.modules, "rasterio", None)


def page(path, number):
    return path / f"{number:04d}.tif"


@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize("count", [2, 3, 4, 6])
@pytest.mark.parametrize(("dtype", "scale"), [("B", 1), ("H", 257), ("i", 257), ("f", 1 / 255)])
def test_bands(path, planes, count, dtype, scale):
    bands = BANDS[..., :count].astype(dtype) * scale
    stored = bands if planes == "contig" else bands.transpose(2, 0, 1)
    tifffile.imwrite(path, stored, photometric="minisblack", planarconfig=planes, byteorder=">")
    assert (len(sources_in(path)), source_at(path).header) == (
        1,
        ((32, 48), 1, dtype != "B", count, False, dtype == "f"),
    )
    assert (np.asarray(read_rgb(source_at(path))) == RGB * [1, 1, count > 2]).all()
    assert any("fourth band" in doubt for doubt in examine_rgb(source_at(path), True)[1]) == (
        count > 3
    )


def test_colours_keep_their_low_bytes(path):
    tifffile.imwrite(path, RGB.astype("H") + 1024)
    assert is_narrow(source_at(path).decode())
    assert (np.asarray(read_rgb(source_at(path), stretch=True)) == RGB).all()
    with pytest.raises(UserError, match=r"a\.tif has 3 channels"):
        DepthMap().read(source_at(path))


def test_normals_in_16_bits(path):
    normals = np.array([[[0.6, -0.8, 0], [0, 0, 1], [1, 1, 1]]])
    tifffile.imwrite(path, (32767.5 * (normals + 1)).round().astype("H"), photometric="rgb")
    normals[0, 2] = 0  # white is no direction
    np.testing.assert_allclose(
        NormalMap().decode(NormalMap().read(source_at(path))), normals, atol=1e-4
    )


def test_every_reader_takes_a_page_and_none_a_whole_stack(path):
    with tifffile.TiffWriter(path) as writer:
        for values in PAGES % 5:
            writer.write(values)
            writer.write(values[::4, ::4], subfiletype=1)
    assert (len(sources_in(path)), len(sources_in(page(path, 1)))) == (6, 1)
    readers = [
        TiffPage.decode,
        TiffPage.stored,
        ClassMap(5).read,
        DepthMap(1.0).read,
    ]
    for reader in readers:
        assert (np.asarray(reader(source_at(page(path, 4)))) == PAGES[4] % 5).all()
    assert (
        source_at(page(path, 5)).stored().size[::-1]
        == source_at(page(path, 5)).header.size
        == (32, 48)
    )
    for reader in [*readers, lambda source: source.header, NormalMap().read]:
        with pytest.raises(UserError, match=r"a\.tif is a stack of 6 pages"):
            reader(source_at(path))
        with pytest.raises(UserError, match=r"a\.tif has no page 0006"):
            reader(source_at(page(path, 6)))


def test_a_pyramid_is_one_image(path):
    with tifffile.TiffWriter(path) as writer:
        for step in (1, 2):
            writer.write(RGB[::step, ::step], tile=(16, 16))
    assert len(sources_in(path)) == 1
    assert (np.asarray(read_rgb(source_at(path))) == RGB).all()


def test_a_stack_with_unlisted_pages_is_refused(path):
    tifffile.imwrite(path, PAGES)
    assert len(sources_in(path)) == 6
    path.write_bytes(path.read_bytes()[:5000])
    assert len(sources_in(path)) == 1
    with pytest.raises(UserError, match=r"a\.tif cannot be read.*breaks off"):
        source_at(path).decode()
    tifffile.imwrite(path, PAGES, imagej=True, truncate=True)
    with pytest.raises(UserError, match="first of its 6 pages"):
        source_at(path).decode()


@pytest.mark.parametrize("codecs", [True, False])
@pytest.mark.parametrize(
    ("mode", "compression"),
    [("RGB", "tiff_lzw"), ("P", "tiff_lzw"), ("L", "jpeg"), ("YCbCr", "jpeg"), ("1", "group4")],
)
def test_what_pillow_compresses(path, request, codecs, mode, compression):
    if not codecs:
        request.getfixturevalue("no_codecs")
    first, second = (Image.fromarray(BANDS[..., i : i + 3]).convert(mode) for i in (0, 3))
    exif = Image.Exif()
    exif[0x112] = 6
    first.save(path, compression=compression, save_all=True, append_images=[second], exif=exif)
    with Image.open(path) as image:
        image.seek(1)
        expected = np.asarray(image.convert("RGB"), int)
    np.testing.assert_allclose(read_rgb(source_at(page(path, 1))), expected, atol=2)
    assert source_at(page(path, 1)).header.size == expected.shape[:2]
    if compression == "jpeg":
        with pytest.raises(UserError, match="lossy TIFF"):
            ClassMap(256).read(source_at(page(path, 0)))


def test_deep_colours_are_not_read_as_black_without_the_codecs(path, no_codecs):
    tifffile.imwrite(path, RGB.astype("H") * 16, compression=8)
    with pytest.raises(UserError, match="pip install rasterio"):
        source_at(path).decode()


def test_a_missing_package_is_named(path, no_codecs):
    tifffile.imwrite(path, BANDS, photometric="minisblack", planarconfig="contig", compression=8)
    with pytest.raises(UserError, match=r"a\.tif.*pip install rasterio"):
        source_at(path).decode()
