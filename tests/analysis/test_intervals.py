import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from perwatt.analysis.intervals import can_show, mean_difference, percentile_bounds


def test_a_paired_interval_matches_students_table():
    # Differences 1, 2 and 3: mean 2, standard error 0.577, and t = 4.303 at two degrees of freedom.
    interval = mean_difference([10, 20, 30], [11, 22, 33], 0.025, paired=True)
    assert (interval.estimate, interval.high - 2) == pytest.approx((2, 4.303 / 3**0.5), rel=1e-3)


@pytest.mark.parametrize(("pairs", "paired", "shared_sd"), [(2, False, 0), (2, False, 3), (3, False, 1), (4, True, 3)])
def test_an_interval_misses_a_true_zero_no_more_often_than_it_says(pairs, paired, shared_sd):
    random = np.random.default_rng(0)
    runs = random.normal(size=(1500, 2, pairs)) + shared_sd * random.normal(size=(1500, 1, pairs))
    wins = sum(mean_difference(*sides, 0.025, paired=paired).low > 0 for sides in runs.tolist())
    assert wins / 1500 < 0.035


def test_the_median_of_a_hundred_lies_between_the_fortieth_and_the_sixty_first():
    assert percentile_bounds(range(1, 101), 0.5) == (40, 61)


@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=300), st.sampled_from([0.5, 0.95, 0.99]))
def test_bounds_hold_the_samples_own_percentile(values, share):
    low, high = percentile_bounds(values, share)
    assert low - 1e-6 <= np.quantile(values, share, method="inverted_cdf") <= high + 1e-6


def test_a_difference_of_one_deviation_needs_about_thirteen_pairs():
    assert [can_show(1, 1, pairs, 0.025, paired=True) for pairs in (12, 13)] == [False, True]


@pytest.mark.parametrize("pairs", [2, 3, 4, 7, 12, 60, 400])
@pytest.mark.parametrize("tail", [0.1, 0.025, 0.004, 1e-4])
def test_students_quantile_is_scipys(pairs, tail):
    after = np.arange(pairs, dtype=float)
    interval = mean_difference([0.0] * pairs, after.tolist(), tail, paired=True)
    assert (interval.high - interval.estimate) / stats.sem(after) == pytest.approx(
        stats.t.isf(tail, pairs - 1), rel=1e-4
    )


@pytest.mark.parametrize("count", [1, 5, 6, 71, 72, 110, 1000, 200_000])
@pytest.mark.parametrize("share", [0.5, 0.95, 0.99])
def test_a_percentiles_bounds_are_scipys_binomial_quantiles(count, share):
    below, above = (max(0, stats.binom.ppf(0.025, count, chance) - 1) for chance in (share, 1 - share))
    assert percentile_bounds(range(count), share) == (below, count - 1 - above)
