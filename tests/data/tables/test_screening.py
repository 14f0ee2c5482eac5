"""Rows, values and columns that cannot be data, and rows beyond the training range."""

import itertools
import json
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from bayes_transfer.data.columns import ExtrapolationWarning, Schema, SuspectDataWarning
from bayes_transfer.data.tables.screening import summary_rows
from bayes_transfer.data.tables.sites import SiteTable
from bayes_transfer.data.tables.suspects import plausible

NUMBERS = ["dose", "temp", "y"]


def trial(seed=0, rows=120):
    rng = np.random.default_rng(seed)
    dose, temp = rng.uniform(1, 9, rows).round(2), rng.normal(0, 3, rows).round(1)
    y = (3 * dose + 0.2 * temp + rng.normal(size=rows)).round(2)
    site = np.repeat(list("ABC"), rows // 3)
    return pd.DataFrame({"site": site, "dose": dose, "temp": temp, "y": y})


def read(table, **options):
    return SiteTable.read(table, "y", "site", **options)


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
    "means above": [summary(T, "m", "mean"), summary(T, "s", "std"), T],
    "means by site": [T, *(summary(rows, f"{x} mean", "mean") for x, rows in T.groupby("site"))],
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
    assert found.sites == list("ABC") and found.schema == read(T).schema
    np.testing.assert_array_equal(found.sample().target, T["y"])


STATISTICS = {
    **{
        name: name for name in ["count", "sum", "mean", "median", "std", "var", "sem", "min", "max"]
    },
    "std of a population": lambda x: x.std(ddof=0),
    "quartile": lambda x: x.quantile(0.25),
    "exclusive quartile": lambda x: np.nanquantile(x, 0.75, method="weibull"),
    "range": lambda x: x.max() - x.min(),
}
FEET = [
    *([name] for name in STATISTICS),
    ["min", "max"],
    ["mean", "skew", "std"],
    ["count", "mean", "std", "min", "quartile", "median", "max"],
]


def with_foot(table, names, site="合計 {}".format):
    numbers = table.drop(columns="site")
    rows = pd.DataFrame([numbers.apply(STATISTICS.get(name, name)).round(2) for name in names])
    rows = rows.assign(site=[site(i) for i in range(len(names))])
    return pd.concat([table, rows], ignore_index=True)


@pytest.mark.parametrize("names", FEET, ids=", ".join)
@pytest.mark.parametrize("site", ["row {}".format, lambda _: None], ids=["named", "blank"])
def test_a_foot_of_any_statistics_is_left_out_and_a_site_of_one_row_stays(names, site):
    table = trial(rows=300)
    table.loc[::9, "temp"], table.loc[299, "site"] = np.nan, "Mean"
    with pytest.warns(SuspectDataWarning, match=f"^{len(names)} row.* statistics"):
        found = read(with_foot(table, names, site))
    assert found.sites == ["A", "B", "C", "Mean"]
    np.testing.assert_array_equal(found.sample().target, table["y"])


@pytest.mark.parametrize("site", ["Summary", "C"])
def test_a_foot_may_share_one_name(site):
    with pytest.warns(SuspectDataWarning, match="^4 row"):
        assert (
            read(with_foot(T, ["count", "mean", "std", "sem"], lambda _: site)).counts.sum() == 120
        )


def test_each_column_of_a_foot_may_have_its_own_statistic():
    foot = T.agg({"dose": "mean", "temp": "count", "y": "sum"}).round(2).to_frame().T
    with pytest.warns(SuspectDataWarning, match="row 120"):
        assert read(pd.concat([T, foot.assign(site="all")], ignore_index=True)).sites == [*"ABC"]


def test_the_foot_of_a_dask_table_sums_up_all_partitions():
    with pytest.warns(SuspectDataWarning, match="^3 row"):
        found = read(dd.from_pandas(with_foot(T, ["sum", "median", "std"]), 4))
    np.testing.assert_array_equal(found.sample().target, T["y"])


@pytest.mark.parametrize("name", ["Total", "Mean", "N"])
def test_a_name_does_not_make_a_row_a_statistic(name, recwarn):
    assert name in read(T.assign(site=[*T["site"][:-1], name])).sites and not recwarn


@pytest.mark.parametrize("top", [1, 4, 20])
def test_small_tables_of_whole_numbers_lose_no_row(top):
    rng = np.random.default_rng(top)
    for rows, width in itertools.product([10, 20, 60], [1, 2, 4, 12] * 4):
        latent = rng.normal(size=(rows, width)) + rng.normal(size=(rows, 1))
        values = (top / 2 + top / 4 * latent).round().clip(0, top)
        assert not len(summary_rows(values, np.r_[np.arange(rows - 1) % 3, 3]))


def test_the_centre_of_a_factorial_design_is_data(recwarn):
    levels = [(150, 170), (1.0, 2.0), (0.2, 0.5)]
    design = pd.DataFrame([*itertools.product(*levels)] * 2 + [np.mean(levels, axis=1)])
    y = np.random.default_rng(0).normal(50, 5, 17).round(1)
    assert read(design.assign(y=y, site=[*"AB" * 8, "C"])).counts.sum() == 17 and not recwarn


@pytest.mark.parametrize("code", ["9999-12-31", "9999-12-31T23:59:59", "0001-01-01", "1900-01-01"])
def test_dates_that_are_codes_are_missing_values(code):
    born = np.datetime64("1930-01-01", "s") + np.timedelta64(230, "D") * np.arange(120)
    born[7] = code
    with pytest.warns(SuspectDataWarning, match=f"'born' holds {code[:10]}"):
        found = read(T.assign(born=born))
    assert np.flatnonzero(np.isnan(found.sample().values[:, 2])).tolist() == [7]


def test_a_series_may_start_in_1900(recwarn):
    years = pd.date_range("1900-01-01", periods=12, freq="10YS").repeat(10)
    assert not np.isnan(read(T.assign(census=years)).sample().values).any() and not recwarn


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


@pytest.mark.parametrize("lazy", [False, True])
def test_without_predictor_codes_only_dates_and_the_target_have_codes(lazy):
    table = T.assign(born=pd.date_range("1960-01-01", periods=120, freq="90D"))
    table.loc[3, "dose"] = table.loc[119, "y"] = -999
    table.loc[7, "born"] = pd.Timestamp("1900-01-01")
    with pytest.warns(UserWarning) as caught:
        found = read(dd.from_pandas(table, 3) if lazy else table, predictor_codes=False)
    said = [str(w.message).split(" holds")[0] for w in caught if w.category is SuspectDataWarning]
    assert said == ["The column 'born'", "The target"]
    values = found.sample().values
    assert len(values) == 119 and values[3, 0] == -999 and np.isnan(values[7, 2])
    assert found.schema.details[0] == {"dates": False, "range": [-999, T["dose"].max()]}


@pytest.mark.parametrize("lazy", [False, True])
def test_without_the_screen_a_table_is_taken_as_it_is(lazy, recwarn):
    table = pd.concat([T, summary(T, "all")], ignore_index=True)
    table = table.assign(id=table.index, cents=100 * table["y"])
    found = read(dd.from_pandas(table, 3) if lazy else table, screen=False)
    np.testing.assert_array_equal(found.sample().values, table[["dose", "temp", "id", "cents"]])
    assert found.schema.details[2]["range"] == [0, 120]

    table = T.assign(born=pd.date_range("1960-01-01", periods=120, freq="90D"))
    table.loc[3, ["dose", "y", "born"]] = -999, -999, pd.Timestamp("1900-01-01")
    rows = read(dd.from_pandas(table, 3) if lazy else table, screen=False).sample()
    assert [rows.target[3], *rows.values[3, [0, 2]]] == [-999, -999, -25567]
    assert not [w for w in recwarn if issubclass(w.category, UserWarning)]


def test_without_the_screen_an_identifier_of_many_levels_is_refused():
    with pytest.raises(ValueError, match="'who' has more than 200 categories"):
        read(trial(rows=300).assign(who=[f"P{i}" for i in range(300)]), screen=False)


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


@pytest.mark.parametrize("statistic", ["median", "min", "max", None])
@pytest.mark.parametrize("seed", range(4))
def test_a_lone_row_at_the_foot_of_a_table_of_whole_numbers(statistic, seed):
    """It is a site of its own, so only its numbers tell whether it is data."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"age": rng.integers(20, 80, 121), "weight": rng.poisson(700, 121)})
    table = table.assign(y=rng.poisson(200, 121)).astype(float)
    if statistic:
        table.iloc[-1] = table[:-1].agg(statistic)
    found = summary_rows(table.to_numpy(), np.r_[rng.integers(4, size=120), 4])
    assert found.tolist() == ([120] if statistic else [])
