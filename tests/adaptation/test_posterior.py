"""The adapted posterior, against a joint fit, least squares and its own PyMC models."""

from copy import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.api as sm
from scipy.special import expit, logsumexp, softmax
from scipy.stats import multivariate_normal

import bayes_transfer as bt
from bayes_transfer.regression.model.hierarchy import Hierarchy
from bayes_transfer.regression.variational.approximation import approximate
from bayes_transfer.regression.variational.check import log_evidence
from tests.adaptation.conftest import QUICK, earlier_sites, site

NEW = site(10, 400)[0]


def test_weights_and_predictions_are_those_of_the_pymc_models(network):
    """Draws from a model's prior, weighted by the likelihood, give its evidence and posterior."""
    X, _, ill = site(10, 12, level=1.5)
    local = network("MultiTaskClassifier").adapt(X, ill, vague=0.3)
    both, evidence, means = pd.concat([X, NEW[:5]]), [], []
    for number, member in enumerate(local.members_):
        variables = [member.model[name][0] for name in ("site_intercept", "site_slope")]
        level, slopes = pm.draw(variables, 5000, random_seed=0, mode="FAST_COMPILE")
        x = local.model_data(both, member=number)["terms"]
        x = x[:, np.isin(member.model.coords["column"], member.model.coords["term"])]
        chances = expit(level[:, None] + slopes @ x.T)
        logs = np.log(np.where(ill, chances[:, :12], 1 - chances[:, :12]) + 1e-300).sum(axis=1)
        evidence.append(logsumexp(logs))
        means.append(softmax(logs) @ chances[:, 12:])
    earlier = network("MultiTaskClassifier").members_
    prior = {f"earlier sites: {member.name}": 0.49 * member.weight for member in earlier}
    prior |= {"vague": 0.3, "earlier sites, recalibrated": 0.21}
    weights = softmax(np.log([prior[member.name] for member in local.members_]) + evidence)
    np.testing.assert_allclose([m.weight for m in local.members_], weights, atol=0.03)
    np.testing.assert_allclose(local.predict_proba(NEW[:5])[:, 1], weights @ means, atol=0.02)


def test_the_evidence_with_individuals_is_that_of_a_gaussian(network):
    X, y, _ = site(10, 12)
    person = np.arange(12) // 3
    earlier = copy(network()).set_params(**QUICK)
    local = earlier.adapt(X, y, group=person)._state
    regression = local.members[0].regression
    hierarchy, width = regression.hierarchy, regression.width
    deviation = np.r_[hierarchy.deviation[:width], 1e-4, 1e-4]
    root = np.linalg.cholesky(0.5 + np.eye(width + 2) / 2)
    hierarchy = replace(Hierarchy.of(hierarchy.mean, deviation), root=root)
    regression = replace(regression, hierarchy=hierarchy, known_groups=np.array([0, 0.01]))
    batch = local.design.batch(local.rows, regression.columns)
    fit = approximate(regression, batch, np.tile(hierarchy.mean, (2, 1)))
    factor, group = batch.x @ (deviation[:, None] * root)[:width], batch.rows.group
    noise = np.exp(2 * hierarchy.mean[width]) * np.eye(12) + (group[:, None] == group)
    exact = multivariate_normal(batch.x @ hierarchy.mean[:width], factor @ factor.T + noise)
    found = log_evidence(fit, np.random.default_rng(0))
    assert found == pytest.approx(exact.logpdf(batch.rows.target), abs=0.1)


@pytest.mark.parametrize("name", ["MultiTaskRegressor", "InvariantRegressor"])
def test_it_predicts_as_the_joint_fit(network, name):
    (X, y, _, names), (x, own, _) = earlier_sites(), site(10, 10)
    joint = bt.MultiTaskRegressor(**QUICK).fit(
        pd.concat([X, x]), np.r_[y, own], np.r_[names, ["here"] * 10]
    )
    local = network(name).adapt(x, own)
    found, expected = local.predict_interval(NEW), joint.predict_interval(NEW, "here")
    assert abs(found["mean"] - expected["mean"]).mean() < 0.1
    width = (found["upper"] - found["lower"]) / (expected["upper"] - expected["lower"])
    assert float(width.mean()) == pytest.approx(1, abs=0.06)
    effects = local.effects()[["mean", "lower", "upper"]]
    gaps = effects - joint.effects(task="here")[["mean", "lower", "upper"]]
    assert gaps.abs().div(effects["upper"] - effects["lower"], axis=0).max().max() < 0.4
    assert local.vague_weight_ < 0.05 and local.borrowed_rows_ > 10
    assert "moved far" not in local.summary().paragraphs[0]


def test_a_reversed_slope_gets_away(network):
    X, y, _ = site(10, 100, dose=-1)
    local = network().adapt(X, y)
    plain = sm.OLS(y, sm.add_constant(pd.get_dummies(X, drop_first=True, dtype=float))).fit()
    found = local.effects().loc["dose", ["lower", "upper"]].to_numpy(float)
    np.testing.assert_allclose(found, plain.conf_int(0.1).loc["dose"], atol=0.06)
    assert "Its slopes of dose have moved far" in local.summary().paragraphs[0]
    mirrored = network().adapt(X.assign(age=120 - X["age"], male=1 - X["male"]), 3 * y)
    assert mirrored.vague_weight_ > 0.9 and mirrored.borrowed_rows_ < 10
    assert "unlike the earlier ones" in mirrored.summary().paragraphs[0]


def test_another_base_rate_keeps_the_slopes(network):
    X, _, ill = site(10, 100, level=3)
    local, truth = network("MultiTaskClassifier").adapt(X, ill), site(10, 4000, level=3)
    assert local.predict_proba(truth[0])[:, 1].mean() == pytest.approx(truth[2].mean(), abs=0.06)
    assert local.vague_weight_ < 0.3 and local.effects().loc["dose", "odds_ratio_lower"] > 1.5


def test_two_batches_give_what_one_does(network, tmp_path):
    X, y, _ = site(10, 40, dose=0.6)
    network().adapt(X[:20], y[:20]).save(tmp_path / "first.nc")
    twice, once = bt.load(tmp_path / "first.nc").adapt(X[20:], y[20:]), network().adapt(X, y)
    assert np.abs(twice.predict(NEW) - once.predict(NEW)).mean() < 0.05
    columns = ["lower", "upper"]
    np.testing.assert_allclose(twice.effects()[columns], once.effects()[columns], atol=0.15)
    assert "adapted to 40 rows" in twice.summary().paragraphs[0]


@pytest.mark.parametrize("dose", [0.4, -1])
def test_a_slope_that_only_later_rows_show_gets_away(network, tmp_path, dose):
    X, y, _ = site(10, 70, dose=dose)
    y[:30] -= dose * (X["dose"][:30] - 5)
    X.loc[:29, "dose"] = 5
    network().adapt(X[:30], y[:30]).save(tmp_path / "first.nc")
    thrice = bt.load(tmp_path / "first.nc").adapt(X[30:50], y[30:50]).adapt(X[50:], y[50:])
    once = network().adapt(X, y)
    found, expected = (x.effects().loc["dose", ["lower", "upper"]] for x in (thrice, once))
    np.testing.assert_allclose(found, expected.to_numpy(float), atol=0.12 * np.ptp(expected))
    assert thrice.vague_weight_ == pytest.approx(once.vague_weight_, abs=0.15)


def test_the_pymc_model_holds_the_earlier_rows(network):
    """One more row says little, so plain importance sampling from its prior gives the posterior."""
    X, _, ill = site(10, 13, level=1.5)
    local = network("MultiTaskClassifier").adapt(X[:12], ill[:12]).adapt(X[12:], ill[12:])
    model = local.model_
    logs = [pm.logp(model[x], model.rvs_to_values[model[x]], False) for x in ("earlier_rows", "y")]
    variables = [model["site_intercept"][0], sum(x.sum() for x in logs)]
    level, logs = pm.draw(variables, 4000, random_seed=0, mode="FAST_COMPILE")
    drawn = local.idata_["posterior"]["site_intercept"].sel(site="local").to_numpy()
    assert softmax(logs) @ level == pytest.approx(drawn.mean(), abs=0.15 * drawn.std())
    assert abs(level.mean() - drawn.mean()) > 0.5 * drawn.std()


def test_a_file_without_rows_holds_no_likelihood_of_a_first_single_row(network, tmp_path):
    X, y, _ = site(10, 40)
    twice = network().adapt(X[:1], y[:1]).adapt(X[1:20], y[1:20])
    for data in (True, False):
        twice.save(tmp_path / "fit.nc", data=data)
        loaded = bt.load(tmp_path / "fit.nc")
        assert all(("earlier_rows" in m.model.named_vars) == data for m in loaded.members_)
    found, expected = (fit.adapt(X[20:], y[20:]).predict(NEW) for fit in (loaded, twice))
    np.testing.assert_allclose(found, expected)


def test_the_vague_weight_may_be_none_or_all(network):
    X, y, _ = site(10, 20)
    none, alone = (network().adapt(X, y, vague=weight) for weight in (0, 1))
    assert (none.vague_weight_, alone.vague_weight_, alone.borrowed_rows_) == (0, 1, 0)
    with pytest.raises(ValueError, match="vague must lie between 0 and 1"):
        network().adapt(X, y, vague=10)
