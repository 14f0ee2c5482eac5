import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, lasso_path
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, scale
from sklearn.tree import ExtraTreeRegressor

from bayes_transfer.invariance.classical import (
    GreedySearch,
    NoInvariantSetWarning,
    PooledRegressor,
    SubsetSearch,
)
from bayes_transfer.invariance.classical.least_squares import TargetRule
from bayes_transfer.invariance.classical.scoring import lasso_screen
from bayes_transfer.invariance.simulators import simulate_environments
from tests.invariance.classical import references

pytestmark = pytest.mark.filterwarnings("ignore:Every set of predictors")


def fit(estimator, data):
    return estimator.fit(data.X, data.y, environment=data.environment)


def error(fitted, data):
    return np.mean((fitted.predict(data.X_test) - data.y_test) ** 2)


@pytest.mark.parametrize(
    ("search", "settings"),
    [
        (SubsetSearch(random_state=0), {}),
        (SubsetSearch(screen=10, random_state=0), {"n_irrelevant": 200}),
        (GreedySearch(random_state=0), {"n_causes": 8, "n_effects": 8}),
    ],
)
def test_a_search_nears_the_oracle_where_pooling_fails(search, settings):
    ratios = []
    for seed in range(7):
        data = simulate_environments(
            6, 800, test_shift=1, n_test_rows=300, random_state=seed, **settings
        )
        ratios.append([error(fit(m, data), data) / 2 for m in (search, PooledRegressor())])
    found, pooled = np.median(ratios, axis=0)
    assert found < 1.1 < 1.5 < pooled


def test_the_rule_takes_the_accepted_set_of_least_error_and_refits_it():
    data = simulate_environments(3, 200, random_state=0)
    search = fit(SubsetSearch(random_state=0), data)
    sets = search.sets_
    assert len(sets) == 64
    assert sets["accepted"].equals(sets["pvalue"] > 0.05)
    assert 1 < sets["accepted"].sum() < 64
    best = sets.loc[sets["error"][sets["accepted"]].idxmin()]
    assert (search.subset_, search.pvalue_) == (list(best["predictors"]), best["pvalue"])
    expected = LinearRegression().fit(data.X[search.subset_], data.y)
    np.testing.assert_allclose(search.predict(data.X), expected.predict(data.X[search.subset_]))


@pytest.mark.parametrize("search", [SubsetSearch, GreedySearch])
def test_level_zero_pools_and_no_accepted_set_warns(search):
    data = simulate_environments(3, 3000, n_test_rows=1, random_state=1)
    assert fit(search(level=0, random_state=0), data).sets_["accepted"].all()
    with pytest.warns(NoInvariantSetWarning):
        found = search(random_state=0).fit(data.X, data.y + data.X.index // 3000, data.environment)
    assert not found.accepted_
    assert found.pvalue_ == found.sets_["pvalue"].max()


def test_the_greedy_walk_is_algorithm_2():
    data = simulate_environments(4, 300, n_causes=4, n_effects=4, random_state=2)
    sets = fit(SubsetSearch(random_state=0), data).sets_
    sets.index = [frozenset(found) for found in sets["predictors"]]
    current, tried = frozenset(), {frozenset()}
    for _ in range(3):
        near = sets.loc[[current ^ {name} for name in data.X]]
        tried |= set(near.index)
        accepted = near["error"][near["accepted"]]
        current = accepted.idxmin() if len(accepted) else near["pvalue"].idxmax()
    greedy = fit(GreedySearch(steps=3, random_state=0), data).sets_
    assert sorted(map(sorted, greedy["predictors"])) == sorted(map(sorted, tried))


def test_screening_keeps_the_first_to_enter_the_lasso_path():
    data = simulate_environments(2, 40, n_irrelevant=150, random_state=0)
    X, y = data.X.to_numpy(), data.y.to_numpy()
    active = lasso_path(scale(X), scale(y), alphas=np.geomspace(1, 0.02, 400), tol=1e-6)[1] != 0
    entry = np.where(active.any(axis=1), active.argmax(axis=1), np.inf)
    units = np.geomspace(1e-8, 1e8, X.shape[1])
    assert list(lasso_screen(X * units, y, 5)) == sorted(np.argsort(entry)[:5])
    assert list(lasso_screen(np.c_[X, -X, 2 * X + 1], y, 5)) == sorted(np.argsort(entry)[:5])


@pytest.mark.parametrize("search", [SubsetSearch, GreedySearch])
def test_the_nonlinear_variant_finds_what_a_line_cannot(search):
    rng, codes = np.random.default_rng(0), np.repeat(np.arange(3), 400)
    cause = rng.normal(0, 1 + codes)
    y = cause**2 + rng.normal(size=1200)
    X = pd.DataFrame({"cause": cause, "effect": y + rng.normal(0, 0.2 + codes), "constant": 1})
    curve = make_pipeline(PolynomialFeatures(), LinearRegression())
    found = search(regressor=curve, random_state=0).fit(X, y, codes)
    assert (found.subset_, found.accepted_) == (["cause"], True)
    assert np.mean((found.predict(X.assign(effect=0)) - cause**2) ** 2) < 0.02
    assert not search(random_state=0).fit(X, y, codes).accepted_


def test_one_seed_also_fixes_the_regressor():
    data = simulate_environments(2, 50, n_causes=1, n_effects=1, random_state=0)
    search = SubsetSearch(regressor=ExtraTreeRegressor(), random_state=0)
    pd.testing.assert_frame_equal(fit(search, data).sets_, fit(search, data).sets_)


@pytest.mark.parametrize("subset", [(), (0, 1), (0, 1, 2, 3)])
def test_the_closed_form_is_where_em_converges(subset):
    data = simulate_environments(3, 30, n_causes=2, n_effects=2, random_state=0)
    X, y, target = data.X.to_numpy() + 3, data.y.to_numpy(), np.arange(90) < 30
    intercept, slopes = references.expectation_maximisation(X, y, target, subset, steps=600)
    line = TargetRule(X, y, target).fit(np.isin(range(4), subset))
    np.testing.assert_allclose([line.intercept, *line.slopes], [intercept, *slopes], rtol=1e-5)


def test_the_target_rows_are_cross_validated():
    """With five target rows, each is a fold."""
    data = simulate_environments(2, 20, n_causes=1, n_effects=1, random_state=0)
    X, y, target = data.X.to_numpy(), data.y.to_numpy(), np.arange(40) < 5
    mask, errors = np.array([True, False]), []
    for row in range(5):
        rest = np.arange(40) != row
        errors.append(TargetRule(X[rest], y[rest], target[rest]).fit(mask).predict(X[row]) - y[row])
    found = TargetRule(X, y, target).errors(mask[None], np.random.default_rng(0))
    assert found == pytest.approx([np.mean(np.square(errors))])


def test_the_rule_for_a_known_environment_fits_the_set_of_least_error_there():
    data = simulate_environments(3, 200, n_irrelevant=10, random_state=0)
    search = fit(SubsetSearch(target_environment="train_2", screen=5, random_state=0), data)
    sets, X = search.sets_, data.X[search.candidates_]
    assert sets["error"].notna().equals(sets["accepted"])
    assert search.subset_ == list(sets.at[sets["error"].idxmin(), "predictors"])
    target = (data.environment == "train_2").to_numpy()
    rule = TargetRule(X.to_numpy(), data.y.to_numpy(), target)
    expected = rule.fit(X.columns.isin(search.subset_)).predict(X.to_numpy())
    np.testing.assert_allclose(search.predict(data.X), expected)
    pooled = fit(PooledRegressor(), data)
    assert search.score(data.X[target], data.y[target]) > pooled.score(
        data.X[target], data.y[target]
    )
