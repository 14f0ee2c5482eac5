"""Rows to predict: their flags, their pairing, and their way through scikit-learn's tools."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.model_selection import KFold, cross_val_score

import bayes_transfer as bt
from bayes_transfer.data.columns import ExtrapolationWarning
from bayes_transfer.data.tables.new_rows import NewRows
from bayes_transfer.data.tables.sites import SiteTable
from tests.estimators import cases

rng = np.random.default_rng(0)
X = pd.DataFrame({"dose": rng.uniform(1, 9, 90), "temp": rng.normal(20, 2, 90)})
X.index = [f"p{i}" for i in range(90)]
SITE = pd.Series(np.repeat(["a", "b", "c"], 30), X.index)
Y = 3 * X["dose"] + rng.normal(size=90)
SCHEMA = SiteTable.read(X, Y, SITE).schema


def test_a_far_value_is_flagged_in_its_row_and_named_once():
    new = X.head(3).assign(dose=[5, 2000, 9.5])
    with pytest.warns(ExtrapolationWarning, match="'dose' is 2000 in row p1") as caught:
        coords = NewRows.read(SCHEMA, new, "it").coords
    assert len(caught) == 1
    assert coords["out_of_range"][1].tolist() == [False, True, False]


def test_targets_and_tasks_follow_the_index_of_a_frame_and_the_order_of_an_array():
    new = NewRows.read(SCHEMA, X, "it")
    np.testing.assert_array_equal(new.target(Y[::-1]), Y)
    assert new.tasks(SITE[::-1], ["a", "b", "c"]).tolist() == np.repeat([0, 1, 2], 30).tolist()
    shuffled = pd.Series(Y.to_numpy(), rng.permutation(90))
    np.testing.assert_array_equal(NewRows.read(SCHEMA, X.to_numpy(), "it").target(shuffled), Y)


@pytest.mark.parametrize("name", [name for name in cases() if "fewshot" not in name.lower()])
def test_an_estimator_requests_the_sites_or_tasks_that_it_takes(name):
    case = cases()[name]
    taken = {"environment", "task"} & set(case.data())
    assert case.estimator.get_metadata_routing().consumes("fit", taken) == taken


def test_cross_validation_routes_tasks_to_the_fit_and_to_the_score():
    estimator = bt.MultiTaskRegressor(inference="map", nonlinear=False, random_state=0)
    folds = KFold(2, shuffle=True, random_state=0)
    with sklearn.config_context(enable_metadata_routing=True):
        scores = cross_val_score(estimator, X, Y, cv=folds, params={"task": SITE})
    assert (scores > 0.9).all()
