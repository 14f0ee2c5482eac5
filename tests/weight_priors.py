"""Every kind of weight prior, small base weights for them, and simulation-based calibration."""

import warnings
from itertools import product

import numpy as np
import pymc as pm
from scipy import special, stats

import bayes_transfer as bt
from bayes_transfer.fewshot import fitting
from bayes_transfer.fewshot.model.builder import Task
from bayes_transfer.fewshot.model.posing import Posed
from bayes_transfer.inference.changes import Changes
from bayes_transfer.inference.options import Options

COVARIANCES = ("isotropic", "diagonal", "full")
CLASSES, WIDTH = 3, 9


def heavy_tails(weights):
    scale = pm.HalfNormal("scale", weights.std())
    return pm.StudentT.dist(nu=5, mu=weights.mean(axis=0), sigma=scale)


def every_prior():
    gaussians = product(COVARIANCES, ("mle", "map", "integrated"))
    mixtures = product((3, "superclasses"), COVARIANCES)
    return {
        **{f"gaussian-{c}-{e}": bt.fewshot.GaussianPrior(c, e) for c, e in gaussians},
        **{f"mixture-{k}-{c}": bt.fewshot.MixturePrior(k, c) for k, c in mixtures},
        **{f"laplace-{c}": bt.fewshot.LaplacePrior(c) for c in COVARIANCES[:2]},
        "custom": bt.fewshot.CustomPrior(heavy_tails),
    }


def base_weights(classes=24, width=WIDTH, separation=1.0, seed=0):
    """Three superclasses of unequal size and spread, with correlated features."""
    rng, groups = np.random.default_rng(seed), np.array([0, 0, 0, 1, 1, 2])[np.arange(classes) % 6]
    mixing = np.eye(width) + rng.normal(size=(width, width)) / width**0.5 / 2
    noise = rng.normal(size=(classes, width)) @ mixing * np.array([0.5, 0.7, 0.9])[groups, None]
    return 0.3 + noise + separation * rng.normal(size=(3, width))[groups], groups


def small_task():
    """Fewer labelled rows than features, so that part of the weights is not sampled."""
    rng = np.random.default_rng(1)
    X, new = 0.4 * rng.normal(size=(2, 6, WIDTH))
    return X, np.arange(6) % CLASSES, new


def log_likelihood(weights, X, labels):
    """Of weights (..., class, feature)."""
    return special.log_softmax(weights @ X.T, axis=-2)[..., labels, np.arange(len(X))].sum(axis=-1)


def calibration_p_values(prior, simulations):
    """Talts et al. (2018): tests of uniform ranks, plain and folded, of several quantities."""
    rng, ranks, (X, _, new) = np.random.default_rng(0), [], small_task()
    options = Options(draws=125, progressbar=False)
    for truth in prior.sample(simulations * CLASSES, rng).reshape(simulations, CLASSES, WIDTH):
        labels = (truth @ X.T + rng.gumbel(size=(CLASSES, len(X)))).argmax(axis=0)
        rows = {"design": X, "offsets": np.zeros((len(X), CLASSES)), "labels": labels}
        with warnings.catch_warnings(action="ignore", category=bt.ConvergenceWarning):
            drawn = fitting.fit(Posed(Task(rows), None, None, prior), {}, Changes(), options, rng)[
                1
            ]
        weights = np.concatenate([truth[None], drawn[::5]])
        quantities = [
            log_likelihood(weights, X, labels),
            weights[:, 0, 0],
            (weights[:, 1] - weights[:, 2]) @ new[0],
            np.square(weights).sum(axis=(1, 2)),
        ]
        ranks.append([((q[1:] < q[0]).sum() + rng.random()) / len(q) for q in quantities])
    ranks = np.array(ranks)
    return stats.kstest(np.hstack([ranks, abs(2 * ranks - 1)]), "uniform").pvalue
