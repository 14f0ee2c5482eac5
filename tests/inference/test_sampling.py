import subprocess
import sys

import arviz as az
import jax
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import bayes_transfer as bt
from bayes_transfer import ConvergenceWarning
from bayes_transfer.inference.options import Options, Recipe
from bayes_transfer.inference.sampling import infer
from tests.inference.textbook import MODELS


def regression(X, y):
    with pm.Model(coords={"term": np.arange(X.shape[1])}) as model:
        slope = pm.Normal("slope", 0, 2, dims="term")
        pm.Normal("outcome", pm.Data("X", X) @ slope, 0.5, observed=pm.Data("y", y))
    return model


def fit(data, method="nuts", draws=1000, standardised=False, chains=None):
    recipe = Recipe(regression, data, standardised=standardised)
    return infer(recipe, Options(method, draws, chains=chains), np.random.default_rng(0))


def problem(seed, terms=3):
    """Badly scaled, correlated predictors, and the exact posterior."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(20, terms)) + 2 * rng.normal(size=(20, 1))
    X *= np.geomspace(0.01, 100, terms) if terms == 3 else 0.02
    y = rng.normal(size=20)
    covariance = np.linalg.inv(X.T @ X / 0.25 + np.eye(terms) / 4)
    return {"X": X, "y": y}, covariance @ X.T @ y / 0.25, covariance


@pytest.mark.parametrize(
    ("method", "terms"),
    [(method, terms) for method in ("nuts", "hmc", "laplace") for terms in (3, 300)],
)
def test_mean_and_covariance_match_the_closed_form(method, terms):
    data, mean, covariance = problem(0, terms)
    draws = 4000 if method == "laplace" else 1000
    idata = fit(data, method, draws)
    slopes = idata["posterior"]["slope"].to_numpy().reshape(-1, terms)
    white = np.linalg.solve(np.linalg.cholesky(covariance), (slopes - mean).T)
    np.testing.assert_allclose(white.mean(axis=1), 0, atol=0.08)
    np.testing.assert_allclose(np.cov(white), np.eye(terms), atol=0.13)


@pytest.mark.filterwarnings("error::bayes_transfer.ConvergenceWarning")
def test_many_short_chains_in_float32_match_the_closed_form():
    data, mean, covariance = problem(0, 300)
    slopes = fit(data, "hmc", 125, standardised=True, chains=32)["posterior"]["slope"].to_numpy()
    assert slopes.shape == (32, 125, 300) and slopes.dtype == "float32"
    white = np.linalg.solve(np.linalg.cholesky(covariance), (slopes.reshape(-1, 300) - mean).T)
    np.testing.assert_allclose(white.mean(axis=1), 0, atol=0.08)
    np.testing.assert_allclose(np.cov(white), np.eye(300), atol=0.13)


def test_new_data_is_fitted_without_compiling_again(caplog):
    for seed in (1, 2):
        data, mean, covariance = problem(seed)
        caplog.clear()
        with jax.log_compiles():
            idata = fit(data, "map")
            fit(data, draws=700 + seed)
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
    idata = bt.sample(model, random_state=0)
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
        bt.sample(model, draws=250, random_state=0)


def test_chains_that_seldom_change_modes_run_until_they_pass():
    with pm.Model() as model:
        pm.NormalMixture("x", [0.7, 0.3], [-2.6, 2.6], 1)
    posterior = bt.sample(model, random_state=0)["posterior"]
    assert posterior["x"].shape == (4, 1000) and az.ess(posterior)["x"] > 600
    assert float((posterior["x"] > 0).mean()) == pytest.approx(0.3, abs=0.04)


def test_too_few_draws_warn():
    data, *_ = problem(0)
    with pytest.warns(ConvergenceWarning, match="Tail ESS.*larger `draws`"):
        fit(data, draws=30)


def test_discrete_variables_are_refused():
    with pm.Model() as model:
        pm.Poisson("count", 1)
    with pytest.raises(ValueError, match=r"count.*discrete"):
        bt.sample(model)


@pytest.mark.parametrize("size", [300, 4000])
def test_trajectories_do_not_resonate_with_a_gaussian(size):
    with pm.Model() as model:
        pm.Normal("x", shape=size)
    assert bt.sample(model, random_state=0)["sample_stats"]["n_steps"].max() <= 31


@pytest.mark.filterwarnings("error::bayes_transfer.ConvergenceWarning")
@pytest.mark.parametrize("name", MODELS)
def test_textbook_models_agree_with_pymc(name):
    """Quantiles are compared by the share of PyMC's draws that lie below ours."""
    model = MODELS[name]()
    ours = bt.sample(model, random_state=0, progressbar=False)["posterior"]
    with jax.enable_x64():
        theirs = pm.sample(
            model=model,
            nuts_sampler="numpyro",
            target_accept=0.95,
            draws=4000,
            chains=1,
            random_seed=0,
            progressbar=False,
            compute_convergence_checks=False,
        )["posterior"]
    assert set(ours) == set(theirs)
    for variable in model.free_RVs:
        for level in (0.05, 0.5, 0.95):
            quantile = ours[variable.name].quantile(level, ["chain", "draw"]).to_numpy()
            share = (theirs[variable.name].to_numpy() <= quantile).mean(axis=(0, 1))
            assert np.abs(share - level).max() < 0.16 * np.sqrt(level * (1 - level))


def test_a_long_variable_far_from_zero_keeps_its_spread():
    with pm.Model():
        pm.Normal("time", 1.7e9, 10, shape=300)
        drawn = bt.sample(random_state=0)["posterior"]["time"]
    np.testing.assert_allclose(drawn.std(["chain", "draw"]), 10, rtol=0.1)


def test_a_model_that_jax_cannot_differentiate_goes_to_pymc():
    with pm.Model() as model:
        share = pm.Beta.dist(pm.Gamma("shape", 2, 1), 3)
        pm.Censored("y", share, None, 0.6, observed=[0.2, 0.3, 0.6, 0.6])
    with pytest.raises(ValueError, match=r"cannot differentiate.*inference='pymc'"):
        bt.sample(model, inference="nuts")
    with pytest.warns(UserWarning, match="goes to PyMC's own sampler"):
        posterior = bt.sample(model, tune=200, progressbar=False, random_state=0)["posterior"]
    beta = stats.beta(grid := np.linspace(0.01, 20, 2000), 3)
    weights = stats.gamma(2).pdf(grid) * beta.pdf(0.2) * beta.pdf(0.3) * beta.sf(0.6) ** 2
    assert posterior.attrs["inference"] == "pymc"
    assert float(posterior["shape"].mean()) == pytest.approx(grid @ weights / weights.sum(), 0.05)


def test_pymc_is_a_method_and_takes_discrete_variables():
    with pm.Model() as model:
        pm.Bernoulli("y", 0.2 + 0.6 * pm.Bernoulli("state", 0.5), observed=1)
    idata = bt.sample(model, inference="pymc", chains=2, tune=100, random_state=0)
    assert float(idata["posterior"]["state"].mean()) == pytest.approx(0.8, abs=0.04)
    assert "log_likelihood" in idata.children


def test_the_options_are_followed():
    with pm.Model() as model:
        pm.Gamma("x", 2, 1, shape=5)
    options = {"draws": 1100, "chains": 3, "tune": 200, "device": "cpu", "random_state": 0}
    low, high = (bt.sample(model, target_accept=p, **options) for p in (0.7, 0.99))
    assert low["posterior"]["x"].shape == (3, 1100, 5)
    assert high["sample_stats"]["step_size"].mean() < 0.7 * low["sample_stats"]["step_size"].mean()


def test_a_fit_leaves_the_process_as_it_found_it(empty_cache):
    program = """
import jax, pymc as pm, bayes_transfer as bt
state = lambda: (jax.config.jax_enable_x64, jax.config.jax_compilation_cache_dir)
before = state()
with pm.Model():
    pm.Normal("y", pm.Normal("x"), observed=[1.0])
    bt.sample()
    assert state() == before, state()
    own = pm.sample(200, tune=100, chains=1, nuts_sampler="numpyro", progressbar=False)
assert own["posterior"]["x"].dtype == float
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
