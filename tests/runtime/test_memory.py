"""A result that is too large is refused at once, and one that is not takes little beside itself."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import bayes_transfer as bt
from bayes_transfer.runtime import memory
from tests.regression.simulations import estimator, sites


@pytest.fixture(scope="module")
def tasks():
    X, y, site, _ = sites("bernoulli", count=3, rows=40)
    return estimator("bernoulli", tasks=True).fit(X, y.map({True: "ill", False: "well"}), site), X


def test_a_million_rows_of_draws_are_refused_with_their_size(tasks, fitted):
    fit, X = tasks
    many = X.iloc[np.arange(10**6) % len(X)]
    # 2,000 draws, each of two probabilities and a name of four letters.
    with pytest.raises(ValueError, match=r"1,000,000 rows would take 59\.6 GiB.*in parts"):
        fit.predict_draws(many, task="0")
    with pytest.raises(ValueError, match=r"7\.45 GiB"):  # 1,000 draws of one number.
        fit.sample_posterior_predictive(many, task="0")
    with pytest.raises(ValueError, match=r"1,000,000 gaps.*fewer draws"):
        fit.impute(many.assign(large=np.nan), task="0")
    for method in (fitted.predict_draws, fitted.sample_posterior_predictive):
        with pytest.raises(ValueError, match=r"1,000,000 rows would take .* GiB"):
            method(np.zeros((10**6, 64), "f4"))


def test_too_many_prior_draws_are_refused():
    X = pd.DataFrame({"x": np.arange(100.0) % 7})
    with pytest.raises(ValueError, match="Ask for fewer draws"):
        bt.InvariantRegressor(family="normal").sample_prior_predictive(
            X, np.sin(np.arange(100)), np.arange(100) % 3, draws=10**8
        )


def test_the_limit_can_be_set(tasks, monkeypatch):
    fit, X = tasks
    monkeypatch.setenv(memory.VARIABLE, "0.001")
    with pytest.raises(ValueError, match=r"limit is 0\.001 GiB"):
        fit.predict_draws(X, task="0")
    monkeypatch.setenv(memory.VARIABLE, "0.01")
    assert fit.predict_draws(X, task="0").nbytes < 0.01 * 2**30


def test_draws_are_not_held_twice(tasks):
    fit, X = tasks
    tracemalloc.start()
    drawn = fit.predict_draws(X.iloc[np.arange(8000) % len(X)], task="0")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * drawn.nbytes
