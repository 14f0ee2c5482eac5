"""Each fast path against the plain model that it stands for, and calibration by simulation."""

from dataclasses import replace

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import linalg, optimize, stats

from bayes_transfer.multitask import evidence, likelihood
from bayes_transfer.multitask.patterns import Patterns
from tests.benchmarks.multitask import calibration
from tests.multitask.simulations import CAUSES, clinics, quick

SIZES = [2, 30, 0, 50]


@pytest.fixture
def problem():
    """Rows, their measurements, and a family of priors with all its parts."""
    rng, task = np.random.default_rng(0), np.repeat(range(4), SIZES)
    rows = np.c_[np.ones(len(task)), rng.normal(size=(len(task), 4))]
    gram = np.array([rows[task == k].T @ rows[task == k] for k in range(4)])
    seen = likelihood.Measurements.of(gram, np.array(SIZES))
    mapping, *roots = rng.normal(size=(3, 4, 4, 4)) / 2
    private, known = (root @ root.mT for root in roots)
    shape = evidence.Shape(np.array([0, 1, 1]), np.eye(4) + 1, mapping, mapping[0], private, known)
    return rows, task, seen, shape


def test_the_evidence_and_posterior_are_those_of_one_large_gaussian(problem):
    rows, task, seen, shape = problem
    prior, noise = shape.prior(np.linspace(-1, 1, shape.free)), np.array([0.5, 1, 2, 1.5])
    shared = prior.mapping.reshape(-1, 4)
    covariance = shared @ prior.size @ shared.T + linalg.block_diag(*prior.covariance)
    design = linalg.block_diag(*(rows[task == k, :-1] for k in range(4)))
    marginal, y = design @ covariance @ design.T + np.diag(noise[task] ** 2), rows[:, -1]
    gain = covariance @ design.T @ np.linalg.inv(marginal)

    fast = evidence.Marginal(seen, prior, noise)
    constant = len(y) * np.log(2 * np.pi) / 2
    assert fast.value - constant == pytest.approx(stats.multivariate_normal(cov=marginal).logpdf(y))
    np.testing.assert_allclose(fast.estimate().mean.ravel(), gain @ y, atol=1e-8)
    blocks = (covariance - gain @ design @ covariance).reshape(4, 4, 4, 4)[range(4), :, range(4)]
    np.testing.assert_allclose(fast.estimate().covariance, blocks, atol=1e-8)


def test_tuning_follows_the_true_gradient(problem, monkeypatch):
    *_, seen, shape = problem
    seen, errors = replace(seen, share=0.7 * seen.share, fixed=seen.fixed + 0.2), []

    def minimize(energy, start, **options):
        at = start + np.random.default_rng(1).normal(size=len(start)) / 2
        slow = optimize.approx_fprime(at, lambda position: energy(position)[0], 1e-6)
        errors.append(np.abs(energy(at)[1] - slow).max())
        return optimize.OptimizeResult(x=start)

    monkeypatch.setattr(evidence.optimize, "minimize", minimize)
    evidence.tune(seen, shape)
    assert errors[0] < 1e-3


def test_the_likelihood_with_gaps_settles_at_the_exact_maximum():
    """Here cells go missing according to the target, which biases weighted least squares."""
    rng = np.random.default_rng(2)
    moments = linalg.block_diag(1, [[1, 0.5], [0.5, 1]])
    x = np.c_[np.ones(4000), rng.multivariate_normal([0, 0], moments[1:, 1:], 4000)]
    y = x @ [0, 1, 2] + rng.normal(size=4000)
    gap = rng.random(4000) < np.where(np.abs(y) > 2, 0.8, 0.1)
    x[gap, 2] = np.nan

    def energy(b):
        filled = np.where(np.isnan(x), x[:, 1:2] / 2, x)
        deviation = np.sqrt(b[3] ** 2 + gap * 0.75 * b[2] ** 2)
        return -stats.norm.logpdf(y, filled @ b[:3], deviation).sum()

    exact = optimize.minimize(energy, np.ones(4)).x
    completion = Patterns.of(np.c_[x, y], np.zeros(4000, int)).complete(moments[None])
    near = likelihood.Estimate(np.ones((1, 3)), np.zeros((1, 3, 3)), np.ones(1))
    for _ in range(20):
        seen = likelihood.measure(completion, near)
        mean = np.linalg.solve(seen.rows[0], seen.values[0])
        near = replace(near, mean=mean[None], noise=np.exp(seen.own_noise()[0]))
    np.testing.assert_allclose(np.r_[mean, near.noise], exact, atol=0.01)
    np.testing.assert_allclose(mean, [0, 1, 2], atol=0.08)


def test_the_posterior_is_that_of_the_plain_model():
    """Under a posterior, the gradient of its log density averages to zero, and its product with
    each parameter to minus one. A shifted or a too narrow posterior fails that.
    """
    model = quick(
        *clinics(labelled=30, missing=0.1), invariant=CAUSES, inference="nuts", draws=1000
    )
    plain, posterior = model.model_, model.idata_["posterior"].to_dataset()
    gradient = plain.compile_dlogp(plain.free_RVs, mode="JAX")
    names = {variable.name: plain.rvs_to_values[variable].name for variable in plain.free_RVs}
    values = {}
    for name, free in names.items():
        drawn = posterior[name].to_numpy().reshape(4000, *posterior[name].shape[2:])
        values[free] = drawn if free == name else np.log(drawn)
    slopes = np.array([gradient({k: v[i] for k, v in values.items()}) for i in range(4000)])
    flat = np.hstack([drawn.reshape(4000, -1) for drawn in values.values()])
    # In whitened coordinates, the mean gradient is the error of the mean in deviations.
    root = np.linalg.cholesky(np.cov(flat.T))
    white, slopes = np.linalg.solve(root, (flat - flat.mean(axis=0)).T).T, slopes @ root
    assert np.abs(slopes.mean(axis=0)).max() < 0.4
    np.testing.assert_allclose((white * slopes).mean(axis=0), -1, atol=0.35)


def test_the_pointwise_likelihood_is_that_of_the_plain_model(regressor):
    few = regressor.idata_.isel(draw=slice(5))
    options = {"extend_inferencedata": False, "progressbar": False}
    plain = pm.compute_log_likelihood(
        few, model=regressor.model_, compile_kwargs={"mode": "FAST_COMPILE"}, **options
    )
    np.testing.assert_allclose(few["log_likelihood"]["y"], plain["y"], rtol=1e-5)


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_leaving_one_out_agrees_with_psis(regressor):
    loo = az.loo(regressor.idata_, pointwise=True)
    by_task = loo.elpd_i.groupby(regressor.idata_["observed_data"]["task_name"]).mean().to_series()
    np.testing.assert_allclose(regressor.check_tasks()["log_score"], by_task, atol=0.06)


@pytest.mark.filterwarnings("ignore:NUTS did not pass")  # These runs are short.
def test_simulation_based_calibration():
    ranks = calibration.ranks(50, missing=0.2, draws=400)
    pvalues = ranks.apply(lambda column: stats.kstest(column, "uniform").pvalue)
    assert pvalues.min() > 0.002
    assert 0.85 < ((ranks - 0.5).abs() <= 0.45).mean(axis=None) < 0.95
