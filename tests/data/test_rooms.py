"""The renderer's geometry, which the augmentation's tests then rely on."""

import numpy as np
import pytest

from unite.data.synthetic.rooms import CLASS_NAMES, FOCAL_LENGTH, Rooms, render

ROOMS = Rooms("train", 20, (96, 128))


@pytest.mark.parametrize("index", range(6))
def test_normals_are_those_of_the_surface_that_depth_describes(index):
    maps = render(ROOMS.scene(index), (240, 320))
    rows, columns = np.mgrid[:240, :320] + 0.5
    focal = FOCAL_LENGTH * 320
    rays = np.stack([(columns - 160) / focal, np.ones_like(rows), (120 - rows) / focal], -1)
    points = rays * maps["depth"][..., None]
    fitted = np.cross(np.gradient(points, axis=0), np.gradient(points, axis=1))
    cosines = (fitted * maps["normal"]).sum(-1) / np.linalg.norm(fitted, axis=-1)
    for kind in np.unique(maps["seg"]):
        if (maps["seg"] == kind).sum() > 500:  # else it is mostly edges
            assert np.median(cosines[maps["seg"] == kind]) > 0.9999
    assert np.linalg.norm(maps["normal"], axis=-1) == pytest.approx(1, abs=1e-5)


def test_scenes_are_fixed_differ_by_split_and_show_every_class():
    def image(split):
        return np.asarray(Rooms(split, 9, (32, 32)).read(3, {}).image)

    assert np.array_equal(image("train"), image("train"))
    assert not np.array_equal(image("train"), image("val"))
    labels = np.stack([render(ROOMS.scene(i), (48, 64))["seg"] for i in range(20)])
    assert (np.bincount(labels.ravel(), minlength=len(CLASS_NAMES)) > 0.01 * labels.size).all()
