"""What every estimator promises. scikit-learn's checks on fitting need arguments that differ
between subjects, so those run beside each subject's other tests."""

import copy
import inspect
import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from dask.base import tokenize
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError
from sklearn.utils import estimator_checks

import bayes_transfer as bt
from bayes_transfer.storage.files import homes
from tests.estimators import cases, name_of

ROOT = Path(__file__).parents[1]
SAVED = [name for name, case in cases().items() if hasattr(case.estimator, "save")]
ONLY_WITH_DATA = {"labels.PredictedLabels": {"data": True}}
every = pytest.mark.parametrize("name", cases())
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@cache
def fitted(name):
    """The fit, the data that it was given, and its answer."""
    case = cases()[name]
    data = case.data()
    fit = clone(case.estimator).fit(**data)
    return fit, data, case.answer(fit, data)


def test_no_estimator_is_left_out():
    packages = [getattr(bt, name) for name in bt.__all__ if inspect.ismodule(getattr(bt, name))]
    packages += [bt, bt.invariance.classical, bt.multitask.classical]
    public = [getattr(package, name) for package in packages for name in package.__all__]
    kinds = {name_of(x) for x in public if inspect.isclass(x) and issubclass(x, BaseEstimator)}
    # The first needs a corpus, and the others come from `adapt`. They have tests of their own.
    apart = {
        "causal.WordPairClassifier",
        "adaptation.AdaptedRegressor",
        "adaptation.AdaptedClassifier",
    }
    assert kinds == {*cases(), *apart}


@every
def test_scikit_learns_checks_of_the_constructor(name):
    for check in ("no_attributes_set_in_init", "get_params_invariance", "estimator_repr"):
        getattr(estimator_checks, f"check_{check}")(name, cases()[name].estimator)


@every
def test_dask_tells_apart_two_fits_with_the_same_parameters(name):
    first, second = (clone(cases()[name].estimator) for _ in range(2))
    first.n_features_in_, second.n_features_in_ = 1, 2
    assert tokenize(first) != tokenize(second)


@every
def test_nothing_is_answered_before_a_fit(name):
    case = cases()[name]
    with pytest.raises(NotFittedError):
        case.answer(clone(case.estimator), case.data())


@every
def test_input_and_parameters_are_left_unchanged(name):
    fit, data, _ = fitted(name)
    for key, fresh in cases()[name].data().items():
        if isinstance(fresh, pd.DataFrame):
            pd.testing.assert_frame_equal(data[key], fresh)
        np.testing.assert_array_equal(data[key], fresh)
    np.testing.assert_equal(fit.get_params(), cases()[name].estimator.get_params())


@every
def test_one_seed_gives_one_result_even_in_a_second_fit(name):
    fit, data, answer = fitted(name)
    assert np.isfinite(answer).all()
    again = copy.deepcopy(fit).fit(**data)
    np.testing.assert_array_equal(cases()[name].answer(again, data), answer)


@every
def test_a_notebook_cell_shows_more_than_the_arguments(name):
    shown = fitted(name)[0]._repr_mimebundle_()
    assert len(shown["text/plain"]) > len(repr(fitted(name)[0])) + 20
    assert "<p>" in shown["text/html"]


@pytest.mark.parametrize(
    "name", [name for name in SAVED if "inference" in cases()[name].estimator.get_params()]
)
def test_bayesian_fits_have_a_model_that_pymc_can_transform(name):
    model = fitted(name)[0].model_
    variable = model.free_RVs[0]
    fixed = pm.do(model, {variable.name: np.ones(variable.shape.eval(mode="FAST_COMPILE"))})
    assert len(fixed.free_RVs) == len(model.free_RVs) - 1
    assert {"posterior", "log_likelihood", "observed_data"} <= set(fitted(name)[0].idata_.children)


def test_saved_fits_give_the_same_answers_in_a_new_process(tmp_path):
    for name in SAVED:
        fitted(name)[0].save(tmp_path / f"{name}.nc", **ONLY_WITH_DATA.get(name, {}))
    program = """
import sys, pathlib, numpy as np, bayes_transfer as bt
from tests.estimators import cases, heavy_tails
for path in pathlib.Path(sys.argv[1]).glob("*.nc"):
    case, fit = cases()[path.stem], bt.load(path)
    if "define" in fit.get_params():  # Files hold no code, so it is handed back.
        fit.set_params(define=heavy_tails)
    np.save(path.with_suffix(".npy"), case.answer(fit, case.data()))
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], cwd=ROOT, check=True)
    for name in SAVED:
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), fitted(name)[2], 1e-6, 1e-9)


@pytest.mark.parametrize("name", SAVED)
def test_an_interrupted_save_leaves_the_earlier_file(name, tmp_path, monkeypatch):
    def interrupted(tree, path, **_):
        path.write_bytes(b"half a file")
        raise KeyboardInterrupt

    (file := tmp_path / "fit.nc").write_bytes(b"the earlier fit")
    monkeypatch.setattr("xarray.DataTree.to_netcdf", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fitted(name)[0].save(file, **ONLY_WITH_DATA.get(name, {}))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"the earlier fit"]


@pytest.mark.parametrize("name", [name for name in cases() if name not in SAVED])
def test_the_others_survive_pickling(name):
    fit, data, answer = fitted(name)
    copied = pickle.loads(pickle.dumps(fit))
    np.testing.assert_array_equal(cases()[name].answer(copied, data), answer)


def test_every_kind_of_file_has_a_fixture_that_opens():
    files = sorted(ROOT.glob("tests/*/fixtures/*.nc"))
    assert {type(bt.load(path)).__name__ for path in files} == set(homes())
