"""The reduced model that is sampled, against the plain PyMC model that it stands for."""

import arviz as az
import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import bayes_transfer as bt
from bayes_transfer.data.tables.moments import Moments
from bayes_transfer.inference.compiled import CompiledModel
from bayes_transfer.invariance.hierarchy import Conditional, Spectrum
from tests.invariance.simulations import ranks_from_the_prior


def varying_table(family, rows=250, groups=5):
    rng = np.random.default_rng(1)
    site = np.repeat(np.arange(groups), rows)
    X = rng.normal(size=(len(site), 2)) + 0.5 * rng.normal(size=(groups, 2))[site]
    slopes = rng.normal([1, -1], 0.4, (groups, 2))
    mean = rng.normal(0, 0.8, groups)[site] + (X * slopes[site]).sum(axis=1)
    if family == "binary":
        return X, rng.random(len(site)) < expit(mean), site
    errors = rng.standard_t(3, len(site)) if family == "student" else rng.normal(size=len(site))
    return X, 50 + 10 * (mean + rng.lognormal(0, 0.3, groups)[site] * errors), site


@pytest.mark.parametrize(
    ("family", "shift", "stretch"),
    [("normal", 0.12, 0.15), ("student", 0.3, 0.3), ("binary", 0.4, 0.25)],
)
def test_draws_satisfy_steins_identities_under_the_plain_model(family, shift, stretch):
    """Draws from a density p have E[grad log p] = 0 and Cov[x, grad log p] = -1.

    The first bounds the error of each mean in standard deviations, and the second that of each
    variance. The reduction is exact for normal noise, and a Laplace approximation otherwise.
    """
    kind = bt.InvariantClassifier if family == "binary" else bt.InvariantRegressor
    fitted = kind(nonlinear=False, random_state=0).fit(*varying_table(family))
    model, posterior = fitted.model_, fitted.idata_["posterior"]
    assert type(model["y"].owner.op).__name__.startswith(
        {"normal": "Normal", "student": "StudentT", "binary": "Bernoulli"}[family]
    )
    assert set(posterior.data_vars) == {variable.name for variable in model.free_RVs}
    columns = []
    for variable in model.free_RVs:
        values = posterior[variable.name].to_numpy().reshape(4000, -1).astype(float)
        columns.append(values if model.rvs_to_transforms[variable] is None else np.log(values))
    draws = np.hstack(columns)
    with jax.enable_x64(True):
        compiled = CompiledModel(model)
        gradient = jax.vmap(jax.grad(compiled.log_density), (0, None))
        scores = np.asarray(jax.jit(gradient)(draws, compiled.data))
    assert np.abs(np.cov(draws.T) @ scores.mean(axis=0) / draws.std(axis=0)).max() < shift
    products = ((draws - draws.mean(axis=0)) * scores).mean(axis=0)
    np.testing.assert_allclose(products, -1, atol=stretch)


def test_the_closed_form_is_generalised_least_squares():
    X, y, site = varying_table("normal", rows=6, groups=3)
    X[site == 0, 1] = 2.0  # A predictor that one environment holds constant.
    design, noise = np.c_[np.ones(len(y)), X], np.array([1.0, 2, 3])
    spectrum = Spectrum.of(Moments.of(design, y, site, 3))
    evidence = []
    for spreads in np.array([[0.5, 0.2], [3, 1.5]]):
        shared = (design * spreads[[0, 1, 1]] ** 2) @ design.T * (site[:, None] == site)
        covariance = shared + np.diag(noise[site] ** 2) + 20**2 * design @ design.T
        conditional = Conditional.of(spectrum, spreads, noise, 20)
        for e, fit in enumerate(conditional.fits()):
            rest = site != e
            solved = np.linalg.solve(covariance[np.ix_(rest, rest)], y[rest])
            np.testing.assert_allclose(fit, 20**2 * design[rest].T @ solved, rtol=1e-6)
        dense = stats.multivariate_normal(cov=covariance).logpdf(y)
        evidence.append(dense - conditional.log_evidence())
    assert evidence[0] == pytest.approx(evidence[1])


def test_simulation_based_calibration():
    rng = np.random.default_rng(0)
    ranks = pd.DataFrame([ranks_from_the_prior(rng) for _ in range(30)])
    assert min(stats.kstest(column, "uniform").pvalue for _, column in ranks.items()) > 0.001
    assert ((ranks > 0.05) & (ranks < 0.95)).to_numpy().mean() == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("name", ["regressor", "classifier"])
def test_arviz_takes_the_fit_as_it_is(name, request):
    idata = request.getfixturevalue(name).idata_
    table = az.summary(idata, var_names=["slope", "slope_spread"], round_to="none")
    assert table["r_hat"].max() <= 1.01 and table["ess_bulk"].min() >= 400
    assert not idata["sample_stats"]["diverging"].any()
    assert idata["log_likelihood"]["y"].shape == idata["posterior_predictive"]["y"].shape


def test_the_log_likelihood_is_that_of_the_plain_model(regressor):
    idata, row = regressor.idata_, 450
    draw = idata["posterior"].isel(chain=2, draw=7).sel(environment="site 1")
    terms = regressor.model_["terms"].get_value()[row]
    mean = draw["environment_intercept"].item() + draw["environment_slope"].to_numpy() @ terms
    observed = idata["observed_data"]["y"][row].item()
    expected = stats.norm.logpdf(observed, mean, draw["environment_noise"].item())
    assert idata["log_likelihood"]["y"][2, 7, row].item() == pytest.approx(expected, rel=1e-5)
