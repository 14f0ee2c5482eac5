"""Tables with a known truth, and draws from the models' priors."""

import warnings

import numpy as np
import pandas as pd

import bayes_transfer as bt
from bayes_transfer.data.tables.moments import Moments
from bayes_transfer.invariance.gaussian import PRIOR_DEGREES, GaussianEvidence
from bayes_transfer.invariance.hierarchy import COEFFICIENT_SCALE, PRIORS
from bayes_transfer.invariance.sets import enumerate_sets
from bayes_transfer.invariance.varying import Varying
from bayes_transfer.invariance.weighting import Pilot


def clinic(seed=0, rows=300, gains=(1.5, 0.4, -0.8), noise=None, binary=False):
    """``y = 2 dose - age + ward`` plus unit noise. ``marker`` follows y, by each site's gain."""
    rng = np.random.default_rng(seed)
    site = np.repeat(np.arange(len(gains)), rows)
    n = len(site)
    ward = rng.integers(3, size=n)
    dose, age = rng.normal(0.3 * site, 1 + 0.2 * site), rng.normal(size=n)
    y = 2 * dose - age + np.array([0, 1.5, -1.5])[ward]
    if binary:
        y = (y + rng.logistic(size=n) > 0).astype(int)
    else:
        y = y + (rng.normal(size=n) if noise is None else noise(rng, n))
    X = pd.DataFrame(
        {
            "dose": dose,
            "age": age,
            "ward": np.array(["a", "b", "c"])[ward],
            "marker": np.array(gains)[site] * y * (2 if binary else 1) + rng.normal(size=n),
            "lucky": rng.normal(size=n),
        }
    )
    return X, pd.Series(y, name="y"), pd.Series([f"site {s}" for s in site], name="site")


def quick(X, y, environment, kind=bt.InvariantRegressor, **settings):
    """A fit whose sets and point predictions are those of the default one."""
    settings = {"inference": "map", "random_state": 0} | settings
    return kind(**settings).fit(X, y, environment=environment)


def roles_from_the_prior(rng, predictors=3, environments=3, rows=8):
    """Draw roles and data as `sets` describes; return the true roles and their posterior."""

    def mechanism(parents, degrees):
        deviation = np.sqrt(1 / rng.chisquare(degrees))
        weights = deviation * rng.normal(size=1 + len(parents))
        return lambda z: z[:, [0, *parents]] @ weights + deviation * rng.normal(size=rows)

    roles = rng.integers(3, size=predictors)
    invariant, stable, unstable = (1 + np.flatnonzero(m) for m in (roles < 1, roles < 2, roles > 1))
    shared, order, blocks = mechanism(invariant, PRIOR_DEGREES), [*stable, -1, *unstable], []
    for _ in range(environments):
        z = np.ones((rows, predictors + 2))
        for i, column in enumerate(order):
            z[:, column] = (shared if column == -1 else mechanism(order[:i], PRIOR_DEGREES + i))(z)
        blocks.append(z.T @ z)
    moments = Moments(np.array(blocks), np.full(environments, float(rows)))
    evidence = GaussianEvidence(moments, np.arange(predictors), np.eye(predictors + 2), 1.0)
    return np.eye(3)[roles], enumerate_sets(evidence).roles


def ranks_from_the_prior(rng, sizes=(2, 12, 40), terms=2):
    """One round of simulation-based calibration: each true value's quantile in its posterior."""
    count, group = len(sizes), np.repeat(np.arange(len(sizes)), sizes)
    truth = {name: rng.lognormal(np.log(median), width) for name, (median, width) in PRIORS.items()}
    truth["intercept"] = rng.normal(0, COEFFICIENT_SCALE)
    truth["slope"] = rng.normal(0, COEFFICIENT_SCALE, terms)
    truth["environment_intercept"] = rng.normal(
        truth["intercept"], truth["intercept_spread"], count
    )
    truth["environment_slope"] = rng.normal(truth["slope"], truth["slope_spread"], (count, terms))
    truth["environment_noise"] = rng.lognormal(np.log(truth["noise"]), truth["noise_spread"], count)
    X = rng.normal(size=(len(group), terms)) + rng.normal(size=(count, terms))[group]
    mean = truth["environment_intercept"][group] + (X * truth["environment_slope"][group]).sum(1)
    y = rng.normal(mean, truth["environment_noise"][group])

    moments = Moments.of(np.c_[np.ones(len(y)), X], y, group, count).settled()
    pilot = Pilot(np.zeros((count, terms + 1)), np.ones(count), np.inf, binary=False)
    varying = Varying.of(moments, pilot.refitted(moments, np.ones(terms, bool)), unit=1.0)
    coords = {"term": np.arange(terms), "environment": np.arange(count)}
    with warnings.catch_warnings(action="ignore", category=bt.ConvergenceWarning):
        posterior = varying.sample(coords, 0.0, 1.0, rng, draws=250, progressbar=False)["posterior"]
    return {
        f"{name} {i}": rank
        for name, value in truth.items()
        for i, rank in enumerate((posterior[name].to_numpy() < value).mean(axis=(0, 1)).flat)
    }
