"""Tables from several sites with a known truth, in every family."""

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit, softmax

import bayes_transfer as bt

SLOPES = {"none": 0.0, "small": 0.1, "large": 0.6}
LEVELS = np.array([0, 0.4, -0.3])


def _ordered(eta):
    return -np.diff(expit(eta[:, None] - [-np.inf, -1, 0.3, 1.5, np.inf]), axis=1)


def _several(eta):
    return softmax(np.c_[0 * eta, eta, -0.5 * eta], axis=1)


def _class(rng, chances):
    return (rng.random((len(chances), 1)) > chances.cumsum(axis=1)).sum(axis=1)


def _hurdle_mean(eta):
    return expit(0.5 + eta) * np.exp(eta)


def _censored_mean(eta):
    return eta * stats.norm.cdf(eta) + stats.norm.pdf(eta)


def _lognormal(rng, eta):
    return np.exp(eta + rng.normal(-0.32, 0.8, len(eta)))


def _above(rng, eta):
    return rng.random(len(eta)) < expit(0.5 + eta)


# By name: the family, the target given the linear predictor, and its mean or class probabilities.
OUTCOMES = {
    "normal": ("normal", lambda rng, eta: rng.normal(eta), np.positive),
    "censored": ("tobit", lambda rng, eta: np.maximum(rng.normal(eta), 0), _censored_mean),
    "student": ("student", lambda rng, eta: eta + rng.standard_t(3, len(eta)), np.positive),
    "skewed": ("skewed", lambda rng, eta: eta + rng.gamma(2, 0.7, len(eta)) - 1.4, np.positive),
    "lognormal": ("lognormal", _lognormal, np.exp),
    "gamma": ("gamma", lambda rng, eta: rng.gamma(1.5, np.exp(eta) / 1.5), np.exp),
    "hurdle": (
        "hurdle_lognormal",
        lambda rng, eta: _above(rng, eta) * _lognormal(rng, eta),
        _hurdle_mean,
    ),
    "poisson": ("poisson", lambda rng, eta: rng.poisson(np.exp(eta)), np.exp),
    "negative_binomial": (
        "negative_binomial",
        lambda rng, eta: rng.poisson(rng.gamma(1.5, np.exp(eta + 1) / 1.5)),
        lambda eta: np.exp(eta + 1),
    ),
    "beta": ("beta", lambda rng, eta: rng.beta(6 * expit(eta), 6 * expit(-eta)), expit),
    "bernoulli": ("bernoulli", lambda rng, eta: rng.random(len(eta)) < expit(eta), expit),
    "categorical": ("categorical", lambda rng, eta: _class(rng, _several(eta)), _several),
    "ordinal": (
        "ordinal",
        lambda rng, eta: pd.Categorical(_class(rng, _ordered(eta)), ordered=True),
        _ordered,
    ),
}
CLASSES = ("bernoulli", "categorical", "ordinal")


def sites(outcome, seed=0, count=6, rows=80, spread=0.0):
    """X, y, the sites, and the true effects. The sites' slopes differ by ``spread``."""
    rng, (_, draw, mean) = np.random.default_rng(seed), OUTCOMES[outcome]
    site, slopes = np.repeat(np.arange(count), rows), np.array([*SLOPES.values()])
    x, level = rng.normal(size=(len(site), 3)), rng.integers(3, size=len(site))
    own = rng.normal(slopes, spread, (count, 3))[site]
    rest = rng.normal(0, 0.3, count)[site] + (x * own).sum(axis=1)
    eta = rest + LEVELS[level]
    steps = zip(SLOPES, np.minimum(x.std(axis=0), 1), strict=True)
    truth = {k: (mean(eta + h * SLOPES[k]) - mean(eta)).mean(axis=0) / h for k, h in steps}
    for name, shift in (("ward[b]", LEVELS[1]), ("ward[c]", LEVELS[2])):
        truth[name] = (mean(rest + shift) - mean(rest)).mean(axis=0)
    X = pd.DataFrame(x, columns=[*SLOPES]).assign(ward=np.array([*"abc"])[level])
    return X, pd.Series(draw(rng, eta), name="y"), site, np.ravel([*truth.values()])


def estimator(outcome, tasks=False, **settings):
    kinds = [[bt.InvariantRegressor, bt.InvariantClassifier]]
    kinds.append([bt.MultiTaskRegressor, bt.MultiTaskClassifier])
    quick = {"inference": "laplace", "progressbar": False, "random_state": 0}
    return kinds[tasks][outcome in CLASSES](**quick | settings)
