"""The union of the accepted sets' prediction intervals."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from statsmodels.api import OLS

from bayes_transfer.invariance import classical


def sites(shifts, rng, rows=60):
    """cause -> y -> effect, where the site shifts the effect."""
    site = np.repeat(np.arange(len(shifts)), rows)
    cause, other, noise, blur = rng.normal(size=(4, len(site)))
    y = cause + noise
    effect = y + 0.3 * blur + np.array(shifts)[site]
    return pd.DataFrame({"cause": cause, "other": 1e4 * other, "effect": effect}), y, site


@pytest.mark.parametrize("search", [classical.SubsetSearch, classical.GreedySearch])
def test_the_ends_are_those_of_the_accepted_sets_in_statsmodels(search):
    rng = np.random.default_rng(0)
    (X, y, site), new = sites([0, 0.5], rng), sites([3], rng)[0]
    fitted = search(random_state=0).fit(X, y, site)
    accepted = fitted.sets_.query("accepted")["predictors"]
    assert 1 < len(accepted) < 8
    ends = [
        OLS(y, X[[*used]].assign(one=1))
        .fit()
        .get_prediction(new[[*used]].assign(one=1))
        .conf_int(obs=True, alpha=0.2)
        for used in accepted
    ]
    found = fitted.predict_interval(new.iloc[:, ::-1], prob=0.8)
    np.testing.assert_allclose(found["lower"], np.min(ends, axis=0)[:, 0])
    np.testing.assert_allclose(found["upper"], np.max(ends, axis=0)[:, 1])


def test_the_union_covers_where_the_chosen_set_fails():
    rng = np.random.default_rng(0)
    (X, y, site), (new, truth, _) = sites([0, 0], rng), sites([5], rng, 500)
    found = classical.SubsetSearch(random_state=0).fit(X, y, site).predict_interval(new)
    assert np.abs(found["mean"] - truth).mean() > 3
    assert ((found["lower"] < truth) & (truth < found["upper"])).mean() > 0.85


def test_no_interval_without_an_accepted_linear_fit():
    X, y, site = sites([0, 0], np.random.default_rng(0))
    with pytest.raises(ValueError, match="without regressor"):
        classical.SubsetSearch(regressor=Ridge(), level=0).fit(X, y, site).predict_interval(X)
    with pytest.warns(classical.NoInvariantSetWarning):
        rejected = classical.SubsetSearch(random_state=0).fit(X, y + 20 * site, site)
    with pytest.raises(ValueError, match="No set was accepted"):
        rejected.predict_interval(X)
