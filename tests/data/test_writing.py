import csv
import os

import pandas as pd
import pytest

from bayes_transfer.data.tables.writing import write_csv
from bayes_transfer.runtime.files import atomic_write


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
    write_csv(pd.DataFrame({"=name": names, "value": -1.5}), tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "value"]
    assert rows == [[f"'{name}", "-1.5"] for name in names[:-1]] + [[names[-1], "-1.5"]]
