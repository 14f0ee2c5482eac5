"""The statistics by pattern, and the Gaussians that fill gaps, against slow references."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bayes_transfer.regression.design.gaps import Joint, Patterns, complete_rows

seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)


def gaussian(rng, width):
    root = rng.normal(size=(width, width)) + 2 * np.eye(width)
    return rng.normal(size=width), root @ root.T / width + 0.1 * np.eye(width)


def moments_of(mean, covariance):
    return np.pad(covariance, (1, 0)) + np.outer(np.r_[1, mean], np.r_[1, mean])


def conditional(row, mean, covariance):
    """The textbook formula, one row at a time."""
    known = ~np.isnan(row)
    gain = covariance[:, known] @ np.linalg.inv(covariance[np.ix_(known, known)])
    return mean + gain @ (row - mean)[known], covariance - gain @ covariance[known]


@seeded
@given(st.integers(0, 999), st.integers(2, 120), st.integers(1, 10), st.floats(0, 0.8))
def test_patterns_hold_all_that_the_rows_do(seed, count, width, missing):
    rng = np.random.default_rng(seed)
    laws, task = [gaussian(rng, width) for _ in range(3)], rng.integers(3, size=count)
    values = np.where(rng.random((count, width)) < missing, np.nan, rng.normal(size=(count, width)))
    rows, moments = np.c_[np.ones(count), values], np.array([moments_of(*law) for law in laws])
    slow = [conditional(row, *laws[k]) for row, k in zip(values, task, strict=True)]
    expected = np.zeros_like(moments)
    np.add.at(expected, task, [moments_of(*law) for law in slow])

    patterns = Patterns.of(rows, task)
    assert np.bincount(patterns.owner).max() <= width + 1
    np.testing.assert_allclose(
        patterns.complete(moments).gram(patterns.site, 3), expected, atol=1e-7
    )
    completion, order = complete_rows(rows, task, moments)
    np.testing.assert_allclose(completion.filled[:, 1:], [slow[i][0] for i in order], atol=1e-8)


def test_the_gaussians_are_learnt_when_gaps_depend_on_what_was_seen():
    rng = np.random.default_rng(0)
    mean, covariance = gaussian(rng, 4)
    values = rng.multivariate_normal(mean, covariance, 40_000)
    values[values[:, 0] > mean[0], 1] = np.nan
    values[:, 2:][rng.random((len(values), 2)) < 0.3] = np.nan
    joint = Joint.fit(Patterns.of(np.c_[np.ones(len(values)), values], np.arange(40_000) % 2), 2)
    np.testing.assert_allclose(joint.moments.mean(axis=0), moments_of(mean, covariance), atol=0.06)


def test_a_column_that_few_rows_have_is_still_related_to_the_rest():
    """Plain EM would need thousands of steps to move the slope from zero."""
    rng = np.random.default_rng(1)
    x, task = rng.normal(size=20_100), np.repeat([0, 1], [20_000, 100])
    rare = np.where(task == 1, 0.8 * x + 0.6 * rng.normal(size=len(x)), np.nan)
    joint = Joint.fit(Patterns.of(np.c_[np.ones(len(x)), x, rare], task), 2)
    np.testing.assert_allclose(joint.moments[:, 1, 2] / joint.moments[:, 1, 1], 0.8, atol=0.15)
    assert joint.mean_variance[0, 2] > 20 * joint.mean_variance[1, 2]
