import numpy as np
import pytest

from bayes_transfer.invariance.classical import (
    InvariantCausalPrediction,
    NoInvariantSetWarning,
    SubsetSearch,
)
from bayes_transfer.invariance.simulators import simulate_environments
from tests.invariance.classical import references

pytestmark = pytest.mark.filterwarnings("ignore:Every set of predictors")


@pytest.mark.parametrize(("seed", "count", "rows"), [(0, 2, 60), (1, 3, 100), (2, 5, 300)])
def test_the_gaussian_test_gives_the_answers_of_causalicp(seed, count, rows):
    pytest.importorskip("causalicp")
    data = simulate_environments(count, rows, n_effects=2, random_state=seed)
    X, y, groups = data.X.to_numpy()[4:], data.y[4:], data.environment[4:]
    ours = InvariantCausalPrediction(test="gaussian").fit(X, y, groups)
    theirs, sets = references.peer_icp(X, y, groups), ours.sets_
    accepted = {tuple(sorted(found)) for found in theirs.accepted_sets}
    assert set(sets["predictors"][sets["accepted"]]) == accepted
    assert 0 < len(accepted) < 32
    assert set(ours.subset_) == theirs.estimate
    expected = np.c_[theirs.conf_intervals.T, list(theirs.pvalues.values())][:-1]
    np.testing.assert_allclose(ours.intervals_, expected, rtol=1e-6, atol=1e-12)


def rejections(estimator, draw, repeats=200):
    rng, codes, count = np.random.default_rng(0), np.repeat(np.arange(3), 300), 0
    for _ in range(repeats):
        X = rng.normal(3 * codes, 1 + codes / 2)[:, None]
        sets = estimator.fit(X, X[:, 0] + draw(rng), codes).sets_
        count += (0,) not in set(sets["predictors"][sets["accepted"]])
    return count / repeats


@pytest.mark.parametrize("estimator", [InvariantCausalPrediction(), SubsetSearch(random_state=0)])
@pytest.mark.parametrize(
    "draw", [lambda rng: rng.standard_t(3, 900), lambda rng: rng.exponential(size=900)]
)
def test_the_default_test_keeps_its_level_with_heavy_tails_and_skew(estimator, draw):
    assert rejections(estimator, draw) <= 0.085


def test_the_gaussian_test_does_not():
    icp = InvariantCausalPrediction(test="gaussian")
    assert rejections(icp, lambda rng: rng.standard_t(3, 900), repeats=60) > 0.4


def test_claims_and_intervals_hold():
    wrong = missed = claims = 0
    for seed in range(60):
        data = simulate_environments(4, 400, noise_df=3, n_test_rows=1, random_state=seed)
        icp = InvariantCausalPrediction().fit(data.X, data.y, data.environment)
        wrong += not set(icp.subset_) <= set(data.invariant_set)
        missed += (
            ~data.coefficients.between(icp.intervals_["lower"], icp.intervals_["upper"])
        ).sum()
        claims += len(icp.subset_)
    assert wrong <= 3
    assert missed <= 0.075 * 60 * 6
    assert claims >= 20


def test_nothing_is_claimed_when_the_environment_acts_on_the_target():
    data = simulate_environments(3, 500, n_effects=0, random_state=0)
    y = data.y + data.X.index // 500
    with pytest.warns(NoInvariantSetWarning):
        icp = InvariantCausalPrediction().fit(data.X, y, data.environment)
    assert (icp.subset_, icp.accepted_) == ([], False)
    assert icp.intervals_[["lower", "upper"]].isna().all(axis=None)
    np.testing.assert_allclose(icp.predict(data.X), y.mean())


def test_a_fit_without_spare_rows_has_unbounded_intervals():
    X, y = np.split(np.random.default_rng(0).normal(size=(6, 7)), [6], axis=1)
    icp = InvariantCausalPrediction().fit(X, y[:, 0], [0, 0, 0, 1, 1, 1])
    assert np.isinf(icp.intervals_[["lower", "upper"]]).all(axis=None)
