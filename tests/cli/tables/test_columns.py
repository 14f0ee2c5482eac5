"""What the table commands say of each column, and what they copy to the output."""

import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from typer.testing import CliRunner

from bayes_transfer.cli import app

FIT = "old.csv --target y --inference map --linear --ignore note"


def run(line):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def said(result):
    """Each table's lines, by column."""
    blocks = [block for block in result.stdout.split("\n\n") if block.startswith("Read ")]
    return [dict(line.split(maxsplit=1) for line in block.splitlines()) for block in blocks]


@pytest.fixture(autouse=True)
def old(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"site": ["Genève", "Zürich", "São Paulo"] * 40, "note": "x"})
    table["zip"] = rng.choice(["00501", "02134", "60614"], 120)
    table["dose"] = np.r_[1, 9, rng.uniform(1, 9, 118).round(2)]
    table["y"] = (10 * (table["zip"] == "02134") + table["dose"] + rng.normal(0, 0.2, 120)).round(2)
    table.to_csv("old.csv", index=False, sep=";", decimal=",", encoding="cp1252")
    return table


@pytest.mark.parametrize(("command", "role"), [("invariant", "environment"), ("multitask", "task")])
def test_each_column_gets_a_line(command, role, old):
    rng = np.random.default_rng(1)
    old.assign(
        cents=old["y"] * 100,
        id=[f"P{i}" for i in range(120)],
        weight=[f"{x} kg" for x in [-999, 50, 70, *rng.integers(50, 70, 117)]],
        day=rng.choice(["13/01/2024", "01/02/2024", ""], 120),
        lap=rng.choice(["45:00", "1:30:00"], 120),
        ward=rng.choice([*"abcdefg"], 120),
    ).to_csv("old.csv", index=False, sep=";", decimal=",", encoding="cp1252")
    (lines,) = said(run(f"{command} {FIT} --{role} site --clock mm:ss"))
    assert lines.pop("y").startswith("target: number, decimal comma, ")
    assert lines.pop("day").startswith("date, day first, 2024-01-13 to 2024-02-01, ")
    assert lines == {
        "Read": "120 row(s) of old.csv, in the encoding cp1252:",
        "site": f"{role}: factor of 3 level(s) (Genève, São Paulo, Zürich)",
        "note": "left out: ignored",
        "zip": "factor of 3 level(s) (00501, 02134, 60614)",
        "dose": "number, decimal comma, 1 to 9",
        "cents": "left out: a copy of the target",
        "id": "left out: an identifier",
        "weight": "number in kg, -999 to 70",
        "lap": "number in hours, written as mm:ss and h:mm:ss, 0.75 to 1.5",
        "ward": "factor of 7 level(s) (a, b, c, d, e, ...)",
    }


def test_direction_describes_its_columns_and_leaves_out_a_foot(old):
    foot = old[["dose", "y"]].agg(["mean", "std"]).round(2)
    pd.concat([old, foot]).to_csv("old.csv", index=False)
    (lines,) = said(run("direction old.csv dose y --method anm"))
    assert lines["Read"] == "120 row(s) of old.csv, in the encoding utf-8:"
    assert lines["dose"] == "number, 1 to 9" and lines["zip"].startswith("left out")


def test_a_saved_fit_matches_codes_and_predicts_neither_units_nor_a_foot():
    run(f"invariant {FIT} --environment site --save fit.nc")
    doses = np.random.default_rng(0).uniform(1, 9, 12).round(1)
    rows = [f"{code},{dose}" for code, dose in zip(["00501", "2134"] * 6, doses, strict=True)]
    foot = [f"Mean,{doses.mean():.3f}", f"SD,{doses.std(ddof=1):.3f}"]
    Path("new.csv").write_text("\n".join(["zip,dose", ",mg", *rows, *foot]))
    result = run("invariant fit.nc --predict new.csv")
    assert said(result)[0]["Read"].startswith("12 row(s) of new.csv")
    expected = [np.nan, *(doses + [0, 10] * 6), np.nan, np.nan]
    np.testing.assert_allclose(pd.read_csv("predictions.csv")["prediction"], expected, atol=0.2)


def test_copied_numbers_stay_numbers_and_codes_stay_text():
    run(f"invariant {FIT} --environment site --save fit.nc")
    Path("new.csv").write_text(
        "zip;dose;n;cost;code;long;well;size\n"
        "00501;2;7;1.234,50;007;12345678901234567;1E3;5 kg\n"
        "02134;3;NA;-0,25;12;2;2E4;6 kg\n"
    )
    for suffix in ("xlsx", "parquet", "csv"):
        run(f"invariant fit.nc --predict new.csv --out p.{suffix}")
    first = (1, 7, 1234.5, "007", "12345678901234567", "1E3", "5 kg")
    rows = [row[:7] for row in openpyxl.load_workbook("p.xlsx").active.values]
    assert rows[1:] == [first, (2, None, -0.25, "12", "2", "2E4", "6 kg")]
    assert tuple(pd.read_parquet("p.parquet").iloc[0, :7]) == first
    assert pd.read_csv("p.csv", dtype=str)["cost"].tolist() == ["1.234,50", "-0,25"]

    day = datetime.datetime(2024, 2, 1)
    new = pd.DataFrame({"zip": "00501", "dose": 2, "day": day, "n": [7.5, "lost"], "text": "12"})
    new.to_excel("new.xlsx", index=False)
    for suffix in ("xlsx", "parquet"):
        run(f"invariant fit.nc --predict new.xlsx --out q.{suffix}")
    rows = [row[:4] for row in openpyxl.load_workbook("q.xlsx").active.values]
    assert rows[1:] == [(1, day, 7.5, "12"), (2, day, "lost", "12")]
    assert pd.read_parquet("q.parquet")["day"][0] == day
