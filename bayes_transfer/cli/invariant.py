"""``bayes-transfer invariant``."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import bayes_transfer as bt
from bayes_transfer.cli import tables
from bayes_transfer.cli.messages import plain_messages
from bayes_transfer.cli.options import given, load_fit
from bayes_transfer.cli.outputs import check_outputs, unused

if TYPE_CHECKING:
    import pandas as pd

_KINDS = ["InvariantRegressor", "InvariantClassifier"]


def invariant(
    table: Annotated[
        Path,
        typer.Argument(help="A CSV, Excel or Parquet table, or a fit written by --save."),
    ],
    target: Annotated[str | None, typer.Option(help="The column to predict.")] = None,
    environment: Annotated[
        str | None, typer.Option(help="The column that says where each row comes from.")
    ] = None,
    predict: Annotated[
        Path | None, typer.Option(help="A second table, from a new environment, to predict.")
    ] = None,
    out: tables.Out = None,
    report: tables.Report = None,
    save: tables.Save = None,
    keep_data: tables.KeepData = False,
    prob: tables.Prob = 0.9,
    predictors: tables.Predictors = None,
    ignore: tables.Ignore = None,
    categorical: tables.Categorical = None,
    binary: Annotated[
        bool | None,
        tables.switch("--binary/--numeric", "The kind of target.", "binary if it has two values"),
    ] = None,
    nonlinear: tables.Nonlinear = None,
    inference: tables.Inference = None,
    draws: tables.Draws = None,
    seed: tables.Seed = None,
    decimal: tables.DecimalMark = None,
    day_first: tables.DayFirst = None,
    encoding: tables.Encoding = None,
    separator: tables.Separator = None,
    sheet: tables.Sheet = None,
    predict_sheet: tables.PredictSheet = None,
) -> None:
    """Find the predictors that hold in every environment, and predict at a new one."""
    with plain_messages():
        from bayes_transfer.data.tables.grouped import GroupedTable
        from bayes_transfer.data.validation import probability

        probability("--prob", prob)
        if out and not predict:
            raise ValueError(
                "--out has nothing to write. Name the table to predict with --predict."
            )
        outputs = {"--out": out, "--report": report, "--save": save}
        check_outputs(outputs, [table, predict], _KINDS)
        settings = given(nonlinear=nonlinear, inference=inference, draws=draws, random_state=seed)
        choices = (predictors, ignore, categorical)
        reading = given(
            decimal=decimal, day_first=day_first, encoding=encoding, separator=separator
        )

        if saved := tables.is_saved_fit(table):
            refused = bool(settings) or any(
                v is not None for v in (target, environment, binary, *choices)
            )
            estimator = load_fit(table, _KINDS, refused)
            schema, predict_sheet = estimator._state.schema, predict_sheet or sheet
        else:
            if target is None or environment is None or target == environment:
                raise ValueError(
                    "Name two different columns: the one to predict with --target, and the one "
                    "that says where each row comes from with --environment."
                )
            _, data = tables.read_training_table(
                table, target, environment, choices, reading | {"sheet": sheet}
            )
            two = _has_two_values(data, target, environment) if binary is None else binary
            schema = GroupedTable.read(data, target, environment, categorical=two).schema

        # A fault in the second table is reported before any time is spent on the fit.
        if predict:
            _, query = tables.Query.open(predict, schema, reading | {"sheet": predict_sheet})
            tables.refuse_data_as_output(out, query.X.columns)
            outputs["--out"] = out or unused(tables.OUT, "--out")
            check_outputs(outputs, [], _KINDS)
        if not saved:
            kind: Any = bt.InvariantClassifier if two else bt.InvariantRegressor
            estimator = kind(**{"random_state": 0, **settings})
            estimator.fit(data, target, environment=environment)
        tables.deliver(
            estimator,
            outputs,
            prob,
            keep_data,
            lambda: query.beside(_predictions(estimator, query.X, prob)),
        )


def _has_two_values(data: pd.DataFrame, target: str, environment: str) -> bool:
    """Spellings of a class, a row of sums and a code for a missing value are no third value."""
    from bayes_transfer.data.tables.columns import encode, is_factor
    from bayes_transfer.data.tables.grouped import GroupedTable

    if is_factor(data[target]):
        with warnings.catch_warnings(action="ignore"):
            return len(encode(data[target], "y")[1]) == 2
    return len(set(GroupedTable.read(data, target, environment).sample().target)) == 2


def _predictions(estimator: Any, new: pd.DataFrame, prob: float) -> pd.DataFrame:
    import pandas as pd

    from bayes_transfer.data.tables.columns import label

    interval = estimator.predict_interval(new, prob)
    if "class" not in interval.dims:
        return tables.interval_table(interval)
    second, name = interval.isel({"class": 1}), label(estimator.classes_.tolist()[1])
    parts = {"probability": "mean", "lower": "lower", "upper": "upper"}
    return pd.DataFrame(
        {
            "prediction": [label(value) for value in estimator.predict(new).tolist()],
            **{f"{word}_{name}": second[part].to_numpy().round(6) for word, part in parts.items()},
            "out_of_range": interval["out_of_range"].to_numpy(),
        }
    )
