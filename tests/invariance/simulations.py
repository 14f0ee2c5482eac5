"""Tables with a known truth, and draws from the models' priors."""

import numpy as np
import pandas as pd

import bayes_transfer as bt
from bayes_transfer.data.tables.moments import Moments
from bayes_transfer.invariance.evidence import PRIOR_DEGREES, GaussianEvidence
from bayes_transfer.invariance.sets import enumerate_sets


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
    """A fit whose sets and weights are those of the default one."""
    settings = {"inference": "laplace", "random_state": 0} | settings
    return kind(**settings).fit(X, y, environment=environment)


def own(owner):
    """The parents of main terms."""
    return np.c_[owner, owner]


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
    evidence = GaussianEvidence(moments, own(np.arange(predictors)), np.eye(predictors + 2), 1.0)
    return np.eye(3)[roles], enumerate_sets(evidence).roles
