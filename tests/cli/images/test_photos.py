"""The files of ``classify``: what it may replace, and the tables of labels that it reads."""

import shutil
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from matplotlib.figure import Figure
from typer.testing import CliRunner

import bayes_transfer as bt
from bayes_transfer.cli import app
from bayes_transfer.cli.images import photos
from bayes_transfer.cli.outputs import check_outputs, save_plot
from bayes_transfer.data.table_files.writing import write_table
from bayes_transfer.runtime import formats
from tests.samples import image_folder

CLASSES = ("rouge", "verté", "=bleu")
FIRST = (
    "classify labelled new --backbone resnet18 --inference laplace --save fit.nc --out out.csv "
    "--counts counts.xlsx --report report.html --audit-sheet audit.csv --precision 0.7 --prob 0.8 "
    "--closed-set"
)


def run(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.fixture(scope="module")
def written(tmp_path_factory, resnet18):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root := tmp_path_factory.mktemp("written"))
        image_folder(root / "labelled", CLASSES)
        image_folder(root / "new", CLASSES, shots=2, seed=1)
        assert run(f"{FIRST} --sort-into sorted").exit_code == 0
    return root


@pytest.fixture(autouse=True)
def files(written, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(written, tmp_path / "files"))


def contents():
    return {path: path.read_bytes() for path in Path().glob("*.*")}


def test_the_options_reach_the_report_and_numbers_stay_numbers():
    page, accepted = Path("report.html").read_text("utf-8"), pd.read_csv("out.csv")["accepted"]
    assert f"{accepted.sum()} of the 6 predictions can go unchecked at a precision of 70%" in page
    assert "80% interval" in page and "90% " not in page.partition("<body>")[2]
    assert run("classify fit.nc new --out out.xlsx --skip-unreadable").exit_code == 0
    for name, kinds in {"counts.xlsx": "snnn", "out.xlsx": "ssnnnsnnnn"}.items():
        row = openpyxl.load_workbook(name).active[2]
        assert "".join(cell.data_type for cell in row).startswith(kinds)
    assert all(cell.value == round(cell.value, 6) for cell in row[2:5])


def test_a_command_replaces_its_own_output_whatever_the_classes():
    shutil.rmtree("labelled/rouge")
    shutil.rmtree("new/rouge")
    again = FIRST.partition(" --audit-sheet")[0]
    assert run(f"{again} --skip-unreadable").exit_code == 0
    assert "probability_rouge" not in pd.read_csv("out.csv")
    assert "rouge" not in Path("report.html").read_text("utf-8")
    assert run(again).exit_code == 0


@pytest.mark.parametrize(
    "option",
    [
        *(f"--out {name}" for name in ("audit.csv", "filled.xlsx", "counts.xlsx", "own.csv")),
        *(f"--out {name}.csv" for name in ("checked", "corrected", "noted", "signed")),
        *(f"--counts {name}" for name in ("filled.csv", "out.csv", "own.csv", "commented.xlsx")),
        *(f"--audit-sheet {name}" for name in ("audit.csv", "out.csv")),
        "--report own.html",
    ],
)
def test_work_is_not_replaced(option, monkeypatch):
    monkeypatch.setattr(bt.FewShotClassifier, "fit", None)
    sheet, out = pd.read_csv("audit.csv").assign(label="verté"), pd.read_csv("out.csv")
    sheet.to_csv("filled.csv", sep=";", encoding="cp1252", index=False)
    write_table(sheet, "filled.xlsx")
    out[["image", "prediction"]].to_csv("own.csv", index=False)
    out.assign(label="rouge").to_csv("checked.csv", index=False)
    out.assign(prediction="rouge").to_csv("corrected.csv", index=False)
    text = out.to_csv(index=False, lineterminator="\n")
    Path("noted.csv").write_text(f"{text[:-1]},blurred\n", "utf-8")
    Path("signed.csv").write_text(f"{text}Checked by Ann\n", "utf-8")
    book = openpyxl.load_workbook("counts.xlsx")
    book.active["B2"].comment = openpyxl.comments.Comment("Too many", "Ann")
    book.save("commented.xlsx")
    Path("own.html").write_text("<!doctype html><h2>Convergence</h2>")
    before, result = contents(), run(f"classify labelled new {option}")
    assert result.exit_code == 1 and "already exists" in result.stderr
    assert contents() == before


@pytest.mark.parametrize(
    "line", ["demo --report own.html", "evaluate new --out out.csv", "evaluate new --plot own.png"]
)
def test_other_commands_keep_to_their_own_kind(line):
    Path("own.html").write_text("<html>Mine</html>")
    Figure().savefig("own.png")
    assert "already exists" in run(line).stderr


def test_the_library_keeps_someones_own_page():
    Path("own.html").write_text("<!doctype html>Mine")
    with pytest.raises(ValueError, match="not a report"):
        bt.load("fit.nc").report("own.html")
    assert Path("own.html").read_text() == "<!doctype html>Mine"


@pytest.mark.parametrize("name", ["plot.png", "plot.svg", "plot.pdf"])
def test_a_plot_is_known_again(name):
    save_plot(Figure(), Path(name))
    assert formats.kind_of(Path(name)) == formats.PLOT
    Figure().savefig(name, dpi=150)
    with pytest.raises(ValueError, match="from elsewhere"):
        save_plot(Figure(), Path(name))


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet"])
def test_a_copied_column_is_told_from_an_added_one(suffix):
    results = {"prediction": [1.5, None], "lower": -1.0, "upper": 2.0, "out_of_range": False}
    table = pd.DataFrame({"row": [1, 2], "patient": ['é,"a"\n', None], **results})
    write_table(table, path := Path(f"rows{suffix}"))
    assert formats.kind_of(path) == formats.ROW_PREDICTIONS
    table.to_csv("edited.csv", index=False)
    with pytest.raises(ValueError, match="have been edited"):
        check_outputs({"--out": Path("edited.csv")}, [])


def test_sorted_copies_are_not_counted_again():
    assert (
        "inside an input folder"
        in run("classify fit.nc new --closed-set --sort-into new/sorted").stderr
    )
    names = photos.find_all([Path("new")]).names.tolist()
    shutil.move("sorted", "new")
    for given in ([Path("new")], [Path("new/**/*.png")], sorted(Path("new").iterdir())):
        with pytest.warns(UserWarning, match="Skipped 6 copies"):
            assert [n.removeprefix("new/") for n in photos.find_all(given).names] == names
    assert len(photos.find_all([Path("new/sorted")])) == 6


@pytest.mark.parametrize(
    "top",
    ["", "image;label\r\n", "Relevé de mai\r\n\r\nimage;label\r\n", "Relevé;mai\r\nà;Label\r\n"],
)
def test_an_audit_that_excel_saved_on_windows(top, capsys):
    rows = "C:\\Relevés\\verté\\0.PNG;verté\r\nrouge/1.png;rouge\r\nrouge/0.png;\r\n"
    Path("a.csv").write_bytes((top + rows).encode("cp1252"))
    images = photos.find_all([Path("new")])
    audit = photos.Reading().by_file(Path("a.csv"), images, "audit", optional=True, strict=True)
    assert {(f.parent.name, f.name, v) for f, v in audit.items() if pd.notna(v)} == {
        ("verté", "0.png", "verté"),
        ("rouge", "1.png", "rouge"),
    }
    assert "1252" in capsys.readouterr().out


def test_an_audit_in_the_next_column_is_refused():
    pd.read_csv("audit.csv").assign(species="rouge").to_csv("audit.csv", index=False)
    result = run("classify fit.nc new --audit audit.csv")
    assert result.exit_code == 1 and "audit.csv: In audit, the column 'species'" in result.stderr


def test_the_library_fits_to_the_photos_that_have_labels():
    labels = {"rouge/0.png": "a", "verté/1.png": "b", "verté/2.png": None}
    with pytest.warns(UserWarning, match="2 of 9 images"):
        clf = bt.FewShotClassifier("resnet18", inference="map").fit("labelled", labels)
    assert clf.check_labels()["label"].to_dict() == {"rouge/0.png": "a", "verté/1.png": "b"}
