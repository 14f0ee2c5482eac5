"""Rows, values and columns that cannot be data, and rows beyond the training range."""

import json
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from bayes_transfer.data.tables.columns import ExtrapolationWarning, Schema, SuspectDataWarning
from bayes_transfer.data.tables.grouped import GroupedTable
from bayes_transfer.data.tables.suspects import plausible

NUMBERS = ["dose", "temp", "y"]


def trial(seed=0, rows=120):
    rng = np.random.default_rng(seed)
    dose, temp = rng.uniform(1, 9, rows).round(2), rng.normal(0, 3, rows).round(1)
    y = (3 * dose + 0.2 * temp + rng.normal(size=rows)).round(2)
    site = np.repeat(list("ABC"), rows // 3)
    return pd.DataFrame({"site": site, "dose": dose, "temp": temp, "y": y})


def read(table, **options):
    return GroupedTable.read(table, "y", "site", **options)


def summary(rows, site, how="sum"):
    return rows[NUMBERS].agg([how]).round(2).assign(site=site)


def with_subtotals(table, name):
    return [x for site, rows in table.groupby("site") for x in (rows, summary(rows, name(site)))]


T = trial()
SUMMARIES = {
    "below": [T, summary(T, "Alle")],
    "above": [summary(T, "n=120"), T],
    "without a site": [T, summary(T, None)],
    "under a site's name": [T, summary(T, "C")],
    "of some columns": [T, summary(T, "all").assign(temp=np.nan)],
    "rounded": [T, summary(T, "about").round(-1).assign(temp=np.nan)],
    "means": [T, summary(T, "typical", "mean")],
    "sums and means": [T, summary(T, "s"), summary(T, "m", "mean")],
    "by site": with_subtotals(T, "{} together".format),
    "by site, alike": [summary(T, "all"), *with_subtotals(T, lambda _: "subtotal")],
    "by site, under its name": with_subtotals(T, str),
}


@pytest.mark.parametrize("name", SUMMARIES)
@pytest.mark.parametrize("keep_unlabelled", [False, True])
def test_rows_of_sums_are_left_out(name, keep_unlabelled):
    with pytest.warns(SuspectDataWarning, match="sums or means"):
        found = read(
            pd.concat(SUMMARIES[name], ignore_index=True)[T.columns],
            keep_unlabelled=keep_unlabelled,
        )
    assert found.groups == list("ABC") and found.schema == read(T).schema
    np.testing.assert_array_equal(found.sample().target, T["y"])


@pytest.mark.parametrize("seed", range(20))
def test_small_sites_heavy_tails_and_counts_are_data(seed):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(rng.lognormal(0, 1.5, 300))
    table = pd.DataFrame({"visits": counts, "y": rng.poisson(counts + 0.5)})
    table["site"] = np.sort(rng.zipf(1.6, 300).clip(max=60))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert read(table).counts.sum() == 300


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("code", [-999, 9999, -99.9, 99])
def test_codes_are_missing_values(code, lazy):
    table = trial()
    table.loc[[3, 70], "dose"] = table.loc[5, "y"] = code
    with pytest.warns(UserWarning) as caught:
        found = read(dd.from_pandas(table, 3) if lazy else table)
    assert sum("code for a missing value" in str(w.message) for w in caught) == 2
    rows = found.sample()
    assert len(rows.target) == 119 and np.isnan(rows.values[:, 0]).sum() == 2
    assert np.isnan(found.schema.values(table)[3, 0]) and not found.schema.out_of_range(table).any()


def test_99_among_ages_is_an_age():
    table = trial().assign(age=np.r_[99, np.arange(119) % 60 + 20])
    assert read(table).sample().values[0, 2] == 99


@pytest.mark.parametrize(
    ("name", "values", "fault"),
    [
        ("n", np.arange(120) + 1, "an identifier"),
        ("PatientID", np.arange(120) ** 2, "an identifier"),
        ("who", [f"P{i}" for i in range(120)], "an identifier"),
        ("clinic", T["site"].map({"A": 101, "B": 340, "C": 205}), "the environment's own code"),
        ("town", T["site"] + "ville", "the environment's own code"),
        ("cents", T["y"] * 100, "a copy of the target"),
        ("logged", np.log(T["y"] + 10).round(2), "a copy of the target"),
        ("day", np.arange(120), None),
        ("altitude", T["site"].map({"A": 10.5, "B": 3.2, "C": 8.0}), None),
        ("proxy", T["y"] + np.random.default_rng(1).normal(0, 0.3, 120), None),
    ],
)
def test_columns_that_are_no_predictors(name, values, fault, recwarn):
    found = read(T.assign(**{name: values}))
    assert found.schema.left_out.get(name) == fault
    assert [name in str(w.message) for w in recwarn] == [True] * bool(fault)
    assert bool(np.ptp(found.sample().values[:, 2])) != bool(fault)


def test_rows_far_outside_the_training_range():
    schema = Schema(**json.loads(json.dumps(vars(read(T).schema))))
    new = pd.DataFrame({"temp": 0, "dose": [5, 10, 2000, np.nan, -20]})
    assert schema.out_of_range(new).tolist() == [False, False, True, False, True]
    with pytest.warns(ExtrapolationWarning, match="2 row.*'dose' is 2000 in row 2") as caught:
        schema.match(new, "it")
    assert len(caught) == 1


def test_numbers_are_not_taken_for_dates():
    days = pd.to_datetime("2024-01-01") + pd.to_timedelta(np.arange(120) % 50, "D")
    with pytest.raises(ValueError, match="held dates in fit"):
        read(T.assign(day=days)).schema.match(T.assign(day=45296), "it")


def test_a_table_without_groups_loses_its_sums_and_codes():
    table = pd.DataFrame(np.random.default_rng(0).uniform(1, 9, (50, 2)), columns=["a", "b"])
    dirty = pd.concat([table, table.sum().to_frame().T], ignore_index=True)
    with pytest.warns(UserWarning, match="left out: row 50"):
        pd.testing.assert_frame_equal(plausible(dirty), table)
    with pytest.warns(UserWarning, match="'a' holds -999"):
        assert plausible(table.replace(table["a"][3], -999))["a"].isna().sum() == 1
