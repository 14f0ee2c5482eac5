"""Slow, plain versions of what the classical estimators compute."""

from itertools import combinations

import numpy as np
from scipy import stats


def subsets(p):
    return [subset for size in range(p + 1) for subset in combinations(range(p), size)]


def design(X, subset):
    return np.c_[np.ones(len(X)), X[:, list(subset)]]


def residuals(X, y, subset, fitting=slice(None)):
    columns = design(X, subset)
    return y - columns @ np.linalg.lstsq(columns[fitting], y[fitting])[0]


def split(values, groups):
    return [values[groups == name] for name in np.unique(groups)]


def robust_pvalue(errors, groups, inflation=1.0):
    count = len(np.unique(groups))
    location = stats.f_oneway(*split(errors, groups)).statistic / inflation
    spread = stats.f_oneway(*split(abs(errors - errors.mean()), groups)).pvalue
    return min(1, 2 * stats.f.sf(location, count - 1, len(errors) - count), 2 * spread)


def peer_icp(X, y, groups, **options):
    import causalicp

    return causalicp.fit(split(np.c_[X, y], np.asarray(groups)), X.shape[1], **options)


def expectation_maximisation(X, y, target, subset, steps=3000):
    """Section 3.3.1, with a mean: the intercept and slopes of y on X in the ``target`` rows."""
    Z = np.c_[X, y]
    seen = [*subset, X.shape[1]]
    unseen = [j for j in range(X.shape[1]) if j not in subset]
    mean, covariance = Z[target].mean(axis=0), np.cov(Z[target].T, ddof=0)
    for _ in range(steps):
        across = covariance[np.ix_(seen, unseen)]
        gain = np.linalg.solve(covariance[np.ix_(seen, seen)], across)
        Z[np.ix_(~target, unseen)] = mean[unseen] + (Z[~target][:, seen] - mean[seen]) @ gain
        left = covariance[np.ix_(unseen, unseen)] - across.T @ gain
        mean, covariance = Z.mean(axis=0), np.cov(Z.T, ddof=0)
        covariance[np.ix_(unseen, unseen)] += left * np.mean(~target)
    slopes = np.linalg.solve(covariance[:-1, :-1], covariance[:-1, -1])
    return mean[-1] - slopes @ mean[:-1], slopes
