import csv
import os
from contextlib import nullcontext

import pandas as pd
import pytest
import xarray as xr
from PIL import Image

from bayes_transfer.data.table_files.writing import rounded, write_table
from bayes_transfer.runtime.files import MODELS, atomic_write


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "a.txt").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as scratch:
        scratch.write_text("new")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_write_clears_what_killed_processes_left_long_ago(tmp_path):
    stale, live, users = (tmp_path / f".{x}.partial" for x in ("a" * 32, "b" * 32, "notes"))
    for path in (stale, live, users):
        path.write_text("half")
    for path in (stale, users):
        os.utime(path, (0, 0))
    with atomic_write(tmp_path / "a.txt") as scratch:
        scratch.write_text("new")
    assert [path.exists() for path in (stale, live, users)] == [False, True, True]


def test_names_cannot_become_formulas_and_numbers_stay_numbers(tmp_path):
    names = ["=1+1", "+a", "-a", "@a", "\t=a", " =a", 'é,"b"\nc']
    write_table(pd.DataFrame({"=name": names, "value": -1.5}), tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "value"]
    assert rows == [[f"'{name}", "-1.5"] for name in names[:-1]] + [[names[-1], "-1.5"]]


@pytest.mark.parametrize(
    ("suffix", "read"),
    [
        (".csv", pd.read_csv),
        (".tsv", pd.read_table),
        (".xlsx", pd.read_excel),
        (".parquet", pd.read_parquet),
    ],
)
def test_the_suffix_gives_the_format(suffix, read, tmp_path):
    table = pd.DataFrame({"name": ["a", "é"], "value": [1e-7, None], "flag": [True, False]})
    for _ in range(2):
        write_table(table, tmp_path / f"a{suffix}")
    pd.testing.assert_frame_equal(read(tmp_path / f"a{suffix}"), table)


def test_numbers_have_the_digits_that_their_interval_needs_and_no_exponent(tmp_path):
    rows = [[1.23456789e-7, 1e-7, 2e-7], [1e9 + 0.123456, 1e9, 1e9 + 0.5], [3e17, 2e17, 4e17]]
    write_table(rounded(pd.DataFrame(rows, columns=[*"abc"])), tmp_path / "a.csv")
    assert pd.read_csv(tmp_path / "a.csv", dtype=str)["a"].tolist() == [
        "0.000000123457",
        "1000000000.123",
        "300000000000000000",
    ]


def write(kind, path):
    if kind == "fit":
        with atomic_write(path) as scratch:
            scratch.write_bytes((MODELS / "generic" / "prior.nc").read_bytes())
    elif kind == "table":
        write_table(pd.DataFrame({"a": [1]}), path)
    elif kind == "report":
        with atomic_write(path) as scratch:
            scratch.write_text("<!doctype html>")
    elif kind == "photo":
        Image.new("RGB", (4, 4)).save(path, "JPEG")
    else:
        xr.Dataset({"a": 1}).to_netcdf(path, engine="h5netcdf")


@pytest.mark.parametrize("written", ["fit", "table", "report"])
@pytest.mark.parametrize("existing", ["fit", "table", "report", "photo", "foreign netCDF"])
def test_only_a_file_of_the_same_kind_is_replaced(written, existing, tmp_path):
    write(existing, path := tmp_path / "file")
    before = path.stat().st_ino
    with nullcontext() if written == existing else pytest.raises(ValueError, match="exists"):
        write(written, path)
    assert [file.stat().st_ino != before for file in tmp_path.iterdir()] == [written == existing]


@pytest.mark.parametrize(
    ("kind", "name"), [("fit", "a.csv"), ("fit", "a.jpg"), ("report", "a.pdf"), ("table", "a.json")]
)
def test_a_suffix_of_another_format_is_refused(kind, name, tmp_path):
    with pytest.raises(ValueError, match="another format"):
        write(kind, tmp_path / name)
    assert not any(tmp_path.iterdir())
