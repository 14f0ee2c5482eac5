"""One table, saved in many ways."""

import gzip

import numpy as np
import pandas as pd
import pytest

from bayes_transfer.data.tables.reading import read_table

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
    "windows": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "utf-16": PLAIN.replace(",", "\t").encode("utf-16"),
    "old mac": PLAIN.replace("\n", "\r").encode(),
    "title": f"Survey, 2024\n\n{PLAIN}".encode(),
    "padded title": f"Survey;;;\n;;;\n{GERMAN}".encode(),
    "empty rows": PLAIN.replace("\n", "\n,,,\n\n").encode(),
    "trailing separator": PLAIN.replace("\n", ",\n").encode(),
    "repeated header": PLAIN.replace("\nZ", "\nsite,größe,kind,y\nZ").encode(),
    "as R writes": EXPECTED.to_csv(na_rep="NA").encode(),
    "gzip": gzip.compress(PLAIN.encode()),
}


def read(path, **options):
    return read_table(path, text=["site"], **options).reset_index(drop=True)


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


def test_worded_dates_and_respelt_names(tmp_path):
    (tmp_path / "t.csv").write_text('site,day\nBasel,2 Jan 2024\nBASEL,"March 13, 2024"\n')
    with pytest.warns(UserWarning, match="'Basel' on line 2 and 'BASEL' on line 3"):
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
        (b"x;y\n1.5;1\n2.5;1\n2,5;1\n", "line 4 has '2,5'"),
        (b"x,y\n" + b"".join(b"%d,1\n" % i for i in range(9)) + b"<5,1\n", "line 11 has '<5'"),
        (b"x,y\na,1\nb,2\nTotal,3\n", "Line 4 is a row of totals"),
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
