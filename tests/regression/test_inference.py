"""The variational fit and its check, against NUTS on the PyMC model."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import bayes_transfer as bt
from bayes_transfer.inference.mcmc.chains import Stalled
from bayes_transfer.regression import members
from tests.regression.simulations import OUTCOMES, estimator, sites


def first(outcome, X, y, site, inference, group=None, **settings):
    """A fit whose only member is the model with all predictors."""
    settings = {"family": OUTCOMES[outcome][0], "invariant": X.columns, **settings}
    return estimator(outcome, True, inference=inference, **settings).fit(X, y, site, group=group)


def attrs(fit):
    return fit.members_[0].posterior.attrs


def pairs(count=100):
    rng, person = np.random.default_rng(0), np.arange(2 * count) // 2
    X = pd.DataFrame({"x": rng.normal(size=2 * count)})
    y = rng.random(2 * count) < expit(0.5 * X["x"] + rng.normal(0, 1.5, count)[person])
    return X, y, person % 2, person


def summaries(fit):
    """The means and standard deviations of the slopes, and of the spreads' square roots."""
    drawn = fit.members_[0].posterior
    names = sorted(name for name in drawn if name.endswith("_spread"))
    columns = [drawn["slope"], *(np.sqrt(drawn[name]) for name in names)]
    values = np.hstack(
        [x.to_numpy().reshape(x.sizes["chain"] * x.sizes["draw"], -1) for x in columns]
    )
    return values.mean(axis=0), values.std(axis=0)


@pytest.mark.parametrize("outcome", ["normal", "negative_binomial", "bernoulli"])
def test_where_the_check_is_quiet_the_default_agrees_with_nuts(outcome):
    X, y, site, _ = sites(outcome, count=4, rows=80, spread=0.2)
    X = X[["small", "large"]].mask(np.random.default_rng(0).random((320, 2)) < 0.05)
    default, exact = (first(outcome, X, y, site, how, draws=1500) for how in ("auto", "nuts"))
    assert [attrs(fit)["inference"] for fit in (default, exact)] == ["variational", "nuts"]
    assert "passed its check against the exact density" in " ".join(default.summary().paragraphs)
    (mean, deviation), (exact_mean, exact_deviation) = map(summaries, (default, exact))
    assert (np.abs(mean - exact_mean) < 0.2 * exact_deviation).all()
    np.testing.assert_allclose(deviation, exact_deviation, rtol=0.1)


def test_pairs_of_binary_outcomes_go_on_to_nuts():
    X, y, site, person = pairs()
    with pytest.warns(bt.ConvergenceWarning, match="missed its check.*was asked for"):
        rough = first("bernoulli", X, y, site, "variational", person)
    fit = first("bernoulli", X, y, site, "auto", person)
    assert attrs(fit)["inference"] == "nuts" and attrs(fit)["check_r_hat"] < 1.01
    assert "by NUTS, since the fast approximation missed" in " ".join(fit.summary().paragraphs)
    # PyMC's model sampled as any other, with no help from the approximation.
    plain = bt.sample(fit.model_, random_state=0, progressbar=False)["posterior"]["group_spread"]
    ours, theirs = (x.members_[0].posterior["group_spread"] for x in (fit, rough))
    assert abs(ours.mean() - plain.mean()) < 0.2 * plain.std()
    # The spread has a long tail, which makes the deviation of its log far better determined.
    assert abs(np.log(ours).std() / np.log(plain).std() - 1) < 0.1
    assert abs(theirs.std() / plain.std() - 1) > 0.1


def test_a_fit_ends_even_if_nuts_stalls(monkeypatch):
    def stall(*_):
        raise Stalled

    monkeypatch.setattr(members, "infer", stall)
    X, y, site, person = pairs()
    with pytest.warns(bt.ConvergenceWarning, match="NUTS could not follow"):
        fit = first("bernoulli", X, y, site, "auto", person)
    assert "missed its check, so its intervals may be off" in " ".join(fit.summary().paragraphs)


def test_a_large_table_is_checked_on_all_rows_and_keeps_its_approximation(monkeypatch):
    monkeypatch.setattr("bayes_transfer.data.tables.sites.SAMPLE_ROWS", 300)
    X, y, site, _ = sites("normal", count=4, rows=400)
    fit = first("normal", X, y, site, "auto")
    assert attrs(fit)["approximation"] == "passed" and len(fit.model_["target"].get_value()) == 300
    monkeypatch.setattr(
        "bayes_transfer.regression.variational.check.TOLERANCE", np.full((2, 1), 1e-9)
    )
    with pytest.warns(bt.ConvergenceWarning, match="the table is large"):
        assert attrs(first("normal", X, y, site, "auto"))["inference"] == "variational"


@pytest.mark.filterwarnings("ignore:The chains did not pass")
@pytest.mark.parametrize("inference", ["pymc", "hmc"])
def test_the_other_samplers_take_all_rows(inference, monkeypatch):
    monkeypatch.setattr("bayes_transfer.data.tables.sites.SAMPLE_ROWS", 50)
    X, y, site, _ = sites("normal", count=3, rows=40)
    X, settings = X[["large"]], {"draws": 150, "tune": 150, "chains": 2}
    fit = first("normal", X, y, site, inference, **settings)
    assert attrs(fit)["inference"] == inference and len(fit.model_["target"].get_value()) == 120
    assert fit.effects().loc["large", "mean"] == pytest.approx(
        np.polyfit(X["large"], y, 1)[0], abs=0.1
    )
