"""The coverage of effect intervals, and simulation-based calibration, in every family."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
import pymc as pm

from bayes_transfer.inference import forward
from tests.regression.simulations import OUTCOMES, estimator, sites


def effect_coverage(outcome, seed):
    """Whether each 90% interval holds the truth. Odd seeds have slopes that differ by site."""
    X, y, site, truth = sites(outcome, seed, spread=0.15 * (seed % 2))
    found = estimator(outcome, draws=500).fit(X, y, site).effects(0.9)
    return ((found["lower"] <= truth) & (truth <= found["upper"])).to_numpy().reshape(5, -1).mean(1)


@cache
def _simulated(outcome):
    """The default priors are scaled to the target, so fixed ones are named."""
    X, y, site, _ = sites(outcome, count=5, rows=40)
    X, family = X[["small", "large"]], OUTCOMES[outcome][0]
    priors = {
        "intercept": pm.Normal.dist(0, 0.3),
        "slope": pm.Normal.dist(0, 0.4),
        "intercept_spread": pm.LogNormal.dist(np.log(0.3), 0.5),
        "slope_spread": pm.LogNormal.dist(np.log(0.1), 0.5),
    }
    if family not in ("poisson", "bernoulli", "categorical", "ordinal"):
        priors["noise"] = pm.LogNormal.dist(np.log(0.4 if family == "beta" else 0.8), 0.2)
        priors["noise_trend"] = pm.Normal.dist(0, 1e-3)
    fit = estimator(outcome, family=family, priors=priors, nonlinear=False, interactions=False)
    return fit, X, site, fit.sample_prior_predictive(X, y, site, draws=200)


def ranks(outcome, seed):
    """One round: the quantile of each true value in the posterior of a table drawn given them."""
    fit, X, site, simulated = _simulated(outcome)
    drawn = simulated.isel(chain=0, draw=seed, missing_dims="ignore")
    y = drawn["prior_predictive"]["y"].to_numpy()
    y = (
        pd.Categorical(y, ordered=True)
        if outcome == "ordinal"
        else y.clip(1e-9, 1 - 1e-9)
        if outcome == "beta"
        else y
    )
    with warnings.catch_warnings(action="ignore"):
        member = fit.set_params(inference="variational", draws=100).fit(X, y, site).members_[0]
    posterior = forward.thinned(member.posterior, 400)
    names = [*fit.priors.keys() - {"noise_trend"}, "environment_intercept"]
    below = {
        n: (posterior[n].to_numpy() < drawn["prior"][n].to_numpy()).mean(axis=(0, 1)) for n in names
    }
    return {f"{name} {i}": rank for name, x in below.items() for i, rank in enumerate(x.flat)}
