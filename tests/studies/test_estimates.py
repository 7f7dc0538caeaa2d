import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_1samp, ttest_rel

from unite.studies.estimates import paired, seeds_needed, spread


@given(st.integers(2, 12), st.floats(-3, 3), st.integers(0, 1000))
def test_the_interval_and_the_verdict_are_scipys(n, shift, seed):
    a, b = np.random.default_rng(seed).normal(size=(2, n))
    ours, theirs = paired((a + shift - b).tolist()), ttest_rel(a + shift, b)
    assert (ours["low"], ours["high"]) == pytest.approx(tuple(theirs.confidence_interval()))
    assert ours["significant"] == (theirs.pvalue < 0.05)
    assert ours["sd"] == pytest.approx((a - b).std(ddof=1))


@pytest.mark.parametrize("effect", [0.5, 1, 2, 5])
def test_the_seeds_needed_are_the_fewest_that_find_the_difference_in_four_of_five_studies(effect):
    def power(n):
        draws = np.random.default_rng(0).normal(effect, 1, (40_000, n))
        return (ttest_1samp(draws, 0, axis=1).pvalue < 0.05).mean()

    n = seeds_needed(effect)
    assert power(n - 1) < 0.8 <= power(n)


def test_the_seeds_needed_never_grow_with_the_effect():
    counts = [seeds_needed(effect) for effect in (0, *np.geomspace(1e-4, 1e8, 60))]
    assert counts == sorted(counts, reverse=True)
    assert (counts[0], counts[-1]) == (math.inf, 2)


@pytest.mark.parametrize(
    "values", [[], [1.0], [0.0] * 3, [2.0] * 3, [0.3, 0.1 + 0.2], [1, 1.1, math.nan], [1, math.inf]]
)
def test_values_that_show_no_noise_prove_nothing(values):
    assert paired(values)["significant"] is False
    assert math.isnan(paired(values)["seeds_needed"])


def test_one_nan_is_not_averaged_away():
    assert math.isnan(spread([1.0, 2.0, math.nan])["mean"])
