"""The shared-work fits and tests against one plain regression per set."""

import numpy as np
import pytest
from scipy import stats

from bayes_transfer.diagnostics.hypothesis_tests import hsic_d_sample_test
from bayes_transfer.invariance.classical import least_squares
from bayes_transfer.invariance.classical.scoring import LinearScorer
from bayes_transfer.invariance.simulators import simulate_environments
from tests.invariance.classical import references


def problem(seed, rows=60):
    data = simulate_environments(3, rows, n_causes=2, n_effects=2, random_state=seed)
    rng, codes = np.random.default_rng(seed), np.repeat(np.arange(3), rows)
    order = rng.permutation(3 * rows)[: int(2.5 * rows)]
    X = data.X.to_numpy() + 0.3 * codes[:, None]
    return X[order], data.y.to_numpy()[order], codes[order], rng.random(len(order)) < 0.6


def slow_pvalue(test, X, errors, codes, held, subset):
    if test == "levene":
        return stats.levene(*references.split(errors, codes[held]), center="mean").pvalue
    if test == "hsic":
        return hsic_d_sample_test(errors, codes[held]).pvalue
    columns = references.design(X, subset)
    gaps = np.array([columns[held & (codes == k)].mean(axis=0) for k in codes[held]])
    gaps -= gaps.mean(axis=0)
    leak = np.trace(gaps @ np.linalg.inv(columns[~held].T @ columns[~held]) @ gaps.T)
    return references.robust_pvalue(errors, codes[held], 1 + leak / 2)


@pytest.mark.parametrize("test", ["robust", "levene", "hsic"])
@pytest.mark.parametrize(("seed", "rows"), [(0, 20), (1, 60), (2, 1200)])
def test_every_set_scores_as_its_own_regression(test, seed, rows, monkeypatch):
    monkeypatch.setattr(least_squares, "_BATCH", 3)
    X, y, codes, held = problem(seed, rows)
    scores = LinearScorer(X, y, codes, held, test).all_subsets()
    found = [tuple(np.flatnonzero(mask)) for mask in scores.masks]
    assert sorted(found) == sorted(references.subsets(4))
    for subset, pvalue, error in zip(found, scores.pvalue, scores.error, strict=True):
        errors = references.residuals(X, y, subset, ~held)[held]
        assert error == pytest.approx(np.mean(errors**2), rel=1e-9)
        expected = slow_pvalue(test, X, errors, codes, held, subset)
        assert pvalue == pytest.approx(expected, rel=1e-3, abs=1e-30)


def test_neighbours_score_as_they_do_among_all_subsets():
    X, y, codes, held = problem(0)
    X = np.c_[X, X[:, 0] - X[:, 1], np.ones(len(X))]
    scorer = LinearScorer(X, y, codes, held, "robust")
    scores = scorer.all_subsets()
    place = {mask.tobytes(): i for i, mask in enumerate(scores.masks)}
    assert len(place) == 32 - 4
    for mask in scores.masks:
        near = scorer.around(mask)
        expected = scores.take([place[other.tobytes()] for other in near.masks])
        assert len(near.masks) == np.sum((scores.masks != mask).sum(axis=1) <= 1)
        np.testing.assert_allclose(near.error, expected.error, rtol=1e-9)
        np.testing.assert_allclose(near.statistic, expected.statistic, rtol=1e-4)


def test_a_nearly_perfect_fit_loses_no_precision():
    X, _, codes, held = problem(0, 400)
    y = X.sum(axis=1) + 1e-4 * np.random.default_rng(0).normal(size=len(X))
    full = LinearScorer(X, y, codes, held, "levene").around(np.ones(4, bool)).take(0)
    errors = references.residuals(X, y, range(4), ~held)[held]
    assert full.pvalue == pytest.approx(slow_pvalue("levene", X, errors, codes, held, ()), rel=1e-3)
