"""``bayes-transfer invariant``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import bayes_transfer as bt
from bayes_transfer.cli import tables
from bayes_transfer.cli.messages import plain_messages
from bayes_transfer.cli.options import check_outputs, given, load_fit

if TYPE_CHECKING:
    import pandas as pd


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
    encoding: tables.Encoding = None,
    sheet: tables.Sheet = None,
) -> None:
    """Find the predictors that hold in every environment, and predict at a new one."""
    with plain_messages():
        from bayes_transfer.data.validation import probability

        probability("--prob", prob)
        if out and not predict:
            raise ValueError(
                "--out has nothing to write. Name the table to predict with --predict."
            )
        outputs = {"--out": predict and (out or tables.OUT), "--report": report, "--save": save}
        check_outputs(outputs, [table, predict or table])
        settings = given(nonlinear=nonlinear, inference=inference, draws=draws, random_state=seed)
        choices = (predictors, ignore, categorical)
        reading: dict[str, Any] = {"decimal": decimal, "encoding": encoding}

        if tables.is_saved_fit(table):
            refused = bool(settings) or any(
                v is not None for v in (target, environment, binary, *choices)
            )
            estimator = load_fit(table, ["InvariantRegressor", "InvariantClassifier"], refused)
            new = predict and tables.read_new_table(predict, estimator._state.schema, reading)
        else:
            if target is None or environment is None or target == environment:
                raise ValueError(
                    "Name two different columns: the one to predict with --target, and the one "
                    "that says where each row comes from with --environment."
                )
            X, y, site = tables.read_training_table(
                table, target, environment, choices, reading | {"sheet": sheet}
            )
            # A fault in the second table is reported before any time is spent on the fit.
            new = predict and tables.read_new_table(predict, tables.schema_of(X), reading)
            two = y.nunique() == 2 if binary is None else binary
            kind: Any = bt.InvariantClassifier if two else bt.InvariantRegressor
            estimator = kind(**{"random_state": 0, **settings}).fit(X, y, environment=site)
        tables.deliver(estimator, outputs, prob, lambda: _predictions(estimator, new, prob))


def _predictions(estimator: Any, new: Any, prob: float) -> pd.DataFrame:
    import pandas as pd

    interval = estimator.predict_interval(new, prob)
    if "class" not in interval.dims:
        parts = {"prediction": "mean", "lower": "lower", "upper": "upper"}
        columns = {name: interval[part].to_numpy() for name, part in parts.items()}
    else:
        from bayes_transfer.data.tables.columns import label

        second, name = interval.isel({"class": 1}), label(estimator.classes_.tolist()[1])
        parts = {"probability": "mean", "lower": "lower", "upper": "upper"}
        columns = {"prediction": [label(value) for value in estimator.predict(new).tolist()]}
        columns |= {f"{word}_{name}": second[part].to_numpy() for word, part in parts.items()}
    return pd.DataFrame({"row": range(1, len(new) + 1), **columns})
