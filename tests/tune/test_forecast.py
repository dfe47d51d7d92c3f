"""The simulator's forecasts, corrected by runs."""

from types import SimpleNamespace

import numpy as np
import pytest

from perwatt.tune.search.forecast import TRUSTED, Corrected, Forecasts, Misses

# A variable that the simulator does not model, and a cap.
SPACE = SimpleNamespace(likeness=[np.eye(2)] * 2, restarts=[True, False])
UNSEEN = [np.array([False, True]), np.array([False, False])]
POINTS = np.array([[0, 0], [1, 0], [0, 1]])


def after_a_run_of_the_variable(missed, start_sd=0.0):
    figures = len(missed)
    misses = Misses([0, 1], np.array([[0.0] * figures, missed]), np.full(figures, 0.03), start_sd**2 * np.eye(2))
    return Corrected(SPACE, UNSEEN, TRUSTED, Forecasts(POINTS, np.zeros((3, figures))), misses)


def gain_of_the_variable(missed, **keys):
    return after_a_run_of_the_variable(missed, **keys).predict(less=0)[0][0, 1]


def test_a_gain_counts_for_more_where_the_other_figures_show_it_too():
    alone = gain_of_the_variable([0.06])
    assert gain_of_the_variable([0.06, 0, 0, 0]) < alone < gain_of_the_variable([0.06] * 4) < 0.06


def test_a_gain_in_every_figure_counts_for_less_where_starts_differ():
    assert gain_of_the_variable([0.06] * 4, start_sd=0.05) < 0.6 * gain_of_the_variable([0.06] * 4)


def test_a_figure_that_a_run_did_not_give_is_no_evidence():
    assert gain_of_the_variable([0.06, np.nan]) == pytest.approx(gain_of_the_variable([0.06]))


def test_a_cap_that_changes_no_forecast_would_only_repeat_a_run():
    assert after_a_run_of_the_variable([0.06]).apart_from_runs()[2] == 0
