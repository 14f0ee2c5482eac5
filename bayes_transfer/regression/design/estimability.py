"""Which terms' effects the rows can tell within sites, which only between them, and which not."""

from __future__ import annotations

import numpy as np

from bayes_transfer.data.tables.moments import within
from bayes_transfer.regression.design.observations import Observations
from bayes_transfer.regression.design.terms import Terms

BETWEEN, NOT_ESTIMABLE = "between sites", "not estimable"


def notes(terms: Terms, rows: Observations, classes: bool) -> np.ndarray:
    """For each straight term, one of those two notes or none."""
    x = terms.encoding.terms(rows.values[:, terms.kept])[:, : terms.n_straight - 1]
    measured, outcomes = ~np.isnan(x), len(np.unique(rows.target)) if classes else 2
    unseen = [len(np.unique(rows.target[known])) < outcomes for known in measured.T]
    site, between = rows.site, np.zeros(x.shape[1], bool)
    for j, known in enumerate(measured.T):
        between[j] = known.any() and np.ptp(within(x[known, j, None], site[known])) < 1e-9
    aliased = np.zeros_like(between)
    # Few complete rows have linear relations by chance, and so do more predictors than rows.
    complete = measured.all(axis=1)
    if enough := complete.sum() > max(2 * x.shape[1] + len(np.unique(site)), len(x) / 4):
        x, site = x[complete], site[complete]
        varies = np.ptp(x, axis=0) > 0
        aliased = _aliased(x - x.mean(axis=0)) & varies
        between |= _aliased(within(x, site)) & varies & complete.all()
    if enough and between.any():
        # If they leave no two sites to compare, they cannot be told from the sites' own levels.
        lost = np.linalg.matrix_rank(x - x.mean(axis=0)) - np.linalg.matrix_rank(within(x, site))
        aliased |= between & (lost >= len(np.unique(site)) - 1)
    return np.where(aliased | unseen, NOT_ESTIMABLE, np.where(between, BETWEEN, ""))


def _aliased(x: np.ndarray) -> np.ndarray:
    """Which columns are linear combinations of the others."""
    values, vectors = np.linalg.eigh(x.T @ x)
    return (vectors[:, values < 1e-10 * len(x)] ** 2).sum(axis=1) > 1e-6
