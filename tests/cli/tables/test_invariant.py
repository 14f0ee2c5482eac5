import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import bayes_transfer as bt
from bayes_transfer.cli import app
from tests.invariance.simulations import clinic, quick

FIT = "old.csv --target y --environment site"


def run(line):
    return CliRunner().invoke(app, ["invariant", *line.split()], catch_exceptions=False)


@pytest.fixture
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y, site = clinic()
    old = X.assign(y=y, site=site.replace("site 0", "NA"), ill=np.where(y > 0, "=yes", "=no"))
    old.to_csv("old.csv", sep=";", decimal=",", index=False)
    new = clinic(seed=1, rows=4)[0]
    new[new.columns[::-1]].assign(note="x").to_excel("new.xlsx", index=False)
    return X, y, site, new


def test_fit_predict_report_and_reuse(tables, tmp_path):
    *training, new = tables
    result = run(f"{FIT} --ignore ill --predict new.xlsx --report r.html --save fit.nc")
    assert result.exit_code == 0, result.output
    assert "Verdict: invariant" in result.output and "NA, site 1" in (
        tmp_path / "r.html"
    ).read_text("utf-8")
    written = pd.read_csv("predictions.csv")
    np.testing.assert_allclose(
        written["prediction"], quick(*training, inference="auto").predict(new), atol=0.01
    )
    assert run("fit.nc --predict new.xlsx --out half.csv --prob 0.5").exit_code == 0
    expected = bt.load("fit.nc").predict_interval(new, 0.5)["upper"]
    np.testing.assert_allclose(pd.read_csv("half.csv")["upper"], expected, atol=1e-4)
    assert "settings are fixed" in run("fit.nc --target y").output


def test_levels_that_look_like_numbers_or_gaps_are_matched_in_the_second_table(tables):
    X, y, site, new = tables
    X = X.assign(ward=X["ward"].map({"a": "high", "b": "none", "c": "01"}))
    X = X.assign(lucky=pd.Categorical(np.arange(len(X)) % 2))
    X.assign(y=y, site=site).to_csv("old.csv", index=False)
    new = new[:2].assign(ward=["none", "01"], lucky=[0.0, 1.0])
    new.to_csv("new.csv", index=False)
    result = run(f"{FIT} --categorical lucky --inference laplace --predict new.csv")
    assert "Warning" not in result.output
    written = pd.read_csv("predictions.csv")["prediction"]
    np.testing.assert_allclose(written, quick(X, y, site).predict(new), atol=1e-4)


def test_a_target_with_two_values_is_classified(tables):
    line = "old.csv --target ill --environment site --predictors dose,ward --inference map"
    assert run(f"{line} --predict new.xlsx").exit_code == 0
    written = pd.read_csv("predictions.csv")
    assert ((written["probability_=yes"] > 0.5) == (written["prediction"] == "'=yes")).all()
    assert written["prediction"].nunique() == 2


def test_ordered_classes_and_counts_with_an_exposure(tables):
    X, y, site, new = tables
    grade = pd.cut(y, [-99, -1, 1, 99], labels=["low", "middle", "high"])
    years = np.tile([1.0, 4.0], len(y) // 2)
    count = np.random.default_rng(0).poisson(years * np.exp(0.3 * X["dose"]))
    table = X[["dose"]].assign(site=site, grade=grade, years=years, count=count)
    table.assign(patient=np.arange(len(y)) // 3).to_csv("old.csv", index=False)
    new[:4].assign(dose=0, years=[1, 2, 3, 4]).to_csv("new.csv", index=False)
    line = "old.csv --environment site --predictors dose --inference laplace --predict new.csv"
    assert (
        "ordinal" in run(f"{line} --target grade --ordered low,middle,high --group patient").output
    )
    chances = pd.read_csv("predictions.csv").filter(like="probability")
    assert chances.columns.str[12:].tolist() == ["low", "middle", "high"]
    assert "poisson" in run(f"{line} --target count --exposure years --out counts.csv").output
    np.testing.assert_allclose(pd.read_csv("counts.csv")["prediction"], [1, 2, 3, 4], rtol=0.1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("old.csv --target y", "--environment"),
        ("absent.csv --target y --environment site", "no file absent.csv"),
        ("old.csv --target z --environment site", "no column 'z'"),
        ("old.csv --target ward --environment site --numeric", "target must be numeric, but row 2"),
        ("new.xlsx --target dose --environment note", "at least two are needed"),
        (f"{FIT} --predict new.xlsx", "new.xlsx: There is no column 'ill'"),
        (f"{FIT} --out p.csv", "--predict"),
        (f"{FIT} --report old.csv", "would overwrite"),
        (f"{FIT} --prob 90", "--prob must lie"),
    ],
)
def test_errors_are_one_message(line, message, tables):
    result = run(line)
    assert result.exit_code == 1 and message in result.output and result.output.count("\n") == 1
