"""A file without rows, and a report, hold nothing of one row, one person or a handful of rows."""

import json
import re
import warnings
from functools import cache
from pathlib import Path

import arviz as az
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import bayes_transfer as bt
from bayes_transfer.data.tables.sites import SiteTable
from bayes_transfer.regression.design.encoding import quantiles
from tests.regression.test_files import FIXTURES, answers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUICK = {"inference": "laplace", "draws": 100, "progressbar": False, "random_state": 0}
ROWS, PEOPLE = 211, 71
LONE, RARE, DOSED, WILD = 210, 3, 100, 50


def patients(seed=0):
    """One patient is alone at a site, one alone in a ward, one alone on a drug, and one is wild."""
    rng = np.random.default_rng(seed)
    person = np.arange(ROWS) // 3
    table = pd.DataFrame(
        {
            "site": np.where(person == 70, "Tiny", np.array([*"ABC"])[person % 3]),
            "patient": [f"PAT9{i:03}" for i in person],
            "age": rng.uniform(20, 80, ROWS),
            "bmi": rng.normal(26, 4, ROWS),
            "ward": rng.choice(["east", "west"], ROWS),
            "dose": 0.0,
        },
        index=[f"VISIT{i}" for i in range(ROWS)],
    )
    table.loc[f"VISIT{RARE}", ["ward", "age"]] = "isolation", 71.31
    table.loc[f"VISIT{DOSED}", "dose"] = 17.317
    table.loc[f"VISIT{LONE}", ["age", "bmi"]] = 64.217, 21.363
    table["y"] = 100 + 0.02 * (table["age"] - 50) ** 2 + table["bmi"] + rng.normal(0, 3, ROWS)
    table.loc[f"VISIT{WILD}", "bmi"] = 2617.77
    return table


@cache
def fit(case):
    table, settings = patients(), QUICK | {"nonlinear": True, "interactions": [("age", "ward")]}
    if case == "classes":
        table["y"] = table["y"] > table["y"].median()
        return bt.InvariantClassifier(**settings).fit(table, "y", "site")
    if case == "tasks":
        return bt.MultiTaskRegressor(**settings).fit(table.drop(columns="patient"), "y", "site")
    if case == "dask":
        table = dd.from_pandas(table, npartitions=3, sort=False)
    group = "patient" if case == "group" else None
    settings |= {"inference": "variational", "draws": 250} if case == "group" else {}
    return bt.InvariantRegressor(**settings).fit(table, "y", "site", group=group)


def held(path):
    """Every array of a file by name, its settings, and all its text."""
    tree = xr.load_datatree(path, engine="h5netcdf", phony_dims="sort")
    arrays = {
        f"{node.path}/{name}": values.to_numpy()
        for node in tree.subtree
        for name, values in node.to_dataset(inherit=False).variables.items()
    }
    text = [str(x.tolist()) for x in arrays.values() if x.dtype.kind in "OUS"]
    text += [str(node.attrs) for node in tree.subtree]
    return arrays, json.loads(tree.attrs["settings"]), " ".join(text)


def constants(arrays, settings):
    """The numbers that are no draws, also in each predictor's own units."""
    small = [x.ravel() for name, x in arrays.items() if x.dtype.kind == "f" and x.size < 2000]
    ranges = [facts.get("range") or [] for facts in settings["schema"]["details"]]
    numbers = np.concatenate([*small, *ranges])
    centre, scale = (arrays[f"/design/terms.encoding.{name}"] for name in ("centre", "scale"))
    return np.r_[numbers, (centre + scale * numbers[:, None]).ravel(), centre * ROWS]


CASES = ["group", "dask", "classes", "tasks"]


@pytest.mark.parametrize("case", CASES)
def test_a_file_holds_no_row_and_no_person(case, tmp_path):
    fit(case).save(tmp_path / "fit.nc")
    (arrays, settings, text), table = held(tmp_path / "fit.nc"), patients()
    assert not re.search("PAT9|VISIT", text)
    assert not [name for name, x in arrays.items() if {ROWS, ROWS - 1, PEOPLE} & set(x.shape)]
    assert not [name for name in arrays if name.endswith("/lp")]
    ranges = dict(zip(*(settings["schema"][key] for key in ("names", "details")), strict=True))
    assert ranges["bmi"]["range"][1] < 50
    numbers = constants(arrays, settings)
    secrets = [*table["age"], *table["bmi"], *table["y"], table["dose"].max()]
    assert [x for x in secrets if np.isclose(numbers, x, rtol=1e-9, atol=0).any()] == []
    for name in ("/stored/checks/error", "/findings/checks.error"):
        if name in arrays:
            assert np.isnan(arrays[name]).tolist() == [False, False, False, True]
    assert not arrays["/members/0/structure/held_out"].any()


@pytest.mark.parametrize("case", CASES)
def test_a_loaded_fit_predicts_as_the_live_one(case, tmp_path):
    (live := fit(case)).save(tmp_path / "fit.nc")
    loaded, new = bt.load(tmp_path / "fit.nc"), patients(1).iloc[[0, 1, RARE, WILD, DOSED, LONE]]
    new = pd.concat([new, new.assign(age=np.nan), new.assign(ward=None, age=400)])
    for method in ("predict_interval", "predict_draws", "sample_posterior_predictive"):
        xr.testing.assert_identical(getattr(loaded, method)(new), getattr(live, method)(new))
    assert loaded.effects().equals(live.effects())
    assert "checks of Tiny are withheld" in " ".join(loaded.summary().split())
    assert "withheld" not in live.summary()
    if case == "tasks":
        xr.testing.assert_identical(loaded.impute(new, draws=9), live.impute(new, draws=9))
        assert loaded.effects(task="Tiny").equals(live.effects(task="Tiny"))


@pytest.mark.parametrize("case", ["group", "tasks"])
def test_a_report_names_no_row_and_checks_no_lone_patient(case, tmp_path):
    assert f"VISIT{WILD}" in fit(case).summary()
    fit(case).report(tmp_path / "report.html")
    page = re.sub(r"base64,[^\"]*", "", (tmp_path / "report.html").read_text("utf-8"))
    assert not re.search("PAT9|VISIT|2,?617|2,620", page)
    last = re.findall(r"<tr><td>Tiny</td>(.*)</tr>", page)[-1]
    assert set(re.findall(r"<td>(.*?)</td>", last)) <= {"1", ""}


def test_the_rows_and_what_needs_them_stay_in_memory_and_with_data(tmp_path):
    def elpd(estimator):
        few = estimator.idata_.map_over_datasets(
            lambda x: x.isel(row=[0, 1], missing_dims="ignore")
        )
        return az.loo(few, reff=1.0).elpd

    (live := fit("tasks")).save(tmp_path / "rows.nc", data=True)
    loaded = bt.load(tmp_path / "rows.nc")
    assert elpd(loaded) == elpd(live)
    assert loaded.check_tasks().equals(live.check_tasks())
    assert loaded.check_tasks().loc["Tiny", "error"] > 0
    with pytest.warns(UserWarning, match="loaded with its training data"):
        loaded.save(tmp_path / "again.nc")
    assert "VISIT" in held(tmp_path / "again.nc")[2]
    with warnings.catch_warnings(action="error"):
        loaded.save(tmp_path / "again.nc", data=False)
    live.save(tmp_path / "fit.nc")
    np.testing.assert_equal(held(tmp_path / "again.nc")[:2], held(tmp_path / "fit.nc")[:2])
    with pytest.warns(UserWarning, match=r"az\.loo.*data=True"):
        assert "log_likelihood" not in bt.load(tmp_path / "fit.nc").idata_.children


def solved(moments, counts, encoding):
    """Three ways to a row from the tasks' moments: a lone site, a difference, and a rare level."""
    means, (age, level) = moments[:-1, 0, 1], (1, 3)
    covariance = moments[1, age, level] - moments[1, 0, age] * moments[1, 0, level]
    rare = means[1] + covariance * (counts[1] + 8) / (1 + 8 / counts.sum())
    found = np.array([means[3] * 1.1, -counts[:3] @ means[:3], rare])
    return encoding.centre[0] + encoding.scale[0] * found


def test_a_patient_cannot_be_solved_for_from_the_moments():
    """The attacks work on the exact moments, which stay with the rows."""
    truth, exact, shared = [], [], []
    for seed in range(12):
        table = patients(seed).drop(columns=["patient", "dose"]).assign(bmi=lambda x: x["y"] ** 2)
        ages = np.random.default_rng(seed).uniform(20, 80, 2)
        table.loc[[f"VISIT{LONE}", f"VISIT{RARE}"], "age"] = ages
        table["y"] = np.random.default_rng(seed).normal(size=ROWS)
        estimator = bt.MultiTaskRegressor(family="normal", nonlinear=False, interactions=False)
        prepared = estimator._prepare(table, "y", "site", {})
        design, counts = prepared.problem.design, prepared.facts.counts[:, 0]
        truth.append(ages[[0, 0, 1]])
        exact.append(solved(design.joint.moments, counts, design.terms.encoding))
        shared.append(solved(design.shareable.moments, counts, design.terms.encoding))
    # A guess of the mean age is off by 17 years.
    assert (np.sqrt(np.mean(np.subtract(exact, truth) ** 2, axis=0)) < 3).all()
    assert (np.sqrt(np.mean(np.subtract(shared, truth) ** 2, axis=0)) > 12).all()


@pytest.mark.parametrize("tasks", [False, True])
def test_shared_moments_fill_gaps_as_well_as_exact_ones(tasks):
    """With nearly collinear predictors, and a level that is rare at each of many small sites."""
    rng = np.random.default_rng(0)
    site, sick = np.arange(1200) % 60, rng.random(1200) < 0.1
    first = rng.normal(size=1200) + rng.normal(size=60)[site]
    second = first + 2 * sick + rng.normal(0, 0.1, 1200)
    X = pd.DataFrame({"a": first, "b": second, "state": np.where(sick, "sick", "well")})
    kind = bt.MultiTaskRegressor if tasks else bt.InvariantRegressor
    estimator = kind(family="normal", nonlinear=False, interactions=False)
    problem = estimator._prepare(X, rng.normal(size=1200), site, {}).problem
    rows = problem.rows if tasks else problem.rows.at(60)
    truth = problem.design.batch(rows).x[:, 2]
    rows.values[:, 1] = np.nan
    exact, shared = (
        np.sqrt(np.mean((design.batch(rows).x[:, 2] - truth) ** 2))
        for design in (problem.design, problem.design.for_new_rows)
    )
    assert exact < 0.1 and shared < 1.3 * exact


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(6, 300), st.integers(0, 100), st.floats(0, 1))
def test_a_quantile_is_no_single_value_unless_five_rows_share_it(count, seed, level):
    x = np.random.default_rng(seed).lognormal(size=count)
    levels = np.array([level / 4, 0.5, 1 - level / 4])
    found, exact = quantiles(x, levels), np.quantile(x, levels, method="nearest")
    assert not np.isin(found, x).any() and (np.diff(found) > 0).all()
    assert (np.abs(found - exact) <= np.diff(exact).max() / 8).all()
    assert np.isin(quantiles(np.repeat(x, 5), levels), x).all()


@pytest.mark.parametrize(
    ("name", "label", "levels", "rows", "nested", "individuals"),
    [
        ("patient", "P{}", 8, 20, False, True),
        ("Teilnehmer", "TN{:04}", 24, 8, True, True),
        ("who", "{}th guest", 40, 3, True, True),
        ("who", "{}th guest", 12, 1, True, True),
        ("variety", "V{}", 10, 4, False, False),
        ("ward", "W{}", 12, 30, True, False),
        ("patient age", "{}0 years", 8, 20, False, False),
        ("subject", "topic {:c}", 8, 20, False, False),
    ],
)
def test_individuals_are_told_from_factors(name, label, levels, rows, nested, individuals):
    level, rng = np.repeat(np.arange(levels), rows), np.random.default_rng(0)
    X = pd.DataFrame(
        {name: [label.format(65 + i) for i in level], "x": rng.normal(size=len(level))}
    )
    site = (level if nested else np.arange(len(level))) % 4
    schema = SiteTable.read(X, rng.normal(size=len(X)), site).schema
    assert (name in schema.left_out) == individuals
    schema = SiteTable.read(X.astype({name: "category"}), X["x"] ** 2, site).schema
    assert (name in schema.left_out) == (name == "patient")


def test_repeated_identifiers_are_the_groups():
    table = patients()
    with pytest.warns(UserWarning, match="'patient' is taken as `group`"):
        found = bt.InvariantRegressor(**QUICK).fit(table, "y", "site")
    told = bt.InvariantRegressor(**QUICK).fit(table, "y", "site", group="patient")
    pd.testing.assert_frame_equal(found.effects(), told.effects())


def test_a_changed_models_values_by_row_are_left_out(tmp_path):
    def with_residuals(model):
        pm.Deterministic("residual", model["target"] - model["expected"])
        return model

    table = patients()[["age", "site", "y"]]
    options = QUICK | {"inference": "map", "family": "normal", "nonlinear": False}
    live = bt.MultiTaskRegressor(model=with_residuals, **options).fit(table, "y", "site")
    assert live.idata_["posterior"]["residual"].shape[-1] == ROWS
    live.save(tmp_path / "fit.nc")
    assert not [name for name, x in held(tmp_path / "fit.nc")[0].items() if ROWS in x.shape]


def test_too_few_rows_are_not_described(tmp_path):
    table = patients()[["age", "bmi", "site", "y"]]
    scarce = table.assign(bmi=table["bmi"].where(np.arange(ROWS) < 3))
    bt.InvariantRegressor(**QUICK).fit(scarce, "y", "site").save(tmp_path / "fit.nc")
    numbers = constants(*held(tmp_path / "fit.nc")[:2])
    assert not np.isclose(numbers, scarce["bmi"].mean(), rtol=1e-9).any()
    tiny = bt.InvariantRegressor(**QUICK).fit(table[1:5], "y", "site")
    with pytest.raises(ValueError, match="A fit to 4 rows"):
        tiny.save(tmp_path / "fit.nc")


def test_a_linear_fit_of_irm_keeps_no_extreme_and_no_lone_patients_error(tmp_path):
    table = patients()
    (live := bt.irm.RobustRegressor().fit(table, "y", "site")).save(tmp_path / "fit.nc")
    assert not re.search(r"PAT9|2617\.7|17\.31", held(tmp_path / "fit.nc")[2])
    loaded, new = bt.load(tmp_path / "fit.nc"), table.assign(age=np.nan)
    assert loaded.risks_.isna().tolist() == [False, False, False, True]
    assert live.risks_.notna().all() and (loaded.predict(new) == live.predict(new)).all()


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("format-3-*.nc")), ids=lambda x: x.stem)
def test_an_earlier_file_opens_whole_and_loses_its_leaks_when_saved_again(path, tmp_path):
    earlier = bt.load(path)
    rows = earlier.idata_["log_likelihood"].sizes["row"]
    with pytest.warns(UserWarning, match="earlier release"):
        earlier.save(tmp_path / "fit.nc", data=False)
    arrays, settings, _ = held(tmp_path / "fit.nc")
    assert not [name for name, x in arrays.items() if "log_likelihood" in name or rows in x.shape]
    before, after = (x["schema"]["details"][0]["range"] for x in (held(path)[1], settings))
    assert not set(before) & set(after)
    np.testing.assert_allclose(answers(bt.load(tmp_path / "fit.nc")), answers(earlier), 1e-6)


def test_an_earlier_file_loses_its_lone_patient_and_the_names_of_all(tmp_path):
    """Its site Tiny has one patient, aged 64.217, and `patient` was taken for a factor."""
    path = FIXTURES / "lone-patient-format-3.nc"
    (earlier := bt.load(path)).save(tmp_path / "fit.nc")
    again, new = bt.load(tmp_path / "fit.nc"), pd.DataFrame({"patient": ["new"], "age": 50})
    for file, leaks in ((path, True), (tmp_path / "fit.nc", False)):
        arrays, settings, text = held(file)
        assert ("PAT9" in text) == np.isclose(constants(arrays, settings), 119.995).any() == leaks
        centre, scale = (arrays[f"/design/terms.encoding.{x}"][-1] for x in ("centre", "scale"))
        assert (abs(centre + scale * arrays["/design/joint.moments"][3, 0, -1] - 64.2) < 2) == leaks
    assert again.predict(new, "A") == pytest.approx(earlier.predict(new, "A"), abs=1)
    earlier.report(tmp_path / "report.html")
    assert "PAT9" not in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("name", ["invariance/fixtures/regressor", "multitask/fixtures/format-2"])
def test_the_first_files_can_be_saved_without_their_rows(name, tmp_path):
    earlier = bt.load(Path(__file__).parents[2] / f"{name}.nc")
    rows = earlier.idata_["observed_data"].sizes["row"]
    earlier.save(tmp_path / "fit.nc", data=False)
    assert not [name for name, x in held(tmp_path / "fit.nc")[0].items() if rows in x.shape]
    new = pd.DataFrame({"dose": [0.5], "age": -1, "ward": "b", "marker": 2, "lucky": 0})
    new, loaded = new.assign(site="Bern"), bt.load(tmp_path / "fit.nc")
    xr.testing.assert_identical(loaded.predict_interval(new), earlier.predict_interval(new))
    loaded.report(tmp_path / "report.html")
