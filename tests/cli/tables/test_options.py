"""--missing, --no-screen, --trials and --effects, which both commands on tables take."""

import inspect
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import bayes_transfer as bt
from bayes_transfer.cli import app
from bayes_transfer.cli.tables.options import PER_ROW, Options
from bayes_transfer.data.table_files.writing import write_table
from bayes_transfer.runtime import formats
from tests.cli.tables.test_columns import run, said
from tests.data.tables.test_screening import summary, trial

FIT = "--target y --inference map --linear"
COMMANDS = {"invariant": "--environment site", "multitask": "--task site"}
both = pytest.mark.parametrize("command", COMMANDS)


def fit(command, options, table="old.csv"):
    return run(f"{command} {table} {COMMANDS[command]} {FIT} {options}")


def predicted(path):
    return pd.read_csv(path)["prediction"].to_numpy()


@pytest.fixture(autouse=True)
def old(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = trial().assign(ward=np.random.default_rng(1).choice(["=a", "=b"], 120))
    table.to_csv("old.csv", index=False)
    return table


@pytest.mark.parametrize(
    ("command", "form"), [("invariant", "csv"), ("multitask", "xlsx"), ("invariant", "parquet")]
)
def test_codes_give_the_predictions_of_empty_cells(command, form, old):
    coded, gaps = old.astype({"dose": object}), old.copy()
    codes = [("dose", "lost"), ("dose", 0), ("temp", -999), ("ward", "lost"), ("y", -999)]
    for row, (name, code) in enumerate(codes):
        coded.loc[row, name], gaps.loc[row, name] = code, None
    coded.loc[5, "temp"] = gaps.loc[5, "temp"] = 0
    write_table(coded.replace({"=a": "a", "=b": "b"}), name := f"coded.{form}")
    gaps.replace({"=a": "a", "=b": "b"}).to_csv("gaps.csv", index=False)
    options = "--missing -999 --missing lost,dose=0"
    result = fit(command, f"{options} --predict {name} --out a.csv --save fit.nc", name)
    expected = fit(command, "--predict gaps.csv --out b.csv", "gaps.csv")
    assert said(result)[0]["dose"].endswith("2 missing") and result.stderr == expected.stderr
    run(f"{command} fit.nc --predict {name} --out c.csv")
    np.testing.assert_allclose([predicted("a.csv"), predicted("c.csv")], [predicted("b.csv")] * 2)


def test_a_saved_fit_takes_codes_for_the_table_to_predict():
    fit("invariant", "--save fit.nc")
    Path("new.csv").write_text("dose;temp;ward\n-99,90;1,5;=a\n;1,5;=a\n9;1,5;=a\n")
    run("invariant fit.nc --predict new.csv --missing -99.9")
    coded, gap, high = predicted("predictions.csv")
    assert coded == pytest.approx(gap, abs=0.1) and high > gap + 5


@both
def test_without_the_screen_every_row_and_column_is_used(command, old):
    table = pd.concat([old, summary(old, "C", "mean"), summary(old, "C", "std")])
    table.assign(id=np.arange(122)).to_csv("old.csv", index=False)
    (lines,) = said(fit(command, ""))
    assert lines["Read"].startswith("120 row") and lines["id"] == "left out: an identifier"
    (lines,) = said(fit(command, "--no-screen --save fit.nc"))
    assert lines["Read"].startswith("122 row") and lines["id"] == "number, 0 to 121"
    run(f"{command} fit.nc --predict old.csv")
    assert np.isfinite(predicted("predictions.csv")).sum() == 122


@both
def test_successes_out_of_trials(command, old):
    rng = np.random.default_rng(0)
    n = rng.integers(5, 30, 120)
    table = old[["site", "dose"]].assign(n=n, y=rng.binomial(n, 1 / (1 + np.exp(5 - old["dose"]))))
    table.to_csv("old.csv", index=False)
    pd.DataFrame({"site": "A", "dose": 5, "n": [10, 40]}).to_csv("new.csv", index=False)
    lines = said(fit(command, "--trials n --predict new.csv --out a.csv --save fit.nc"))
    assert [each["n"][:14] for each in lines] == ["trials: number"] * 2
    run(f"{command} fit.nc --predict new.csv --out b.csv")
    np.testing.assert_allclose([predicted("a.csv"), predicted("b.csv")], [[5, 20]] * 2, rtol=0.15)
    table.assign(y=(table["y"] > 5).astype(int)).to_csv("old.csv", index=False)
    fit(command, "--trials n --save two.nc")
    assert type(bt.load("two.nc")).__name__.endswith("Regressor")


@both
def test_effects_are_those_of_the_fit_and_replace_only_effects(command):
    fit(command, "--save fit.nc --effects e.csv")
    expected = bt.load("fit.nc").effects(0.5)
    for name, read in {
        "e.csv": pd.read_csv,
        "e.xlsx": partial(pd.read_excel, engine="openpyxl"),
    }.items():
        for _ in range(2):
            run(f"{command} fit.nc --effects {name} --prob 0.5")
        written = read(name, index_col="term")
        assert written.index.tolist() == ["dose", "temp", "ward[=b]"]
        assert written["reference"].iloc[2] == ("'=a" if name == "e.csv" else "=a")
        np.testing.assert_allclose(written["upper"], expected["upper"])
        assert written["mean"]["dose"] == pytest.approx(3, abs=0.2)
    pd.read_csv("e.csv").assign(note="mine").to_csv("mine.csv", index=False)
    for options in ("--effects old.csv", "--effects mine.csv", "--predict old.csv --out e.csv"):
        result = CliRunner().invoke(app, f"{command} fit.nc {options}".split())
        assert result.exit_code == 1 and "would lose it" in result.output


def test_effects_by_class_with_gaps_and_notes_are_recognised(old):
    old.assign(y=pd.qcut(old["y"], 3, labels=["a", "b", "c"])).to_csv("old.csv", index=False)
    fit("invariant", "--effects e.csv")
    table = pd.read_csv("e.csv")
    assert table.columns[:2].tolist() == ["term", "class"] and len(table) == 9
    write_table(table.assign(mean=np.nan, note=["few rows", *[""] * 8]), "notes.csv")
    assert {formats.kind_of(Path(name)) for name in ("e.csv", "notes.csv")} == {formats.EFFECTS}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--missing dosis=0", "--missing names 'dosis'"),
        ("--missing dose=0,-1", "Write dose=-1"),
        ("--trials dose --classes", "number of successes"),
        ("--effects e.png", "must end in"),
    ],
)
def test_errors_are_one_message(options, message):
    result = CliRunner().invoke(
        app, f"invariant old.csv --environment site {FIT} {options}".split()
    )
    assert result.exit_code == 1 and message in result.output and result.output.count("\n") == 1


@pytest.mark.parametrize("option", PER_ROW)
def test_a_per_row_option_is_an_argument_of_fit(option):
    assert Options(**{option: "n"}).columns() == {option: "n"}
    for kind in (bt.InvariantRegressor, bt.MultiTaskRegressor):
        assert option in inspect.signature(kind.fit).parameters
