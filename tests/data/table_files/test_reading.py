"""One table, saved in many ways."""

import bz2
import datetime
import gzip

import numpy as np
import openpyxl
import pandas as pd
import pytest

from bayes_transfer.data.table_files import limits
from bayes_transfer.data.table_files.quantities import Plain
from bayes_transfer.data.table_files.reading import TableFile
from bayes_transfer.data.tables.sites import SiteTable

PLAIN = "site,größe,kind,y\nNA,1234.5,a b,1\nZürich,,c,-2\nNA,0.25,,3\n"
GERMAN = "site;größe;kind;y\nNA;1.234,5;a b;1\nZürich;;c;-2\nNA;0,25;;3\n"
EXPECTED = pd.DataFrame(
    {
        "site": ["NA", "Zürich", "NA"],
        "größe": [1234.5, np.nan, 0.25],
        "kind": ["a b", "c", None],
        "y": [1.0, -2, 3],
    }
)
TEXTS = {
    "plain": PLAIN.encode(),
    "tabs": PLAIN.replace(",", "\t").encode(),
    "bars": PLAIN.replace(",", " | ").encode(),
    "decimal commas": GERMAN.encode(),
    "quoted decimal commas": PLAIN.replace("1234.5", '"1234,5"').replace("0.25", '"0,25"').encode(),
    "thousands": PLAIN.replace("1234.5", '"$1,234.50"').encode(),
    "declared separator": f"sep=;\n{GERMAN}".encode(),
    "byte-order mark": PLAIN.encode("utf-8-sig"),
    "windows": GERMAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": PLAIN.replace(",", "\t").encode("utf-16"),
    "old mac": PLAIN.replace("\n", "\r").encode(),
    "title": f"Survey, 2024\n\n{PLAIN}".encode(),
    "padded title": f"Survey;;;\n;;;\n{GERMAN}".encode(),
    "empty rows": PLAIN.replace("\n", "\n,,,\n\n").encode(),
    "trailing separator": PLAIN.replace("\n", ",\n").encode(),
    "repeated header": PLAIN.replace("\nZ", "\nsite,größe,kind,y\nZ").encode(),
    "as R writes": EXPECTED.to_csv(na_rep="NA").encode(),
    "bzip2": bz2.compress(PLAIN.encode()),
    "gzip": gzip.compress(PLAIN.encode()),
}


def read(path, **options):
    return TableFile.open(path, **options).table(text=["site"]).reset_index(drop=True)


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("required", [(), ("y", "site")])
def test_text_files(name, required, tmp_path):
    (tmp_path / "table.xls").write_bytes(TEXTS[name])
    table = read(tmp_path / "table.xls", required=required)
    pd.testing.assert_frame_equal(table, EXPECTED, check_dtype=False)


def test_workbooks_and_parquet(tmp_path):
    EXPECTED.to_excel(tmp_path / "one.xlsx", startrow=2, startcol=1, index=False)
    EXPECTED.set_index("site").to_parquet(tmp_path / "table.csv")
    with pd.ExcelWriter(tmp_path / "two.xlsx") as book:
        EXPECTED[:2].to_excel(book, sheet_name="old", index=False)
        EXPECTED.to_excel(book, sheet_name="new", index=False)
    for name, sheet in [("one.xlsx", None), ("table.csv", None), ("two.xlsx", "new")]:
        table = read(tmp_path / name, sheet=sheet)
        pd.testing.assert_frame_equal(table, EXPECTED, check_dtype=False)
    with pytest.raises(ValueError, match=r"sheets \['old', 'new'\]"):
        read(tmp_path / "two.xlsx")


def test_dates_truths_percentages_and_codes(tmp_path):
    text = "a,b,c,d,e\n2024-01-02,02/01/2024,TRUE,5%,1\n2024-01-13,13/01/2024,false,50 %,4+\n"
    (tmp_path / "t.csv").write_text(text)
    table = read(tmp_path / "t.csv")
    assert table["a"].equals(table["b"]) and table["a"].dt.day.tolist() == [2, 13]
    assert table[["c", "d", "e"]].to_numpy().tolist() == [[True, 0.05, "1"], [False, 0.5, "4+"]]


def test_a_minus_sign_may_follow_a_decimal_but_not_a_grade(tmp_path):
    (tmp_path / "t.csv").write_text("x;grade\n1.234,5-;1-\n0,5;2\n")
    assert read(tmp_path / "t.csv").to_numpy().tolist() == [[-1234.5, "1-"], [0.5, "2"]]


def test_worded_dates(tmp_path):
    (tmp_path / "t.csv").write_text('site,day\nBasel,2 Jan 2024\nBASEL,"March 13, 2024"\n')
    assert read(tmp_path / "t.csv")["day"].dt.month.tolist() == [1, 3]


def test_options_settle_what_is_ambiguous(tmp_path):
    (tmp_path / "t.csv").write_bytes("вес;y\n1.234;1\n".encode("cp1251"))
    values = [read(tmp_path / "t.csv", decimal=m, encoding="cp1251")["вес"][0] for m in ".,"]
    assert values == [1.234, 1234]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"x,y\n", "no rows"),
        (b"x,z\n1,2\n", r"no column 'y'. The columns are \['x', 'z'\]"),
        (b"x,x,y\n1,2,3\n", "occur twice"),
        (b"x,,y\n1,2,3\n", "Column 2 has values but no name"),
        (b"x,y\n1,2\n3\n", "Line 3 has 1 cell"),
        (b"x,y\n1,2\n1,5,2\n", "Line 3 has 3 cell"),
        (b"x;y\n1.234;1\n", "line 2, may have a decimal mark or a thousands separator"),
        (b"x;y\n1.5;1\n2.5;1\n2,5;1\n", "'2,5' in the column 'x', line 4, is not a number"),
        (b"x,y\n" + b"".join(b"%d,1\n" % i for i in range(9)) + b"<5,1\n", "'<5' .* line 11"),
        (b'y,x\n1,"\n2,b\n3,"\n4,d\n', "quotation mark on line 2 is not closed"),
        (b"x,y\n" + b"".join(b"%d.5mmHg,1\n" % i for i in range(12)), "like a measurement"),
        (b"x,y\n" + b"".join(b"20%d-H1,1\n" % i for i in range(10, 22)), "--categorical"),
        (b"x,y\n62%,1\n45,2\n30%,3\n", "'45' in the column 'x', line 3, is not written like"),
        (b"x,y\n" + b"".join(b"%d kg,1\n" % i for i in range(9)) + b"5 g,1\n", "one unit"),
        (b"x,y\n2024-01-02,1\n2024-01-03,1\nsoon,1\n", "'soon' .* line 4, is not a date"),
        ("x,y\nŤ,1\n".encode("cp1250"), "not utf-8 or cp1252.*--encoding"),
        (gzip.compress(b"x,y\n1,2\n")[:-9], "truncated"),
        (b"x,y\n01/02/2024,1\n", "'01/02/2024'.* is ambiguous"),
        (b'y,x\n1,a\n2,"b\n3,c\n', "quotation mark on line 3 is not closed"),
        (b"\x00\x01\x02", "not text"),
        (b"PAR1 cut short", "not a readable Parquet"),
        (b"PK\x03\x04 cut short", "not a readable workbook"),
    ],
)
def test_faults_name_the_file_and_the_cause(content, message, tmp_path):
    (tmp_path / "bad.csv").write_bytes(content)
    with pytest.raises(ValueError, match=f"bad.csv: .*{message}"):
        read(tmp_path / "bad.csv", required=["y"])


def workbook(path, *rows, **cells):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for place, value in cells.items():
        book.active[place] = value
    book.save(path)
    return path


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["50 kg", "51.5 kg"], [50, 51.5]),
        (["8:30", "13:15"], [8.5, 13.25]),
        (["2020-10", "2021-01"], ["2020-10-01", "2021-01-01"]),
        (["1/13/2020 1:30 PM", "1/2/2020 9:00 AM"], ["2020-01-13 13:30", "2020-01-02 09:00"]),
        (["2024-01-02", "NA", "2024-01-03"], ["2024-01-02", None, "2024-01-03"]),
    ],
)
def test_quantities_and_dates_make_no_factors(cells, expected, tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n" + "".join(f"{cell},1\n" for cell in cells))
    if isinstance(expected[0], str):
        expected = pd.to_datetime(expected, utc=True).tolist()
    assert read(tmp_path / "t.csv")["x"].tolist() == expected


def test_a_typed_cell_is_never_parsed(tmp_path):
    day = datetime.datetime(2024, 2, 1)
    path = workbook(tmp_path / "t.xlsx", ["x", "day"], [3.801, day], ["2,5", day])
    table = read(path, decimal=",", day_first=False)
    assert table["x"].tolist() == [3.801, 2.5] and table["day"].dt.month.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"A3": "#DIV/0!"}, "'#DIV/0!' in the column 'x', line 3"),
        ({"A3": "=B3*2"}, "column 'x', line 3, is a formula with no stored value"),
        ({"XFD900": "stray"}, "XFD900"),
    ],
)
def test_faulty_cells_of_a_workbook_are_named(cells, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(workbook(tmp_path / "t.xlsx", ["x", "y"], [1, 2], [3, 4], **cells))


def test_a_far_blank_cell_is_no_part_of_the_table(tmp_path):
    path = workbook(tmp_path / "t.xlsx", ["x", "y"], [1, 2], XFD9000=" ")
    assert read(path).to_numpy().tolist() == [[1, 2]]


@pytest.mark.parametrize(("limit", "value"), [("MAX_MIB", 1), ("MAX_CELLS", 1000)])
def test_limits_hold_for_compressed_files(limit, value, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, limit, value)
    (tmp_path / "t.gz").write_bytes(gzip.compress(b"x,y\n" + b"1,2\n" * 300_000))
    with pytest.raises(ValueError, match="limit"):
        read(tmp_path / "t.gz")


def second_table(tmp_path, fitted, new):
    """The cell ``new``, as it is read after a fit to a column of the cells ``fitted``."""
    rows = "".join(f"{'ab'[i % 2]};{cell};{i}\n" for i, cell in enumerate(fitted * 2))
    (tmp_path / "old.csv").write_text(f"site;x;y\n{rows}")
    (tmp_path / "new.tsv").write_text(f"x\tnote\n{new}\tz\n")
    schema = SiteTable.read(read(tmp_path / "old.csv"), "y", "site").schema
    return TableFile.open(tmp_path / "new.tsv", ["x"]).table(["x"], fitted=schema)["x"].item()


@pytest.mark.parametrize(
    ("fitted", "new", "expected"),
    [
        (["1,5", "2,25"], "3,801", 3.801),
        (["1,234.5", "2.25"], "3,801", 3801),
        (["13/01/2024", "05/03/2024"], "01/02/2024", pd.Timestamp("2024-02-01", tz="UTC")),
        (["01/13/2024", "03/05/2024"], "01/02/2024", pd.Timestamp("2024-01-02", tz="UTC")),
        (["1940-01-01", "1999-01-01"], "25/03/50", pd.Timestamp("1950-03-25", tz="UTC")),
        (["01", "none", "high"], "01", "01"),
    ],
)
def test_a_second_table_follows_the_one_that_was_fitted(fitted, new, expected, tmp_path):
    assert second_table(tmp_path, fitted, new) == expected


@pytest.mark.parametrize(
    ("fitted", "new", "message"),
    [
        (["1.5", "2.25"], "3,801", "--decimal"),
        (["2024-01-13", "2024-03-05"], "45296", "is not a date"),
        (["1.5", "2.25"], "2024-01-13", "is not a number"),
        (["62%", "30%"], "45", "written in %"),
        (["50 kg", "60 kg"], "120 lb", "written in kg"),
    ],
)
def test_a_second_table_that_is_written_otherwise_is_refused(fitted, new, message, tmp_path):
    with pytest.raises(ValueError, match=f"new.tsv: .*{message}"):
        second_table(tmp_path, fitted, new)


def test_bands_and_codes_stay_names(tmp_path):
    rows = "".join(f"{i}-{i + 4},{i}.0-{i}.9,E{i}.9\n" for i in range(12))
    (tmp_path / "t.csv").write_text(f"age,dose,diagnosis\n{rows}")
    assert read(tmp_path / "t.csv").iloc[1].tolist() == ["1-5", "1.0-1.9", "E1.9"]


@pytest.mark.parametrize("mark", ".,")
def test_the_fast_path_agrees_with_the_slow_one(mark, tmp_path, monkeypatch):
    values = np.random.default_rng(0).uniform(-9, 9, (300, 3)).round(3)
    values[250, 0] = np.nan
    table = pd.DataFrame(values).add_prefix("x").assign(whole=range(300))
    table.to_csv(tmp_path / "t.csv", sep=";", decimal=mark, na_rep="n/a", index=False)
    fast = read(tmp_path / "t.csv")
    monkeypatch.setattr(Plain, "of", lambda *_: None)
    for found in (fast, read(tmp_path / "t.csv")):
        pd.testing.assert_frame_equal(found, table, check_dtype=False, check_exact=True)


def test_two_title_lines_above_a_header_that_no_option_names(tmp_path):
    (tmp_path / "labels.csv").write_text("Spring survey\nSecond round\nimage,label\na.jpg,fox\n")
    assert TableFile.open(tmp_path / "labels.csv").table().to_dict("list") == {
        "image": ["a.jpg"],
        "label": ["fox"],
    }
