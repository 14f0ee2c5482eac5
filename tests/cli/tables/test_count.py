"""``bayes-transfer count``, from the sheet to the report."""

import pandas as pd
import pytest
from typer.testing import CliRunner

import bayes_transfer as bt
from bayes_transfer.cli import app
from tests.labels.simulations import camera


def count(*arguments):
    return CliRunner().invoke(app, ["count", *arguments])


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = camera(0).rename(columns={"predicted": "prediction"})
    table["time"] = table.pop("night").map({False: "day", True: "night"})
    table.to_csv("batch.csv", index=False)
    return table


def test_a_sheet_is_drawn_filled_in_and_counted(table):
    sheet = ["--audit-sheet", "sheet.csv", "--audit-size", "200", "--stratify"]
    first = count("batch.csv", "--by", "time", *sheet, "--counts", "counts.csv")
    assert first.exit_code == 0 and "Nothing was audited" in first.stdout
    assert pd.read_csv("counts.csv")["assumes"].str.startswith("Nothing was audited").all()
    assert "'label' is empty" in count("batch.csv", "--audit", "sheet.csv").stderr
    filled = pd.read_csv("sheet.csv")
    filled["label"] = table["truth"].to_numpy()[filled["row"] - 1]
    filled.loc[:1, "label"] = [None, "?"]
    filled.to_excel("filled.xlsx", index=False)

    outputs = ["--counts", "counts.csv", "--effects", "e.csv", "--report", "r.html"]
    outputs += ["--out", "rows.csv", "--precision", "0.8"]
    for _ in range(2):  # A second run replaces the first's files.
        result = count("batch.csv", "--by", "time", "--audit", "filled.xlsx", *outputs)
        assert result.exit_code == 0 and "2 row(s) of the audit are blank" in result.stderr
    audit = dict(zip(filled["row"][2:] - 1, filled["label"][2:], strict=True))
    labels = bt.PredictedLabels(random_state=0).fit(table["prediction"], audit, table[["time"]])
    expected = labels.count(by="time")["lower"].to_numpy().ravel()
    assert pd.read_csv("counts.csv")["lower"].tolist() == expected.tolist()
    assert pd.read_csv("e.csv")["term"].tolist() == ["time[night]"] * 2
    assert pd.read_csv("rows.csv")["accepted"].tolist() == labels.accept(0.8).values.tolist()


def test_probabilities_and_a_column_of_checked_labels(table):
    fox = 0.1 + 0.7 * (table["prediction"] == "fox") + 1e-5 * table.index
    table.assign(p_deer=1 - fox, p_fox=fox).to_csv("scores.csv", sep=";", decimal=",")
    result = count("scores.csv", "--probabilities", "p_", "--checked", "audit", "--counts", "c.csv")
    assert "200 audited samples" in result.stdout
    found = pd.read_csv("c.csv").set_index("class").loc["fox"]
    assert found["lower"] < (table["truth"] == "fox").sum() < found["upper"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--precision", "0.9"], "--closed-set"),
        (["--prediction", "guess"], "no column 'guess'"),
        (["--id", "time"], "must name each row once"),
        (["--effects", "e.csv"], "nothing to write"),
        (["--counts", "batch.csv"], "would overwrite an input"),
    ],
)
def test_bad_input_names_its_cause(table, arguments, message):
    result = count("batch.csv", *arguments)
    assert result.exit_code == 1 and message in result.stderr
