"""What the commands read and write: labels, patterns, identifiers, and files that must stay."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import bayes_transfer as bt
from bayes_transfer.cli import app
from bayes_transfer.runtime.files import MODELS
from tests.samples import image_folder

FIT = "old.csv --target y --environment site --inference map --linear"


def run(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    old = pd.DataFrame({"site": np.repeat([*"abc"], 80), "dose": rng.uniform(1, 9, 240).round(2)})
    old["y"] = (3 * old["dose"] + rng.normal(0, 0.3, 240)).round(2)
    old.assign(patient=[f"P{i:04}" for i in range(240)]).to_csv(
        "old.csv", sep=";", decimal=",", index=False
    )
    Path("new.tsv").write_text("patient\tdose\tlower\n007\t3,801\ta\n\t\t\n1e3\t2000\tb\n")
    image_folder(tmp_path / "a")


def test_predictions_carry_identifiers_line_up_and_flag_far_rows():
    first = run(f"invariant {FIT} --predict new.tsv --save fit.nc")
    assert "'patient' looks like an identifier" in first.stderr
    assert first.stderr.count("'dose' is 2000 in row 4") == 1
    table = pd.read_csv("predictions.csv", dtype={"patient": str}).set_index("row")
    assert table["patient"].fillna("").to_dict() == {1: "007", 2: "", 3: "1e3"}
    assert table["prediction"][1] == pytest.approx(11.4, abs=0.2)
    assert table.loc[2].isna().all() and table["lower_input"][3] == "b"
    assert table["out_of_range"].dropna().tolist() == [False, True]
    assert b"P0007" not in Path("fit.nc").read_bytes()

    earlier = Path("predictions.csv").read_text()
    Path("predictions.csv").write_text("mine")
    assert "predictions-2.csv" in run("invariant fit.nc --predict new.tsv").stderr
    assert Path("predictions.csv").read_text() == "mine"
    assert Path("predictions-2.csv").read_text() == earlier
    assert run("invariant fit.nc --predict new.tsv --out p.xlsx").exit_code == 0
    assert pd.read_excel("p.xlsx", dtype=str)["patient"][0] == "007"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--out a/red/0.png", "must end in"),
        ("--out photo.csv", "already exists"),
        ("--out copy.csv", "a table of data"),
        ("--out book.xlsx", "sheets that would be lost"),
        ("--out p.json", "must end in"),
        ("--report r.pdf", "another format"),
        ("--report prior.nc", "another format"),
        ("--save prior.nc", "would overwrite a"),
        ("--save copy.csv", "another format"),
    ],
)
def test_other_files_are_refused_before_the_fit(options, message, monkeypatch, tmp_path):
    monkeypatch.setattr(bt.InvariantRegressor, "fit", None)
    shutil.copy("a/red/0.png", "photo.csv")
    shutil.copy("old.csv", "copy.csv")
    pd.DataFrame({"a": [1]}).to_excel("book.xlsx")
    shutil.copy(MODELS / "generic" / "prior.nc", "prior.nc")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    result = run(f"invariant {FIT} --predict new.tsv {options}")
    assert result.exit_code == 1 and message in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_a_plot_does_not_replace_a_photo():
    result = run("evaluate a --plot a/red/0.png")
    assert result.exit_code == 1 and "already exists" in result.stderr


def test_labels_patterns_and_unreadable_files(resnet18):
    Path("flat").mkdir()
    rows = [(f"img{i + 8}.png", path) for i, path in enumerate(sorted(Path("a").glob("*/*.png")))]
    for name, path in rows:
        shutil.copy(path, Path("flat", name))
    lines = [f"{path.parent.name};{name}" for name, path in reversed(rows)]
    Path("labels.csv").write_text("\n".join(["label;file", *lines]))
    Path("a/green/00.png").write_text("cut short")

    line = "classify flat a/*/0*.png --labels labels.csv --inference map --out p.csv"
    assert "00.png" in run(line).stderr and not Path("p.csv").exists()
    assert run(f"{line} --skip-unreadable").exit_code == 0
    table = pd.read_csv("p.csv").set_index("image")
    assert table["prediction"].fillna("").to_dict() == {
        "blue/0.png": "blue",
        "green/0.png": "green",
        "green/00.png": "",
        "red/0.png": "red",
    }
    assert table["error"].dropna().index.tolist() == ["green/00.png"]

    assert run(line.replace("a/*/0*.png", "a/red/1.png a/blue/1.png")).exit_code == 0
    assert pd.read_csv("p.csv")["prediction"].tolist() == ["red", "blue"]
    Path("labels.csv").write_text("\n".join(lines[1:]))
    assert "8 of 9 images that have a label" in run(f"{line} --skip-unreadable --save f.nc").stderr
    assert bt.load("f.nc").summary()["examples"].to_dict() == {"blue": 3, "green": 3, "red": 2}


def test_training_does_not_replace_another_fit():
    shutil.copy(MODELS / "generic" / "prior.nc", "backbone.nc")
    assert "would overwrite" in run("train a").stderr


def test_restoring_goes_on_past_unreadable_files():
    Path("a/blue/00.png").write_text("cut short")
    assert run("restore a a/**/*.png --iterations 2 --skip-unreadable").exit_code == 0
    table = pd.read_csv("restored/experts.csv").set_index("image")
    assert table["error"].dropna().index.tolist() == ["blue/00.png"]
    assert table["restored"].dropna().tolist() == table.index.drop("blue/00.png").tolist()
