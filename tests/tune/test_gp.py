import numpy as np
import pytest

from perwatt.tune.model.gp import expected_excess, fit

POINTS = np.indices((3, 3, 3)).reshape(3, -1).T


def fitted(points, values):
    runs = np.arange(len(points))
    return fit([np.eye(3)] * 3, points, np.asarray(values, dtype=float), runs, 0 * runs, 0.02)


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


def test_the_expected_excess_of_a_standard_normal():
    assert expected_excess(np.zeros(1), np.ones(1))[0] == pytest.approx(1 / np.sqrt(2 * np.pi))
