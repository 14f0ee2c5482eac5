"""scikit-learn's contract, and the faults that real tables have, for every estimator."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from bayes_transfer.invariance import classical
from bayes_transfer.invariance.simulators import simulate_environments

pytestmark = pytest.mark.filterwarnings("ignore:Every set of predictors")

SEARCHES = [
    classical.SubsetSearch(random_state=0),
    classical.GreedySearch(random_state=0),
    classical.InvariantCausalPrediction(),
]
ESTIMATORS = [
    *SEARCHES,
    classical.DICARegressor(n_landmarks=40, random_state=0),
    classical.PooledRegressor(),
    classical.MeanRegressor(),
    classical.MSDARegressor(),
    classical.ImportanceWeightedRegressor(),
]
VARIANTS = [
    classical.SubsetSearch(test="hsic", screen=3, random_state=0),
    classical.SubsetSearch(test="levene", target_environment="train_1", random_state=0),
    classical.InvariantCausalPrediction(test="gaussian"),
]
DATA = simulate_environments(3, 150, n_causes=2, n_effects=2, random_state=3)


def fit(estimator, X=DATA.X, y=DATA.y, environment=DATA.environment):
    needs_rows = isinstance(estimator, classical.ImportanceWeightedRegressor)
    return clone(estimator).fit(X, y, environment, **({"unlabelled": X[::3]} if needs_rows else {}))


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_scikit_learns_checks(estimator, monkeypatch):
    """The checks know nothing of environments, so ``fit`` is given some."""
    original = type(estimator).fit

    def with_environments(self, X, y):
        rows = X.shape[0] if hasattr(X, "shape") else len(np.asarray(X))
        extra = {"unlabelled": X} if "classifier" in self.get_params() else {}
        return original(self, X, y, np.arange(rows) % 2, **extra)

    monkeypatch.setattr(type(estimator), "fit", with_environments)
    results = check_estimator(clone(estimator), on_fail=None, on_skip=None)
    assert not [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"]


def test_a_pipeline_passes_the_environment():
    pipeline = make_pipeline(StandardScaler(), clone(SEARCHES[0]))
    pipeline.fit(DATA.X, DATA.y, subsetsearch__environment=DATA.environment)
    np.testing.assert_allclose(pipeline.predict(DATA.X), fit(SEARCHES[0]).predict(DATA.X))


@pytest.mark.parametrize("estimator", ESTIMATORS + VARIANTS, ids=repr)
class TestNumerics:
    def test_units_float32_and_column_order_change_nothing(self, estimator):
        expected = fit(estimator).predict(DATA.X)
        X = (DATA.X + 100) * [1e-8, 1e8, 1, 1e-3]
        for unit in (1e-8, 1e8):
            found = fit(estimator, X, DATA.y * unit).predict(X[X.columns[::-1]]) / unit
            np.testing.assert_allclose(found, expected, atol=1e-5)
        single = fit(estimator, DATA.X.astype("float32"), DATA.y.astype("float32"))
        np.testing.assert_allclose(single.predict(DATA.X), expected, atol=1e-3)

    def test_a_constant_column_changes_nothing(self, estimator):
        X = DATA.X.assign(constant=0.1)
        expected = fit(estimator).predict(DATA.X)
        np.testing.assert_allclose(fit(estimator, X).predict(X), expected, atol=1e-5)

    @pytest.mark.filterwarnings("error::RuntimeWarning")
    def test_awkward_tables_give_sane_predictions(self, estimator):
        X, y, environment = DATA.X, DATA.y, DATA.environment
        tables = [
            (X.assign(copy=X["cause_1"], total=X.sum(axis=1)), y, environment),
            (X.round(), y.round(), environment),
            (X, y, environment.mask(X.index >= 448, "NA")),
        ]
        for table in tables:
            assert np.mean((fit(estimator, *table).predict(table[0]) - y) ** 2) < 1.1 * y.var()
        np.testing.assert_allclose(fit(estimator, X, 0 * y + 0.1).predict(X), 0.1)
        np.testing.assert_allclose(fit(estimator, 0 * X).predict(0 * X), y.mean(), atol=1e-9)

    def test_more_predictors_than_rows(self, estimator):
        data = simulate_environments(2, 6, n_irrelevant=30, random_state=0)
        if estimator.get_params().get("screen", 0) is None and "Greedy" not in repr(estimator):
            estimator = clone(estimator).set_params(screen=5)
        fitted = fit(estimator, data.X, data.y, data.environment)
        assert np.isfinite(fitted.predict(data.X_test)).all()


@pytest.mark.parametrize("estimator", SEARCHES, ids=repr)
def test_no_set_holds_a_redundant_predictor(estimator):
    X = DATA.X.astype("float32").assign(copy=lambda X: 1e8 * X["cause_1"], constant=1.0)
    for found in fit(estimator, X).sets_["predictors"]:
        assert "constant" not in found
        assert not {"copy", "cause_1"} <= set(found)


@pytest.mark.parametrize("estimator", SEARCHES, ids=repr)
def test_an_exact_law_is_accepted(estimator):
    fitted = fit(estimator, y=DATA.X["cause_1"] - 2 * DATA.X["effect_1"])
    assert fitted.accepted_
    assert (fitted.sets_["pvalue"].iloc[0], fitted.sets_["error"].iloc[0]) == pytest.approx((1, 0))


@pytest.mark.parametrize("estimator", ESTIMATORS[:4], ids=repr)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": DATA.X.replace(DATA.X.iloc[7, 1], np.nan)}, "row 7, column 'cause_2'"),
        ({"X": DATA.X.assign(site="a")}, r"\['site'\] are not numeric"),
        ({"y": DATA.y.astype("Float64").mask(DATA.y.index == 5)}, r"y holds NaN .* rows \[5\]"),
        ({"y": DATA.environment}, "y must be numeric.*'train_1'"),
        ({"y": DATA.y[1:]}, "each of the 450 rows"),
        ({"environment": None}, "one label per row"),
        ({"environment": "site"}, "one label per row"),
        ({"environment": ["Basel"] * 450}, "single value 'Basel'"),
        ({"environment": range(450)}, "differs in every row"),
        ({"environment": DATA.environment.mask(DATA.y.index == 2)}, r"no label in rows \[2\]"),
    ],
)
def test_bad_tables_are_explained(estimator, change, message):
    with pytest.raises(ValueError, match=message):
        fit(estimator, **change)


@pytest.mark.parametrize(
    ("estimator", "width", "message"),
    [
        (classical.SubsetSearch(), 23, "limit is 22.*screen=10"),
        (classical.SubsetSearch(test="hsic"), 17, "limit is 16"),
        (classical.InvariantCausalPrediction(screen=40), 1000, "limit is 22"),
        (classical.GreedySearch(), 501, "up to 500"),
        (classical.GreedySearch(steps=0), 2, "steps"),
        (classical.SubsetSearch(test="Levene"), 2, "one of 'robust', 'levene'"),
        (classical.SubsetSearch(level=5), 2, "level"),
        (classical.SubsetSearch(validation_size=1), 2, "validation_size"),
        (classical.SubsetSearch(regressor="forest"), 2, "scikit-learn regressor"),
        (classical.SubsetSearch(target_environment="d"), 2, r"are \['a', 'b', 'c'\]"),
        (classical.SubsetSearch(target_environment="c"), 2, "too few for 5-fold"),
        (classical.SubsetSearch(test="gaussian"), 2, "'c' has one"),
    ],
)
def test_limits_and_bad_settings_are_refused(estimator, width, message):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(22, width)))
    with pytest.raises((ValueError, TypeError), match=message):
        estimator.fit(X, X[0], ["a", "b"] * 10 + ["c"] * 2)


def test_unknown_columns_are_named():
    with pytest.raises(ValueError, match=r"missing \['cause_1'\], unexpected \['x'\]"):
        fit(SEARCHES[0]).predict(DATA.X.rename(columns={"cause_1": "x"}))


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_a_row_of_sums_and_rows_with_codes_are_left_out(estimator):
    table = DATA.X.assign(cost=np.asarray(DATA.y), site=np.asarray(DATA.environment))
    columns, numbers = list(DATA.X.columns), [*DATA.X.columns, "cost"]
    table[numbers] += 20
    faulty = pd.concat([table, table.iloc[[3, 200]]], ignore_index=True)
    faulty.loc[len(table), columns[0]] = faulty.loc[len(table) + 1, "cost"] = -999
    faulty.loc[len(faulty)] = [*faulty[numbers].sum(), "all"]

    def fitted(rows):
        needs_rows = isinstance(estimator, classical.ImportanceWeightedRegressor)
        options = {"unlabelled": table[columns][::3]} if needs_rows else {}
        return clone(estimator).fit(rows[columns], rows["cost"], rows["site"], **options)

    with pytest.warns(UserWarning) as caught:
        screened = fitted(faulty)
    said = " ".join(str(warning.message) for warning in caught)
    assert "row 452" in said and "holds -999" in said and "2 row(s) with such a code" in said
    np.testing.assert_allclose(
        screened.predict(table[columns]), fitted(table).predict(table[columns]), rtol=1e-6
    )
    with pytest.raises(ValueError, match="holds -999 in row 450"):
        screened.predict(faulty[columns])
