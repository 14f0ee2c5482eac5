"""Ten textbook models, each with a trait that can trouble a sampler."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

MODELS = {}


def textbook(define):
    def build():
        with pm.Model() as model:
            define(np.random.default_rng(0))
        return model

    MODELS[define.__name__] = build


@textbook
def eight_schools(rng):
    effect = pm.Normal("mean", 0, 5) + pm.HalfCauchy("spread", 5) * pm.Normal("z", shape=8)
    errors = [15, 10, 16, 11, 9, 11, 10, 18]
    pm.Normal("y", effect, errors, observed=[28, 8, -3, 7, -1, 1, 18, 12])


@textbook
def centred_hierarchy(rng):
    group = np.arange(120) % 12
    means = pm.Normal("means", pm.Normal("mean", 0, 5), pm.HalfNormal("spread", 3), shape=12)
    y = 2 * rng.normal(size=12)[group] + rng.normal(size=120)
    pm.Normal("y", means[group], pm.HalfNormal("noise", 2), observed=y)


@textbook
def regression_in_wild_units(rng):
    X = (rng.normal(size=(60, 3)) + rng.normal(size=(60, 1))) * [1e-3, 1, 1e3]
    slopes = pm.Normal("slopes", 0, [1e4, 10, 1e-2])
    y = X @ [500, 1, 0.002] + 300 + rng.normal(size=60)
    pm.Normal("y", pm.Normal("level", 0, 1e3) + X @ slopes, pm.HalfNormal("noise", 5), observed=y)


@textbook
def separated_logistic(rng):
    x = rng.normal(size=20)
    weights = pm.StudentT("weights", 7, sigma=2.5, shape=2)
    pm.Bernoulli("y", logit_p=weights[0] + weights[1] * x, observed=x > 0)


@textbook
def robust_location(rng):
    y = rng.standard_t(3, 40)
    nu, scale = pm.Gamma("nu", 2, 0.1), pm.HalfNormal("scale", 2)
    pm.StudentT("y", nu, mu=pm.Normal("location", 0, 10), sigma=scale, observed=y)


@textbook
def overdispersed_counts(rng):
    x = rng.normal(size=80)
    weights, y = pm.Normal("weights", 0, 2, shape=2), rng.poisson(rng.gamma(2, np.exp(1 + x) / 2))
    mean = pt.exp(weights[0] + weights[1] * x)
    pm.NegativeBinomial("y", mu=mean, alpha=pm.Exponential("alpha", 0.2), observed=y)


@textbook
def correlations(rng):
    y = rng.normal(size=(30, 3)) + rng.normal(size=(30, 1))
    factor, *_ = pm.LKJCholeskyCov("factor", 2, 3, pm.Exponential.dist(1, shape=3))
    pm.MvNormal("y", np.zeros(3), chol=factor, observed=y)


@textbook
def shares(rng):
    pm.Multinomial("y", 20, pm.Dirichlet("shares", np.ones(4)), observed=[12, 7, 1, 0])


@textbook
def ordered_mixture(rng):
    y = rng.normal(size=100) + rng.choice([-2, 2], 100, p=[0.3, 0.7])
    ordered = pm.distributions.transforms.ordered
    means = pm.Normal("means", 0, 3, shape=2, transform=ordered, initval=[-1, 1])
    pm.NormalMixture("y", pm.Dirichlet("w", [2, 2]), means, pm.HalfNormal("sd", 2), observed=y)


@textbook
def stochastic_volatility(rng):
    y = rng.normal(size=300) * np.exp(np.cumsum(0.1 * rng.normal(size=300)))
    path = pt.cumsum(pm.HalfNormal("step", 0.2) * pm.Normal("shocks", shape=300))
    pm.Normal("y", 0, pt.exp(pm.Normal("level") + path), observed=y)
