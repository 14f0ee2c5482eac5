"""What a user of `MultiTaskRegressor` relies on."""

import pickle
import re
from pathlib import Path

import arviz as az
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import RidgeCV
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from statsmodels.api import Logit

import bayes_transfer as bt
from bayes_transfer.multitask import classical, sharing
from tests.benchmarks.multitask import generator, tables
from tests.benchmarks.regression.tables import BINARY, FOLDER, SHARED
from tests.multitask.simulations import CAUSES, basel, clinics, coverage, error, quick

# The variance of the target in Basel, given all the predictors.
BEST = 0.5


def own_error(X, y, task, new, truth):
    own = (task == "Basel") & y.notna()
    fitted = RidgeCV().fit(pd.get_dummies(X)[own], y[own])
    return np.mean((fitted.predict(pd.get_dummies(new)) - truth) ** 2)


def test_it_finds_the_set_and_predicts_nearly_as_well_as_the_truth(regressor):
    assert regressor.sets_["predictors"][0] == tuple(CAUSES)
    assert regressor.sets_["drift"][0] < 0.2
    assert error(regressor, *basel()) < 1.3 * BEST
    diagnostics = az.summary(regressor.idata_, kind="diagnostics", round_to="none")
    assert diagnostics["r_hat"].max() <= 1.01
    assert diagnostics["ess_bulk"].min() >= 400


def test_borrowing_and_unlabelled_rows_each_help():
    errors = []
    for seed in range(6):
        X, y, task = clinics(seed, labelled=12, unlabelled=500)
        fits = [quick(X[rows], y[rows], task[rows]) for rows in (y.notna(), slice(None))]
        errors.append([own_error(X, y, task, *basel()), *(error(fit, *basel()) for fit in fits)])
    alone, borrowing, with_unlabelled = np.mean(errors, axis=0) - BEST
    assert borrowing < 0.6 * alone
    assert with_unlabelled < 0.9 * borrowing


def test_intervals_cover_on_average_over_the_generators_tasks():
    covered, rng = [], np.random.default_rng(0)
    for seed in range(12):
        run = generator.draw(seed, 20, rows=200, tested=300)
        X, new = (x.mask(rng.random(x.shape) < 0.15) for x in (run.X, run.X_test))
        task = np.where(run.task == generator.TARGET, "Basel", run.task)
        covered.append(coverage(quick(X, run.y, task), new, run.y_test))
    assert 0.86 < np.mean(covered) < 0.94


@pytest.mark.parametrize("invariant", [None, CAUSES])
def test_borrowing_fades_when_the_target_disagrees(invariant):
    table, new = clinics(labelled=30, slope=-2.0), basel(slope=-2.0)
    model = quick(*table, invariant=invariant)
    assert error(model, *new) < 1.15 * own_error(*table, *new)
    assert coverage(model, *new) > 0.8
    assert model.summary().tasks["distance"].idxmax() == "Basel"


def test_a_column_that_only_the_target_measured():
    X, y, task = clinics(labelled=40, unlabelled=200)
    X.loc[task != "Basel", "marker"] = np.nan
    model = quick(X, y, task)
    assert error(model, *basel()) < 1.35 * BEST
    assert "marker was measured in 0 of the 1,200 rows" in " ".join(model.summary().paragraphs)


def test_gaps_widen_an_interval_as_much_as_they_should(regressor):
    new = basel(1)[0].iloc[[0, 0, 0]].reset_index(drop=True)
    new.loc[1, "marker"], new.loc[2] = np.nan, np.nan
    interval = regressor.predict_interval(new, "Basel")
    deviations = (interval["upper"] - interval["lower"]) / (2 * 1.645)
    np.testing.assert_allclose(deviations, np.sqrt([BEST, 1, 2.6 + 2 / 3 + 1]), rtol=0.4)
    assert (np.diff(deviations) > 0.2).all()
    np.testing.assert_allclose(interval["mean"], regressor.predict(new, "Basel"))
    drawn = regressor.sample_posterior_predictive(new, "Basel")["posterior_predictive"]["y"]
    inside = (drawn > interval["lower"].to_numpy()) & (drawn < interval["upper"].to_numpy())
    np.testing.assert_allclose(inside.mean(["chain", "draw"]), 0.9, atol=0.025)


def test_imputations_cover_the_truth_and_use_the_target(regressor, table):
    (X, y, task), truth = table, clinics(unlabelled=100)[0]
    filled, numbers = regressor.impute(X, y, task), ["dose", "age", "marker"]
    mean, lower, upper = (filled[name].to_pandas()[numbers] for name in ("mean", "lower", "upper"))
    gaps = X[numbers].isna().to_numpy()
    inside = ((lower <= truth[numbers]) & (truth[numbers] <= upper)).to_numpy()
    assert 0.87 < inside[gaps].mean() < 0.97
    np.testing.assert_array_equal(mean.to_numpy()[~gaps], truth[numbers].to_numpy()[~gaps])
    blind = regressor.impute(X, task=task)["mean"].to_pandas()
    assert (mean["dose"] - truth["dose"]).std() < 0.9 * (blind["dose"] - truth["dose"]).std()

    draws = filled["draws"].set_index(cell=["cell_sample", "cell_column"]).unstack("cell")
    row = X["ward"].isna().idxmax()
    wards = draws.sel(cell_sample=row, cell_column=["ward[a]", "ward[b]", "ward[c]"])
    assert (wards.sum("cell_column") == 1).all()
    chances = filled["mean"].to_pandas().filter(like="ward")[X["ward"].isna()]
    assert (chances.idxmax(axis=1).str[5] == truth["ward"][chances.index]).mean() > 0.42
    assert regressor.impute(X.dropna(), task="Bern").sizes["cell"] == 0


def test_imputations_keep_to_a_columns_bounds_and_to_its_mean():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(3, 1200)) + rng.normal(size=1200)
    truth = pd.DataFrame({"crp": np.exp(0.7 * z[0]), "share": 1 / (1 + np.exp(z[1])), "z": z[2]})
    X, task = truth.mask(rng.random(truth.shape) < 0.3), np.arange(1200) % 3
    fitted = bt.MultiTaskRegressor(inference="laplace", progressbar=False, random_state=0)
    filled = fitted.fit(X, z[2] + rng.normal(size=1200), task).impute(X, task=task)
    draws = filled["draws"].groupby("cell_column")
    assert draws["crp"].min() >= 0 and draws["z"].min() < 0
    assert draws["share"].min() >= 0 and draws["share"].max() <= 1
    for name in ("crp", "share"):
        gaps = X[name].isna().to_numpy()
        own, true = filled.sel(column=name, sample=gaps), truth[name][gaps]
        assert 0.86 < np.mean((own["lower"].values <= true) & (true <= own["upper"].values)) < 0.98
        assert own["mean"].mean() == pytest.approx(X[name].mean(), rel=0.1)
        assert own["mean"].mean() == pytest.approx(draws[name].mean().item(), rel=0.02)


def test_checks_flag_a_task_whose_errors_are_skewed():
    X, y, task = clinics()
    y[task == "Bern"] += np.random.default_rng(0).lognormal(0, 1.5, 300)
    model = quick(X, y, task, family="normal")
    checks = model.check_tasks()
    assert checks["pvalue"]["Bern"] < 1e-4 < 0.001 < checks["pvalue"].drop("Bern").min()
    assert "outcomes in Bern do not follow" in " ".join(model.summary().paragraphs)


def test_the_error_without_borrowing_is_that_of_ridge():
    X, y, task = clinics()
    X, own = X.drop(columns="ward"), task == "Basel"
    ridge = RidgeCV(np.logspace(-3, 3, 13)).fit(((X - X.mean()) / X.std(ddof=0))[own], y[own])
    found = quick(X, y, task).check_tasks().loc["Basel"]
    assert found["own_error"] == pytest.approx(np.sqrt(-ridge.best_score_))
    assert found["gain"] == pytest.approx(1 + found["error"] ** 2 / ridge.best_score_)


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_leaving_one_out_agrees_with_psis():
    model = quick(*clinics(seed=1, rows=40, labelled=25), invariant=CAUSES)
    idata = model.members_[-1].idata
    scores = az.loo(idata, pointwise=True, reff=1.0).elpd_i.to_numpy()
    by_task = pd.Series(scores).groupby(idata["observed_data"]["task_name"].to_numpy()).mean()
    np.testing.assert_allclose(model.check_tasks()["log_score"], by_task, atol=0.06)


def test_a_predictor_of_classes_may_count_only_against_its_tasks_norm():
    rng, task = np.random.default_rng(0), np.repeat([0, 1, 2], [30, 200, 200])
    x = rng.normal(size=(len(task), 2))
    y = rng.logistic(size=len(task)) < x @ [2, 2]
    norms = np.array([4, 0, 0.5])[task, None]
    model = bt.MultiTaskClassifier(inference="laplace", random_state=0).fit(x + norms, y, task)
    new = rng.normal(size=(300, 2))
    free = Logit(y, np.c_[np.eye(3)[task], x]).fit(disp=False).params
    expected = expit(free[0] + new @ free[3:])
    assert np.abs(model.predict_proba(new + 4, 0)[:, 1] - expected).mean() < 0.035


@pytest.mark.skipif(not FOLDER.exists(), reason="needs ../shared/data/tables")
def test_classes_whose_predictors_only_the_small_task_measured():
    _, X, y, site = tables.read(BINARY[0])
    own = np.random.default_rng(3).permutation(np.flatnonzero(site == "cleveland"))
    kept = ~y.index.isin(own[30:])
    model = bt.MultiTaskClassifier(inference="laplace", random_state=0)
    chances = model.fit(X[kept], y[kept], site[kept]).predict_proba(X[~kept], "cleveland")
    assert log_loss(y[~kept], chances) < 0.5


def test_curves():
    X, y, task = clinics()
    X, (new, truth) = X[["dose"]], basel()
    fits = [quick(X, y + 2 * np.abs(X["dose"]), task, nonlinear=bend) for bend in ("auto", False)]
    curved, straight = (error(fit, new, truth + 2 * np.abs(new["dose"])) for fit in fits)
    assert curved < 0.75 * straight


def test_sets_are_averaged_and_many_predictors_are_searched(monkeypatch):
    X, y, task = clinics()
    monkeypatch.setattr(sharing, "_LEAST_PROBABILITY", 0)
    twins = quick(*clinics(rows=12, labelled=12))
    assert len(twins.sets_) > 1
    assert sum(member.weight for member in twins.members_) == pytest.approx(1)
    members = twins.predict_draws(X[:1], "Basel")["member"].to_series()
    for member in twins.members_:
        assert (members == member.name).mean() == pytest.approx(member.weight, abs=0.001)
    monkeypatch.undo()
    monkeypatch.setattr(sharing, "_MAX_ENUMERATED", 0)
    assert quick(X, y, task).sets_["predictors"][0] == tuple(CAUSES)


def test_a_dask_table_gives_the_same_fit(table):
    X, y, task = table
    joined = X.assign(y=y, site=task)
    lazy = dd.from_pandas(joined, npartitions=5)
    fits = [quick(t[t["site"] != "Aarau"], "y", "site") for t in (joined, lazy)]
    pd.testing.assert_frame_equal(*(fit.check_tasks() for fit in fits), atol=0.02)
    assert fits[1].idata_["observed_data"]["task_name"].to_series().value_counts()["Basel"] == 20
    new = lazy[lazy["site"] == "Basel"]
    np.testing.assert_allclose(fits[0].predict(new.compute()), fits[1].predict(new), atol=0.01)


def test_the_contract_of_scikit_learn(regressor, table):
    X, y, task = table
    again = clone(regressor).fit(X.assign(y=y, site=task), "y", task="site")
    expected = regressor.predict_interval(X, task)
    assert again.predict_interval(X.assign(site=task)[["site", *X.columns[::-1]]]).equals(expected)
    assert pickle.loads(pickle.dumps(regressor)).predict_interval(X, task).equals(expected)
    assert regressor.predict(X[:0], "Basel").shape == (0,)
    with pytest.raises(NotFittedError):
        clone(regressor).summary()
    numbers = X.drop(columns="ward")
    pipeline = make_pipeline(StandardScaler(), bt.MultiTaskRegressor(inference="map"))
    pipeline.fit(numbers, y, multitaskregressor__task=task)
    scaled = pipeline[0].transform(numbers)
    assert pipeline[1].score(scaled, y, task) > 0.6
    assert pipeline.predict(numbers, task="Basel").shape == (len(X),)


class AlternateRows(bt.MultiTaskRegressor):
    """scikit-learn's checks cannot pass a task."""

    def fit(self, X, y):
        rows = X.shape[0] if hasattr(X, "shape") else len(np.asarray(X))
        return super().fit(X, y, task=np.arange(rows) % 2)

    def predict(self, X):
        return super().predict(X, task=0)

    def score(self, X, y):
        return super().score(X, y, task=0)


def test_scikit_learns_own_checks():
    check_estimator(
        AlternateRows(
            inference="map",
            draws=10,
            family="normal",
            nonlinear=False,
            interactions=False,
            random_state=0,
        ),
        on_skip=None,
    )


def test_the_guide_runs(tmp_path, monkeypatch):
    guide, names = (Path(__file__).parents[2] / "docs" / "multitask.md").read_text("utf-8"), {}
    monkeypatch.chdir(tmp_path)
    for block in re.findall(r"```python\n(.*?)```", guide, re.S):
        exec(block, names)
    assert list(names["mtl"].sets_["predictors"][0]) == names["data"].invariant_set
    assert all(name in guide for name in classical.__all__)


def test_heart_disease_with_its_real_gaps():
    line = next(line for line in SHARED if line.startswith("heart"))
    try:
        (*_, train, test), *_ = tables.splits(line, 1, 1000, fits=2)
    except FileNotFoundError:
        pytest.skip("needs the tables in ../shared/data/tables")
    few = ["age", "chol", "exang", "oldpeak", "ca", "sex", "trestbps"]
    settings = {"nonlinear": False, "inference": "laplace"}
    found = tables.ours((train[0][few], *train[1:]), (test[0][few], *test[1:]), **settings)
    assert found["coverage"].mean() > 0.83
    assert found["Bayes"].mean() < 0.85 * test[1].var()
