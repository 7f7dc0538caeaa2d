import math

import numpy as np
import pytest
import torch
from scipy.special import expit
from scipy.stats import ttest_1samp

from benchmarks.intervals import coverage
from unite.tasks import Normal, Seg
from unite.tasks.evaluator import Evaluator
from unite.tasks.intervals import stored_intervals

SEG = {"seg": Seg("seg", list("abcde"))}


def angle_interval(degrees, n_images=None):
    """Each image is one pixel, which is off by so many degrees, or has no label."""
    evaluator = Evaluator({"normal": Normal("normal")}, {}, n_images or len(degrees))
    for index, angle in enumerate(degrees):
        turn = math.radians(angle or 0)
        said, true = [math.cos(turn), math.sin(turn), 0], [float(angle is not None), 0, 0]
        evaluator.update_predictions(
            *({"normal": torch.tensor(vector).view(1, 3, 1, 1)} for vector in (said, true)), index
        )
    return tuple(stored_intervals(evaluator.compute().details)["mean"].values())


@pytest.mark.parametrize("degrees", [[40, 42], [20, 30, 33, 36, 46]])
def test_for_a_mean_of_symmetric_values_it_is_students_interval(degrees):
    expected = pytest.approx(tuple(ttest_1samp(degrees, 0).confidence_interval()), abs=1e-3)
    assert angle_interval(degrees) == expected
    assert angle_interval([None, *degrees, None], 9) == expected  # unlabelled, or never read


@pytest.mark.parametrize("degrees", [[40], [40, None, None], [40, 40, 40]])
def test_one_image_or_its_copies_give_no_interval(degrees):
    assert np.isnan(angle_interval(degrees)).all()


def test_two_images_give_an_interval_within_the_metrics_range():
    evaluator, label = Evaluator(SEG, {}, 2), torch.arange(10).view(1, 1, 10).byte() // 5
    for index, said in enumerate([label, 0 * label]):
        evaluator.update_predictions({"seg": said}, {"seg": label}, index)
    assert stored_intervals(evaluator.compute().details) == {"mIoU": {"low": 0, "high": 100}}


@pytest.mark.parametrize(("count", "widest"), [(2, 95), (5, 70)])
def test_about_95_of_100_intervals_hold_the_score_of_all_images(count, widest):
    """The classes run from common and easy to rare and hard, and images differ in difficulty."""
    rng, common, images = np.random.default_rng(0), np.geomspace(1, 0.2, 5), []
    for _ in range(300):
        areas = (rng.random(5) < common) * rng.lognormal(8, 1, 5) * common
        found = expit(np.linspace(2, -1, 5) + rng.normal(0, 0.7) + rng.normal(0, 1, 5))
        confusion = np.diag(areas * found)
        confusion[range(5), rng.integers(5, size=5)] += areas * (1 - found)
        images.append({"seg": {"confusion": torch.tensor(confusion).long()}})
    share, width = coverage(SEG, images, count, 300)
    assert 0.92 <= share <= 0.99
    assert width < widest
