"""Sampling, encoding, gaps and moments."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayes_transfer.data.columns import Schema
from bayes_transfer.data.tables.moments import Moments
from bayes_transfer.data.tables.sites import SiteTable, sample_ranks
from bayes_transfer.regression.design.encoding import Encoding
from bayes_transfer.regression.design.gaps import Joint, Patterns, complete_rows

COVARIANCE = np.array([[1, 0.8, 0.3], [0.8, 1, 0.1], [0.3, 0.1, 1]])


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 200), min_size=1, max_size=8), st.integers(8, 900))
def test_a_sample_fills_its_limit_and_keeps_small_groups_whole(sizes, limit):
    taken = np.array([len(set(ranks)) for ranks in sample_ranks(np.array(sizes), limit)])
    assert min(sum(sizes), limit - len(sizes)) <= taken.sum() <= limit
    assert (taken == np.minimum(sizes, taken.max())).all()


def test_labels_match_however_they_are_typed():
    X = pd.DataFrame({"code": pd.Categorical([10, 2, 2, 10])})
    table = SiteTable.read(X, [1, 2, 3, 4], ["é", "e\u0301 ", 7, 7.0])
    assert table.sites == ["7", "é"] and table.schema.levels == [["2", "10"]]
    new = pd.DataFrame({"code": [10.0, "2", None]})
    np.testing.assert_equal(table.schema.values(new)[:, 0], [1, 0, np.nan])


def test_gaps_get_the_gaussian_conditional():
    mean = np.array([1.0, 1, 2, 3])
    moments = np.outer(mean, mean) + np.pad(COVARIANCE, (1, 0))
    X = np.array([[1, np.nan, np.nan, 5.0], [1, 0, 0, 0], [1, *[np.nan] * 3]])
    completion, order = complete_rows(X, np.zeros(3, int), moments[None])
    expected = np.array([[1, 1.6, 2.2, 5], [1, 0, 0, 0], mean])
    np.testing.assert_allclose(completion.filled, expected[order])
    left = COVARIANCE[:2, :2] - np.outer(COVARIANCE[:2, 2], COVARIANCE[:2, 2])
    for batch, covariance in zip(completion.blocks, (left, COVARIANCE), strict=True):
        np.testing.assert_allclose(batch.covariance[0], covariance)


def test_em_recovers_the_gaussian_when_gaps_depend_on_other_columns():
    X = np.random.default_rng(0).multivariate_normal(np.zeros(3), COVARIANCE, 4000)
    X[X[:, 1] > 0.5, 0] = np.nan
    (moments,) = Joint.fit(Patterns.of(np.c_[np.ones(4000), X], np.zeros(4000, int)), 1).moments
    np.testing.assert_allclose(moments[0, 1:], 0, atol=0.05)
    np.testing.assert_allclose(moments[1:, 1:], COVARIANCE, atol=0.07)


def test_curves_fit_a_smooth_bend_and_stay_level_beyond_the_data():
    x = np.random.default_rng(0).uniform(-2, 2, (3000, 1))
    encoding = Encoding.learn(x, Schema(["x"], [None], True)).with_curves(x).with_gaps(x)
    design, bend = encoding.design(encoding.terms(x)), np.sin(2 * x[:, 0])
    assert np.std(design @ np.linalg.lstsq(design, bend)[0] - bend) < 0.02
    np.testing.assert_allclose(np.corrcoef(design[:, 1:].T), np.eye(7), atol=0.01)
    far = encoding.terms(np.array([[5.0], [500]]))
    assert (far[0, 1:] == far[1, 1:]).all() and far[1, 0] > far[0, 0]


def test_moments_add_up_and_give_least_squares():
    rng = np.random.default_rng(0)
    design, y, group = rng.normal(size=(60, 4)), rng.normal(size=60), rng.integers(2, size=60)
    design[:, 0], design[:, 3] = 1, design[:, 2]
    first, second = (
        Moments.of(design[s], y[s], group[s], 2) for s in np.split(np.arange(60), [25])
    )
    squares, ranks = (first + second).settled().least_squares()
    assert ranks.tolist() == [3, 3]
    assert squares[1] == pytest.approx(np.linalg.lstsq(design[group == 1, :3], y[group == 1])[1][0])
