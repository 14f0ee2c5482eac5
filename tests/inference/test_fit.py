import arviz as az
import jax
import numpy as np
import pymc as pm
import pytest
from scipy import stats

from bayes_transfer import ConvergenceWarning
from bayes_transfer.inference.compiled import compile_once
from bayes_transfer.inference.fit import fit


def regression(X, y):
    with pm.Model(coords={"term": np.arange(X.shape[1])}) as model:
        slope = pm.Normal("slope", 0, 2, dims="term")
        pm.Normal("outcome", pm.Data("X", X) @ slope, 0.5, observed=pm.Data("y", y))
    return model


def problem(seed, terms=3):
    """Badly scaled, correlated predictors, and the exact posterior."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(20, terms)) + 2 * rng.normal(size=(20, 1))
    X *= np.geomspace(0.01, 100, terms) if terms == 3 else 0.02
    y = rng.normal(size=20)
    covariance = np.linalg.inv(X.T @ X / 0.25 + np.eye(terms) / 4)
    return {"X": X, "y": y}, covariance @ X.T @ y / 0.25, covariance


@pytest.mark.parametrize(
    ("method", "terms"), [("nuts", 3), ("laplace", 3), ("nuts", 300), ("laplace", 300)]
)
def test_mean_and_covariance_match_the_closed_form(method, terms):
    data, mean, covariance = problem(0, terms)
    draws = 1000 if method == "nuts" else 4000
    idata = fit(compile_once(regression, data), method, data=data, draws=draws, rng=0)
    slopes = idata["posterior"]["slope"].to_numpy().reshape(-1, terms)
    white = np.linalg.solve(np.linalg.cholesky(covariance), (slopes - mean).T)
    np.testing.assert_allclose(white.mean(axis=1), 0, atol=0.08)
    np.testing.assert_allclose(np.cov(white), np.eye(terms), atol=0.13)


def test_new_data_is_fitted_without_compiling_again(caplog):
    for seed in (1, 2):
        data, mean, covariance = problem(seed)
        caplog.clear()
        with jax.log_compiles():
            idata = fit(compile_once(regression, data), "map", data=data)
            fit(compile_once(regression, data), data=data, draws=700 + seed, rng=0)
        found = idata["posterior"]["slope"].to_numpy()[0, 0]
        np.testing.assert_allclose((found - mean) / np.sqrt(np.diag(covariance)), 0, atol=0.01)
        np.testing.assert_array_equal(idata["observed_data"]["outcome"], data["y"])
        expected = stats.norm.logpdf(data["y"], data["X"] @ found, 0.5)
        np.testing.assert_allclose(idata["log_likelihood"]["outcome"][0, 0], expected)
    assert "Compiling" not in caplog.text


def test_a_constrained_variable_has_its_conjugate_posterior():
    with pm.Model() as model:
        rate = pm.Gamma("rate", 2, 1)
        pm.Deterministic("wait", 1 / rate)
        pm.Poisson("count", rate, observed=[1, 0, 3])
    idata = fit(model, rng=0)
    rates, levels = idata["posterior"]["rate"], [0.05, 0.5, 0.95]
    np.testing.assert_allclose(
        rates.quantile(levels), stats.gamma(6, scale=1 / 4).ppf(levels), rtol=0.08
    )
    np.testing.assert_allclose(idata["posterior"]["wait"], 1 / rates)
    assert idata["posterior"].attrs["check_bfmi"] == pytest.approx(
        float(az.bfmi(idata)["energy"].min())
    )


def test_a_funnel_warns_with_advice():
    with pm.Model() as model:
        pm.Normal("x", 0, pm.LogNormal("scale", 0, 4), shape=9)
    with pytest.warns(ConvergenceWarning, match="More draws will not cure"):
        fit(model, draws=250, rng=0)


def test_too_few_draws_warn():
    data, *_ = problem(0)
    with pytest.warns(ConvergenceWarning, match="Tail ESS.*larger `draws`"):
        fit(compile_once(regression, data), data=data, draws=30, rng=0)


def test_discrete_variables_are_refused():
    with pm.Model() as model:
        pm.Poisson("count", 1)
    with pytest.raises(ValueError, match=r"count.*discrete"):
        fit(model)


@pytest.mark.parametrize("size", [300, 4000])
def test_trajectories_do_not_resonate_with_a_gaussian(size):
    with pm.Model() as model:
        pm.Normal("x", shape=size)
    assert fit(model, rng=0)["sample_stats"]["n_steps"].max() <= 31
