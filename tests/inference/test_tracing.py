"""Outlines of a mask that comes in strips."""

import numpy as np
import pytest
import shapely
from scipy import ndimage

from unite.inference.writers.tracing import trace


def noise(seed, size, blur):
    """Three classes and no-data. With no blur, they touch at corners in every possible way."""
    fields = np.random.default_rng(seed).normal(size=(4, *size))
    fields = ndimage.gaussian_filter(fields, (0, blur, blur))
    fields[1] += fields.std() * (seed % 3)
    return np.uint8([0, 1, 2, 255])[fields.argmax(0)]


def strips_of(mask, height):
    return np.split(mask, range(height, len(mask), height))


def regions_of(mask, values):
    for value in values:
        labels, count = ndimage.label(mask == value)
        yield from ((value, labels == number) for number in range(1, count + 1))


@pytest.mark.parametrize("height", [1, 2, 5, 99])
def test_each_region_is_one_valid_polygon_of_exactly_its_pixels(height):
    y, x = np.indices((13, 17)) + 0.5
    n_holes = 0
    for seed in range(12):
        mask = noise(seed, x.shape, blur=seed % 2 * 0.7)
        traced = []
        for value, (shell, *holes) in trace(strips_of(mask, height), left_out=(0, 255)):
            polygon = shapely.Polygon(shell, holes)
            assert polygon.is_valid, shapely.is_valid_reason(polygon)
            pixels = shapely.contains_xy(polygon, x, y)
            assert polygon.area == pixels.sum()
            traced.append((value, pixels.tobytes()))
            n_holes += len(holes)
        expected = [(value, pixels.tobytes()) for value, pixels in regions_of(mask, (1, 2))]
        assert sorted(traced) == sorted(expected)
    assert n_holes > 20


def test_an_object_comes_as_soon_as_it_has_ended_and_keeps_only_its_corners():
    ids = np.zeros((40, 6), np.int32)
    ids[1:9, 1:3], ids[1:30, 3:5] = 100_000, 100_001
    strips = iter(strips_of(ids, 2))
    value, [ring] = next(trace(strips, left_out=[0]))
    assert (value, len(list(strips))) == (100_000, 15)
    assert sorted(ring[1:].tolist()) == [[1, 1], [1, 9], [3, 1], [3, 9]]
