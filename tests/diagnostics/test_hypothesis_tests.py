from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.spatial.distance import cdist, pdist

from bayes_transfer.diagnostics import hypothesis_tests
from bayes_transfer.diagnostics.hypothesis_tests import (
    gaussian_features,
    hsic_d_sample_test,
    hsic_test,
    levene_test,
    mmd_test,
)


def kernel(x, y=None, bandwidth=1.0):
    return np.exp(-cdist(x, x if y is None else y, "sqeuclidean") / (2 * bandwidth**2))


def centred(matrix):
    return matrix - matrix.mean(axis=0) - matrix.mean(axis=1)[:, None] + matrix.mean()


@pytest.fixture
def hyppo_tests(monkeypatch):
    """hyppo's HSIC and MMD at bandwidth 1, run as plain Python: compiling them takes longer."""
    dcorr = pytest.importorskip("hyppo.independence.dcorr")
    from hyppo.independence import Hsic
    from hyppo.ksample import MMD

    for name in ("_dcorr", "_dcov", "_center_distmat"):
        monkeypatch.setattr(dcorr, name, getattr(dcorr, name).py_func)
    return Hsic(bias=True, gamma=0.5), MMD(bias=True, gamma=0.5)


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@pytest.mark.parametrize("columns", [1, 3])
def test_hsic_and_mmd_agree_with_hyppo(hyppo_tests, columns):
    """hyppo reports the square root of HSIC as a correlation, and MMD as a multiple of that."""
    x, noise = np.random.default_rng(0).normal(size=(2, 80, columns))
    y, (hsic, mmd) = x**2 + noise, hyppo_tests

    def ours(a, b):
        return hsic_test(a, b, bandwidth=1).statistic

    expected = hsic.statistic(x, y) ** 2
    assert ours(x, y) / np.sqrt(ours(x, x) * ours(y, y)) == pytest.approx(expected, rel=1e-6)

    y, both = y[:40], np.r_[x, y[:40]]
    share = 2 * 80**2 * 40**2 / 120**4
    expected = (mmd.statistic(x, y) / share) ** 2 * np.sqrt(ours(both, both) * 2 * share)
    found = hsic_d_sample_test(both, np.arange(120) < 80, bandwidth=1).statistic
    assert found == pytest.approx(expected, rel=1e-6)
    bias = sum((1 - kernel(part).mean()) / (len(part) - 1) for part in (x, y))
    assert mmd_test(x, y, bandwidth=1).statistic + bias == pytest.approx(expected / share, rel=1e-6)


def test_the_statistics_are_those_of_the_thesis():
    rng = np.random.default_rng(0)
    x, y, groups = rng.normal(size=(70, 1)), rng.standard_t(2, (50, 1)), rng.integers(4, size=120)
    both = np.r_[x, y]
    K = kernel(both, bandwidth=np.median(pdist(both)))
    unbiased = (K[:70, :70].sum() - 70) / (70 * 69) + (K[70:, 70:].sum() - 50) / (50 * 49)
    assert mmd_test(x, y).statistic == pytest.approx(unbiased - 2 * K[:70, 70:].mean(), abs=1e-8)
    expected = np.mean(centred(K) * (groups[:, None] == groups))
    assert hsic_d_sample_test(both, groups).statistic == pytest.approx(expected, abs=1e-9)


def test_the_null_mean_and_variance_are_those_of_all_permutations():
    x, codes = np.random.default_rng(0).normal(size=(7, 2)), np.array([0, 0, 0, 0, 1, 1, 2])
    K, features = centred(kernel(x)), gaussian_features(x, 1)
    totals = [K[np.equal.outer(order, order)].sum() for order in permutations(codes)]
    labels = hypothesis_tests._Traces.of_labels(np.bincount(codes))
    indicators = np.eye(3)[codes] - np.bincount(codes) / 7
    np.testing.assert_allclose(labels, hypothesis_tests._Traces.of_features(indicators))
    values = hypothesis_tests._Traces.of_features(features - features.mean(axis=0))
    moments = hypothesis_tests._shuffled_moments(values, labels, 7)
    np.testing.assert_allclose(moments[:2], [np.mean(totals), np.var(totals)])


@pytest.mark.parametrize(("columns", "strength"), [(1, 0.15), (1, 0.3), (5, 0.2)])
def test_the_pvalue_is_that_of_shuffling(columns, strength):
    rng = np.random.default_rng(1)
    x, noise = rng.normal(size=(2, 60, columns))
    y = noise + strength * x
    K, L = centred(kernel(x, bandwidth=1.5)), kernel(y, bandwidth=1.5)
    orders = [rng.permutation(60) for _ in range(10_000)]
    expected = np.mean([np.sum(K * L[order][:, order]) >= np.sum(K * L) for order in orders])
    assert hsic_test(x, y, bandwidth=1.5).pvalue == pytest.approx(expected, rel=0.1, abs=0.01)


def test_level_and_power_with_heavy_tails():
    rng, groups = np.random.default_rng(0), np.repeat([0, 1, 2], [10, 30, 60])
    null = np.array([hsic_d_sample_test(x, groups).pvalue for x in rng.standard_t(2, (400, 100))])
    assert 0.02 <= np.mean(null < 0.05) <= 0.08
    # The same mean and variance, in another shape.
    assert mmd_test(rng.normal(size=300), rng.choice([-1, 1], 300)).pvalue < 0.01


def test_the_factor_is_thin_and_accurate_on_many_rows():
    x = np.random.default_rng(0).standard_t(3, (20_000, 1))
    features = gaussian_features(x, 1)
    assert features.shape[1] < 150
    np.testing.assert_allclose(features[:200] @ features.T, kernel(x[:200], x), atol=1e-3)


def test_units_order_ties_and_constants():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(100, 2)), rng.random(100) < 0.1
    expected = hsic_test(x, y)
    np.testing.assert_allclose(hsic_test(x[::-1] * [1e-8, 1e8], y[::-1]), expected, rtol=1e-5)
    np.testing.assert_allclose(hsic_test(np.float32(x), y), expected, rtol=1e-4)
    assert hsic_test(y, y).pvalue < 1e-6
    assert hsic_test(x, np.full(100, 0.1)) == (0, 1)
    table = pd.DataFrame(x + np.array([0, 9]), columns=["a", "b"])
    assert mmd_test(table[:50], table[50:][["b", "a"]]) == mmd_test(table[:50], table[50:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: hsic_test(x, np.where(x == 3, np.nan, x)), r"y holds NaN .* rows \[3\]"),
        (lambda x: hsic_test(x, x[1:]), "one pair per row"),
        (lambda x: hsic_test(x[:3], x[:3]), "at least 4 rows"),
        (lambda x: hsic_test(x, x, bandwidth=0), "bandwidth"),
        (lambda x: mmd_test(x, x[:1]), "two rows each"),
        (lambda x: mmd_test(x, x.astype(str)), "y must be numeric"),
        (lambda x: hsic_d_sample_test(x, ["a"] * 8), "single value 'a'"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.arange(8.0))


@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
def test_levene_matches_scipy(unit):
    rng = np.random.default_rng(0)
    parts = [rng.normal(k, 1 + k / 5, size) for k, size in enumerate((2, 40, 90))]
    groups, order = np.repeat(["NA", "b", "c"], (2, 40, 90)), rng.permutation(132)
    found = levene_test(unit * np.concatenate(parts)[order], groups[order])
    np.testing.assert_allclose(found, stats.levene(*parts, center="mean"), rtol=1e-9)


def test_constant_values_are_no_evidence():
    assert levene_test(np.full(9, 0.1), np.arange(9) % 3).pvalue == 1
    assert levene_test([0.1, 0.3] * 6, np.arange(12) // 4).pvalue == pytest.approx(1)


def test_several_columns_are_refused():
    with pytest.raises(ValueError, match="one column"):
        levene_test(np.eye(4), [0, 0, 1, 1])
