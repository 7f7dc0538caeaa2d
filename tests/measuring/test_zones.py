import json
import tracemalloc

import numpy as np
import pytest

import unite
from unite.data.sources.georeference import Georeference
from unite.data.sources.source import ComputedSource
from unite.measuring.coverage import coverage, edges_of
from unite.measuring.rows import Measurement, Strip
from unite.measuring.units import PIXELS, Units
from unite.measuring.zone_files import read_zones
from unite.measuring.zones import Zones

shapely = pytest.importorskip("shapely")
pyogrio = pytest.importorskip("pyogrio")
rasterio = pytest.importorskip("rasterio")

NAMES = ["background", "weed"]
UTM = (0.5, 0, 500_000, 0, -0.5, 5_000_000)
box = shapely.box


def image(size=(60, 80), crs=None, transform=UTM):
    source = ComputedSource("a.tif", size, None)
    if crs:
        source.georeference = Georeference(rasterio.CRS.from_user_input(crs).to_wkt(), transform)
    return source


def geojson(path, shapes, **columns):
    features = [
        {
            "type": "Feature",
            "geometry": shape and shapely.geometry.mapping(shape),
            "properties": {key: values[n] for key, values in columns.items()},
        }
        for n, shape in enumerate(shapes)
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def measured(path, mask, source=None, strip=16):
    """Return the zones' rows of weeds, and the objects' rows."""
    source = source or image(mask.shape)
    scale = Units().scale_of(source)
    sums = Zones(path).on(source, scale, NAMES)
    strips = (Strip(mask[top : top + strip]) for top in range(0, len(mask), strip))
    measurement = Measurement(strips, NAMES, scale=scale)
    sums.assign(objects := list(measurement.objects(sums.add_strip)))
    rows = [row for row in sums.rows(measurement.classes()) if row["class"] == "weed"]
    return rows, [one.row for one in objects]


def check(path, *sources):
    zones = Zones(path)
    for source in sources:
        zones.note(source)
    zones.check()


def random_polygon(rng, low, high):
    corners = rng.uniform(low, high, (7, 2))
    corners = corners.round() if rng.random() < 0.5 else corners  # so they lie on the grid's lines
    outer = shapely.make_valid(shapely.Polygon(corners), method="structure", keep_collapsed=False)
    return outer.difference(shapely.Point(corners.mean(0)).buffer((high - low) / 10))


def as_polygon(mask):
    rows, columns = np.nonzero(mask)
    return shapely.union_all(box(columns, rows, columns + 1, rows + 1))


def test_each_pixels_share_is_shapelys():
    rng, (rows, columns) = np.random.default_rng(0), np.indices((7, 9))
    pixels = box(columns, rows, columns + 1, rows + 1)
    for _ in range(60):
        polygon = random_polygon(rng, -5, 14)
        expected = shapely.area(shapely.intersection(pixels, polygon))
        assert coverage(edges_of(polygon), (7, 9)) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("strip", [7, 60])
def test_areas_are_exact_with_holes_overlaps_edges_and_no_data(tmp_path, strip):
    rng = np.random.default_rng(1)
    mask = np.kron(rng.choice([0, 1, 255], (6, 8)), np.ones((5, 5))).astype(np.uint8)
    zones = [random_polygon(rng, -10, 50) for _ in range(8)]
    rows, _ = measured(geojson(tmp_path / "z.geojson", zones), mask, strip=strip)
    weeds, valid = as_polygon(mask == 1), as_polygon(mask < 2)
    for row, zone in zip(rows, zones, strict=True):
        area, seen = zone.intersection(weeds).area, zone.intersection(valid).area
        assert (row["area"], row["share"]) == pytest.approx((area, area / seen))
        assert row["seen"] == pytest.approx(seen / zone.area)


def test_an_object_on_a_border_counts_once_and_a_length_is_split(tmp_path):
    mask = np.zeros((60, 80), np.uint8)
    mask[26:34, 36:44] = mask[5:8, 10:50] = 1  # the square's centre is on the corner of four zones
    zones = [box(x, y, x + 40, y + 30) for y in (0, 30) for x in (0, 40)] + [box(20, 20, 60, 40)]
    rows, objects = measured(geojson(tmp_path / "z.geojson", zones, name="abcde"), mask)
    assert [row["count"] for row in rows] == [1, 0, 0, 1, 1]
    assert [row["area"] for row in rows] == pytest.approx([106, 46, 16, 16, 64])
    assert [row["length"] for row in rows[:3]] == pytest.approx([30, 10, 0], abs=1.5)
    assert sum(row["length"] for row in rows[:4]) == pytest.approx(
        sum(o["length"] for o in objects)
    )
    assert sorted(row["zone"] for row in objects) == ["a", "d; e"]


def test_a_zone_over_no_data_has_empty_figures(tmp_path):
    path = geojson(tmp_path / "z.geojson", [box(0, 0, 9, 9)])
    (row,), _ = measured(path, np.full((20, 20), 255, np.uint8))
    assert [row[key] for key in ("area", "share", "count", "length", "seen")] == [None] * 4 + [0]


@pytest.mark.parametrize(
    ("name", "crs"), [("z.geojson", "EPSG:4326"), ("z.gpkg", "EPSG:3857"), ("z.shp", "EPSG:32633")]
)
def test_zones_in_any_crs_lie_on_a_map(tmp_path, name, crs):
    from rasterio.warp import transform_geom

    plots = [box(500_005, 4_999_980, 500_015, 4_999_995), box(500_035, 4_999_990, 500_045, 5e6)]
    plots.append(box(600_000, 4e6, 600_010, 4_000_010))
    shapes = [shapely.geometry.shape(transform_geom("EPSG:32632", crs, plot)) for plot in plots]
    options = {"crs": crs, "geometry_type": "Polygon"}
    options["layer_options"] = {"COORDINATE_PRECISION": 12} if name == "z.geojson" else {}
    names = [np.array(["007", "008", "009"], object)]
    pyogrio.raw.write(tmp_path / name, shapely.to_wkb(shapes), names, ["Plot_ID"], **options)
    mask = np.zeros((60, 80), np.uint8)
    mask[:, :20] = 1
    rows, _ = measured(tmp_path / name, mask, image(crs="EPSG:32632"))
    assert [(row["zone"], row["unit"]) for row in rows] == [("007", "m"), ("008", "m")]
    figures = [row[key] for row in rows for key in ("area", "share", "seen")]
    assert figures == pytest.approx([75, 0.5, 1, 0, 0, 0.5], abs=1e-4)


def test_zones_lie_on_a_sites_own_grid(tmp_path):
    crs, plot = 'LOCAL_CS["site",UNIT["metre",1]]', shapely.to_wkb([box(10, 10, 20, 15)])
    pyogrio.raw.write(tmp_path / "z.gpkg", plot, [], [], crs=crs, geometry_type="Polygon")
    source = image(crs=crs, transform=(0.5, 0, 0, 0, -0.5, 30))
    (row,), _ = measured(tmp_path / "z.gpkg", np.ones((60, 80), np.uint8), source)
    assert (row["area"], row["unit"]) == (pytest.approx(50), "m")


def test_a_long_edge_bends_in_another_crs(tmp_path):
    """The parallel passes through the image's middle, and its chord 1.9 km north of that."""
    from rasterio.warp import transform

    (x,), (y,) = transform("EPSG:4326", "EPSG:32632", [9], [45])
    source = image(crs="EPSG:32632", transform=(10, 0, x - 400, 0, -10, y + 300))
    path = geojson(tmp_path / "z.geojson", [box(7, 44, 11, 45)])
    (row,), _ = measured(path, np.ones((60, 80), np.uint8), source)
    assert row["area"] == pytest.approx(800 * 300, rel=1e-3)


def labelme(path, *shapes, size=(60, 80)):
    keys = ("label", "shape_type", "points", "group_id")
    content = {"shapes": [dict(zip(keys, shape, strict=False)) for shape in shapes]}
    path.write_text(json.dumps(content | {"imageHeight": size[0], "imageWidth": size[1]}))
    return path


def test_labelme_zones_are_in_pixels_and_groups_are_joined(tmp_path, caplog):
    path = labelme(
        tmp_path / "z.json",
        ("dish", "circle", [[20, 20], [20, 30]]),
        ("dish", "rectangle", [[50, 20], [40, 10]], 1),
        ("mark", "point", [[1, 1]]),
        ("dish", "polygon", [[45, 10], [60, 10], [60, 20], [45, 20]], 1),
        ("bow", "polygon", [[0, 40], [10, 50], [10, 40], [0, 50]]),
    )
    rows, _ = measured(path, np.ones((60, 80), np.uint8))
    assert [(r["zone"], r["zone_number"]) for r in rows] == [("dish", 1), ("dish", 2), ("bow", 5)]
    assert [row["area"] for row in rows] == pytest.approx([100 * np.pi, 200, 50], rel=1e-4)
    assert "have no area, such as mark" in caplog.text


def test_zones_that_qgis_drew_on_a_photo_are_turned_over(tmp_path):
    mask = np.zeros((200, 80), np.uint8)
    mask[100:] = 1
    (row,), _ = measured(geojson(tmp_path / "z.geojson", [box(0, -120, 10, -90)]), mask)
    assert row["area"] == pytest.approx(200)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"id": [7, 8, 9], "name": ["a", "a", None]}, ["a", "a", "3"]),
        ({"zone": ["33N"] * 3, "PlotNo": [7, 8, 9]}, ["7", "8", "9"]),
        ({"yield": [1.5, 2.5, 3.5], "crop": "xxy", "Parzelle": "abc"}, ["a", "b", "c"]),
        ({"classification": [{"name": name} for name in "abb"]}, ["a", "b", "b"]),
        ({"crop": "xxy"}, ["1", "2", "3"]),
    ],
)
def test_the_attribute_that_names_the_zones(tmp_path, columns, expected):
    path = geojson(tmp_path / "z.geojson", [box(0, 0, 9, 9)] * 3, **columns)
    assert read_zones(path).names == expected


@pytest.mark.parametrize(
    ("zone", "crs", "reason"),
    [
        (box(9, 45, 9.01, 45.01), None, "has no place on one"),
        (box(100, 100, 200, 200), None, "In pixels, the zones span x 100 to 200"),
        (box(80, 0, 99, 60), None, "In pixels"),
        (box(45.1, 9, 45.2, 9.1), "EPSG:32632", r"latitude.* x 45\.1 .* x 9 to .*swapped"),
        (box(0, 0, 500, 500), "EPSG:32632", "Save the zones with their CRS"),
    ],
)
def test_zones_that_miss_every_image_are_refused_with_the_reason(tmp_path, zone, crs, reason):
    with pytest.raises(unite.UserError, match=rf"No zone of .*z\.geojson.*{reason}"):
        check(geojson(tmp_path / "z.geojson", [zone]), image(crs=crs))


def test_images_and_zones_that_are_left_over_are_told(tmp_path, caplog):
    shapes = [("in", "rectangle", [[0, 0], [9, 9]]), ("out", "rectangle", [[90, 0], [99, 9]])]
    check(labelme(tmp_path / "z.json", *shapes), image(), image((120, 160)))
    assert "1 of the images show no zone. The zones were drawn on an image of 60×80" in caplog.text
    assert "1 of the 2 zones lie on none of these images, such as out" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("z.geojson", None, "does not exist"),
        ("z.geojson", "", "holds no polygon"),
        ("z.geojson", '{"type": "Point", "coordinates": [1, 2]}', "holds no polygon"),
        ("z.json", '{"shapes": []}', "holds no polygon"),
        ("z.json", '{"shapes": [', "cannot be read as zones"),
        ("z.gpkg", "text", "cannot be read as"),
        ("z.csv", "", "no file of zones"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, text, message):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(unite.UserError, match=f"{name}.*{message}"):
        Zones(tmp_path / name)


def test_memory_does_not_grow_with_a_zones_size(tmp_path):
    size, triangle = (4000, 2000), shapely.Polygon([(0, 0), (2000, 0), (0, 4000)])
    sums = Zones(geojson(tmp_path / "z.geojson", [triangle])).on(image(size), PIXELS, NAMES)
    tracemalloc.start()
    for top in range(0, 4000, 50):
        sums.add_strip(np.zeros((50, 2000), np.uint8), {}, top)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert next(sums.rows([{"class": "background", "count": None}]))["area"] == pytest.approx(4e6)
    assert peak < 8e6  # which one byte for each pixel would take
