"""Saved fits, the report and the command."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import bayes_transfer as bt
from bayes_transfer.cli import app
from tests.multitask.simulations import basel, clinics, quick
from tests.regression.test_files import first_log_density

FIXTURES = Path(__file__).parent / "fixtures"
FIT = "sites.csv --target y --task site --inference laplace --draws 400 --linear"
HOSTILE = "=<script>$x^$"


def test_a_saved_fit_is_the_same_fit(regressor, table, tmp_path):
    regressor.save(tmp_path / "fit.nc", data=True)
    loaded, (X, y, task) = bt.load(tmp_path / "fit.nc"), table
    assert loaded.get_params() == regressor.get_params()
    assert loaded.summary() == regressor.summary()
    assert loaded.predict_interval(X, task).equals(regressor.predict_interval(X, task))
    assert loaded.impute(X, y, task, draws=9).equals(regressor.impute(X, y, task, draws=9))
    assert loaded.model_.named_vars.keys() == regressor.model_.named_vars.keys()


def test_a_file_of_format_2_still_opens():
    loaded, rows = bt.load(FIXTURES / "format-2.nc"), pd.read_csv(FIXTURES / "format-2.csv")
    interval = loaded.predict_interval(rows).to_dataframe()[["mean", "lower", "upper"]]
    np.testing.assert_allclose(interval, rows[["mean", "lower", "upper"]], atol=1e-3)
    assert loaded.summary().tasks["labelled"]["Basel"] == 10
    assert first_log_density(loaded) == pytest.approx(-111.738957)  # As when it was written.


def test_a_notebook_cell_shows_what_borrowing_gained(regressor):
    text, _, _, smallest, *_ = regressor._repr_mimebundle_()["text/plain"].splitlines()[1:]
    assert text == regressor.summary().paragraphs[0]
    expected = regressor.check_tasks().loc["Basel"][:4]
    assert smallest.split() == ["Basel", *map("{:.3g}".format, expected)]


def run(line):
    return CliRunner().invoke(app, ["multitask", *line.split()], catch_exceptions=False)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y, task = clinics(unlabelled=5, missing=0.1)
    task = task.replace({"Basel": HOSTILE, "Bern": "NA"})
    X.assign(y=y, site=task).to_csv("sites.csv", sep=";", decimal=",", index=False)
    new = basel(4, missing=0.2)[0]
    new.to_csv("new.csv", index=False)
    new.assign(site=["NA", "Chur"] * 2).to_csv("mixed.csv", index=False)
    return X, y, task, new


def test_the_command_predicts_reports_and_reuses(files):
    X, y, task, new = files
    result = run(f"{FIT} --report report.html --save fit.nc")
    assert "Tasks share the regression" in result.output
    model, written = quick(X, y, task), pd.read_csv("predictions.csv")
    assert written["row"].tolist() == [1221, 1222, 1223, 1224, 1225]
    assert (written["task"] == f"'{HOSTILE}").all()
    expected = model.predict_interval(X[-5:], HOSTILE).to_dataframe()[["mean", "lower", "upper"]]
    np.testing.assert_allclose(written[["prediction", "lower", "upper"]], expected, atol=0.01)
    page = Path("report.html").read_text("utf-8")
    assert "Effects are adjusted associations" in page and "earlier release" not in page
    assert "<script" not in page + model.summary()._repr_html_()
    assert "&lt;script&gt;" in page
    assert page.count("data:image/png") == 3

    for options, tasks in [("new.csv --in-task NA", "NA"), ("mixed.csv", ["NA", "Chur"] * 2)]:
        assert run(f"fit.nc --predict {options} --out later.csv").exit_code == 0
        later = pd.read_csv("later.csv")["prediction"]
        np.testing.assert_allclose(later, model.predict(new, tasks), atol=0.01)
    assert "settings are fixed" in run("fit.nc --draws 50").output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sites.csv --target y", "--task"),
        (f"{FIT} --predict new.csv", "--in-task"),
        (f"{FIT} --predict new.csv --in-task Basle", "['Basle'] were not in fit"),
        (f"{FIT} --in-task Chur", "--predict"),
        (f"{FIT} --invariant doze", "no predictor"),
        (f"{FIT} --out sites.csv", "would overwrite"),
    ],
)
def test_the_command_explains_mistakes(files, line, message):
    result = run(line)
    assert result.exit_code == 1
    assert message in result.output
    assert not Path("predictions.csv").exists()
