"""True surfaces and places, against the ray caster and against shapes of known size."""

import numpy as np
import pytest

from benchmarks.surfaces import errors_in_a_room, sizes_of
from unite.data.geometry.camera import Camera
from unite.measuring import surfaces
from unite.measuring.surfaces import PLACE, DepthView, true_sizes

SIZE = 240, 320
RAYS = Camera(300, 270, 150, 128, SIZE).rays(SIZE, "")
CENTRE = np.array([0.3, 2.0, -0.2])


def board(slant=0.0, roll=0.0, behind=6.0):
    """Return the mask and depth of a board of 1 m × 0.6 m at CENTRE, before a wall."""
    slant, roll = np.radians([slant, roll])
    across = np.array([np.cos(roll), 0, np.sin(roll)])
    along = np.cos(slant) * np.array([-np.sin(roll), 0, np.cos(roll)]) + [0, np.sin(slant), 0]
    rays = np.stack(np.broadcast_arrays(RAYS[0], 1, RAYS[1]), -1)
    normal = np.cross(across, along)
    depth = CENTRE @ normal / (rays @ normal)
    offsets = depth[..., None] * rays - CENTRE
    mask = (np.abs(offsets @ across) < 0.3) & (np.abs(offsets @ along) < 0.5)
    return mask, np.where(mask, depth, behind)


def sizes(mask, depth, ids=None, inside=None):
    layers = DepthView(depth, RAYS).sums(mask, ids)
    inside = mask if inside is None else inside
    return true_sizes({k: float(v[inside].sum()) for k, v in layers.items()}, "sensor", True)


def test_surfaces_in_rooms_are_the_ray_casters():
    rooms = [errors_in_a_room(index) for index in range(2)]
    errors = {name: np.abs(np.concatenate([room[name] for room in rooms])) for name in rooms[0]}
    assert len(errors["exact"]) >= 10
    assert errors["exact"].max() < 0.03
    assert errors["millimetres"].max() < 0.03
    for name in ("8 bits", "noise", "smooth noise", "noise, holes and flying pixels", "misaligned"):
        assert np.median(errors[name]) < 0.03, name
        assert errors[name].max() < 0.2, name


@pytest.mark.parametrize("slant", [0, 20, 40, 60])
@pytest.mark.parametrize("roll", [10, 55, 100])
def test_a_board_has_its_surface_and_place(slant, roll):
    row = sizes(*board(slant, roll))
    assert row["surface_m2"] == pytest.approx(0.6, rel=0.01)
    assert [row[key] for key in PLACE] == pytest.approx(CENTRE, abs=0.005)
    assert row["distance_m"] == pytest.approx(np.linalg.norm(CENTRE), abs=0.005)
    assert (row["depth_share"], row["depth"]) == (1, "sensor")


def test_normals_give_the_slant_where_depth_is_bumpy():
    mask, depth = board(50, 0)
    bumpy = depth * (1 + 0.02 * np.sin(np.arange(SIZE[1]) / 3))
    normals = np.full((*SIZE, 3), [0, -np.cos(np.radians(50)), np.sin(np.radians(50))], np.float32)
    assert sizes_of(DepthView(bumpy, RAYS, normals), mask * 1)[0] == pytest.approx([0.6], rel=0.01)


def test_a_balls_cap_has_its_surface():
    rays = np.stack(np.broadcast_arrays(RAYS[0], 1, RAYS[1]), -1)
    lengths, radius, far = np.linalg.norm(rays, axis=-1), 0.4, np.linalg.norm(CENTRE)
    along = rays @ CENTRE / lengths
    half_chord = np.sqrt((radius**2 - far**2 + along**2).clip(min=0))
    depth = np.where(half_chord > 0, (along - half_chord) / lengths, 6)
    opening = np.pi / 3 - np.arcsin(radius / far * np.sin(np.pi / 3))  # where the slant is 60°
    cap = 2 * np.pi * radius**2 * (1 - np.cos(opening))
    assert sizes(half_chord > radius / 2, depth)["surface_m2"] == pytest.approx(cap, rel=0.02)


@pytest.mark.parametrize("behind", [2.03, 2.2, 6.0])
def test_a_jump_inside_a_region_adds_no_surface(behind):
    mask, depth = board(roll=30, behind=behind)
    wall = (~mask).sum() * behind**2 / (300 * 270)
    assert sizes(np.ones(SIZE, bool), depth)["surface_m2"] == pytest.approx(0.6 + wall, rel=0.005)


def test_a_mask_that_spills_over_the_edge_takes_nothing_from_the_wall_behind():
    mask, depth = board(roll=30)
    spilling = mask | np.roll(mask, 2, 1)
    row = sizes(spilling, depth)
    assert row["surface_m2"] == pytest.approx(0.6 * spilling.sum() / mask.sum(), rel=0.01)
    assert row["ahead_m"] == pytest.approx(2, abs=0.005)
    assert row["depth_share"] == pytest.approx(mask.sum() / spilling.sum(), abs=0.005)


def test_a_thin_line_takes_its_slant_from_the_surface_around_it():
    mask, depth = board(50, 0)
    line = mask & (np.arange(SIZE[0])[:, None] == 150)
    noisy = depth + np.random.default_rng(0).normal(0, 0.005, SIZE)
    exact = sizes(line, depth)["surface_m2"]
    assert sizes(line, noisy)["surface_m2"] == pytest.approx(exact, rel=0.03)


def test_holes_are_filled_and_counted_until_half_is_missing():
    mask, depth = board(30, 80)
    rows = np.arange(SIZE[0])[:, None]
    holed = depth * (rows > np.percentile(np.nonzero(mask)[0], 40))
    row = sizes(mask, holed)
    assert row["surface_m2"] == pytest.approx(0.6, rel=0.01)
    assert row["depth_share"] == pytest.approx((holed[mask] > 0).mean(), abs=0.002)
    for missing in (60, 100):
        row = sizes(mask, depth * (rows > np.percentile(np.nonzero(mask)[0], missing)))
        assert row["depth_share"] == pytest.approx(1 - missing / 100, abs=0.02)
        assert {row[key] for key in ("surface_m2", "distance_m", *PLACE)} == {None}


def test_an_object_with_no_depth_borrows_none_from_another_of_its_class():
    mask, depth = board()
    ids = mask * (1 + (np.arange(SIZE[1]) > 200))
    depth *= ids != 2
    assert sizes(mask, depth, ids, ids == 2)["depth_share"] == 0
    whole_class = sizes(mask, depth, ids)
    assert whole_class["depth_share"] > 0.5
    assert whole_class["surface_m2"] is None  # since it would lack that object


def test_a_large_image_is_sampled_to_the_same_sizes(monkeypatch):
    monkeypatch.setattr(surfaces, "_MOST_PIXELS", 10_000)
    row = sizes(*board(40, 25))
    assert row["surface_m2"] == pytest.approx(0.6, rel=0.02)
    assert [row[key] for key in PLACE] == pytest.approx(CENTRE, abs=0.02)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [(2, 2), (3, 50), (50, 3), (7, 9), (40, 40)])
@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_any_depth_gives_a_positive_surface_or_none(size, share):
    rng = np.random.default_rng(0)
    depth = rng.uniform(0.5, 9, size) * (rng.random(size) < share)
    rays = Camera(50, 50, size[1] / 2, size[0] / 2, size).rays(size, "")
    measured = sizes_of(DepthView(depth, rays), 1 + (rng.random(size) < 0.9))
    assert (np.isnan(measured) | (measured > 0)).all()
    assert not np.isinf(measured).any()
