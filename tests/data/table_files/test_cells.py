"""Cells that have two readings: codes, times, seasons, quarters, and rows that are no data."""

import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from bayes_transfer.data.columns import Schema, SuspectDataWarning, positions
from bayes_transfer.data.table_files.reading import TableFile
from bayes_transfer.data.tables.sites import SiteTable


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def opened(lines, **options):
    Path("t.csv").write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return TableFile.open("t.csv", **options)


def table(cells, kinds=None, **options):
    lines = ["site;x;y", *(f"{'ab'[i % 2]};{cell};{i}" for i, cell in enumerate(cells))]
    return opened(lines, **options).table(["site", "x", "y"], **kinds or {})


def column(cells, kinds=None, **options):
    return table(cells, kinds, **options)["x"]


def fitted(cells, kinds=None, **options):
    return {"fitted": SiteTable.read(table(cells * 2, kinds, **options), "y", "site").schema}


def days(dates):
    return dates.dt.strftime("%Y-%m-%d").fillna("").tolist()


@pytest.mark.parametrize("gap", ["", "NA", " "])
def test_leading_zeros_mark_codes(gap):
    assert column(["60614", "02134", gap, "00501"]).dropna().tolist() == ["60614", "02134", "00501"]


def test_zeros_before_decimals_and_in_a_target_do_not():
    assert column(["0", "10", "5"]).tolist() == [0, 10, 5]
    assert column(["007.5", "012.25", "003"]).tolist() == [7.5, 12.25, 3]
    assert column(["007", "012"], {"measured": ["x"]}).tolist() == [7, 12]


def test_many_codes_are_a_factor_or_an_identifier():
    assert len(fitted([f"{i:05}" for i in range(60)] * 3)["fitted"].levels[0]) == 60
    with pytest.warns(SuspectDataWarning, match="identifier"):
        rows = table([f"{i:05}" for i in range(300)]).assign(
            y=np.arange(300) % 7, z=np.arange(300) % 11
        )
        assert SiteTable.read(rows, "z", "site").schema.left_out["x"] == "an identifier"


@pytest.mark.parametrize(("old", "new"), [("02134", "02134"), ("02134", "2134"), ("2134", "02134")])
def test_a_code_is_matched_with_or_without_its_zeros(old, new):
    kinds = fitted([old, "60614", "94305"], {"categorical": ["x"] * (old == "2134")})
    assert positions(column(["60614", new], kinds), kinds["fitted"].levels[0])[0].tolist() == [1, 0]


def test_a_code_that_was_a_number_elsewhere_is_refused():
    with pytest.raises(ValueError, match=r"t\.csv: '02134' .* line 2, .*--categorical"):
        column(["02134"], fitted(["60614", "94305", "30301"]))
    with pytest.raises(ValueError, match=r"'02134' .* line 3, .*--categorical"):
        column(["2134", "02134"])
    assert column(["2134", "02134"], {"categorical": ["x"]}).tolist() == ["2134", "02134"]


@pytest.mark.parametrize(
    "details", [{}, {"dates": False, "written": {"decimal": None, "unit": ""}}]
)
def test_a_fit_that_took_codes_for_numbers_goes_on_doing_so(details):
    schema = Schema(["x"], [None], True, [details])
    assert column(["02134", "2134"], {"fitted": schema}).tolist() == [2134, 2134]


def test_codes_and_times_in_a_workbook():
    book = openpyxl.Workbook()
    book.active.append(["text", "shown", "time"])
    book.active.append(["02134", 2134, datetime.time(0, 57, 36)])
    book.active.append([60614, 60614, datetime.timedelta(hours=25.5)])
    for cell in book.active["B"]:
        cell.number_format = "00000"
    book.save("t.xlsx")
    found = TableFile.open("t.xlsx").table(["text", "shown", "time"])
    assert found["text"].tolist() == found["shown"].tolist() == ["02134", "60614"]
    assert found["time"].tolist() == pytest.approx([0.96, 25.5])


@pytest.mark.parametrize("short", ["57:36", "9:36"])
def test_times_of_two_and_three_parts_need_an_option(short):
    with pytest.raises(ValueError, match=f"'{short}' .* line 3, .*--clock mm:ss"):
        column(["1:06:00", short])
    hours = int(short[:-3]) + 0.6
    assert column(["1:06:00", short], clock="mm:ss").tolist() == pytest.approx([1.1, hours / 60])
    assert column(["1:06:00", short], clock="h:mm").tolist() == pytest.approx([1.1, hours])


def test_times_that_have_one_reading():
    assert column(["8:30", "1:30 PM", "37:30"]).tolist() == [8.5, 13.5, 37.5]
    assert column(["57:36.0", "1:06:00"]).tolist() == pytest.approx([0.96, 1.1])


@pytest.mark.parametrize(
    ("old", "clock", "new", "given", "expected"),
    [
        (["57:36", "46:41"], None, "1:06:00", None, None),
        (["57:36", "46:41"], None, "30:00", "mm:ss", None),
        (["1:06:00", "1:10:00"], None, "30:00", None, None),
        (["57:36", "46:41"], "mm:ss", "30:00", "h:mm", None),
        (["57:36", "46:41"], None, "30:00", None, 30),
        (["1:06:00", "1:10:00"], None, "30:00", "mm:ss", 0.5),
        (["57:36", "1:10:00"], "mm:ss", "30:00", None, 0.5),
        (["57:36", "46:41"], "mm:ss", "1:30:00", None, 1.5),
    ],
)
def test_times_are_read_as_in_the_fit(old, clock, new, given, expected):
    kinds = fitted(old, clock=clock)
    if expected is None:
        with pytest.raises(ValueError, match="--clock"):
            column([new], kinds, clock=given)
    else:
        assert column([new], kinds, clock=given).item() == pytest.approx(expected)


@pytest.mark.parametrize("mark", "-/")
@pytest.mark.parametrize("count", [2, 11])
def test_seasons_that_could_be_months_are_refused(mark, count):
    seasons = [f"{2001 + i}{mark}{2 + i:02}" for i in range(count)]
    with pytest.raises(ValueError, match=r"line 2, is ambiguous.*--categorical"):
        column(seasons)
    assert column(seasons, {"categorical": ["x"]}).tolist() == seasons


@pytest.mark.parametrize(
    "seasons",
    [
        [f"{year}-{(year + 1) % 100:02}" for year in range(1999, 2012)],
        [f"{year}/{(year + 1) % 100:02}" for year in range(2005, 2015)],
        [f"{year}-{year + 1}" for year in range(2001, 2015)],
    ],
)
def test_seasons_that_cannot_be_months_are_names(seasons):
    assert column(seasons).tolist() == seasons


def test_months_stay_dates():
    assert days(column(["2011-12", "2012-01"])) == ["2011-12-01", "2012-01-01"]
    assert days(column(["2001-02", "2002-03"], fitted(["2001-05", "2002-07"])))[1] == "2002-03-01"


@pytest.mark.parametrize(
    "form",
    [
        *["20{y}-Q{q}", "20{y}Q{q}", "20{y} q{q}", "20{y}:Q{q}", "20{y} {q}Q", "Q{q} 20{y}"],
        *["Q{q}20{y}", "Q{q}/20{y}", "{q}Q20{y}", "{q}Q{y}", "Q{q}-{y}", "Q{q} '{y}"],
        *["Quarter {q}, 20{y}", "{q}th qtr 20{y}"],
    ],
)
@pytest.mark.parametrize("count", [1, 8, 12])
def test_quarters_are_dates(form, count):
    starts = pd.Series(pd.date_range("2019-04-01", periods=count, freq="QS"))
    cells = [form.format(y=day.year % 100, q=day.quarter) for day in starts]
    assert days(column(cells)) == days(starts)


@pytest.mark.parametrize("form", ["2020-W0{}", "H{} 2020", "Jan-2{}", "{}-Mar", "FY21 Q{}"])
def test_other_periods_are_refused_however_few(form):
    with pytest.raises(ValueError, match="--categorical"):
        column([form.format(1), form.format(2)])


@pytest.mark.parametrize(
    "cells",
    [
        ["2020-01-13", "9999-12-31"],
        ["2020-01-13", "9999-12-31 23:59:59"],
        ["2020-01-13", "0001-01-01T00:00:00"],
        ["2020-01-13", "0000-00-00"],
        ["2020-01-13", "9999-99-99"],
        ["13/01/2020", "12/31/9999"],
        ["13.01.2020", "00.00.0000"],
        ["13 Jan 2020", "31-Dec-9999"],
    ],
)
def test_a_date_that_is_a_code_is_missing(cells):
    kinds = fitted(["2020-01-13", "2021-02-14"])
    with pytest.warns(SuspectDataWarning, match="line 3, is a code"):
        assert days(column(cells)) == ["2020-01-13", ""]
    with pytest.warns(SuspectDataWarning, match="line 2, is a code"):
        assert days(column(cells[1:], kinds)) == [""]


def test_fractions_of_a_second_are_no_code():
    assert (
        days(column(["2020-01-13 10:00:00.0001", "2020-01-13 10:00:00.9999"])) == ["2020-01-13"] * 2
    )


@pytest.mark.parametrize("units", [",mg,°C", "name,[mg],10^9/L", ",-,-", ",(1-3),", "-,%,"])
@pytest.mark.parametrize("site", ["site", None])
def test_a_row_of_units_is_no_data(units, site):
    file = opened(["site,dose,temp", units, *(f"a,{i % 3},{i}.5" for i in range(6))])
    with pytest.warns(SuspectDataWarning, match=r"t\.csv: The line\(s\) \[2\] hold units"):
        found = file.screened(site).table(file.names)
    assert found["dose"].to_dict() == {line: (line - 3) % 3 for line in range(3, 9)}


@pytest.mark.parametrize("first", ["b,NA,NA", "b,,", "a,-,-", "b,other,1.5", "b,none given,"])
def test_a_first_row_with_gaps_or_names_is_data(first):
    file = opened(["site,dose,temp", first, *(f"a,{i % 3},{i}.5" for i in range(6))])
    assert not file.screened("site", known=["none given"]).notes


@pytest.mark.parametrize("place", ["site", "stage", "day", "share"])
@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_the_label_of_a_foot_changes_no_type(place, suffix):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(20, 3, (90, 2)).round(1), columns=["dose", "y"])
    foot = rows.agg(["mean", "std", "count"]).round(2).assign(**{place: ["Mittel", "SA", "Anzahl"]})
    rows = rows.assign(
        site=[*"abc"] * 30, stage=rng.integers(1, 4, 90), day="2020-01-13", share="5%"
    )
    write = pd.DataFrame.to_csv if suffix == ".csv" else pd.DataFrame.to_excel
    write(rows, f"clean{suffix}", index=False)
    write(pd.concat([rows, foot]), f"foot{suffix}", index=False)
    with pytest.warns(SuspectDataWarning, match=r"\[92, 93, 94\] hold statistics"):
        file = TableFile.open(f"foot{suffix}").screened("site")
    expected = TableFile.open(f"clean{suffix}").table(file.names)
    pd.testing.assert_frame_equal(file.table(file.names), expected)


def test_the_foot_of_a_parquet_file():
    rows = pd.DataFrame(np.random.default_rng(0).normal(20, 3, (60, 2)), columns=["dose", "y"])
    rows = pd.concat([rows, rows.agg(["sum", "std"])], ignore_index=True)
    rows.assign(photo=b"\xff", tags=[[1]] * 62, n=pd.NA).astype({"n": "Int64"}).to_parquet("t.pq")
    with pytest.warns(SuspectDataWarning, match="statistics"):
        assert TableFile.open("t.pq").screened().notes == [61, 62]
