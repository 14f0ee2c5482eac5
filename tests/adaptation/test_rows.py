"""Local rows that differ from the earlier ones, every kind of outcome, and the files."""

import re
import warnings
from copy import copy

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from typer.testing import CliRunner

import bayes_transfer as bt
from bayes_transfer.cli import app
from tests.adaptation.conftest import QUICK, earlier_sites, site
from tests.regression import simulations
from tests.regression.results.test_privacy import constants, held
from tests.regression.test_files import FIXTURES

NEW, TRUTH, _ = site(10, 400)


@pytest.fixture
def quick(network):
    return lambda *name: copy(network(*name)).set_params(**QUICK)


def error(fit, X=NEW, y=TRUTH):
    return np.sqrt(np.mean((fit.predict(X) - y) ** 2))


def test_one_row_and_one_class(quick, tmp_path):
    X, y, _ = site(10, 30)
    one = quick().adapt(X[:1], y[:1])
    assert error(one) < 1.25
    assert set(one.effects()["note"]) == {"borrowed"}
    assert one.effects().loc["male", "mean"] == pytest.approx(0.5, abs=0.15)
    with pytest.raises(ValueError, match="gives them away"):
        one.save(tmp_path / "fit.nc")
    local = quick("InvariantClassifier").adapt(X, np.zeros(30, int))
    assert 0.005 < local.predict_proba(NEW)[:, 1].mean() < 0.1
    assert local.classes_.tolist() == [0, 1] and local.effects()["upper"].notna().all()


def test_equal_targets_do_not_take_the_noise_away():
    def cost(y):
        return (y - 11).clip(lower=0)

    def coverage(fit, y):
        found = fit.predict_interval(NEW)
        return float(((found["lower"] <= y.values) & (y.values <= found["upper"])).mean())

    (X, y, _, names), (x, own, _) = earlier_sites(), site(10, 200)
    earlier = bt.MultiTaskRegressor(family="normal", **QUICK).fit(X, cost(y), names)
    local = earlier.adapt(x[own < 11][:8], np.zeros(8))
    assert coverage(local, cost(TRUTH)) > 0.87
    assert coverage(local.adapt(x, 3 * cost(own)), 3 * cost(TRUTH)) > 0.87


def test_a_predictor_that_was_never_measured(quick):
    X, y, _ = site(10, 60)
    with pytest.warns(UserWarning, match=r"lacks the columns \['dose'\], and has \['Dose'\]"):
        local = quick().adapt(X.rename(columns={"dose": "Dose"}), y)
    empty = quick().adapt(X.assign(dose=np.nan), y)
    found = local.predict_interval(NEW.drop(columns="dose"))
    xr.testing.assert_identical(found, empty.predict_interval(NEW.assign(dose=np.nan)))
    assert 0.86 < ((found["lower"] < TRUTH.values) & (TRUTH.values < found["upper"])).mean() < 0.95
    dose = local.effects().loc["dose"]
    assert dose["note"] == "borrowed" and dose["lower"] < 1 < dose["upper"]
    assert np.ptp(local.plot_effect("dose").get_xlim()) > 3


@pytest.mark.filterwarnings("error")
def test_a_new_level_is_learnt_here(quick, tmp_path):
    X, y, _ = site(10, 60, wards="abz")
    with pytest.warns(UserWarning, match=r"\['z'\], which the earlier fit lacks"):
        quick().adapt(X, y).save(tmp_path / "fit.nc")
    local = bt.load(tmp_path / "fit.nc")
    assert error(local, *site(10, 400, wards="abz")[:2]) < 1.15
    assert error(local.adapt(X[:9], y[:9]), *site(10, 400, wards="abz")[:2]) < 1.15
    assert "ward[z] have a level of their own" in " ".join(local.summary().split())


@pytest.mark.parametrize("factor", [1e-3, 12, 1e6])
def test_a_predictor_in_another_unit(quick, factor):
    X, y, _ = site(10, 40)
    with pytest.warns(bt.SuspectDataWarning, match="age are of another size"):
        local = quick().adapt(X.assign(age=X["age"] * factor), y)
    assert error(local, NEW.assign(age=NEW["age"] * factor)) < 1.15
    assert local.effects().loc["age", "lower"] < 0.05 / factor < local.effects().loc["age", "upper"]


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_a_target_in_another_unit(quick, factor):
    X, y, _ = site(10, 60)
    local = quick().adapt(X, y * factor)
    assert local.vague_weight_ > 0.99 and error(local, y=TRUTH * factor) < 1.2 * factor


def test_far_values_do_not_tilt_the_slopes(quick):
    X, y, _ = site(10, 60)
    coded = X.assign(age=X["age"].mask(X.index < 12, 0), dose=X["dose"].mask(X.index == 30, 500))
    with pytest.warns(bt.SuspectDataWarning, match="'dose' is 500 in row 30"):
        local = quick().adapt(coded, y)
    clean = quick().adapt(X, y)
    np.testing.assert_allclose(local.effects()["mean"][:2], clean.effects()["mean"][:2], rtol=0.15)
    assert error(local, NEW.assign(age=0)) < 1.25
    mostly = quick().adapt(X.assign(age=X["age"].mask(X.index < 40, 0)), y)
    assert mostly.effects().loc["age", "mean"] == pytest.approx(0.05, abs=0.02)


@pytest.mark.filterwarnings("error")
def test_a_far_value_on_the_line_keeps_its_leverage(quick):
    X, y, _ = site(10, 30)
    high = X.index == 0
    local = quick().adapt(X.assign(dose=X["dose"] + 20 * high), y + 20 * high)
    assert local.effects().eval("upper - lower")["dose"] < 0.2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X, y: (X.assign(male=X["male"] + 1), y), "'male' has the values 1 and 2"),
        (lambda X, y: (X.assign(age=X["age"] * 12)[:3], y[:3]), "Convert it to that fit's unit"),
        (lambda X, y: (X.assign(ward=X["ward"] * 3), y), "none of the earlier fit's levels"),
        (lambda X, y: (X.add_prefix("my "), y), "Give its columns the earlier fit's names"),
        (lambda X, y: (X, y * np.nan), "No row has a target"),
    ],
)
def test_what_cannot_be_read_is_named(quick, change, message):
    with pytest.raises(ValueError, match=message):
        quick().adapt(*change(*site(10, 20)[:2]))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "family",
    ["gamma", "hurdle_gamma", "poisson", "binomial", "student", "ordinal", "categorical", "group"],
)
def test_each_kind_of_outcome(family, tmp_path):
    """Sixty rows of a site must predict its others nearly as their true means do."""
    rng = np.random.default_rng(0)
    X, where = pd.DataFrame(rng.normal(size=(1200, 2)), columns=["a", "b"]), np.arange(1200) // 200
    where, size, per_row = np.minimum(where, 4), rng.integers(1, 9, 1200), {}
    linear = X["a"].to_numpy() / 2 + np.array([0, 0.2, -0.2, 0.1, 0.5])[where]
    chance, rate, person = 1 / (1 + np.exp(-linear)), np.exp(linear), np.arange(1200) // 4
    y, mean = {
        "gamma": (rng.gamma(4, rate / 4), rate),
        "hurdle_gamma": (rng.gamma(4, rate / 4) * (rng.random(1200) < 0.7), 0.7 * rate),
        "poisson": (rng.poisson(rate * size), rate * size),
        "binomial": (rng.binomial(size, chance), size * chance),
        "student": (linear + rng.standard_t(4, 1200) / 2, linear),
        "group": (linear + rng.normal(size=300)[person] / 3 + rng.normal(size=1200) / 3, linear),
    }.get(family, (np.digitize(linear + rng.logistic(size=1200), [-1, 0]), chance))
    if name := {"poisson": "exposure", "binomial": "trials", "group": "group"}.get(family):
        X["extra"], per_row = person if family == "group" else size, {name: "extra"}
    kind = bt.InvariantClassifier if family in ("ordinal", "categorical") else bt.InvariantRegressor
    fit = kind(family="normal" if family == "group" else family, nonlinear=False, **QUICK)
    fit.fit(X[:800], y[:800], where[:800], **per_row)
    fit.adapt(X[800:860], y[800:860], **per_row).save(tmp_path / "fit.nc")
    local = bt.load(tmp_path / "fit.nc").adapt(X[860:900], y[860:900], **per_row)
    found = local.predict_proba(X[900:])[:, 2] if "Cl" in kind.__name__ else local.predict(X[900:])
    assert np.mean((found - mean[900:]) ** 2) < 0.3 * mean[900:].var()
    assert (
        local.effects().loc["a", "lower"].max() > 0 and local.check_site()["pvalue"].item() > 1e-3
    )


def test_one_large_value_of_a_mostly_zero_number_is_no_other_unit():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"rain": rng.exponential(1, 600).round(1) * (rng.random(600) < 0.1)})
    fit = bt.MultiTaskRegressor(**QUICK).fit(X, X["rain"] + rng.normal(size=600), X.index % 3)
    here = pd.DataFrame({"rain": [0] * 9 + [X["rain"].max()]})
    local = fit.adapt(here, here["rain"] + rng.normal(size=10))
    assert local.effects().loc["rain", "mean"] == pytest.approx(1, abs=0.3)


def test_the_file_and_the_report_hold_no_row(quick, tmp_path):
    X, y, _ = site(10, 37)
    X = X.set_axis([f"VISIT{i}" for i in range(37)]).assign(dose=lambda x: x["dose"] + 2)
    X.iloc[0, 0], X.iloc[3:, 2] = 912.7, 0
    before = (earlier := quick()).predict_interval(NEW, "A")
    with pytest.warns(bt.SuspectDataWarning, match="VISIT0"):
        live = earlier.adapt(X, y.to_numpy())
    xr.testing.assert_identical(earlier.predict_interval(NEW, "A"), before)
    live.save(tmp_path / "fit.nc")
    arrays, settings, text = held(tmp_path / "fit.nc")
    assert "VISIT" not in text and not [name for name, x in arrays.items() if 37 in x.shape]
    numbers, secrets = constants(arrays, settings), [*X["age"], *X["dose"], *y]
    assert [x for x in secrets if np.isclose(numbers, x, rtol=1e-9, atol=0).any()] == []
    loaded = bt.load(tmp_path / "fit.nc")
    xr.testing.assert_identical(loaded.predict_draws(NEW[:9]), live.predict_draws(NEW[:9]))
    assert loaded.effects().equals(live.effects()) and loaded.check_site().equals(live.check_site())
    live.report(tmp_path / "report.html")
    page = re.sub(r"base64,[^\"]*", "", (tmp_path / "report.html").read_text("utf-8"))
    assert "local rows" in page and not re.search("VISIT|912", page)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_earlier_formats_adapt_or_say_why_not():
    for name in ("3-InvariantRegressor", "3-MultiTaskRegressor", "4-MultiTaskRegressor"):
        X, y, *_ = simulations.sites("hurdle" if "Inv" in name else "normal", count=1, rows=200)
        local = bt.load(FIXTURES / f"format-{name}.nc").adapt(X[:30], y[:30])
        assert local.score(X[30:], y[30:]) > 0.1 and local.vague_weight_ < 0.1
    with pytest.raises(ValueError, match="too old to adapt"):
        bt.load(FIXTURES.parents[1] / "multitask/fixtures/format-2.nc").adapt(X, y)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("command", "role"), [("invariant", "environment"), ("multitask", "task")])
def test_the_commands_adapt_as_python_does(command, role, tmp_path, monkeypatch):
    def run(line):
        result = CliRunner().invoke(app, f"{command} {line}".split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output

    monkeypatch.chdir(tmp_path)
    X, y, _, names = earlier_sites()
    X.assign(y=y, site=names)[::3].to_csv("old.csv", index=False)
    X, y, _ = site(10, 40, wards="abz")
    (X := X.drop(columns="male")).assign(y=y).to_csv("local.csv", index=False)
    X[:9].to_csv("new.csv", index=False)
    run(f"old.csv --target y --{role} site --inference laplace --draws 100 --save network.nc")
    run("network.nc --adapt local.csv --predict new.csv --out a.csv --save local.nc")
    run("local.nc --predict new.csv --out b.csv --effects effects.csv")
    expected = bt.load("network.nc").adapt(X, y).predict(X[:9])
    for name in ("a.csv", "b.csv"):
        np.testing.assert_allclose(pd.read_csv(name)["prediction"], expected, rtol=1e-4)
    assert pd.read_csv("effects.csv", index_col="term").loc["male", "note"] == "borrowed"


def test_a_strange_outcome_is_named_only_by_the_screen(quick):
    X, y, _ = site(10, 40)
    y[3] = 60
    with pytest.warns(UserWarning, match="the target is 60 in row 3"):
        quick().adapt(X, y)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert "To check" not in quick().set_params(screen=False).adapt(X, y).summary()


def test_rows_of_several_sites_are_refused():
    X, y, _, names = earlier_sites()
    table = X.assign(y=y, hospital=names)
    network = bt.MultiTaskRegressor(**QUICK).fit(table[:450], "y", "hospital")
    with pytest.raises(ValueError, match="'hospital' names several sites"):
        network.adapt(table[450:], "y")
