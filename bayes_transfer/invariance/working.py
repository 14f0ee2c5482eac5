"""Any family as least squares, so that the posterior over sets stays in closed form."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import linalg, special

from bayes_transfer.data.tables.moments import Moments
from bayes_transfer.invariance.evidence import SetFits
from bayes_transfer.regression.design.terms import PRODUCT
from bayes_transfer.regression.model.families import Normal
from bayes_transfer.regression.variational.approximation import Approximation, Problem
from bayes_transfer.regression.variational.expansion import Block


def set_columns(
    problem: Problem, full: Approximation, searched: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The design of the ``searched`` predictors, and its columns' parents as positions among them.

    Each interaction is one column: the function that the fit on all predictors found. A factor is
    coded by orthonormal contrasts, so that its reference level does not matter.
    """
    terms, x = problem.design.terms, full.batch.x
    coefficients = full.common[: full.regression.n_linear].reshape(-1, x.shape[1])
    columns, parents = [x[:, : terms.n_main].copy()], terms.parents[: terms.n_main - 1]
    for j in np.unique(terms.encoding.source[terms.encoding.level >= 0]):
        own = 1 + np.flatnonzero(terms.encoding.source == j)
        columns[0][:, own] = terms.margin(x[:, 1:], j, PRODUCT) @ linalg.helmert(len(own) + 1).T
    pairs = terms.interactions
    for pair in pairs:
        own = 1 + np.flatnonzero((terms.parents == pair).all(axis=1))
        function = x[:, own] @ np.linalg.svd(coefficients[:, own])[2][0]
        columns.append(function[:, None] / (function.std() or 1))
    parents = np.r_[parents, pairs]
    kept = np.isin(parents, searched).all(axis=1)
    return np.hstack(columns)[:, np.r_[True, kept]], np.searchsorted(searched, parents[kept])


def set_fits(near: Approximation, x: np.ndarray, parents: np.ndarray, used: np.ndarray) -> SetFits:
    """The cross-products of the ``used`` rows of ``x`` and a working response ``near`` a fit.

    A continuous target is replaced by its fitted value plus one of `_residuals`. Any other
    gets the working response of iteratively reweighted least squares. Repeated measures are
    decorrelated.
    """
    regression, expansion, estimate = near.regression, near.expansion, near.estimate
    family, outputs, rows = regression.family, regression.outputs, near.batch.rows
    weights = expansion.information[:, :outputs, :outputs] * used[:, None, None]
    linear = np.transpose(expansion.local.linear) - np.eye(outputs)[0] * family.centre
    count = np.bincount(rows.site, used, len(estimate.mean) - 1)
    groups = estimate.groups and replace(estimate.groups, mean=0 * estimate.groups.mean)
    expansion = replace(expansion, estimate=replace(estimate, groups=groups), information=weights)
    if family.continuous:
        residual = _residuals(near)
        z = np.c_[x, (linear[:, 0] + residual) / family.scale]
        expansion = replace(expansion, gradient=0 * linear, blocks=[Block(0, z, 0)])
        gram = expansion.quadratic()[0].information[:-1]
        gram *= np.exp(2 * estimate.mean[:-1, regression.n_linear, None, None])
        return SetFits(Moments(gram[count > 0], count[count > 0]).settled(), parents)

    pull = np.matvec(weights, linear) + expansion.gradient[:, :outputs] * used[:, None]
    blocks = [Block(j, x * family.scale, j * x.shape[1]) for j in range(outputs)]
    quadratic = replace(expansion, gradient=pull, blocks=blocks).quadratic()[0]
    xx, xy = quadratic.information[:-1], quadratic.gradient[:-1]
    yy = np.vecdot(xy, np.matvec(np.linalg.pinv(xx, 1e-12, hermitian=True), xy)) + count
    gram = np.block([[xx, xy[..., None]], [xy[:, None], yy[:, None, None]]])
    parents = np.tile(np.r_[[[-1, -1]], parents], (outputs, 1))[1:]
    return SetFits(Moments(gram[count > 0], count[count > 0]).settled(), parents, unit_noise=True)


def _residuals(near: Approximation) -> np.ndarray:
    """Residuals whose sites' variances differ by chance no more than those of normal noise do.

    The normal family winsorises its own at three standard deviations, and draws its sites' log
    variances together by Box's correction for kurtosis. Other families get their normal scores.
    """
    family, local, rows = near.regression.family, near.expansion.local, near.batch.rows
    roots = np.sqrt(near.expansion.information[:, 0, 0])
    if not isinstance(family, Normal):
        ranks = family.cdf(rows.target, *family.parameters(local))
        return special.ndtri(ranks.clip(1e-9, 1 - 1e-9)) / roots
    scores = (rows.target - local.linear[0]) * roots
    for _ in range(5):
        scores = scores.clip(-3 * scores.std(), 3 * scores.std())
    residuals = (scores - scores.mean()) / (scores.std() + 1e-300) / roots
    noise = np.exp(near.estimate.mean[rows.site, near.regression.n_linear])
    squares = (residuals * roots * noise) ** 2 + (1e-9 * family.scale) ** 2
    own = (np.bincount(rows.site, squares) / np.bincount(rows.site).clip(1))[rows.site]
    kurtosis = max(np.mean((squares / own) ** 2), 3)
    return residuals * (squares.mean() / own) ** ((1 - np.sqrt(2 / (kurtosis - 1))) / 2)
