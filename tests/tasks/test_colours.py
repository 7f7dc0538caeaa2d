from itertools import combinations

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from unite.data.layouts.nyud import CLASS_NAMES
from unite.tasks.colours import class_colours


def least_distance(colours):
    """In CIELAB, as LittleCMS computes it."""
    profiles = ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB")
    picture = Image.fromarray(np.array([colours], "B"))
    lab = np.array(ImageCms.profileToProfile(picture, *profiles, outputMode="LAB"))[0]
    lab = np.column_stack([lab[:, 0] / 2.55, lab[:, 1:].view("b")])
    return min(np.linalg.norm(a - b) for a, b in combinations(lab, 2))


def test_no_two_colours_look_alike_nor_like_no_label():
    assert (
        least_distance([(0, 0, 0), *class_colours(["background", *CLASS_NAMES])]) > 15
    )  # 2 can just be seen
    assert len(set(class_colours([str(number) for number in range(500)]))) == 500


@given(st.lists(st.text(), max_size=70), st.lists(st.text(), max_size=5))
def test_classes_that_are_added_at_the_end_change_no_colour(names, more):
    assert class_colours([*names, *more])[: len(names)] == class_colours(names)


def test_a_class_that_is_added_before_others_seldom_changes_their_colours():
    names = ["background", "car", "person", "road", "tree"]
    before = class_colours(names)
    changed = [
        np.any(np.not_equal(class_colours([new, *names])[1:], before), 1) for new in CLASS_NAMES
    ]
    assert np.mean(changed) < 0.05
