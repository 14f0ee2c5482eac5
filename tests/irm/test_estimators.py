"""The networks, and what all four estimators share."""

import copy
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.utils.estimator_checks import check_estimator

import bayes_transfer as bt
from bayes_transfer import irm, storage
from bayes_transfer.irm import training
from tests.samples import picture

FIXTURES = Path(__file__).parent / "fixtures"
SMALL = {"hidden": (8,), "epochs": 4, "strength": (0, 100), "progressbar": False, "random_state": 0}
ESTIMATORS = [
    irm.IRMClassifier(**SMALL),
    irm.IRMRegressor(**SMALL),
    irm.RobustRegressor(),
    irm.LinearInvariantRegressor(),
]
every_estimator = pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda e: type(e).__name__)
pytestmark = pytest.mark.filterwarnings("ignore:No invariant solution")


def two_bits(flips, rows=4000, classes=2, stable=0.25, seed=0):
    """Colored MNIST without the images: a shape that is right 3 times in 4, and a colour."""
    rng = np.random.default_rng(seed)
    environment = np.arange(rows * len(flips)) // rows
    y = rng.integers(classes, size=len(environment))

    def noisy(flip):
        shown = (y + (rng.random(len(y)) < flip) * rng.integers(1, classes, len(y))) % classes
        return pd.Categorical(shown, range(classes))

    return (
        pd.DataFrame({"shape": noisy(stable), "colour": noisy(np.take(flips, environment))}),
        y,
        environment,
    )


def table(rows=120):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"dose": rng.normal(size=rows), "ward": rng.choice(list("abc"), rows)})
    y = (X["dose"] + rng.normal(size=rows) / 2 > 0).astype(int)
    X.loc[3, "dose"] = np.nan
    return X, y, np.array(["NA", "EU"])[np.arange(rows) % 2]


@pytest.mark.parametrize(("method", "classes"), [("irm", 2), ("vrex", 2), ("irm", 3)])
def test_the_default_selection_drops_the_colour_without_seeing_the_test(method, classes):
    data, test = two_bits((0.05, 0.2), classes=classes), two_bits((0.9,), classes=classes, seed=1)
    model = irm.IRMClassifier(method, hidden=(), progressbar=False, random_state=0)
    assert model.fit(*data).score(*test[:2]) > 0.7
    assert model.strength_ >= 100 and model.selected_on_.startswith("training environments")
    assert model.set_params(selection="loss").fit(*data).score(*test[:2]) < 0.3


def test_a_validation_set_is_named_and_changes_no_other_column():
    data, test = two_bits((0.05, 0.2), 1000), two_bits((0.05,), 500, seed=1)
    model = irm.IRMClassifier(**SMALL)
    blind, seeing = clone(model).fit(*data), model.fit(*data, validation=test[:2])
    assert seeing.selected_on_ == "the validation set" and seeing.strength_ < blind.strength_
    assert seeing.candidates_[blind.candidates_.columns].equals(blind.candidates_)
    assert seeing.candidates_["validation_accuracy"][seeing.strength_] == seeing.score(*test[:2])


def test_the_regressor_nears_the_invariant_fit_in_any_units():
    task = irm.minimal_example(4000, random_state=0)
    model = irm.IRMRegressor(hidden=(), progressbar=False, random_state=0)
    model.fit(task.X, 1e6 * task.y + 1e9, task.environment)
    slopes = (model.predict(np.eye(2)) - model.predict(np.zeros((1, 2)))) / 1e6
    np.testing.assert_allclose(slopes, [1, 0], atol=0.2)
    assert model.candidates_["loss"][model.strength_] == pytest.approx(
        np.mean((model.predict(task.X) - 1e6 * task.y - 1e9) ** 2), rel=0.1
    )


def test_linear_erm_is_logistic_regression_and_linear_group_dro_is_robust_regression():
    task = irm.minimal_example(500, random_state=0)
    X, y, environment = task.X, task.y, task.environment
    options = {"hidden": (), "ridge": 0, "held_out": 1e-6, "strength": 1000}
    ours = irm.IRMClassifier("erm", **options).fit(X, y > 0, environment).predict_proba(X)
    theirs = LogisticRegression(alpha=1e-9, tol=1e-8).fit(X, y > 0).predict_proba(X)
    np.testing.assert_allclose(ours, theirs, atol=2e-3)
    fits = irm.IRMRegressor("group_dro", **options), irm.RobustRegressor()
    np.testing.assert_allclose(*(f.fit(X, y, environment).predict(X) for f in fits), atol=0.01)


def test_noise_alone_is_seldom_called_instability():
    rng, environment = np.random.default_rng(0), np.arange(300) % 3
    shifted = [
        [training.instability(rng.normal(shift * environment), environment) for _ in range(400)]
        for shift in (0, 1)
    ]
    assert np.mean(np.array(shifted[0]) > 0) == pytest.approx(0.05, abs=0.03)
    assert np.mean(shifted[1]) == pytest.approx(np.std([0, 1, 2]), abs=0.03)


def test_a_collapse_is_reported():
    X, y, environment = two_bits((0.05, 0.3), 1000)
    with pytest.warns(irm.TrainingWarning, match=r"no better than a constant.*collapsed"):
        model = irm.IRMClassifier(hidden=(), random_state=0).fit(X[["colour"]], y, environment)
    assert model.candidates_["collapsed"].tolist()[::4] == [False, True]


def test_divergence_is_reported():
    X, y, environment = table()
    with pytest.raises(ValueError, match=r"diverged in epoch 1.*learning_rate"):
        irm.IRMRegressor(learning_rate=1e4, random_state=0).fit(X, y, environment)
    with pytest.warns(irm.TrainingWarning, match=r"diverged at the strengths \[1e\+39\]"):
        model = irm.IRMRegressor(hidden=(), strength=(0, 1e39)).fit(X, y, environment)
    assert model.strength_ == 0


@pytest.mark.parametrize("seed", [0, None])
def test_an_interrupted_fit_resumes_to_the_same_weights(seed, tmp_path, monkeypatch):
    data, file, write = table(), tmp_path / "checkpoint.nc", storage.write
    model = irm.IRMClassifier(**SMALL | {"random_state": seed, "checkpoint": file})
    epochs = []

    def interrupted(path, saved):
        write(path, saved)
        epochs.append(len(saved.settings["history"]))
        if epochs == [1, 2]:
            raise KeyboardInterrupt

    monkeypatch.setattr(storage.files, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.fit(*data)
    model.fit(*data)
    assert epochs == [1, 2, 3, 4]
    if seed is not None:
        unbroken = irm.IRMClassifier(**SMALL).fit(*data)
        assert (model.predict_proba(data[0]) == unbroken.predict_proba(data[0])).all()
    with pytest.raises(ValueError, match="differs in hidden, data"):
        model.set_params(hidden=(4,)).fit(data[0], 1 - data[1], data[2])


def test_images_come_from_folders_or_arrays(tmp_path):
    arrays = []
    for c, e, i in np.ndindex(2, 2, 6):
        folder = tmp_path / "images" / str(c + 7) / f"camera {e}"
        folder.mkdir(parents=True, exist_ok=True)
        arrays.append(image := picture([c, e, i], tint=100 * np.eye(3)[c]))
        image.save(folder / f"{i}.png")
    y, environment, _ = np.mgrid[7:9, :2, :6].reshape(3, -1)
    options = SMALL | {"image_size": 8, "strength": 0}
    model = irm.IRMClassifier(**options).fit(tmp_path / "images", environment="subfolders")
    same = irm.IRMClassifier(**options).fit(np.array(arrays), y, environment)
    assert model.score(tmp_path / "images") == model.score(arrays, y) == 1
    model.save(tmp_path / "fit.nc")
    assert (bt.load(tmp_path / "fit.nc").predict_proba(arrays) == same.predict_proba(arrays)).all()
    assert irm.IRMRegressor(**options).fit(arrays, y, environment).score(arrays, y) > 0.8
    with pytest.raises(ValueError, match="fitted to images"):
        model.predict(np.zeros((2, 192)))
    (tmp_path / "images" / "7" / "broken.png").write_text("no picture")
    with pytest.raises(ValueError, match=r"Cannot read 1 of 25 images:\n.*broken\.png"):
        model.predict(tmp_path / "images")


@every_estimator
def test_files_and_dask_tables_give_the_same_predictions(estimator, tmp_path):
    X, y, site = table()
    fitted = clone(estimator).fit(X, y, site)
    fitted.save(tmp_path / "fit.nc")
    loaded = bt.load(tmp_path / "fit.nc")
    assert (loaded.predict(X[["ward", "dose"]]) == fitted.predict(X)).all()
    assert loaded.get_params() == fitted.get_params() and loaded.environments_ == ["EU", "NA"]
    parts = dd.from_pandas(X.assign(y=y, site=site), npartitions=3)
    np.testing.assert_allclose(loaded.fit(parts, "y", "site").predict(X), fitted.predict(X))
    assert fitted.predict(X[:0]).shape == (0,)


@every_estimator
def test_a_file_of_format_2_opens(estimator):
    name = type(estimator).__name__
    loaded, expected = bt.load(FIXTURES / f"{name}.nc"), np.load(FIXTURES / "expected.npz")
    X = pd.DataFrame({"dose": expected["dose"], "ward": expected["ward"]})
    outputs = getattr(loaded, "predict_proba", loaded.predict)(X)
    np.testing.assert_allclose(outputs, expected[name], atol=1e-8)


@pytest.mark.parametrize("version", [3, storage.files.FORMAT_VERSION])
def test_an_earlier_fit_is_saved_again_without_its_exact_ranges(version, tmp_path, monkeypatch):
    X, y, site = table()
    fitted, exact = irm.RobustRegressor().fit(X, y, site), [X["dose"].min(), X["dose"].max()]
    saved = copy.deepcopy(fitted._to_saved(data=True))
    details = saved.settings["schema"]["details"]
    expected = dict(details[0])
    details[0]["range"] = exact
    del details[0]["rounded"], saved.settings["facts"]["withheld"]
    with monkeypatch.context() as patch:
        patch.setattr(storage.files, "FORMAT_VERSION", version)
        storage.write(tmp_path / "old.nc", saved)
    bt.load(tmp_path / "old.nc").save(tmp_path / "new.nc", data=False)
    again = bt.load(tmp_path / "new.nc")
    assert again._state.schema.details[0] == expected and expected["range"] != exact
    np.testing.assert_array_equal(again.predict(X), fitted.predict(X))


@every_estimator
def test_a_single_or_missing_environment_is_refused(estimator):
    X, y, site = table()
    with pytest.raises(ValueError, match="at least two are needed"):
        clone(estimator).fit(X, y, ["here"] * len(X))
    with pytest.raises(ValueError, match="`environment` is needed"):
        clone(estimator).fit(X, y)
    with pytest.raises(ValueError, match="All samples are identical"):
        clone(estimator).fit(np.ones((len(X), 2)), y, site)


@pytest.mark.parametrize(
    "options",
    [{"method": "rex"}, {"strength": ()}, {"strength": -1}, {"hidden": 64}, {"held_out": 1}],
)
def test_bad_arguments_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        irm.IRMClassifier(**options).fit(*table())


class AlternateRows:
    """scikit-learn's checks cannot pass an environment."""

    def fit(self, X, y):
        rows = X.shape[0] if hasattr(X, "shape") else len(np.asarray(X))
        return super().fit(X, y, environment=np.arange(rows) % 2)


class Classifier(AlternateRows, irm.IRMClassifier): ...


class Regressor(AlternateRows, irm.IRMRegressor): ...


class Robust(AlternateRows, irm.RobustRegressor): ...


def test_a_subclass_is_saved_as_the_class_that_it_extends(tmp_path):
    X, y, _ = table()
    (fitted := Robust().fit(X, y)).save(tmp_path / "fit.nc")
    loaded = bt.load(tmp_path / "fit.nc")
    assert type(loaded) is irm.RobustRegressor and loaded.coef_.equals(fitted.coef_)


@every_estimator
def test_a_notebook_cell_shows_the_fit(estimator):
    fitted = bt.load(FIXTURES / f"{type(estimator).__name__}.nc")
    if hasattr(fitted, "strength_"):
        expected = f"strength {fitted.strength_:g} was selected on training environments"
    elif hasattr(fitted, "weights_"):
        expected = f"at most {fitted.risks_.max():.3g}"
    else:
        expected = f"has rank {fitted.solutions_['rank'][0]} of 4"
    assert expected in fitted._repr_mimebundle_()["text/html"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", [Classifier, Regressor, Robust])
def test_scikit_learns_own_checks(kind):
    check_estimator(kind() if kind is Robust else kind(hidden=(), strength=0), on_skip=None)
