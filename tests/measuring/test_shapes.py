"""Drawn things against their geometry."""

import numpy as np
import pytest
from scipy import ndimage

from unite.measuring import centre_lines
from unite.measuring.rows import Measurement, Objects, Strip
from unite.measuring.units import PIXELS, Scale

KEYS = "area", "perimeter", "length", "width", "max_width"
GRIDS = {"square": (1, 1, 0), "tall": (1, 0.5, 0), "wide": (1 / 3, 1, 0), "skewed": (0.8, 0.8, 0.4)}


def disc(w):
    return lambda z: abs(z) < w / 2, w / 2, (np.pi * w * w / 4, np.pi * w, w, w, w)


def bar(w, length):
    def inside(z):
        return (abs(z.real) < length / 2) & (abs(z.imag) < w / 2)

    return inside, np.hypot(w, length) / 2, (length * w, 2 * (length + w), length, w, w)


def arc(w, radius, turns):
    def inside(z):
        return (abs(abs(z) - radius) < w / 2) & (abs(np.angle(z)) <= np.pi * turns)

    length = 2 * np.pi * radius * turns
    return inside, radius + w / 2, (length * w, 2 * length + 2 * w * (turns < 1), length, w, w)


def things(w):
    bars = [bar(w, ratio * w) for ratio in (1, 2, 3.5, 7)]
    return [disc(w), *bars, arc(w, 3 * w, 0.25), arc(w, 2 * w, 0.75), arc(w, 2 * w, 1)]


def rows_of(mask, scale=PIXELS):
    measurement = Measurement([Strip(mask.astype("B"))], ["background", "thing"], scale=scale)
    return [row for row, _ in measurement.objects()]


def drawn_and_measured(inside, reach, grid, angles):
    """Return a row of KEYS for each angle. The thing lies between the pixels by chance."""
    rng, (height, width, cosine) = np.random.default_rng(0), grid
    down, across = height, width * (cosine + 1j * np.sqrt(1 - cosine**2))
    rows, columns = (np.arange(-(n := int(1.1 * reach / side) + 2), n) for side in grid[:2])
    places = rows[:, None] * down + columns * across
    masks = [
        inside((places + rng.random(2) @ [1, 1j]) * np.exp(1j * a)) for a in np.radians(angles)
    ]
    scale = Scale("mm", np.reshape(grid, (3, 1, 1)).astype(float))
    measured = rows_of(np.concatenate([np.pad(mask, 1) for mask in masks]), scale)
    assert len(measured) == len(angles)
    return np.array([[row[key] for key in KEYS] for row in measured])


@pytest.mark.slow("skewed", "wide")
@pytest.mark.parametrize("grid", GRIDS)
def test_discs_bars_and_arcs_of_45_pixels_are_within_3_percent(grid):
    for inside, reach, truth in things(45.3):
        measured = drawn_and_measured(inside, reach, GRIDS[grid], [0, 2, 26.6, 45, 71, 90, 160])
        assert np.abs(measured / truth - 1).max() < 0.03


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("width", [3.3, 10.3])
def test_narrower_things_are_within_about_a_pixel(grid, width):
    for inside, reach, truth in things(width):
        measured = drawn_and_measured(inside, reach, GRIDS[grid], range(0, 180, 15))
        assert measured[:, 3:] == pytest.approx(np.tile(truth[3:], (12, 1)), abs=1.1)
        assert measured[:, 2] == pytest.approx(truth[2], rel=0.03, abs=2)


@pytest.mark.parametrize("width", [1.5, 3, 7])
def test_a_cracks_length_and_perimeter_are_within_3_percent_however_narrow_it_is(width):
    for inside, reach, truth in (bar(width, 100), arc(width, 50, 0.4)):
        measured = drawn_and_measured(inside, reach, GRIDS["square"], range(0, 180, 9))
        assert np.abs(measured[:, 1:3] / truth[1:3] - 1).max() < 0.03


def test_a_particle_has_its_feret_diameters_also_with_pores():
    def ellipse(z):
        return np.hypot(z.real / 2, z.imag) < 25

    def porous(z):
        return ellipse(z) & (abs(z.real % 12 - 6 + 1j * (z.imag % 12 - 6)) > 2)

    for inside in (ellipse, porous):
        measured = drawn_and_measured(inside, 50, GRIDS["square"], range(0, 180, 20))
        assert np.abs(measured[:, 2:] / [100, 50, 50] - 1).max() < 0.03


def test_branches_add_up_and_bumps_and_pinholes_do_not():
    def fork(z):
        arms = [z * np.exp(2j * np.pi * n / 3) for n in range(3)]
        return np.any([(abs(a.imag) < 3) & (a.real > 0) & (a.real < 80) for a in arms], 0)

    lengths = drawn_and_measured(fork, 82, GRIDS["square"], range(0, 120, 15))[:, 2]
    assert lengths == pytest.approx(240, rel=0.03)

    rough = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(40, 400)), 1.5)
    crack = abs(np.arange(40) - 20)[:, None] + 5 * rough < 6
    crack[20, 10::20] = False
    row = max(rows_of(crack), key=lambda row: row["area"])
    assert (row["length"], row["width"]) == pytest.approx((400, crack.sum() / 400), rel=0.03)


def test_the_greatest_width_is_that_of_the_widest_place():
    def with_a_bulge(z):
        return bar(6, 300)[0](z) | (abs(z - 70) < 20)

    measured = drawn_and_measured(with_a_bulge, 152, GRIDS["square"], [0, 33, 45, 100])
    assert np.abs(measured[:, [2, 4]] / [300, 40] - 1).max() < 0.03


def test_lines_of_one_pixel_stay_whole_and_a_pixel_is_one_by_one():
    for mask, length in ((np.eye(100), 141.4), (np.ones((1, 100)), 100), (np.ones((100, 1)), 100)):
        [row] = rows_of(mask)
        assert (row["length"], row["width"]) == pytest.approx((length, 100 / length), rel=0.02)
    ids = np.array([[1, 0, 2, 2]])
    strips, objects = [Strip(0 * ids, ids)], Objects(["dot"], np.zeros(2, int), [ids])
    measured = Measurement(strips, ["background"], objects).objects()
    sizes = [row[key] for row, _ in measured for key in KEYS[2:]]
    assert sizes == pytest.approx([1, 1, 1, 2, 1, 1], rel=0.01)


def test_a_long_thing_is_thinned_in_tiles_with_the_same_result(monkeypatch):
    inside, reach, truth = arc(5, 150, 0.9)
    whole = drawn_and_measured(inside, reach, GRIDS["square"], [10, 50])
    monkeypatch.setattr(centre_lines, "_TILE", 40)
    assert drawn_and_measured(inside, reach, GRIDS["square"], [10, 50]) == pytest.approx(
        whole, 2e-3
    )
    assert whole[:, 2] == pytest.approx(truth[2], rel=0.01)


def test_a_stray_pixel_does_not_lengthen_its_object_but_a_second_piece_does():
    ids = np.zeros((50, 60), np.int32)
    ids[:20, :20], ids[10, 50], ids[30:, :20], ids[30:, 25:35] = 1, 1, 2, 2
    strips, objects = [Strip(0 * ids, ids)], Objects(["grain"], np.zeros(2, int), [ids])
    rows = [row for row, _ in Measurement(strips, ["background"], objects).objects()]
    sizes = [row[key] for row in rows for key in ("length", "width")]
    assert sizes == pytest.approx([20, 20, 35, 20], rel=0.02)
