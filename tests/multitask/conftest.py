import warnings

import pytest

import bayes_transfer as bt
from tests.multitask.simulations import clinics


@pytest.fixture(scope="session")
def table():
    """With scattered gaps, unlabelled rows, and a column that one task lacks."""
    X, y, task = clinics(unlabelled=100, missing=0.15)
    X.loc[task == "Chur", "age"] = None
    return X, y, task


@pytest.fixture(scope="session")
def regressor(table):
    with warnings.catch_warnings(action="error", category=bt.ConvergenceWarning):
        return bt.MultiTaskRegressor(random_state=0).fit(*table)
