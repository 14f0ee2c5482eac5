import os
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import bayes_transfer as bt
from bayes_transfer.cli import app
from tests.samples import image_folder


def run(*arguments):
    return CliRunner().invoke(
        app, [str(argument) for argument in arguments], catch_exceptions=False
    )


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return image_folder(tmp_path / "a", ("=red", "green", "blue")), image_folder(
        tmp_path / "b", shots=1, seed=1
    )


def test_classify_then_reuse_the_fit(folders, dinov2, tmp_path):
    result = run("classify", "a", "b", "--out", "1.csv", "--save", "fit.nc", "--report", "r.html")
    assert result.exit_code == 0, result.output
    table, interval = pd.read_csv("1.csv"), bt.load("fit.nc").predict_interval("b")
    assert table["image"].tolist() == ["blue/0.png", "green/0.png", "red/0.png"]
    expected = interval["mean"].idxmax("class").to_series().replace("=red", "'=red")
    assert table["prediction"].tolist() == expected.tolist()
    assert "'=red" in expected.tolist()
    np.testing.assert_allclose(table["probability"], interval["mean"].max("class"), atol=1e-6)
    np.testing.assert_allclose(
        table["lower_green"], interval["lower"].sel({"class": "green"}), atol=1e-6
    )
    assert "blue/0.png" in (tmp_path / "r.html").read_text("utf-8")

    assert run("classify", "fit.nc", "b", "--out", "2.csv").exit_code == 0
    assert (tmp_path / "2.csv").read_bytes() == (tmp_path / "1.csv").read_bytes()


def test_an_audit_is_drawn_filled_in_and_used(folders, resnet18, tmp_path):
    image_folder(tmp_path / "new", ("x", "y", "z"), shots=4, seed=2)
    first = "a new --backbone resnet18 --save fit.nc --audit-sheet sheet.csv --audit-size 8"
    assert "rests on a prior" in run("classify", *first.split()).stdout
    sheet = pd.read_csv("sheet.csv")
    assert sheet.shape == (8, 2) and sheet["label"].isna().all()
    assert "may have been filled in" in run("classify", *first.split()).stderr
    sheet["label"] = sheet["image"].str[0].map({"x": "=red", "y": "green", "z": "blue"})
    sheet.to_csv("sheet.csv", index=False)

    second = "fit.nc new --audit sheet.csv --counts counts.csv --out out.csv --precision 0.7"
    result = run("classify", *second.split(), "--sort-into", "sorted", "--report", "r.html")
    assert "as its 8 audited samples show it" in result.stdout
    clf, audit = bt.load("fit.nc"), dict(sheet.to_numpy())
    np.testing.assert_allclose(
        pd.read_csv("counts.csv")["mean"], clf.count("new", audit)["mean"], atol=0.06
    )
    table = pd.read_csv("out.csv")
    assert table["accepted"].tolist() == clf.accept("new", 0.7, audit).values.tolist()
    for row in table.itertuples():
        folder = tmp_path / "sorted" / ("accepted" if row.accepted else "unsure")
        copy = folder / row.prediction.lstrip("'") / row.image
        assert copy.read_bytes() == (tmp_path / "new" / row.image).read_bytes()
    assert run("classify", "fit.nc", "new", "--closed-set", "--sort-into", "sorted").exit_code == 1

    run(
        "classify",
        "fit.nc",
        "new",
        "--out",
        "o.csv",
        "--class-frequencies",
        "green=1e9,blue=1,=red=1",
    )
    assert (pd.read_csv("o.csv")["probability_green"] > table["probability_green"]).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing b", "missing does not exist"),
        ("a b --out nowhere/a.csv", "does not exist"),
        ("a b --out x --report x", "would overwrite"),
        ("a/green/0.png b", "not a bayes-transfer file"),
        ("a/green/0.png b --seed 1", "settings are fixed"),
        ("a b --prob 90", "between 0 and 1"),
        ("a b --inference vi", "'nuts'.*'laplace'"),
        ("a b --backbone resnet81", "Unknown backbone"),
        ("a b --class-frequencies green=0,5", "decimal point"),
    ],
)
def test_bad_input_is_one_message(folders, arguments, message):
    result = run("classify", *arguments.split())
    assert result.exit_code == 1
    assert re.fullmatch(f"Error: .*{message}.*\n", result.stderr)


def test_unreadable_files_of_both_folders_are_named_and_nothing_is_written(
    folders, resnet18, tmp_path
):
    for folder in folders:
        (folder / "green" / "bad.jpg").write_text(folder.name)
    (tmp_path / "predictions.csv").write_text("earlier")
    result = run("classify", "a", "b")
    assert (result.exit_code, result.stderr.count("bad.jpg")) == (1, 2)
    assert (tmp_path / "predictions.csv").read_text() == "earlier"


def test_classify_with_unlabelled_images_and_with_a_saved_prior(folders, resnet18, tmp_path):
    options = "--backbone resnet18 --unlabelled b --report r.html"
    assert run("classify", "a", "b", *options.split()).exit_code == 0
    assert "3 examples" in (tmp_path / "r.html").read_text("utf-8")
    bt.fewshot.GaussianPrior("diagonal").fit(bt.fewshot.softmax_weights()).save("prior.nc")
    result = run(
        "classify", "a", "b", "--prior", "prior.nc", "--inference", "map", "--save", "f.nc"
    )
    assert result.exit_code == 0
    assert bt.load("f.nc").prior_.covariance == "diagonal"
    assert "holds a GaussianPrior" in run("classify", "prior.nc", "b").stderr
    assert "holds a FewShotClassifier" in run("classify", "a", "b", "--prior", "f.nc").stderr


def test_train_then_evaluate(folders, tmp_path):
    result = run("train", "a", "--size", 32, "--epochs", 2, "--out", "net.nc")
    assert "Trained on 3 classes" in result.stdout
    options = "--backbone net.nc --ways 3 --shots 1 --shots 2 --queries 1 --episodes 8"
    methods = "--method isotropic --method simpleshot --out e.csv --plot e.png"
    result = run("evaluate", "a", *options.split(), *methods.split())
    assert "3-way 2-shot, 8 episodes" in result.stdout
    expected = bt.fewshot.evaluate(
        "a",
        None,
        ["isotropic", "simpleshot"],
        backbone=bt.load("net.nc"),
        ways=3,
        shots=[1, 2],
        queries=1,
        episodes=8,
        random_state=0,
    )["nll"].sel(shots=2, estimate="mean")
    row = pd.read_csv("e.csv").query(
        "shots == 2 and classifier == 'simpleshot' and measure == 'nll'"
    )
    np.testing.assert_allclose(row["mean"], expected[1], atol=1e-5)
    np.testing.assert_allclose(row["difference_mean"], expected[1] - expected[0], atol=1e-5)
    assert (tmp_path / "e.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evaluate a", "5 classes cannot be drawn from the 3"),
        ("evaluate a --ways 2", "'green' has 3"),
        ("evaluate a --method knn", "'simpleshot'"),
        ("evaluate a --plot e.doc", r"\.png"),
        ("train a --out net.pt", r"\.nc"),
        ("train a --size 64", "32 or 84"),
    ],
)
def test_bad_input_to_the_other_commands(folders, arguments, message):
    result = run(*arguments.split())
    assert result.exit_code == 1
    assert re.fullmatch(f"Error: .*{message}.*\n", result.stderr)


def accuracy_in(output):
    return float(re.search(r"Accuracy\W+([\d.]+)%", output)[1])


def test_demo(resnet18, tmp_path):
    result = run("demo", "--report", tmp_path / "demo.html")
    assert accuracy_in(result.stdout) > 70
    assert "ECE" in result.stdout
    assert "from resnet18" in (tmp_path / "demo.html").read_text("utf-8")


def test_demo_without_a_network(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", "from bayes_transfer.cli import app; app(['demo'])"],
        env={**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    assert "No network" in result.stdout
    assert accuracy_in(result.stdout) > 70
    assert "image/jpeg" in (tmp_path / "demo-report.html").read_text("utf-8")
