"""Rasters: reading them as GDAL does, their invalid pixels, their windows and their place."""

import itertools
import logging
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from unite.data.account import account_for
from unite.data.frames import FileFrames
from unite.data.index import FileIndex
from unite.data.labels import ClassMap, DepthMap, NormalMap
from unite.data.sources import Georeference, Window, inputs, raster, source_at, tiff
from unite.data.sources.bands import Bands, extra_band_numbers
from unite.data.sources.inputs import InputReader, read_input, read_photo
from unite.data.sources.photos import NEUTRAL, examine_rgb, needs_stretch, read_rgb
from unite.data.splits.contents import contents_of, thumbnail
from unite.data.splits.near_copies import copy_groups
from unite.inference.predict.inputs import find_inputs
from unite.labelling import pool
from unite.tasks.edge import EdgeMap
from unite.utils.errors import UserError
from unite.utils.files import RASTER_DRIVERS

rasterio = pytest.importorskip("rasterio")
pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

BANDS = np.random.default_rng(0).integers(1, 255, (32, 48, 5), np.uint8)
RGB, GREY = BANDS[..., :3], BANDS[..., 0]
VALID = np.broadcast_to(np.arange(48) >= 20, (32, 48))
ALPHA = VALID * np.uint8(255)
PLACE = {"crs": "EPSG:32616", "transform": rasterio.Affine(0.5, 0, 500000, 0, -0.5, 4000000)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


def write(path, values, colours="", mask=None, palette=None, **options):
    """Have GDAL write H×W or H×W×C values, and return their source."""
    planes = np.atleast_3d(values).transpose(2, 0, 1)
    count, height, width = planes.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, count, dtype=values.dtype, **options
    ) as f:
        if colours:
            f.colorinterp = [rasterio.enums.ColorInterp[name] for name in colours.split()]
        if palette:
            f.write_colormap(1, palette)
        f.write(planes)
        if mask is not None:
            f.write_mask(mask)
    return source_at(path)


def with_gaps(values, no_data):
    values = values.copy()
    values[~VALID] = no_data
    return values


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "uint32", "float32"])
def test_a_form_is_read_exactly_and_without_rasterio_exactly_or_not_at_all(
    tmp_path, monkeypatch, dtype
):
    forms = itertools.product(
        [(1, "minisblack"), (2, "minisblack"), (3, "minisblack"), (3, "rgb"), (4, "rgb")],
        ["pixel", "band"],
        ["little", "big"],
        [("lzw", 1), ("deflate", 3 if dtype == "float32" else 2)],
    )
    for number, ((count, photometric), interleave, order, (method, predictor)) in enumerate(forms):
        values = (BANDS[..., :count].astype(dtype) * (1 if dtype == "uint8" else 101)).squeeze()
        path = tmp_path / f"{number}.tif"
        options = {"photometric": photometric, "interleave": interleave, "endianness": order}
        source = write(path, values, compress=method, predictor=predictor, **options)
        np.testing.assert_array_equal(source.read().values, values, str((options, method)))
        is_ordinary = (count, order) == (1, "little") or (count, photometric, dtype) == (
            3,
            "rgb",
            "uint8",
        )
        with monkeypatch.context() as without:
            without.setitem(sys.modules, "rasterio", None)
            if isinstance(source, raster.RasterPage):
                assert not is_ordinary
                with pytest.raises(UserError, match=rf"{number}\.tif .*pip install rasterio$"):
                    source_at(path).read()
            else:
                np.testing.assert_array_equal(source_at(path).read().values, values)


def test_random_forms_are_read_exactly(tmp_path):
    choose = random.Random(0).choice
    for number in range(150):
        dtype, bits = choose([("B", 1), ("B", 4), ("B", 8), ("H", 12), ("H", 16), ("f", 32)])
        values = BANDS[..., : choose([1, 1, 2, 3, 5])] % np.array(min(2**bits, 255), dtype)
        values[:16] = 0  # which a sparse file leaves out
        options = {
            "compress": choose(["none", "lzw", "deflate", "zstd", "packbits", "lzma"]),
            "interleave": choose(["pixel", "band"]),
            "endianness": choose(["little", "big"]),
            **{key: choose(["yes", "no"]) for key in ("bigtiff", "sparse_ok", "tiled")},
        }
        blocks = {"blockxsize": 16, "blockysize": 16}
        source = write(tmp_path / f"{number}.tif", values, nbits=bits, **blocks, **options)
        np.testing.assert_array_equal(source.read().values, values.squeeze(), str((bits, options)))
        assert read_rgb(source, stretch=True).size == (48, 32)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (PLACE, "is georeferenced"),
        ({"nodata": 0}, "has a no-data value"),
        ({"mask": VALID}, "has a mask band"),
        ({"colours": "blue green red", "photometric": "minisblack"}, "names the colours"),
    ],
)
def test_a_file_that_needs_rasterio_says_so(path, monkeypatch, options, reason):
    write(path, RGB, **options)
    monkeypatch.setitem(sys.modules, "rasterio", None)
    for read in (read_rgb, ClassMap(2).read, lambda s: s.size, lambda s: s.georeference):
        with pytest.raises(UserError, match=rf"a\.tif {reason}.*pip install rasterio"):
            read(source_at(path))


def test_files_beside_a_tiff(path):
    tifffile.imwrite(path, RGB)
    path.with_name("a.tif.aux.xml").write_text("<PAMDataset><Metadata/></PAMDataset>")
    assert type(source_at(path)) is tiff.TiffPage
    path.with_suffix(".tfw").write_text("2\n0\n0\n-2\n101\n199\n")
    assert source_at(path).georeference == Georeference("", (2, 0, 100, 0, -2, 200))
    assert source_at(path).georeference.pixel_metres((32, 48)) is None


def test_a_mask_beside_a_tiff_is_read_and_counts_as_used(tmp_path):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        source = write(tmp_path / "a#1?!é.tif", RGB, mask=VALID)
    np.testing.assert_array_equal(source.read().valid, VALID)
    (tmp_path / "b.tfw").touch()
    index = FileIndex(tmp_path)
    index.add("1", source.file.name, {})
    account = account_for(tmp_path, [FileFrames(index)], {}, only_images=False)
    assert (account.n_used, *account.unused.values()) == (2, ["b.tfw"])


@pytest.mark.parametrize(("name", "driver"), [("a.png", "PNG"), ("a.jpg", "JPEG")])
def test_a_picture_has_the_place_that_the_files_beside_it_give(path, monkeypatch, name, driver):
    from rasterio.shutil import copy

    expected = write(path, RGB, **PLACE).georeference
    copy(path, picture := path.with_name(name), driver)
    place = source_at(picture).georeference
    assert (place.transform, place.pixel_metres((32, 48))) == (expected.transform, (0.5, 0.5))
    path.with_name(f"{name}.aux.xml").unlink()
    assert source_at(picture).georeference is None
    picture.with_suffix(f".{name[2]}gw").write_text("2\n0\n0\n-2\n101\n199\n")
    assert source_at(picture).georeference == Georeference("", (2, 0, 100, 0, -2, 200))
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.raises(UserError, match=rf"{name} is described by a\..gw.*pip install rasterio"):
        _ = source_at(picture).georeference


def test_a_damaged_raster_is_named(path):
    write(path, RGB, compress="deflate", **PLACE)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(UserError, match=r"a\.tif cannot be read"):
        read_rgb(source_at(path))


@pytest.mark.parametrize("place", [{}, PLACE])
@pytest.mark.parametrize(
    ("bits", "photometric"), [(2, "minisblack"), (4, "minisblack"), (8, "miniswhite")]
)
@pytest.mark.parametrize("method", ["none", "lzw"])
def test_a_mask_keeps_its_numbers_and_an_image_its_looks(path, place, bits, photometric, method):
    source = write(path, GREY % 4, nbits=bits, photometric=photometric, compress=method, **place)
    np.testing.assert_array_equal(ClassMap(4).read(source), GREY % 4)
    shown = 255 - GREY % 4 if bits == 8 else GREY % 4 * (255 // (2**bits - 1))
    np.testing.assert_array_equal(np.asarray(read_rgb(source))[..., 0], shown)


def test_a_palette_gives_classes_and_colours(path):
    colours = np.array([(0, 0, 0), (255, 0, 0), (0, 0, 255)], np.uint8)
    palette = dict(enumerate(map(tuple, colours.tolist())))
    source = write(path, with_gaps(GREY % 3, 255), palette=palette, nodata=255, **PLACE)
    for kind in (ClassMap(3, None), ClassMap(3, None, colours=tuple(palette.values()))):
        np.testing.assert_array_equal(kind.read(source), with_gaps(GREY % 3, 255))
    image = InputReader(source).read().image
    np.testing.assert_array_equal(image, with_gaps(colours[GREY % 3], NEUTRAL))


def test_bands_go_by_their_colours(path):
    colours = "blue green red undefined"
    source = write(path, BANDS[..., :4], colours, photometric="minisblack")
    np.testing.assert_array_equal(read_rgb(source), RGB[..., ::-1])
    np.testing.assert_array_equal(Bands(("4",)).read(source), BANDS[..., 3:4])


MARKED = {
    "no-data": (with_gaps(RGB, 0), {"nodata": 0}),
    "16 bits": (with_gaps(RGB.astype("H") * 257, 65535), {"nodata": 65535}),
    "floats": (with_gaps(RGB / np.float32(255), -9999), {"nodata": -9999}),
    "one band": (np.dstack([RGB[..., :2], with_gaps(RGB[..., 2] * 1.0, -9999)]), {"nodata": -9999}),
    "doubles": (with_gaps(RGB / 255, -sys.float_info.max), {"nodata": -sys.float_info.max}),
    "NaN": (with_gaps(RGB / np.float32(255), np.nan), {}),
    "mask": (RGB, {"mask": VALID}),
    "alpha": (np.dstack([RGB, ALPHA]), {"alpha": "yes"}),
    "alpha on a map": (np.dstack([RGB, ALPHA]), {"alpha": "yes", **PLACE}),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("form", MARKED)
def test_invalid_pixels_are_neutral_and_count_in_no_range(path, form):
    values, options = MARKED[form]
    source = write(path, values, **options)
    np.testing.assert_array_equal(source.read().valid, VALID)
    Image.fromarray(RGB[:, 20:]).save(part := path.with_name("part.png"))
    for stretch in (False, True):
        expected = np.full_like(RGB, NEUTRAL)
        expected[:, 20:] = read_rgb(source_at(part), stretch)
        image, doubts = examine_rgb(source, stretch)
        np.testing.assert_allclose(image, expected, atol=stretch)
        assert not doubts
        for seen in (read_photo(source, stretch), InputReader(source, stretch).read()):
            assert seen.image.tobytes() == image.tobytes()
            np.testing.assert_array_equal(seen.valid, VALID)
    reader = InputReader(source)
    assert reader.is_empty(Window(0, 0, 32, 20))
    assert not reader.is_empty(Window(0, 0, 32, 21))


def test_a_colour_with_one_black_band_is_valid(path):
    assert write(path, RGB * np.uint8([1, 1, 0]), nodata=0).read().valid.all()


def test_no_data_hides_no_narrow_range_and_no_band(path):
    source = write(path, with_gaps(BANDS.astype("H") + 900, 65535), nodata=65535)
    assert needs_stretch(source)
    assert extra_band_numbers(source) == {4, 5}
    expected = with_gaps((BANDS[..., 4:] + 900.0) / 257, 0)
    np.testing.assert_allclose(Bands(("5",)).read(source), expected, rtol=1e-6)


@pytest.mark.parametrize(("white", "is_needed"), [(1, False), (255, False), (10000, True)])
def test_a_raster_of_floats_needs_a_stretch_unless_its_range_is_usual(path, white, is_needed):
    values = with_gaps(RGB * np.float32(white / 255), -9999)
    assert needs_stretch(write(path, values, nodata=-9999)) == is_needed


def test_an_empty_raster_is_neutral(path):
    source = write(path, np.full((8, 8, 4), -9999, "f"), nodata=-9999)
    seen = read_photo(source, True, Bands(("4",)))
    assert ([*NEUTRAL, 0] == seen.tensor().numpy().T).all()
    assert not seen.valid.any()
    assert InputReader(source, True, Bands(("4",))).read().tensor().equal(seen.tensor())


@pytest.mark.parametrize("place", [{}, PLACE])
def test_infrared_that_is_marked_as_alpha_is_a_band(path, place):
    values = np.dstack([RGB, BANDS[..., 3] * ~VALID])  # of which most is black, as water is
    source = write(path, values, alpha="yes", **place)
    assert source.read().valid.all()
    assert extra_band_numbers(source) == {4}
    assert "fourth band" in InputReader(source).doubts()[0]
    np.testing.assert_array_equal(read_input(source, bands=Bands(("4",))).permute(1, 2, 0), values)


def test_the_transparent_colour_of_a_png_counts_in_a_mosaic(tmp_path):
    Image.fromarray(with_gaps(RGB, 0)).save(path := tmp_path / "a.png", transparency=(0, 0, 0))
    np.testing.assert_array_equal(InputReader(source_at(path)).read().valid, VALID)


def test_the_alpha_of_a_png_on_the_map_counts_in_training(tmp_path):
    Image.fromarray(np.dstack([RGB, ALPHA])).save(path := tmp_path / "a.png")
    assert source_at(path).gaps() is None
    (tmp_path / "a.pgw").write_text("2\n0\n0\n-2\n101\n499\n")
    Image.fromarray(GREY % 3).save(tmp_path / "seg.png")
    (index := FileIndex(tmp_path)).add("a", "a.png", {"seg": ["seg.png"]})
    label = FileFrames(index).label(0, "seg", ClassMap(3), VALID.shape)
    np.testing.assert_array_equal(label, with_gaps(GREY % 3, 255))
    np.testing.assert_array_equal(read_rgb(source_at(path)), with_gaps(RGB, NEUTRAL))


@pytest.mark.parametrize("suffix", [".jp2", ".vrt"])
@pytest.mark.parametrize("dtype", ["B", "H"])
def test_other_map_formats_are_read_as_their_geotiff_is(path, monkeypatch, suffix, dtype):
    from rasterio.shutil import copy

    tif = write(
        path, np.dstack([RGB, ALPHA]).astype(dtype), photometric="rgb", alpha="yes", **PLACE
    )
    options = {"reversible": True, "quality": 100} if suffix == ".jp2" else {}
    copy(path, other := path.with_suffix(suffix), RASTER_DRIVERS[suffix], **options)
    source, window = source_at(other), Window(3, 10, 20, 30)
    assert source.georeference.transform == tif.georeference.transform
    assert source.georeference.pixel_metres(source.size) == (0.5, 0.5)
    np.testing.assert_array_equal(source.read(window).values[..., :3], window.cut(RGB))
    np.testing.assert_array_equal(source.read(window).valid, window.cut(VALID))
    np.testing.assert_array_equal(read_rgb(source, True), read_rgb(tif, True))
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.raises(UserError, match=f"a{suffix} is a {suffix} file, so it needs"):
        read_rgb(source_at(other))


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_vrt_is_read_anew_when_its_tile_changes(path, is_nested):
    from rasterio.shutil import copy

    write(path, RGB, **PLACE)
    copy(path, vrt := path.with_suffix(".vrt"), "VRT")
    if is_nested:
        text = vrt.read_text().replace(path.name, vrt.name)
        (vrt := vrt.with_stem("outer")).write_text(text)
    np.testing.assert_array_equal(source_at(vrt).read().values, RGB)
    before = source_at(vrt).version()
    write(path, 255 - RGB, **PLACE)
    np.testing.assert_array_equal(source_at(vrt).read().values, 255 - RGB)
    assert source_at(vrt).version() != before


def test_an_aperio_slide_is_its_largest_image(tmp_path):
    about = {"description": "Aperio Image Library v12\n48x32|MPP = 0.5", "metadata": None}
    with tifffile.TiffWriter(path := tmp_path / "a.svs") as slide:
        slide.write(RGB, tile=(16, 16), **about)
        slide.write(RGB[::4, ::4], **about)  # the thumbnail
        slide.write(RGB[::2, ::2], tile=(16, 16), **about)
    (source,), _ = find_inputs([tmp_path])
    assert source.file == path
    np.testing.assert_array_equal(source.read().values, RGB)


def test_the_alpha_of_a_png_counts_in_a_mosaic_and_not_in_a_photo(tmp_path):
    Image.fromarray(np.dstack([RGB, ALPHA])).save(path := tmp_path / "a.png")
    photo, mosaic = read_photo(source_at(path)), InputReader(source_at(path)).read()
    np.testing.assert_array_equal(photo.image, RGB)
    assert photo.valid.all()
    np.testing.assert_array_equal(mosaic.image, with_gaps(RGB, NEUTRAL))
    np.testing.assert_array_equal(mosaic.valid, VALID)


@pytest.mark.parametrize(
    ("dtype", "no_data"), [("B", 7), ("h", -9999), ("I", 2**32 - 1), ("f", np.nan)]
)
def test_no_data_in_a_mask_or_a_depth_has_no_label(path, dtype, no_data):
    source = write(path, with_gaps((GREY % 3 + 1).astype(dtype), no_data), nodata=no_data)
    np.testing.assert_array_equal(ClassMap(4).read(source), with_gaps(GREY % 3 + 1, 255))
    np.testing.assert_array_equal(DepthMap(1.0).read(source), with_gaps(GREY % 3 + 1, 0))


@pytest.mark.parametrize("protocol", ["geometric", "nddr"])
def test_no_data_in_normals_has_no_label(path, protocol):
    kind = NormalMap(protocol)
    source = write(path, np.full((32, 48, 3), (128, 128, 255), "B"), mask=VALID)
    np.testing.assert_array_equal(kind.decode(kind.read(source)).any(2), VALID)


def test_no_data_in_edges_has_no_label_unless_it_is_their_background(path):
    edges = (GREY < 30).astype("B")
    label = EdgeMap().read(write(path, with_gaps(edges, 9), nodata=9))
    np.testing.assert_array_equal(label, with_gaps(edges, 255))
    assert EdgeMap().doubt(label) is None
    np.testing.assert_array_equal(EdgeMap().read(write(path, edges, nodata=0)), edges)


def test_no_point_without_data_is_asked_about(path):
    rng, gaps = torch.Generator().manual_seed(0), write(path, RGB, mask=VALID).gaps()
    places = pool.candidates(torch.rand(16, 24, 4, generator=rng), torch.zeros(0, 2), gaps, 50, rng)
    assert len(places) == 50
    assert (places[:, 1] * 48 >= 20).all()


def test_no_data_that_is_a_class_is_that_class_with_a_warning(path, caplog):
    source = write(path, GREY % 2, nodata=0)
    with caplog.at_level(logging.WARNING, "unite"):
        np.testing.assert_array_equal(ClassMap(2).read(source), GREY % 2)
    assert "also class 0" in caplog.text
    np.testing.assert_array_equal(ClassMap(2, 0).read(source), np.where(GREY % 2, 1, 255))


def test_a_mask_drawn_on_a_transparent_layer_keeps_its_background(path):
    source = write(path, np.dstack([VALID.astype("B"), ALPHA]), alpha="yes")
    np.testing.assert_array_equal(ClassMap(2).read(source), VALID)


def test_no_label_counts_where_its_image_has_no_data(path):
    write(path, with_gaps(RGB, 0), nodata=0)
    Image.fromarray(GREY % 3).save(path.with_name("seg.png"))
    Image.fromarray(GREY.astype("H")).save(path.with_name("depth.png"))
    index = FileIndex(path.parent)
    index.add("a", "a.tif", {"seg": ["seg.png"], "depth": ["depth.png"]})
    labels = FileFrames(index).read(0, {"seg": ClassMap(3), "depth": DepthMap(1.0)}).labels
    np.testing.assert_array_equal(labels["seg"], with_gaps(GREY % 3, 255))
    np.testing.assert_array_equal(labels["depth"], with_gaps(GREY, 0))


def test_images_are_compared_by_their_valid_pixels(path):
    Image.fromarray(RGB[:, 20:]).save(part := path.with_name("part.png"))
    expected = thumbnail(source_at(part), 8)
    np.testing.assert_array_equal(thumbnail(write(path, RGB, mask=VALID), 8), expected)


def test_tiles_are_no_copies_for_sharing_their_no_data(tmp_path):
    ring = np.pad(np.zeros((252, 252), bool), 2, constant_values=True)
    index = FileIndex(tmp_path)
    tiles = [(100, 0, ring), (112, 0, ring), (100, 255, ring), (1, 1, ring & 0), (2, 2, ring & 0)]
    for number, (grey, hidden, valid) in enumerate(tiles):
        write(tmp_path / f"{number}.tif", np.where(ring, grey, hidden).astype("B"), mask=valid > 0)
    for number in range(len(tiles)):
        index.add(str(number), f"{number}.tif", {})
    contents = contents_of(FileFrames(index))
    assert copy_groups(list("abcde"), contents).tolist() == [0, 1, 0, 2, 3]


@pytest.mark.parametrize("stretch", [False, True])
def test_the_windows_of_a_large_raster_agree(path, monkeypatch, stretch):
    monkeypatch.setattr(raster, "_SAMPLED", 100)
    monkeypatch.setattr(raster, "_PATCH", 2)
    monkeypatch.setattr(raster, "MAX_PIXELS", 100)
    # The top rows alone would pass for values in 0..1.
    values = with_gaps(BANDS * np.linspace(0.001, 1, 32, dtype="f")[:, None, None], -9999)
    source = write(path, values, nodata=-9999, **PLACE)
    with pytest.raises(UserError, match="megapixels"):
        source.decode()
    reader = InputReader(source, stretch, Bands(("5",)))
    whole = reader.read().tensor().permute(1, 2, 0).numpy()
    assert np.corrcoef(whole[VALID][:, :3].ravel(), values[VALID][:, :3].ravel())[0, 1] > 0.999
    windows = [Window(0, 22, 1, 9), Window(20, 10, 12, 30), Window(3, 0, 5, 5)]
    with ThreadPoolExecutor(3) as threads:
        parts = list(threads.map(pickle.loads(pickle.dumps(reader)).read, windows))
    for window, part in zip(windows, parts, strict=True):
        np.testing.assert_array_equal(part.tensor().permute(1, 2, 0), window.cut(whole))


def test_a_tiff_too_large_to_decode_is_read_by_windows(path, monkeypatch):
    monkeypatch.setattr(tiff, "MAX_PIXELS", 100)
    with tifffile.TiffWriter(path) as writer:
        for values in (RGB, RGB[::-1]):
            writer.write(values, tile=(16, 16))
    source, window = source_at(path / "0001.tif"), Window(3, 20, 7, 9)
    assert (source.reads_windows, source.georeference) == (True, None)
    np.testing.assert_array_equal(source.read(window).values, window.cut(RGB[::-1]))


@pytest.mark.parametrize("grid", [(11, 13), (50, 70)])
@pytest.mark.parametrize("suffix", [".tif", ".png"])
def test_resampled_windows_are_parts_of_the_resampled_image(path, monkeypatch, grid, suffix):
    monkeypatch.setattr(inputs, "_RESAMPLED_AT_ONCE", 200)
    write(path, RGB, **PLACE)
    Image.fromarray(RGB).save(path.with_suffix(".png"))
    reader, window = InputReader(source_at(path.with_suffix(suffix))), Window(4, 3, 7, 6)
    expected = np.asarray(Image.fromarray(RGB).resize(grid[::-1], Image.Resampling.BILINEAR), int)
    np.testing.assert_allclose(reader.read(size=grid).image, expected, atol=1)
    np.testing.assert_allclose(
        reader.read_on_grid(window, grid).image, window.cut(expected), atol=1
    )


@pytest.mark.parametrize(
    ("code", "step", "x", "y", "metres"),
    [
        (32616, 0.5, 700000, 4e6, (0.5, 0.5)),
        (2263, 1, 1e6, 2e5, (0.3048, 0.3048)),  # in feet
        (4326, 1e-5, 10, 60, (1.11412, 0.558)),  # the published lengths of a degree there
        (3857, 1, 0, 8399738, (0.50042, 0.50126)),  # at 60° north too
    ],
)
def test_a_pixel_is_measured_in_true_metres(code, step, x, y, metres):
    place = Georeference(rasterio.CRS.from_epsg(code).to_wkt(), (step, 0, x, 0, -step, y))
    assert place.pixel_metres((10, 10)) == pytest.approx(metres, rel=1e-4)


def test_the_place_of_a_window_and_of_another_grid():
    turned = rasterio.Affine(3, 1, 100, 2, -4, 200)
    place = (
        Georeference("", turned[:6]).of_window(Window(5, 7, 10, 30)).resampled((10, 30), (5, 10))
    )
    expected = turned @ rasterio.Affine.translation(7, 5) @ rasterio.Affine.scale(3, 2)
    assert place.transform == expected[:6]


def test_the_reference_files_are_read_as_gdal_reads_them(shared):
    paths = sorted((shared / "data/rasters").glob("[bfr]*/*.tif"))
    assert len(paths) > 20
    for path in paths:
        source = source_at(path)
        values, valid = source.read()
        with rasterio.open(path) as dataset:
            expected = dataset.read().transpose(1, 2, 0)
            if dataset.colorinterp[0].name == "blue":
                expected[..., :3] = expected[..., 2::-1].copy()
            np.testing.assert_array_equal(valid, dataset.dataset_mask() > 0, path.name)
            place = source.georeference.transform if source.georeference else (1, 0, 0, 0, 1, 0)
            assert place == dataset.transform[:6]
        np.testing.assert_array_equal(np.atleast_3d(values), expected, path.name)
        if (truth := path.with_suffix(".npy")).exists():
            np.testing.assert_array_equal(values, np.load(truth).squeeze(), path.name)
            if path.name.startswith("lab_"):
                np.testing.assert_array_equal(ClassMap(255).read(source), values)
        assert read_input(source, stretch=True).shape == (3, *valid.shape)
