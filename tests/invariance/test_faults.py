"""Awkward tables give the same answer or a sound one, and wrong ones a clear error."""

import numpy as np
import pandas as pd
import pytest

import bayes_transfer as bt
from tests.invariance.simulations import clinic, quick

X, Y, SITE = clinic()
NEW, TRUTH, _ = clinic(seed=4, gains=[-3.0])
ORDER = np.random.default_rng(0).permutation(len(X))


@pytest.fixture(scope="module")
def plain():
    return quick(X, Y, SITE)


def _terms(fitted):
    return fitted._state.idata["posterior"]["term"].to_numpy().tolist()


def assert_sound(fitted, new=NEW, limit=1.3):
    interval = fitted.predict_interval(new)
    assert np.isfinite(interval.to_dataarray()).all() and fitted.inclusion_.between(0, 1).all()
    assert np.mean((interval["mean"].to_numpy() - TRUTH) ** 2) < limit


@pytest.mark.parametrize(
    "change",
    [
        lambda X: X[X.columns[::-1]],
        lambda X: X.assign(dose=X["dose"] * 1e-8, age=X["age"] * 1e8, marker=X["marker"] + 1e6),
        lambda X: X.astype({"dose": "float32", "age": "Float64", "marker": object}),
        lambda X: X.astype({"ward": pd.CategoricalDtype(["c", "unused", "b", "a"])}),
        lambda X: X.assign(ward=X["ward"].map({"a": "NA", "b": "é", "c": "7"})),
        lambda X: X.assign(constant=0.1, empty=np.nan, same="text"),
        lambda X: X.assign(age=pd.Timestamp("2020-01-01") + pd.to_timedelta(X["age"], unit="D")),
    ],
    ids=["order", "units", "dtypes", "categories", "names", "constant", "dates"],
)
def test_the_same_data_gives_the_same_answer(change, plain):
    fitted = quick(change(X).iloc[ORDER], Y.iloc[ORDER], SITE.iloc[ORDER].tolist())
    # Terms in another order get other random numbers.
    reordered = _terms(fitted) != _terms(plain)
    tolerance = 0.005 if reordered else 1e-5
    np.testing.assert_allclose(fitted.predict(change(NEW)), plain.predict(NEW), atol=tolerance)
    np.testing.assert_allclose(fitted.inclusion_[X.columns], plain.inclusion_, atol=1e-5)


@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_the_targets_unit_does_not_matter(unit, plain):
    fitted = quick(X, unit * Y, SITE)
    expected = plain.predict_interval(NEW).to_dataarray()
    np.testing.assert_allclose(
        fitted.predict_interval(NEW).to_dataarray() / unit, expected, atol=1e-4
    )


def test_duplicate_and_collinear_columns():
    def repeat(X):
        return X.assign(twin=X["dose"], total=X["dose"] + X["age"])

    fitted = quick(repeat(X), Y, SITE)
    assert_sound(fitted, repeat(NEW))
    assert fitted.inclusion_["twin"] == pytest.approx(fitted.inclusion_["dose"], abs=1e-4)


def test_ties():
    assert_sound(quick(X.round(), Y.round(), SITE), limit=1.4)
    mostly_zero = quick(X[["dose", "age"]], np.maximum(Y - 3, 0), SITE)
    assert mostly_zero.predict(X).mean() == pytest.approx(np.maximum(Y - 3, 0).mean(), rel=0.2)


def test_a_target_without_noise():
    fitted = quick(X, 2 * X["dose"] - X["age"], SITE)
    np.testing.assert_allclose(fitted.predict(NEW), 2 * NEW["dose"] - NEW["age"], atol=1e-3)
    assert fitted.verdict_ == "invariant"


@pytest.mark.parametrize("rows", [1, 2])
def test_a_tiny_environment(rows):
    fitted = quick(X, Y, SITE.mask(SITE.index < rows, "tiny"))
    assert_sound(fitted)
    assert fitted.check_environments()["rows"]["tiny"] == rows


@pytest.mark.parametrize(("rows", "predictors"), [(30, 200), (24, 30), (4, 6)])
def test_more_predictors_than_rows(rows, predictors):
    rng = np.random.default_rng(0)
    wide = rng.normal(size=(rows + 200, predictors))
    y = 3 * wide[:, 1] + rng.normal(size=len(wide))
    fitted = quick(wide[:rows], y[:rows], np.arange(rows) % 2)
    interval = fitted.predict_interval(wide[rows:])
    assert np.isfinite(interval.to_dataarray()).all()
    if rows > 4:
        assert fitted.inclusion_.idxmax() == "x1"
        assert np.mean((interval["mean"] - y[rows:]) ** 2) < 2


def test_one_nan_changes_next_to_nothing(regressor):
    with pytest.warns(UserWarning, match="target is missing in 1 row"):
        fitted = quick(X.assign(dose=X["dose"].mask(X.index == 5)), Y.mask(Y.index == 7), SITE)
    np.testing.assert_allclose(fitted.inclusion_, regressor.inclusion_, atol=0.03)


def test_a_column_that_one_site_never_measured():
    fitted = quick(X.assign(lucky=X["lucky"].mask(SITE == "site 1")), Y, SITE)
    assert_sound(fitted)


def test_separable_classes_and_a_site_with_one_class():
    numbers = X[["dose", "age"]]
    for ill in (X["dose"] > 0, (Y > 0) & (SITE != "site 0")):
        chances = quick(numbers, ill, SITE, bt.InvariantClassifier).predict_proba(numbers)[:, 1]
        assert np.isfinite(chances).all() and chances[ill].mean() > chances[~ill].mean() + 0.2


def test_new_tables_are_matched_by_name(regressor):
    shuffled = NEW[NEW.columns[::-1]].assign(note="extra")
    assert (regressor.predict(shuffled) == regressor.predict(NEW)).all()
    with pytest.warns(UserWarning, match=r"'ward' holds \['z'\]"):
        unseen = regressor.predict(NEW.assign(ward="z"))
    assert (unseen == regressor.predict(NEW.assign(ward=None))).all()
    with pytest.raises(ValueError, match=r"lacks the columns \['age'\]"):
        regressor.predict(NEW.drop(columns="age"))
    with pytest.raises(ValueError, match="X has 2 features"):
        regressor.predict(np.ones((3, 2)))
    with pytest.raises(ValueError, match="'age' must be numeric, but row 0 holds 'old'"):
        regressor.predict(NEW.assign(age="old"))


def test_rows_in_another_order_are_refused():
    with pytest.raises(ValueError, match="index of y differs"):
        quick(X.iloc[ORDER], Y, SITE.to_numpy())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, Y, ["one"] * len(X)), "at least two are needed"),
        ((X, Y, None), "`environment` is needed"),
        ((X, Y, "hospital"), "no column 'hospital'"),
        ((X, X["ward"], SITE), "target must be numeric, but row 0 holds"),
        ((X, Y[:-1], SITE), "one value for each of the 900 rows"),
        ((X, Y, SITE.mask(SITE.index == 3)), "environment is missing in 1 row.*row 3"),
        ((X, Y, Y), "900 environments; the limit is 500"),
        ((X, 0 * Y, SITE), "same value in every row"),
        ((X, Y.mask(Y.index == 2, np.inf), SITE), "target is infinite.*row 2"),
        ((X.assign(age=np.inf), Y, SITE), "'age' is infinite"),
        ((X.assign(age=X["age"].astype(str).mask(X.index == 1, "?")), Y, SITE), r"as text.*'\?'"),
        (
            (X.assign(id="p" + (X.index // 2).astype(str)), Y, SITE),
            "'id' has more than 200 categories",
        ),
        ((X[["dose", "dose"]], Y, SITE), "occur twice"),
        ((X[[]], Y, SITE), "X has 0 feature"),
        ((X[["dose"]] * 0, Y, SITE), "Every predictor is constant"),
        ((X["dose"], Y, SITE), "2-D table"),
        ((np.ones((2, 20_001)), [1, 2], [1, 2]), "at most 20,000"),
    ],
)
def test_wrong_input_gets_a_clear_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        quick(*arguments)


def test_wrong_settings_and_classes_get_a_clear_error():
    with pytest.raises(ValueError, match="nonlinear must be"):
        quick(X, Y, SITE, nonlinear="yes")
    with pytest.raises(ValueError, match="more than 20 classes"):
        quick(X, (3 * Y).round(), SITE, bt.InvariantClassifier)
    with pytest.raises(ValueError, match="Use a regressor"):
        quick(X, Y, SITE, bt.InvariantClassifier)
