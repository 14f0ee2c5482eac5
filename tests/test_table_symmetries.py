"""Row and column order, units, and the names of groups and classes change no prediction."""

import numpy as np
import pytest
from sklearn.base import clone, is_classifier

import bayes_transfer as bt
from tests.invariance.simulations import clinic

# Hidden layers start, and held-out rows are drawn, by position. Without them IRM has no such luck.
LINEAR = {"hidden": (), "held_out": 1e-6, "strength": 10, "random_state": 0}
ESTIMATORS = [
    (bt.InvariantRegressor(inference="map", random_state=0), 0.02),
    (bt.InvariantClassifier(inference="map", random_state=0), 0.02),
    (bt.MultiTaskRegressor(inference="map", nonlinear=False, random_state=0), 0.01),
    (bt.irm.IRMClassifier(**LINEAR), 0.01),
    (bt.irm.IRMRegressor(**LINEAR), 0.02),
    (bt.irm.RobustRegressor(), 1e-4),
    (bt.irm.LinearInvariantRegressor(), 1e-3),
]


@pytest.mark.parametrize(
    ("estimator", "tolerance"), ESTIMATORS, ids=[type(e).__name__ for e, _ in ESTIMATORS]
)
def test_the_same_table_in_another_form(estimator, tolerance):
    binary = is_classifier(estimator)
    X, y, site = clinic(rows=200, binary=binary)
    X = X.drop(columns="lucky")

    def predictions(X, y, site, positive):
        fitted = clone(estimator).fit(X, y, site)
        if binary:
            return fitted.predict_proba(X)[:, fitted.classes_.tolist().index(positive)]
        return fitted.predict(X, site) if hasattr(fitted, "tasks_") else fitted.predict(X)

    expected = predictions(X, y, site, 1)
    rng = np.random.default_rng(0)
    rows, unit = rng.permutation(len(X)), 10 ** rng.uniform(-8, 8)
    other = X.assign(
        **{n: (X[n] + 5) * 10 ** rng.uniform(-8, 8) for n in ("dose", "age", "marker")},
        ward=X["ward"].map({"a": "west", "b": "east", "c": "north"}),
    )[rng.permutation(X.columns)]
    # The new names sort in another order.
    names = site.map({"site 0": "Zug", "site 1": "NA", "site 2": 7})
    target = y.map({0: "well", 1: "ill"}) if binary else unit * (y + 3)
    found = predictions(*(part.iloc[rows] for part in (other, target, names)), "ill")
    found = found if binary else found / unit - 3
    np.testing.assert_allclose(found, expected[rows], atol=tolerance)
