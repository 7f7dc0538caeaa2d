"""The rows of random masks against scikit-image's, whole and in strips."""

import tracemalloc

import numpy as np
import pytest
from scipy import ndimage
from skimage.measure import label, regionprops

from tests.inference.test_tracing import noise, strips_of
from unite.measuring import gathering
from unite.measuring.regions import LEAST_AREA, Regions, areas_and_counts, region_map
from unite.measuring.rows import Measurement, Objects, Strip
from unite.measuring.units import Scale

NAMES = ["Background", "weed", "crop"]


def measured(mask, height=999, ids=None, classes=None, countable=NAMES[1:], names=NAMES, **more):
    """Return the rows of the objects, by id, and those of the classes."""
    band = np.random.default_rng(0).random(mask.shape)
    band[::3, ::4] = np.nan
    layers = (strips_of(layer, height) for layer in (mask, mask if ids is None else ids, band))
    strips = (Strip(m, i, {"band": b}, {"sum": b}) for m, i, b in zip(*layers, strict=True))
    objects = None if ids is None else Objects(countable, classes, strips_of(ids, height))
    measurement = Measurement(strips, names, objects, **more)
    rows = {}
    for row, course in measurement.objects():
        assert rows.setdefault(row["id"], row) is row
        assert course[:, 2].sum() == pytest.approx(row["length"] or np.nan, nan_ok=True)
    return rows, measurement.classes(), band


def assert_rows_are_of(rows, ids, is_gap, band):
    beside_gap = ndimage.binary_dilation(is_gap, border_value=1)
    assert sorted(rows) == list(range(1, ids.max() + 1))
    for region in regionprops(ids):
        row, pixels = rows[region.label], ids == region.label
        assert row["area"] == region.area
        assert (row["y"] - 0.5, row["x"] - 0.5) == pytest.approx(region.centroid)
        assert row["sum"] == pytest.approx(np.nansum(band[pixels]))
        assert row["band"] == pytest.approx(np.nanmean(band[pixels]))
        assert row["touches_edge"] is bool(beside_gap[pixels].any())
        assert 0 < row["width"] <= row["max_width"] <= row["length"] < 2 * row["area"]


@pytest.mark.parametrize("seed", range(6))
def test_regions_are_scikit_images_and_the_same_in_strips_of_any_height(seed, monkeypatch):
    mask = noise(seed, (41, 53), blur=[0, 1, 2.5][seed // 2])
    mask[(mask == 255) & (np.arange(53) > 20)] = 0
    rows, classes, band = measured(mask)
    ids, blobs = region_map(mask, NAMES), label(np.where(mask == 255, 0, mask))
    large = [blobs == blob.label for blob in regionprops(blobs) if blob.area >= LEAST_AREA]
    large.sort(key=lambda pixels: np.flatnonzero(pixels)[-1])
    assert np.array_equal(ids, sum(n * pixels for n, pixels in enumerate(large, start=1)))
    assert_rows_are_of(rows, ids, mask == 255, band)
    assert [rows[n]["class"] for n in sorted(rows)] == [NAMES[mask[p][0]] for p in large]

    areas, counts = areas_and_counts(mask, NAMES)
    for number, row in enumerate(classes):
        lengths = [own["length"] for own in rows.values() if own["class"] == row["class"]]
        assert row["area"] == areas[number] == (mask == number).sum()
        assert row["share"] == pytest.approx((mask[mask < 255] == number).mean())
        assert row["sum"] == pytest.approx(np.nansum(band[mask == number]))
        assert counts[number] == len(lengths)
        expected = (len(lengths), sum(lengths)) if number else (None, None)
        assert (row["count"], row["length"]) == pytest.approx(expected)

    monkeypatch.setattr(gathering, "_BATCH", 200)
    for height in (1, 7):
        in_strips, classes_in_strips, _ = measured(mask, height)
        assert list(in_strips.values()) == [pytest.approx(row) for row in rows.values()]
        assert classes_in_strips == [pytest.approx(row) for row in classes]
        regions = Regions(lambda height=height: strips_of(mask, height), NAMES)
        assert np.array_equal(np.concatenate(list(regions.ids())), ids)
        assert regions.areas.tolist() == [row["area"] for row in rows.values()]
        assert [NAMES[n] for n in regions.classes] == [row["class"] for row in rows.values()]


def test_objects_keep_their_ids_and_pieces_and_other_classes_get_only_areas():
    mask = noise(1, (40, 50), blur=3)
    ids = label(mask == 1).astype(np.uint32)
    ids[0, 0], ids[39, 40:44], ids[20, 25] = (count := ids.max() + 2) - 1, count - 1, count
    stored = np.where((mask == 255) & (ids == 0), 2**32 - 1, ids).astype(np.uint32)
    classes = np.arange(count) % 2
    rows, totals, band = measured(mask, 999, stored, classes, ["weed", "object"])
    assert_rows_are_of(rows, ids, stored > count, band)
    assert [row["count"] for row in totals] == [None, (classes == 0).sum(), None, classes.sum()]
    is_unnamed = (ids > 0) & (ids % 2 == 0)
    areas = [((mask == number) & ~is_unnamed).sum() for number in range(3)]
    assert [row["area"] for row in totals] == [*areas, is_unnamed.sum()]
    in_strips = measured(mask, 1, stored, classes, ["weed", "object"])[0]
    assert in_strips == {number: pytest.approx(row) for number, row in rows.items()}


def test_an_empty_or_blank_image_has_no_objects():
    for value, share in ((0, 0), (255, None)):
        mask = np.full((5, 5), value, np.uint8)
        for more in ({}, {"ids": 0 * mask, "classes": []}):
            rows, (_, weed, _), _ = measured(mask, 2, **more)
            assert not rows
            assert [weed[key] for key in ("area", "share", "count", "length")] == [0, share, 0, 0]


def test_pixels_that_shrink_down_a_map_weigh_less():
    mask = np.zeros((100, 30), np.uint8)
    mask[5:15, 5:25], mask[85:95, 5:25] = 1, 2
    knots = np.array([[1, 1], [1, 0.5], [0, 0]])[:, :, None]
    rows, classes, _ = measured(mask, 8, scale=Scale("m", knots, mask.shape))
    areas = [20 * np.linspace(1, 0.5, 100)[top : top + 10].sum() for top in (5, 85)]
    assert [row["area"] for row in rows.values()] == pytest.approx(areas)
    assert [row["length"] for row in rows.values()] == pytest.approx([19, 11], rel=0.04)
    assert (classes[2]["share"], classes[2]["unit"]) == (pytest.approx(areas[1] / 2250), "m")


def test_only_labelled_pixels_count_but_gaps_in_the_labels_cut_no_region():
    mask, where = np.zeros((30, 30), np.uint8), np.ones((30, 30), bool)
    mask[:10, :21], mask[20:, 20:], where[:, 10], where[19:, 19:29] = 1, 2, False, False
    where[21:, 29] = False
    areas, counts = areas_and_counts(mask, NAMES, where)
    assert (areas[1:].tolist(), counts.tolist()) == ([200, 1], [0, 1, 0])


@pytest.mark.parametrize("limit", ["_MOST_RUNS", "_MOST_HELD"])
def test_a_region_as_large_as_the_raster_takes_no_more_memory_in_a_taller_one(monkeypatch, limit):
    monkeypatch.setattr(gathering, limit, 2000)
    monkeypatch.setattr(gathering, "_BATCH", 500)
    strip = np.zeros((40, 800), np.uint8)
    strip[10:30] = np.arange(800) % 40 // 20

    def peak(n_strips):
        measurement = Measurement((Strip(strip) for _ in range(n_strips)), ["soil", "plant"])
        tracemalloc.start()
        [soil] = [row for row, _ in measurement.objects() if row["class"] == "soil"]
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (soil["area"], soil["length"], soil["perimeter"]) == (24000 * n_strips, None, None)
        totals = [(row["count"], row["length"]) for row in measurement.classes()]
        assert totals == [(1, None), (20 * n_strips, pytest.approx(400 * n_strips, rel=0.05))]
        return most

    assert peak(40) < 1.2 * peak(10)


def test_a_long_border_of_few_runs_gets_no_shape_and_its_neighbours_do(monkeypatch):
    monkeypatch.setattr(gathering, "_MOST_SIDES", 1000)
    mask = np.zeros((40, 200), np.uint8)
    mask[10:30:2], mask[10:30, 0], mask[:4, :4], mask[35:, :5] = 1, 1, 2, 2
    rows, classes, _ = measured(mask, 16)
    assert [row["length"] for row in rows.values()] == pytest.approx([4, None, 5], abs=0.5)
    assert [row["area"] for row in rows.values()] == [16, 2010, 25]
    assert [row["length"] for row in classes] == pytest.approx([None, None, 9], abs=0.5)
