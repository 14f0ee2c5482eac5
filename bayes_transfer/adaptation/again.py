"""Adapt an adapted fit: its priors stay, and the likelihood of its rows is read from its draws.

A Gaussian in the posterior's place would lose the prior's long tails, and so hold back a slope that
only later rows show to be unlike the network's. The rows' own cross-products may not be shared.
"""

from dataclasses import replace

import numpy as np

from bayes_transfer.regression.model.hierarchy import NONE, Hierarchy


def extended(prior: Hierarchy, carry: np.ndarray, variance: np.ndarray) -> Hierarchy:
    """The prior of the coefficients times ``carry``, which selects them, with more ``variance``."""
    mean, root = prior.mean @ carry, np.eye(len(carry)) if prior.root is None else prior.root
    root = carry.T @ (prior.deviation[:, None] * root)
    common = Hierarchy.correlated(mean, root @ root.T + np.diag(variance))
    return replace(
        prior,
        origin=mean,
        mean=mean,
        deviation=common.deviation,
        shrunk_by=(prior.shrunk_by - NONE) @ carry.astype(int) + NONE,
        loadings=prior.loadings @ carry,
        root=None if prior.root is None else common.root,
    )


def likelihood(
    prior: Hierarchy, posterior: Hierarchy, drawn: np.ndarray, logs: np.ndarray
) -> np.ndarray:
    """The `Regression.earlier_rows` that take the ``prior`` to draws of the site's coefficients.

    ``posterior`` holds the draws' mean and covariance, and ``logs`` their hyperparameters. By
    Stein's identity, the gradient of the log posterior has mean zero, and its covariance with the
    coefficients is minus the identity. What the prior's gradient leaves of those is the rows'.
    """
    white, (count, size) = (drawn - posterior.mean) @ posterior.whitener.T, drawn.shape
    gradient = _gradient(prior, drawn, logs) @ np.linalg.inv(posterior.whitener)
    products = gradient.T @ white / count
    information, axes = np.linalg.eigh(np.eye(size) + (products + products.T) / 2)
    score, error = -gradient.mean(axis=0) @ axes, 2 * np.sqrt(size / count)
    # Below its Monte Carlo error, the information is better estimated by the squared score.
    root = np.sqrt(np.where(information > error, information, (score**2).clip(1e-12, error)))
    x = (axes * root).T @ posterior.whitener
    return np.c_[x, x @ posterior.mean + score / root]


def _gradient(prior: Hierarchy, drawn: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """That of the log prior of the site's coefficients, given each draw's hyperparameters."""
    deviation, scales = prior.scales(logs)
    if prior.root is None:
        return (prior.mean - drawn) / deviation**2
    white, loadings = (drawn - prior.mean) @ prior.whitener.T, prior.loadings[0] @ prior.whitener.T
    gram, pulls = loadings @ loadings.T, zip(scales[:, 0], white @ loadings.T, strict=True)
    departures = np.array([np.linalg.solve(gram + np.diag(s**-2), pull) for s, pull in pulls])
    return (departures @ loadings - white) @ prior.whitener
