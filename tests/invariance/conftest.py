import pytest

import bayes_transfer as bt
from tests.invariance.simulations import clinic


@pytest.fixture(scope="session")
def regressor():
    X, y, site = clinic()
    return bt.InvariantRegressor(random_state=0).fit(X, y, environment=site)


@pytest.fixture(scope="session")
def classifier():
    X, y, site = clinic(rows=500, binary=True)
    labels = y.map({0: "healthy", 1: "ill"})
    return bt.InvariantClassifier(random_state=0).fit(X, labels, environment=site)
