"""Awkward tables get a sound result, and impossible ones a clear error."""

import numpy as np
import pytest

from tests.multitask.simulations import basel, clinics, coverage, error, quick


def test_a_task_with_no_labels():
    with pytest.warns(UserWarning, match=r"\['Basel'\] have no labelled row"):
        model = quick(*clinics(labelled=0, unlabelled=200))
    assert error(model, *basel()) < 1.3  # The shared regression alone has 1, and the mean 4.3.
    assert coverage(model, *basel()) > 0.88
    assert model.check_tasks().loc["Basel"].drop("labelled").isna().all()
    assert "No labels in Basel" in model.summary()


@pytest.mark.parametrize("labelled", [1, 2])
def test_a_task_with_hardly_a_row(labelled):
    model = quick(*clinics(labelled=labelled, missing=0.2))
    assert error(model, *basel()) < 3
    assert coverage(model, *basel()) > 0.85


def test_only_one_task_has_labels():
    X, y, task = clinics()
    with pytest.warns(UserWarning, match="no labelled row"):
        model = quick(X.drop(columns="marker"), y.where(task == "Bern"), task)
    assert error(model, *basel()) < 1.1
    assert "assumed, not learnt" in model.summary()


def test_empty_and_constant_columns_change_nothing():
    X, y, task = clinics()
    with pytest.warns(UserWarning, match=r"\['empty'\] are empty in every task"):
        model = quick(X.assign(empty=np.nan, seven=7.0, kind="x"), y, task)
    new = basel(5)[0].assign(empty=np.nan, seven=np.nan, kind=None)
    np.testing.assert_allclose(model.predict(new, "Basel"), quick(X, y, task).predict(new, "Basel"))
    filled = model.impute(new, task="Basel")["mean"].to_pandas()
    assert filled["empty"].isna().all()
    assert (filled[["seven", "kind[x]"]] == [7, 1]).all(axis=None)


@pytest.mark.parametrize("jitter", [0, 1e-7])
def test_a_singular_covariance(jitter):
    def copied(X):
        return X.assign(copy=X["dose"] * (1 + jitter * np.cos(np.arange(len(X)))))

    X, y, task = clinics(missing=0.1)
    model, (new, truth) = quick(copied(X), y, task), basel()
    assert error(model, copied(new), truth) < 1.15 * error(quick(X, y, task), new, truth)
    assert 0.8 < coverage(model, copied(new), truth) < 0.98


def test_a_target_without_noise():
    X, _, task = clinics(missing=0.1)
    new = basel()[0]
    fitted = quick(X, 3 * X["dose"] - X["age"], task)
    assert error(fitted, new, 3 * new["dose"] - new["age"]) < 1e-3


def test_units_do_not_matter():
    (X, y, task), new = clinics(missing=0.1), basel(5, missing=0.3)[0]

    def rescaled(table):
        return table.assign(dose=1e-8 * table["dose"], age=1e8 * table["age"] + 1e12)

    plain = quick(X, y, task).predict_interval(new, "Basel").to_dataarray()
    scaled = quick(rescaled(X), 1e-8 * y, task).predict_interval(rescaled(new), "Basel")
    np.testing.assert_allclose(1e8 * scaled.to_dataarray(), plain, atol=0.01)


def test_an_unseen_level_is_a_gap(regressor):
    new = basel(3)[0]
    with pytest.warns(UserWarning, match="did not occur in fit"):
        predicted = regressor.predict(new.assign(ward="z"), "Basel")
    np.testing.assert_array_equal(predicted, regressor.predict(new.assign(ward=None), "Basel"))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("Basle", r"\['Basle'\] were not in fit, which had \['Aarau', 'Basel'"),
        (None, "Say which task"),
        (["Basel"], "one value for each of the 3 rows"),
        (["Basel", None, "Bern"], "missing in row 1"),
    ],
)
def test_unknown_tasks(regressor, task, message):
    with pytest.raises(ValueError, match=message):
        regressor.predict_interval(basel(3)[0], task)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"task": ["Bern"] * 1220}, "at least two are needed"),
        ({"task": None}, "`task` is needed"),
        ({"y": np.full(1220, np.nan)}, "Only 0 row"),
        ({"y": np.ones(1220)}, "same value in every row"),
        ({"X": np.ones((1220, 2))}, "constant or empty"),
        ({"X": np.eye(1220, 501)}, "limits are 500 terms"),
        ({"invariant": ["doze"]}, "'doze', which is no predictor"),
        ({"invariant": "dose"}, "a list of predictors"),
        ({"nonlinear": "yes"}, "nonlinear must be"),
        ({"inference": "vi"}, "inference must be"),
    ],
)
def test_impossible_fits(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quick(**dict(zip(("X", "y", "task"), clinics(), strict=True)) | change)
