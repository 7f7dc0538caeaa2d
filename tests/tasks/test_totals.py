import numpy as np
import pytest

from benchmarks.simulated_errors import KINDS, simulate
from unite.tasks.totals import Amounts, fit_errors


def amounts(values, weights=1.0, pieces=1.0):
    return Amounts(*np.broadcast_arrays(np.array(values, float), weights, pieces))


def held_out(n=40, mean=0.05):
    rng = np.random.default_rng(0)
    true = mean * rng.lognormal(0, 0.4, n)
    return true, true * rng.lognormal(0.2, 0.1, n)


@pytest.mark.parametrize("kind", KINDS)
def test_an_interval_holds_the_true_total_nine_times_in_ten(kind):
    for n_held_out, n_new in ((8, 10), (20, 1), (20, 2000)):
        assert simulate(kind, n_held_out, n_new, 200)[0] >= 0.9


def test_small_errors_give_a_narrow_interval():
    assert simulate("tiny", 60, 100, 20)[1] < 0.06
    assert simulate("proportional", 60, 100, 20)[1] < 0.15


def test_the_interval_is_of_the_true_total_and_so_may_leave_out_the_predicted_one():
    true, predicted = held_out()
    low, high = fit_errors(true, predicted).interval(amounts(np.tile(predicted, 50)), False)
    assert low < 50 * true.sum() < high < 50 * predicted.sum()


def test_more_new_images_narrow_it_only_as_far_as_the_bias_is_known():
    model = fit_errors(*held_out())
    one, many, more = (
        np.ptp(model.interval(amounts([0.06] * n), False)) / n for n in (1, 10**4, 10**6)
    )
    assert one > 2 * many
    assert more == pytest.approx(many, rel=0.01)


def test_a_few_images_are_allowed_one_whole_failure_that_the_hold_out_missed():
    """With 30 held out and 20 new, the worst image is among the new ones two times in five."""
    low, high = fit_errors(*np.ones((2, 30))).interval(amounts([1.0] * 20), False)
    assert low < 19
    assert high > 21


def test_a_raster_counts_as_about_as_many_images_as_it_covers():
    true, predicted = held_out()
    model, photos = fit_errors(true, predicted, np.ones(40)), np.tile(predicted, 5)
    raster = model.interval(amounts([photos.mean()], 200.0, 200.0), True)
    assert raster == pytest.approx(model.interval(amounts(photos), True), rel=0.002)


def test_the_backgrounds_interval_mirrors_that_of_the_only_other_class():
    (true, predicted), sizes = held_out(), np.arange(1, 41)
    low, high = fit_errors(true, predicted, sizes).interval(amounts([0.1, 0.0], 3.0), True)
    rest = fit_errors(1 - true, 1 - predicted, sizes).interval(amounts([0.9, 1.0], 3.0), True)
    assert rest == pytest.approx((6 - high, 6 - low))


def test_a_share_stays_within_the_image_and_no_error_is_no_certainty():
    true, _ = held_out()
    model = fit_errors(true, true, np.ones(40))
    assert model.interval(amounts([0.0]), True)[0] == 0
    assert model.interval(amounts([1.0]), True)[1] == 1
    low, high = model.interval(amounts([0.05] * 1000), True)
    assert low < 49
    assert high > 51


def test_too_few_images_or_too_rare_a_class_give_no_model():
    true, predicted = held_out()
    assert fit_errors(true[:8], predicted[:8])
    assert not fit_errors(true[:7], predicted[:7])
    assert not fit_errors(true * (np.arange(40) < 4), predicted)
    assert not fit_errors(*np.ones((3, 40)))
