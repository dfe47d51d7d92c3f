import numpy as np
import pytest

from perwatt.tune.model.gp import Observations, Prior, expected_improvement, fit

POINTS = np.indices((3, 3, 3)).reshape(3, -1).T


def fitted(points, values, signal_sd=0.3, **prior):
    runs = np.arange(len(points))
    prior = Prior([np.eye(3)] * 3, [np.zeros(3)] * 3, np.full(3, 0.18), signal_sd, 0.02, **prior)
    return fit(prior, Observations(points, np.asarray(values, dtype=float), runs, 0 * runs))


def forecast(points):
    return 0.1 * points[:, 0] + 0.2 * points[:, 1]


def test_effects_that_add_are_predicted_for_a_setting_that_was_never_tried():
    seen = POINTS[(POINTS[:, 0] != 2) | (POINTS[:, 1] != 1)]
    process = fitted(seen, 0.2 * (seen[:, 0] == 2) + 0.1 * (seen[:, 1] == 1))
    assert process.predict(np.array([[2, 1, 0]]), POINTS[:1])[0][0] == pytest.approx(0.3, abs=0.05)
    assert process.weights[2] < 0.1 * process.weights[0]


def test_pure_noise_is_measured_and_not_believed():
    values = np.random.default_rng(0).normal(0, 0.05, len(POINTS))
    process = fitted(POINTS, values)
    assert process.noise_sd == pytest.approx(values.std(), rel=0.35)
    assert np.ptp(process.predict(POINTS)[0]) < 0.6 * np.ptp(values)


def test_before_any_trial_the_prediction_is_the_prior_mean_and_a_larger_change_is_less_certain():
    mean, sd = fitted(POINTS[:1], [0.0], 0.02, mean=forecast).predict(np.array([[1, 0, 0], [0, 2, 0]]), POINTS[:1])
    assert mean == pytest.approx([0.1, 0.4])
    assert sd[1] > 2 * sd[0]


def test_runs_that_gain_half_of_the_prior_mean_scale_down_the_prediction_for_an_untried_knob():
    seen = np.array([[0, 0, 0], [0, 1, 0], [0, 2, 0], [0, 1, 1], [0, 2, 2]])
    process = fitted(seen, forecast(seen) / 2, 0.02, mean=forecast)
    assert process.predict(np.array([[2, 0, 0]]), POINTS[:1])[0][0] == pytest.approx(0.1, abs=0.04)


def test_the_expected_improvement_of_a_standard_normal():
    assert expected_improvement(np.zeros(1), np.ones(1))[0] == pytest.approx(1 / np.sqrt(2 * np.pi))
