"""The order of a factor's levels, whose first is the reference."""

import dask.dataframe as dd
import pandas as pd
import pytest

from bayes_transfer.data.table_files.reading import TableFile
from bayes_transfer.data.tables.sites import SiteTable
from tests.data.tables.test_screening import read, trial

ARMS = ["placebo", "low", "high"]


@pytest.mark.parametrize("form", ["pandas", "known", "unknown", "parquet"])
def test_a_categorical_keeps_its_order_and_drops_what_is_unused(form, tmp_path):
    table = trial().assign(arm=pd.Categorical(ARMS[::-1] * 40, ["none", *ARMS]))
    if form != "pandas":
        table = dd.from_pandas(table, 3)
    if form == "unknown":
        table["arm"] = table["arm"].cat.as_unknown()
    if form == "parquet":
        table.to_parquet(tmp_path)
        table = dd.read_parquet(tmp_path)
    found = read(table)
    assert found.schema.levels[-1] == ARMS
    assert found.sample().values[:3, -1].tolist() == [2, 1, 0]


@pytest.mark.parametrize("levels", [["b", "c", "a"], ["2", "3", "10"], [10, 3, 2]])
def test_categories_that_each_partition_finds_are_in_the_order_of_pandas(levels):
    table = trial().assign(arm=levels[:2] * 40 + levels[1:] * 20)
    expected = [str(level) for level in sorted(levels)]
    for given in (table, dd.from_pandas(table, 3)):
        assert read(given.astype({"arm": "category"})).schema.levels[-1] == expected


def test_classes_and_sites_stay_sorted():
    labels = pd.Series(pd.Categorical(ARMS * 40, ARMS))
    found = SiteTable.read(trial()[["dose"]], labels, labels, categorical=True)
    assert found.classes == found.sites == sorted(ARMS)


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_a_files_codes_are_in_numerical_order(form, tmp_path):
    table = trial().assign(arm=["10", "2", "3"] * 40)
    getattr(table, f"to_{form}")(tmp_path / "table", index=False)
    table = TableFile.open(tmp_path / "table").table(table.columns, categorical=["arm"])
    assert read(table).schema.levels[-1] == ["2", "3", "10"]
