"""Codes for missing values that the user names."""

import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import bayes_transfer as bt
from bayes_transfer.data.columns import Schema
from bayes_transfer.data.tables.missing import named_codes
from bayes_transfer.data.tables.new_rows import NewRows
from bayes_transfer.data.tables.sites import SiteTable
from tests.data.tables.test_screening import trial

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CLEAN = trial().assign(ward=np.random.default_rng(1).choice(["a", "b"], 120))


def read(table, codes, lazy=False, **options):
    table = dd.from_pandas(table, 3) if lazy else table
    return SiteTable.read(table, "y", "site", missing_values=codes, **options)


def with_code(column, code):
    return column.mask(column.index == 3, code)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("clean", "code", "given"),
    [
        (CLEAN["dose"], 0, 0),
        (CLEAN["dose"], -999, ["n/a", "-999"]),
        (CLEAN["dose"], np.inf, np.inf),
        (CLEAN["dose"].astype("float32"), np.float32(-99.9), {"x": -99.9}),
        (CLEAN["dose"].astype("Float64"), 0, 0),
        (CLEAN["dose"].astype("float64[pyarrow]"), 0, 0),
        (CLEAN["dose"].astype(int), -1, {"x": np.array([-1, -2])}),
        (CLEAN["dose"].astype(object), "n/a", "n/a"),
        (CLEAN["dose"].astype(str), "n/a ", {"x": ["n/a"]}),
        (CLEAN["ward"], "unknown", ["unknown", -999]),
        (CLEAN["ward"], "-999.0", -999),
        (CLEAN["ward"].map({"a": "01", "b": "02"}), "?", "?"),
        (pd.Series(pd.Categorical(CLEAN["ward"].map({"a": 1, "b": 2}), [1, 2, 9])), 9, {"x": 9}),
        (pd.Series(pd.date_range("1970-01-01", periods=120)), "1970-12-31", [0, "1970-12-31"]),
    ],
)
def test_a_code_is_a_gap_in_the_fit_and_later(clean, code, given, lazy):
    table = CLEAN[["site", "y"]].assign(x=with_code(clean, code))
    found = read(table, given, lazy)
    numeric = clean.dtype == object or clean[0] == str(CLEAN["dose"][0])
    expected = read(table.assign(x=with_code(CLEAN["dose"] if numeric else clean, None)), None)
    values = expected.sample().values
    assert np.flatnonzero(np.isnan(values)).tolist() == [3]
    np.testing.assert_array_equal(found.sample().values, values)
    schema = Schema(**json.loads(json.dumps(vars(found.schema), allow_nan=False)))
    assert schema.levels == expected.schema.levels
    assert schema.details[0].get("range") == expected.schema.details[0].get("range")
    np.testing.assert_array_equal(schema.values(schema.match(table, "")), values)
    assert np.isnan(schema.values(schema.match(table[3:4], ""))).all()


def test_a_dict_touches_only_its_columns_and_the_table_is_not_changed():
    table = CLEAN.assign(dose=with_code(CLEAN["dose"], 0), temp=with_code(CLEAN["temp"], 0))
    values = read(table, {"dose": 0}, screen=False).sample().values
    assert np.isnan(values[3, 0]) and values[3, 1] == 0 and table["dose"][3] == 0


@pytest.mark.parametrize("lazy", [False, True])
def test_a_word_in_another_partition_keeps_a_column_a_factor(lazy):
    stage = pd.Series(["1", "2", "n/a"] * 39 + ["1", "4+", "4+"])
    assert read(CLEAN.assign(stage=stage), "n/a", lazy).schema.levels[-1] == ["1", "2", "4+"]


@pytest.mark.parametrize("lazy", [False, True])
def test_a_code_in_the_target_is_no_value_and_no_class(lazy):
    table = CLEAN.assign(y=with_code(CLEAN["y"].astype(str), "lost"))
    target = read(table, "lost", lazy, keep_unlabelled=True).sample().target
    np.testing.assert_array_equal(target, with_code(CLEAN["y"], np.nan))
    table = CLEAN.assign(y=with_code((CLEAN["y"] > 15).astype(int), 9))
    with pytest.warns(UserWarning, match="The target is missing in 1 row"):
        assert repr(read(table, {"y": 9}, lazy, categorical=True).classes) == "[0, 1]"


@pytest.mark.parametrize(("name", "key"), [(None, "y"), ("cost", "y"), ("cost", "cost")])
def test_a_target_that_is_passed_as_values_is_called_y(name, key):
    y = with_code(CLEAN["y"], 0).rename(name)
    options = {"missing_values": {key: 0}, "keep_unlabelled": True}
    assert np.isnan(SiteTable.read(CLEAN[["dose"]], y, CLEAN["site"], **options).sample().target[3])


def test_bad_codes_are_refused():
    with pytest.raises(ValueError, match=r"for \['dosis'\].* are \['y', 'dose', 'temp', 'ward'\]"):
        read(CLEAN, {"dosis": 0})
    with pytest.raises(TypeError, match=r"missing_values holds \[1, 2\]"):
        read(CLEAN, [[1, 2]])


def test_a_saved_fit_keeps_its_codes(tmp_path):
    codes = {"dose": "n/a", "ward": "?", "y": 0}
    clean = CLEAN.astype({"dose": object})
    coded = clean.assign(**{name: with_code(clean[name], code) for name, code in codes.items()})
    gaps = CLEAN.assign(**{name: with_code(CLEAN[name], None) for name in codes})
    fit = bt.MultiTaskRegressor(missing_values=codes, inference="map", random_state=0)
    fit.fit(coded, "y", task="site").save(tmp_path / "fit.nc")
    loaded = bt.load(tmp_path / "fit.nc")
    np.testing.assert_array_equal(loaded.predict(coded), loaded.predict(gaps))


def test_the_targets_codes_apply_to_new_rows():
    schema, y = read(CLEAN, None).schema, with_code(CLEAN["y"], 0)
    new = NewRows.read(schema, CLEAN, "", named_codes({"y": 0}, schema.names, "cost")[1])
    np.testing.assert_array_equal(new.target(y), with_code(y, np.nan))
