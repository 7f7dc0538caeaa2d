"""Any ordinary way to save an image or a label gives the clean values, or names the cause."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support.datasets import frame, normal_bytes, save, steps
from unite.data.labels import ClassMap, DepthMap, NormalMap
from unite.data.sources import source_at
from unite.data.sources.photos import read_rgb
from unite.utils.errors import UserError

IMAGE, SEG, NORMAL, DEPTH = (frame(0)[key] for key in ("image", "seg", "normal", "depth"))
GREY = IMAGE[..., 0]
COLOURS = np.random.default_rng(0).permutation(256 * 3).reshape(256, 3).astype(np.uint8)


def with_palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(np.asarray(colours, np.uint8).tobytes())
    return image


def with_alpha(values):
    return np.dstack([values, np.full(values.shape[:2], 9, values.dtype)])


def png(path, width, height, bits, colour_type, rows=b""):
    """For what Pillow cannot write."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0)
    chunks = (header, b"IDAT" + zlib.compress(rows), b"IEND")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))
    return path


def deep_rgb(path, values):
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return png(path, values.shape[1], len(values), 16, 2, rows)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("a.PNG", with_alpha(IMAGE), IMAGE),
        ("a.bmp", IMAGE, IMAGE),
        ("a.tif", Image.fromarray(IMAGE).convert("CMYK"), IMAGE),
        ("a.png", with_palette(SEG, COLOURS), COLOURS[SEG]),
        ("a.png", GREY, GREY[..., None]),
        ("a.png", with_alpha(GREY), GREY[..., None]),
        ("a.png", GREY.astype(np.uint16) * 257, GREY[..., None]),
        ("a.tif", GREY.astype(np.int32) * 257, GREY[..., None]),
        ("a.tif", GREY.astype(np.float32) / 255, GREY[..., None]),
        ("a.png", GREY > 99, 255 * (GREY[..., None] > 99)),
        ("a.npy", IMAGE, IMAGE),
        ("a.npy", IMAGE.astype(np.float16), IMAGE),
        ("a.npy", IMAGE.transpose(2, 0, 1) / 255, IMAGE),
    ],
)
def test_images(tmp_path, name, values, expected):
    image = read_rgb(source_at(save(tmp_path / name, values)))
    assert image.mode == "RGB"
    assert (np.asarray(image) == expected).all()


def test_sixteen_bit_colour_is_an_image_and_no_mask(tmp_path):
    assert np.array_equal(
        read_rgb(source_at(deep_rgb(tmp_path / "a.png", IMAGE.astype(int) * 257))), IMAGE
    )
    with pytest.raises(UserError, match="several 16-bit channels"):
        ClassMap(6).read(source_at(deep_rgb(tmp_path / "a.png", np.dstack([SEG] * 3))))


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_phone_photo_is_upright(tmp_path, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save(tmp_path / "a.jpg", np.rot90(IMAGE, turns), exif=exif, quality=100, subsampling=0)
    np.testing.assert_allclose(read_rgb(source_at(path)), IMAGE.astype(float), atol=4)


@pytest.mark.parametrize("side", [11_000, 60_000])
def test_a_huge_picture_is_refused_from_its_header(tmp_path, side):
    with pytest.raises(UserError, match="over 120 megapixels"):
        read_rgb(source_at(png(tmp_path / "a.png", side, side, 8, 2)))


def test_arrays_are_bounded_and_never_unpickled(tmp_path):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.uint8, (11_000, 11_000))  # sparse
    with pytest.raises(UserError, match="over 120 megapixels"):
        source_at(tmp_path / "a.npy").stored()

    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    with pytest.raises(UserError, match=r"a\.npy cannot be read"):
        source_at(save(tmp_path / "a.npy", np.array([Payload()]))).stored()
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.npy"])
@pytest.mark.parametrize("share", [0, 0.02, 0.5])
def test_a_truncated_file_is_named(tmp_path, name, share):
    content = save(tmp_path / name, IMAGE).read_bytes()
    (tmp_path / name).write_bytes(content[: int(share * len(content))])
    with pytest.raises(UserError, match=f"{name} cannot be read"):
        read_rgb(source_at(tmp_path / name))


@pytest.mark.parametrize(
    ("name", "values", "encoding"),
    [
        ("a.png", with_palette(SEG, COLOURS), {}),
        ("a.png", with_palette(SEG, np.arange(256).repeat(3) * 6 % 256), {}),
        ("a.png", SEG.astype(np.uint16), {}),
        ("a.png", np.dstack([SEG] * 3), {}),
        ("a.png", with_alpha(np.dstack([SEG] * 3)), {}),
        ("a.png", with_alpha(SEG), {}),
        ("a.tif", SEG.astype(np.float32), {}),
        ("a.npy", SEG.astype(">i8")[None], {}),
        ("a.npy", np.asfortranarray(SEG.astype(np.int8)), {"ignore_label": -1}),
        ("a.png", SEG + 1, {"offset": 1}),
        (
            "a.png",
            SEG.astype(np.uint16) * 100,
            {"value_map": (*((100 * c, c) for c in range(6)), (25500, -1))},
        ),
        ("a.png", COLOURS[SEG.clip(max=6)], {"colours": COLOURS[:7].tolist(), "ignore_label": 6}),
        (
            "a.png",
            with_palette(6 - SEG.clip(max=6), COLOURS[6::-1]),
            {"colours": COLOURS[:7].tolist(), "value_map": ((6, 255),)},
        ),
    ],
)
def test_masks(tmp_path, name, values, encoding):
    assert np.array_equal(
        ClassMap(6, **encoding).read(source_at(save(tmp_path / name, values))), SEG
    )


@pytest.mark.parametrize(
    "values", [SEG == 1, with_palette((SEG == 1).astype("B"), [0, 0, 0, 255, 255, 255])]
)
def test_one_bit_masks(tmp_path, values):
    assert np.array_equal(ClassMap(2).read(source_at(save(tmp_path / "a.png", values))), SEG == 1)


def test_a_lossless_webp_mask(tmp_path):
    assert np.array_equal(
        ClassMap(6).read(source_at(save(tmp_path / "a.webp", SEG, lossless=True))), SEG
    )


def test_the_most_classes(tmp_path):
    values = np.arange(256, dtype=np.uint8).reshape(16, 16)
    assert np.array_equal(ClassMap(255).read(source_at(save(tmp_path / "a.png", values))), values)


@pytest.mark.parametrize(
    ("kind", "name", "values", "message"),
    [
        (ClassMap(6), "a.png", COLOURS[SEG], "is in colours.*LABELS.COLORS"),
        (ClassMap(2, colours=((0, 0, 0), (9, 9, 9))), "a.png", 0 * IMAGE + 7, r"\[7, 7, 7\]"),
        (ClassMap(6), "a.png", 0 * SEG + 6, r"holds the value 6, but the classes are 0\.\.5"),
        (ClassMap(6), "a.png", np.full((2, 2), 256, np.uint16), "holds the value 256"),
        (ClassMap(6), "a.npy", np.full((2, 2), -1), "holds the value -1"),
        (ClassMap(6), "a.npy", np.full((2, 2), 0.5), "holds the value 0.5"),
        (ClassMap(6), "a.npy", np.full((2, 2), np.nan), "holds the value nan"),
        (ClassMap(6), "a.npy", np.zeros((8, 8, 6)), r"shape \(8, 8, 6\)"),
        (ClassMap(6), "a.jpg", SEG, "is a lossy JPEG"),
        (ClassMap(6), "a.png", with_palette(SEG % 2, [3, 3, 3, 5, 5, 5]), "palette of greys"),
        (ClassMap(6), "a.webp", SEG, "is a lossy WEBP"),
        (ClassMap(2), "a.png", with_palette(SEG % 2, [255] * 3 + [0] * 3), "palette of greys"),
        (ClassMap(6), "a.png", with_palette(SEG % 2, [0] * 3 + [255] * 3), "palette of greys"),
        (ClassMap(2), "a.png", np.dstack([0 * IMAGE, SEG]), "only in its transparency"),
        (NormalMap(), "a.png", GREY, "holds uint8 of shape"),
        (NormalMap(), "a.npy", IMAGE.astype(int), "holds int64"),
        (DepthMap(), "a.png", GREY, "has 8 bits.*LABELS.DEPTH_UNIT"),
        (DepthMap(), "a.png", IMAGE, "coloured picture"),
        (DepthMap(1), "a.jpg", GREY, "is a lossy JPEG"),
    ],
)
def test_refusals_name_the_file_and_the_cause(tmp_path, kind, name, values, message):
    with pytest.raises(UserError, match=f"{name} .*{message}"):
        kind.read(source_at(save(tmp_path / name, values)))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *[("a.png", normal_bytes(NORMAL, invalid=byte)) for byte in (0, 127, 128, 255)],
        ("a.png", with_alpha(normal_bytes(NORMAL))),
        ("a.npy", NORMAL.astype(np.float16)),
        ("a.npy", 3 * NORMAL.transpose(2, 0, 1)),
        *[("a.npy", np.where(NORMAL.any(-1)[..., None], NORMAL, bad)) for bad in (np.nan, np.inf)],
    ],
)
def test_normals(tmp_path, name, values):
    kind = NormalMap()
    stored = kind.read(source_at(save(tmp_path / name, values)))
    np.testing.assert_allclose(kind.decode(stored), NORMAL, atol=0.008)
    assert kind.count(stored).tolist() == [40 * 46]


@given(channel=st.integers(0, 2))
def test_mirroring_follows_the_x_channel(channel):
    mirrored = NormalMap(x_channel=channel).mirrored(np.roll(NORMAL, channel, -1))
    assert np.array_equal(np.roll(mirrored, -channel, -1), NORMAL[:, ::-1] * [-1, 1, 1])


@pytest.mark.parametrize(
    ("name", "values", "unit"),
    [
        ("a.png", steps(DEPTH), 0),
        ("a.tif", steps(DEPTH).astype(np.int32), 0),
        ("a.tif", DEPTH, 0),
        ("a.npy", steps(DEPTH), 0),
        ("a.npy", DEPTH[None].astype(">f8"), 0),
        ("a.npy", 1000 * DEPTH, 0.001),
        ("a.png", steps(DEPTH, 5000), 1 / 5000),
        *[("a.npy", np.where(DEPTH, DEPTH, bad), 0) for bad in (np.nan, np.inf, -np.inf, -1)],
    ],
)
def test_depth(tmp_path, name, values, unit):
    metres = DepthMap(unit).read(source_at(save(tmp_path / name, values)))
    assert metres.dtype == np.float32
    np.testing.assert_allclose(metres, DEPTH, atol=0.00051)
