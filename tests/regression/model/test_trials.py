"""Successes out of trials."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit

import bayes_transfer as bt
from tests.regression.simulations import estimator


def wards(precision=None, rows=300):
    rng = np.random.default_rng(0)
    x, patients = rng.normal(size=rows), rng.integers(5, 101, rows)
    chance = expit(2 + 0.8 * x)
    chance = rng.beta(precision * chance, precision * (1 - chance)) if precision else chance
    columns = {"x": x, "patients": patients, "cured": rng.binomial(patients, chance)}
    return pd.DataFrame(columns).assign(site=np.arange(rows) % 6)


@pytest.mark.parametrize("tasks", [False, True])
def test_binomial_effects_are_those_of_a_logistic_regression(tasks, tmp_path):
    table = wards()
    fit = estimator("normal", tasks).fit(table, "cured", "site", trials="patients")
    counts = np.c_[table["cured"], table["patients"] - table["cured"]]
    a, b = sm.GLM(counts, sm.add_constant(table["x"]), sm.families.Binomial()).fit().params
    found = fit.effects().loc["x"]
    assert fit.family_ == "binomial" and found["odds_ratio"] == pytest.approx(np.exp(b), rel=0.03)
    change = expit(a + b * (table["x"] + 1)) - expit(a + b * table["x"])
    assert found["mean"] == pytest.approx(change.mean(), rel=0.05)
    new = pd.DataFrame({"x": [0, 4], "patients": 100, "site": 0})
    np.testing.assert_allclose(fit.predict(new), 100 * expit(a + b * new["x"]), rtol=0.02)
    assert fit.predict_draws(new)["outcome"].max() == 100
    fit.save(tmp_path / "fit.nc")
    fewer = bt.load(tmp_path / "fit.nc").predict(new, trials=10)
    np.testing.assert_allclose(10 * fewer, fit.predict(new))


def test_overdispersed_successes_keep_their_coverage():
    table = wards(precision=6, rows=900)
    fit = estimator("normal").fit(table[:300], "cured", "site", trials="patients")
    assert fit.family_ == "beta_binomial"
    assert 0.86 < fit.validate(table[300:].drop(columns="site"), "cured")["coverage"].item() < 0.94


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ({"cured": np.arange(300)}, {}, r"`trials` is \d+ in row \d+.*no less than"),
        ({"patients": 100.5}, {}, "whole number"),
        ({"cured": np.arange(300) / 1000}, {}, "takes whole numbers"),
        ({}, {"exposure": np.ones(300)}, "not both"),
    ],
)
def test_impossible_trials_are_refused(change, arguments, message):
    with pytest.raises(ValueError, match=message):
        estimator("normal").fit(
            wards().assign(**change), "cured", "site", trials="patients", **arguments
        )
