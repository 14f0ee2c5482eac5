import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.calibration import calibration_curve
from sklearn.metrics import log_loss

from bayes_transfer.diagnostics import calibration


def calibrated(rng, n):
    probabilities = rng.dirichlet(np.full(5, 0.5), n)
    return probabilities, rng.multinomial(1, probabilities).argmax(axis=1)


def test_measures_agree_with_scikit_learn():
    probabilities, truth = calibrated(np.random.default_rng(0), 2000)
    correct = probabilities.argmax(axis=1) == truth
    accuracy, confidence = calibration_curve(
        correct, probabilities.max(axis=1), n_bins=15, strategy="uniform"
    )
    table = calibration.reliability(probabilities, truth)
    np.testing.assert_allclose(table[["accuracy", "confidence"]].T, [accuracy, confidence])
    assert calibration.measures(probabilities, truth)["nll"] == pytest.approx(
        log_loss(truth, probabilities)
    )


def test_a_confidence_of_one_has_a_bin():
    probabilities = np.array([[1, 0], [1, 0], [0.6, 0.4], [0.6, 0.4]])
    error = calibration.expected_calibration_error(probabilities, np.array([0, 1, 0, 0]))
    assert error == pytest.approx((0.5 + 0.4) / 2)


def test_the_error_by_chance_is_that_of_a_perfect_predictor():
    rng = np.random.default_rng(0)
    probabilities, _ = calibrated(rng, 75)
    truths = [rng.multinomial(1, probabilities).argmax(axis=1) for _ in range(200)]
    errors = [calibration.expected_calibration_error(probabilities, truth) for truth in truths]
    assert calibration.chance_calibration_error(probabilities) == pytest.approx(
        np.mean(errors), rel=0.07
    )


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 10**6), st.floats(0.01, 0.99))
def test_sets_hold_the_probability_and_no_smaller_one_would(seed, prob):
    probabilities, _ = calibrated(np.random.default_rng(seed), 20)
    inside = np.where(calibration.credible_sets(probabilities, prob), probabilities, np.nan)
    held = np.nansum(inside, axis=1)
    assert (held >= prob - 1e-9).all()
    assert (held - np.nanmin(inside, axis=1) < prob).all()
