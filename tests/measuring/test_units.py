import logging
import math

import numpy as np
import pytest
import tifffile
from PIL import Image

import unite
from unite.data.sources.georeference import Georeference
from unite.data.sources.opening import source_at, sources_in
from unite.data.sources.source import ComputedSource
from unite.measuring.rows import Measurement, Strip
from unite.measuring.units import Units
from unite.settings.layers import Layer
from unite.utils.lengths import parse_pixel_size

PIXELS = np.zeros((6, 8), np.uint8)
A, E = 6378137.0, 0.0818191908426215  # WGS 84's radius and eccentricity


def pixel_of(source, given=""):
    scale = Units(given).scale_of(source)
    return *scale.spacing(1, 1), scale.unit


def saved(path, pixels=PIXELS, **options):
    tifffile.imwrite(path, pixels, **options)
    return source_at(path)


def on_map(crs, transform, size):
    source = ComputedSource("The map", size, None)
    wkt = pytest.importorskip("rasterio").CRS.from_user_input(crs).to_wkt() if crs else ""
    source.georeference = Georeference(wkt, transform)
    return source


def area_between(south, north, degrees_wide):
    """Return the ellipsoid's area between two parallels, by its closed formula."""
    sines = np.sin(np.radians([south, north]))
    parts = sines / (1 - (E * sines) ** 2) + np.arctanh(E * sines) / E
    return A**2 * (1 - E**2) / 2 * math.radians(degrees_wide) * (parts[1] - parts[0])


def total_area(scale, size):
    return scale.areas(np.arange(size[0])[:, None] + 0.5, np.arange(size[1]) + 0.5).sum()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.5mm", (0.5, 0.5, "mm")),
        (" .5 µm/px", (0.5, 0.5, "um")),
        ("2\u03bcm", (2, 2, "um")),
        ("2 Microns", (2, 2, "um")),
        ("1e-2 inches", (0.01, 0.01, "in")),
        ("3 metres", (3, 3, "m")),
        ("4x2nm", (2, 4, "nm")),
        ("4 cm × 2 cm", (2, 4, "cm")),
        ("254dpi", (0.1, 0.1, "mm")),
        ("1px", (1, 1, "px")),
    ],
)
def test_a_pixel_size_is_read_as_people_write_it(text, expected):
    assert parse_pixel_size(text) == pytest.approx(expected)


@pytest.mark.parametrize(
    "value",
    [0.5, "0.5", "mm", "0mm", "-1mm", "1e999m", "0,5mm", "2px", "1cmx2mm", "2px/mm", [1, 2]],
)
def test_a_size_with_no_clear_unit_is_refused_with_the_remedy(value):
    with pytest.raises(unite.UserError, match=r"PIXEL_SIZE must be .* such as 0\.5mm"):
        Layer({"PIXEL_SIZE": value}, "--set").parsed()


def test_a_length_in_input_scale_is_sent_to_pixel_size():
    with pytest.raises(unite.UserError, match="goes in PIXEL_SIZE"):
        Layer({"INPUT_SCALE": "0.5mm"}, "--set").parsed()


def tags(*pairs):
    kinds = {str: "s", float: "d"}
    return {"extratags": [(code, kinds[type(v)], 1, v, False) for code, v in pairs]}


def imagej(resolution, **metadata):
    return {"imagej": True, "resolution": resolution, "metadata": metadata}


def ome(**sizes):
    return {"ome": True, "metadata": {f"PhysicalSize{key}": v for key, v in sizes.items()}}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (ome(X=0.25, Y=0.5), (0.5, 0.25, "um")),
        (ome(X=250, XUnit="nm", Y=0.5), (0.5, 0.25, "um")),
        (imagej((4, 2), unit="micron"), (0.5, 0.25, "um")),
        (imagej((4, 4), unit="\\u00B5m"), (0.25, 0.25, "um")),
        (imagej((0.5, 0.5), unit="nm"), (0.002, 0.002, "um")),
        (imagej((50, 5), unit="cm", yunit="mm"), (0.02, 0.02, "cm")),
        ({"description": "Aperio Image Library|MPP = 0.499", "metadata": None}, (0.499,) * 2),
        (tags((34682, "[Scan]\nPixelWidth=2e-9\nPixelHeight=4e-9")), (0.004, 0.002)),
        (tags((34118, "0\n0\n0\n1.0e-09\n500")), (0.128, 0.128)),  # for a width of 1024
        (tags((65003, "nm"), (65004, "nm"), (65009, 2.0), (65010, 3.0)), (0.003, 0.002)),
        ({"resolution": (40000, 20000), "resolutionunit": "CENTIMETER"}, (0.5, 0.25)),
    ],
)
def test_a_microscopes_metadata_gives_the_size(tmp_path, options, expected):
    assert pixel_of(saved(tmp_path / "a.tif", **options)) == pytest.approx((*expected, "um")[:3])


@pytest.mark.parametrize(
    "options",
    [
        {},
        *({"resolution": (dpi, dpi), "resolutionunit": "INCH"} for dpi in (72, 96, 300, 314)),
        imagej((300, 300), unit="inch"),
        imagej((28.346, 28.346), unit="cm"),
        imagej((4, 4), unit="pixel"),
        imagej((1, 1), unit="um"),
        ome(X=352.7778, Y=352.7778),
        ome(X=0, Y=0),
        tags((65003, "1/nm"), (65004, "1/nm"), (65009, 2.0), (65010, 2.0)),
    ],
)
def test_a_default_resolution_is_no_scale(tmp_path, options):
    assert pixel_of(saved(tmp_path / "a.tif", **options)) == (1, 1, "px")


def test_each_image_of_an_ome_file_has_its_own_size(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        for size in (0.25, 2):
            metadata = {"axes": "ZYX", "PhysicalSizeX": size, "PhysicalSizeY": size}
            file.write(np.stack([PIXELS] * 2), metadata=metadata)
    assert [pixel_of(page)[0] for page in sources_in(tmp_path / "a.ome.tif")] == [0.25, 0.25, 2, 2]


def test_a_quarter_turn_swaps_a_pixels_sides(tmp_path):
    turned = {"extratags": [(274, "H", 1, 6, False)]}
    assert pixel_of(saved(tmp_path / "a.tif", **ome(X=2, Y=3), **turned)) == (2, 3, "um")
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg", exif=exif, dpi=(72, 72))
    assert pixel_of(source_at(tmp_path / "a.jpg")) == (1, 1, "px")
    assert pixel_of(source_at(tmp_path / "a.jpg"), "2x3mm") == (2, 3, "mm")


def test_pixel_size_wins_and_a_disagreement_is_told_once(tmp_path, caplog):
    source = saved(tmp_path / "a.tif", **ome(X=0.25, Y=0.25))
    assert pixel_of(source, "250nm") == (250, 250, "nm")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    units = Units("0.5um")
    assert (
        units.scale_of(source).spacing(0, 0) == units.scale_of(source).spacing(1, 1) == (0.5,) * 2
    )
    assert caplog.text.count("pixels of 0.25um by its OME metadata") == 1


def test_damaged_metadata_is_an_error_that_pixel_size_mends(tmp_path):
    source = saved(tmp_path / "a.tif", description="<OME><Image></OME>", metadata=None)
    with pytest.raises(unite.UserError, match=r"a\.tif.*PIXEL_SIZE"):
        pixel_of(source)
    assert pixel_of(source, "2um") == (2, 2, "um")


@pytest.mark.parametrize(("south", "north"), [(10, 70), (-90, 90), (48, 48.001)])
def test_a_map_in_degrees_has_the_ellipsoids_area_in_each_part(south, north):
    size, step = (900, 40), (north - south) / 900
    scale = Units().scale_of(on_map("EPSG:4326", (step, 0, 179, 0, -step, north), size))
    assert scale.unit == "m"
    for n_rows in (90, 900):
        expected = area_between(north - n_rows * step, north, 40 * step)
        assert total_area(scale, (n_rows, 40)) == pytest.approx(expected, rel=2e-4)


def test_web_mercator_gives_sizes_on_the_ground():
    top, size = 9e6, (1000, 50)
    scale = Units().scale_of(on_map("EPSG:3857", (2000, 0, 0, 0, -2000, top), size))
    south, north = np.degrees(np.arctan(np.sinh(np.array([top - 2e6, top]) / A)))
    expected = area_between(south, north, math.degrees(1e5 / A))
    assert total_area(scale, size) == pytest.approx(expected, rel=1e-4)


def test_a_skewed_projection_keeps_its_areas_and_gets_true_lengths():
    """In the sinusoidal one, a step along a meridian is a slanted step in the grid."""
    latitude, longitude = math.radians(50), math.radians(60)
    x, y = A * longitude * math.cos(latitude), 5540847.04  # the length of the meridian up to 50°
    source = on_map("+proj=sinu +datum=WGS84", (500, 0, x, 0, -500, y), (400, 400))
    scale = Units().scale_of(source)
    assert total_area(scale, source.size) == pytest.approx(200e3**2, rel=1e-4)
    southwards = (1, longitude * math.sin(latitude))
    assert np.linalg.norm(scale.at(0.5, 0.5) @ southwards) == pytest.approx(500, rel=1e-3)


def test_utm_keeps_its_round_numbers_and_feet_become_metres():
    utm = on_map("EPSG:32632", (0.3, 0.4, 5e5, 0.4, -0.3, 5e6), (10, 10))
    assert pixel_of(utm) == pytest.approx((0.5, 0.5, "m"))
    feet = on_map("EPSG:2263", (2, 0, 1e6, 0, -1, 2e5), (10, 10))
    assert pixel_of(feet) == pytest.approx((1200 / 3937, 2400 / 3937, "m"))


def test_a_place_is_in_the_maps_crs_and_in_degrees():
    rows = [{"x": 10.0, "y": 20.0}]
    Units().scale_of(on_map("EPSG:32632", (2, 0, 499980, 0, -2, 40), (50, 50))).place(rows)
    assert rows[0] == pytest.approx({"x": 5e5, "y": 0, "longitude": 9, "latitude": 0})


def test_a_map_with_no_crs_has_places_and_no_sizes(caplog):
    scale, rows = Units().scale_of(on_map("", (2, 0, 100, 0, -2, 40), (9, 9))), [{"x": 1, "y": 2}]
    scale.place(rows)
    assert (scale.unit, rows) == ("px", [{"x": 102, "y": 36}])
    assert "since it has no CRS" in caplog.text


def test_a_polar_cap_has_the_ellipsoids_area():
    """Its pixels differ along each row, and its rows are long runs of one class."""
    from rasterio.warp import transform

    source = on_map("EPSG:3031", (2e4, 0, -4e6, 0, -2e4, 4e6), (400, 400))
    cap = np.hypot(*(np.indices(source.size) - 199.5)) < 190
    radius = 2e4 * math.sqrt(cap.sum() / math.pi)
    _, (latitude,) = transform("EPSG:3031", "EPSG:4326", [radius], [0])
    measurement = Measurement([Strip(cap.astype("B"))], "ab", scale=Units().scale_of(source))
    list(measurement.objects())
    expected = area_between(-90, latitude, 360)
    assert measurement.classes()[1]["area"] == pytest.approx(expected, rel=1e-3)


def test_the_earths_rim_is_refused_and_the_middle_of_that_view_is_measured():
    view = "+proj=geos +h=35786023 +ellps=WGS84"
    disc = on_map(view, (1e4, 0, -5.5e6, 0, -1e4, 5.5e6), (1100, 1100))
    with pytest.raises(unite.UserError, match=r"The map .* gdalwarp"):
        pixel_of(disc)
    assert pixel_of(disc, "1px") == (1, 1, "px")
    middle = on_map(view, (1e4, 0, -2e6, 0, -1e4, 2e6), (400, 400))
    assert Units().scale_of(middle).areas(200, 200) == pytest.approx(1e8, rel=1e-3)
