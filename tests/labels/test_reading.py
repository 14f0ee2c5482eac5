"""Predictions, audits and covariates as people give them."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayes_transfer as bt
from bayes_transfer.labels.audits import read_audit
from bayes_transfer.labels.covariates import read_covariates, read_groups
from bayes_transfer.labels.predictions import read_predictions

ROWS, CLASSES = pd.Series(0, [*"abcdef"]), np.array(["deer", "fox", "wild boar"])


@pytest.mark.parametrize(
    "audit",
    [
        [None, "fox", np.nan, "", "Deer ", None],
        {"e": "deer", "b": "fox"},
        pd.Series(["deer", "fox"], ["e", "b"]),
        pd.DataFrame({"label": ["deer", "fox"]}, ["e", "b"]),
        pd.Series([None, "deer", None, None, "fox", None], [*"fedcba"]),
    ],
)
def test_every_form_of_an_audit_is_the_same(audit):
    found = read_audit(audit, ROWS, CLASSES)
    assert found.position.tolist() == [-1, 1, -1, -1, 0, -1] and not found.blank.any()


@pytest.mark.parametrize("mark", [None, "", "?", "fox?", "Unsure", "not sure", "n/a", "can't tell"])
def test_blank_rows_of_a_sheet_are_counted_and_named(mark):
    found = read_audit({"a": "fox", "c": mark}, ROWS, CLASSES)
    assert not found.new and "1 more were left blank" in found.assumption()
    with pytest.warns(bt.SuspectDataWarning, match="unsure: c"):
        found.announce(ROWS.index)


@pytest.mark.parametrize("typo", ["foxes", "fxo", "dere", "der", "wild_boar", "wildbaor"])
def test_a_near_spelling_is_refused(typo):
    with pytest.raises(ValueError, match="which is nearly"):
        read_audit({"a": "fox", "b": typo}, ROWS, CLASSES)


@pytest.mark.parametrize(
    ("classes", "new"),
    [(CLASSES, "none"), (CLASSES, "box"), ([0, 1], 2), ([0, 1], "empty"), (["t1", "t2"], "t3")],
)
def test_a_new_class_comes_last_and_the_others_keep_their_type(classes, new):
    found = read_audit({"a": classes[0], "b": new}, ROWS, np.array(classes))
    assert found.classes.tolist() == [*classes, new] and found.position[1] == len(classes)


@pytest.mark.parametrize(
    ("audit", "message"),
    [
        ({"a": "fox", "z": "fox"}, "not among the samples"),
        (["fox"] * 2, "each of the 6"),
        (pd.Series(["fox", "deer"], ["a", "a"]), "twice"),
        ({"a": 0, "b": 1}, "same names in both"),
        ({"a": "fox", "b": "empty", "c": "emtpy"}, "which is nearly"),
    ],
)
def test_a_bad_audit_names_its_cause(audit, message):
    with pytest.raises(ValueError, match=message):
        read_audit(audit, ROWS, CLASSES)


def test_probabilities_in_any_container_and_rounded_ones_are_read():
    table = pd.DataFrame([[0.33, 0.33, 0.33], [0, 1, 0]], ["p", "q"], CLASSES)
    for given in (table, xr.DataArray(table, dims=("sample", "class")).T):
        found, classes, index = read_predictions(given)
        np.testing.assert_allclose(np.exp(found.scores), [[1 / 3] * 3, [0, 1, 0]], atol=2e-4)
        assert classes.tolist() == CLASSES.tolist() and index.tolist() == ["p", "q"]
    assert read_predictions(pd.Categorical(["b"], [*"abc"]))[1].tolist() == [*"abc"]


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        ([[60, 40], [10, 90]], "divide percentages"),
        ([[0.6, 0.2], [0.5, 0.5]], "sum 0.8"),
        ([0.2, 0.9], "a column for each class"),
        (["fox", None], "no prediction"),
        ([], "empty"),
        (["fox", "fox"], "only class"),
    ],
)
def test_bad_predictions_name_their_cause(predictions, message):
    with pytest.raises(ValueError, match=message):
        bt.PredictedLabels().fit(predictions)


def test_covariates_are_paired_by_name_and_keep_their_levels():
    site = pd.Categorical(["y", "x", None, "x", "y", "y"], ["y", "x"])
    frame = pd.DataFrame({"site": site, "depth": range(6)}, [*"fedcba"])
    factor, number = read_covariates(frame, ROWS)
    assert factor.levels == ["y", "x", "(missing)"] and factor.values.tolist() == [0, 0, 1, 2, 1, 0]
    assert number.values.tolist() == [5, 4, 3, 2, 1, 0] and not number.separates(number.as_factor())
    assert read_groups([10, 9, 10, 9, 9, 9], ROWS).levels == [9, 10]
    with pytest.raises(ValueError, match="'depth' is missing in 1"):
        read_covariates(frame.replace(3, np.nan), ROWS)
    with pytest.raises(ValueError, match="each of the 6"):
        read_covariates(frame.to_numpy()[:4], ROWS)
